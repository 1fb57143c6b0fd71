"""`usher explain`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from webhook.cli.cluster import with_cluster
from webhook.cli.explain_output import as_json, show_explanation
from webhook.cli.inputs import output_option, policy_option, read_policy
from webhook.cli.manifest_inputs import Inputs, needing_namespace_labels, read_inputs, surroundings_options
from webhook.cli.terminal import FINDING, UnreadableError, say, show, show_json
from webhook.common.text import quoted
from webhook.offline.explanation import Explanation, explain_manifest
from webhook.offline.preview import makes_pods, rejections
from webhook.scheduling.names import is_dns_subdomain

if TYPE_CHECKING:
    from webhook.cluster.client import Client

# A mistyped path such as pods/web.yaml must not lead to a cluster.
_LIVE = re.compile(r"(?:pods?|po)/([^/]*)(?<!\.yaml)(?<!\.yml)(?<!\.json)", re.IGNORECASE)


@click.command()
@click.argument(
    "targets", metavar="FILE...|pod/NAME", nargs=-1, required=True, type=click.Path(allow_dash=True)
)
@policy_option("the embedded policy, or the installed one with a cluster")
@output_option("text", "json")
@surroundings_options
def explain(
    targets: tuple[str, ...],
    policy_file: str | None,
    output: str,
    namespace: str | None,
    cluster: bool,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Say why a pod runs where it does: rule by rule, then node by node.

    Files need no cluster; Nodes, Namespaces, LimitRanges, PriorityClasses and PlacementPolicies among them
    count. With --cluster, and for pod/NAME, these and the policy come from the cluster.

    \b
      usher explain pod/web-7d4b9c-x2x5z -n shop
      usher explain --cluster deployment.yaml
      usher explain -p policy.yaml deployment.yaml nodes.yaml
    """
    names = _pod_names(targets)
    problems: list[str] = []
    with needing_namespace_labels():
        if names:
            explanations = _of_cluster(names, policy_file, namespace, kubeconfig, context)
        else:
            inputs = read_inputs(targets, policy_file, namespace, cluster, kubeconfig, context)
            explanations, problems = _of_files(inputs)
    if output == "json":
        show_json({"items": [as_json(explanation) for explanation in explanations]})
    else:
        for position, explanation in enumerate(explanations):
            if position:
                show()
            show_explanation(explanation)
    if problems or any(explanation.is_finding for explanation in explanations):
        sys.exit(FINDING)


def _pod_names(targets: tuple[str, ...]) -> list[str]:
    """Returns the names of the pods in a cluster; none if the targets are files."""
    names = []
    for target in targets:
        if (found := _LIVE.fullmatch(target)) and not Path(target).exists():
            names.append(found[1])
        elif target != "-" and not Path(target).suffix and not os.path.lexists(target):
            raise UnreadableError(
                f"there is no file {quoted(target)}; for a pod in a cluster, write pod/NAME"
            )
    if 0 < len(names) < len(targets):
        raise click.UsageError("give files or pod/NAME, not both")
    return names


def _of_files(inputs: Inputs) -> tuple[list[Explanation], list[str]]:
    """Returns the explanations, and the problems that were shown on stderr."""
    manifests, surroundings = inputs
    subjects = [manifest for manifest in manifests if makes_pods(manifest.object)]
    if not subjects:
        raise UnreadableError("nothing to explain: the files hold no pod and no workload with a pod template")
    rejected = [line for manifest in subjects for line in rejections(manifest)]
    for line in rejected:
        say(line, "red")
    explanations = [
        found for manifest in subjects for found in explain_manifest(surroundings, manifest.object)
    ]
    return explanations, [*surroundings.problems, *rejected]


def _of_cluster(
    names: list[str],
    policy_file: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> list[Explanation]:
    from webhook.operations.live_pods import explain_pods

    for name in names:
        if not is_dns_subdomain(name):
            raise click.UsageError(f"{quoted(name)} is not the name of a pod")
    given = read_policy(policy_file) if policy_file else None

    async def work(client: "Client") -> tuple[list[Explanation], list[str]]:
        return await explain_pods(client, names, namespace or client.namespace, given)

    explanations, notes = with_cluster(kubeconfig, context, work)
    for note in notes:
        say(f"Note: {note}", "yellow")
    return explanations
