"""`usher explain`."""

import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from webhook.cli.cluster import cluster_options, with_cluster
from webhook.cli.explain_output import as_json, show_explanation
from webhook.cli.inputs import (
    output_option,
    policy_option,
    read_policy,
    read_policy_and_objects,
    valid_namespace,
)
from webhook.cli.terminal import FINDING, UnreadableError, say, show, show_json
from webhook.reports.explanation import Explanation, explain_manifest
from webhook.reports.preview import Surroundings
from webhook.scheduling.names import is_dns_subdomain
from webhook.scheduling.text import quoted

if TYPE_CHECKING:
    from webhook.cluster.client import Client

# A mistyped path such as pods/web.yaml must not lead to a cluster.
_LIVE = re.compile(r"(?:pods?|po)/([^/]*)(?<!\.yaml)(?<!\.yml)(?<!\.json)", re.IGNORECASE)


@click.command()
@click.argument(
    "targets", metavar="FILE...|pod/NAME", nargs=-1, required=True, type=click.Path(allow_dash=True)
)
@policy_option("embedded for files, installed for pod/NAME")
@click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    callback=valid_namespace,
    help="Of objects that name none.  [default: default for files, the context's for pod/NAME]",
)
@output_option("text", "json")
@cluster_options
def explain(
    targets: tuple[str, ...],
    policy_file: str | None,
    namespace: str | None,
    output: str,
    kubeconfig: str | None,
    context: str | None,
) -> None:
    """Say why a pod runs where it does: rule by rule, then node by node.

    Files need no cluster; Nodes, Namespaces and PlacementPolicies among them count. pod/NAME reads the
    pod, the nodes and the policy from the cluster.

    \b
      usher explain pod/web-7d4b9c-x2x5z -n shop
      usher explain -p policy.yaml deployment.yaml nodes.yaml
      kubectl get nodes -o yaml | usher explain -p policy.yaml deployment.yaml -
    """
    names = [found[1] for each in targets if (found := _LIVE.fullmatch(each)) and not Path(each).exists()]
    problems: list[str] = []
    if len(names) == len(targets):
        explanations = _of_cluster(names, policy_file, namespace, kubeconfig, context)
    elif names:
        raise click.UsageError("give files or pod/NAME, not both")
    elif kubeconfig or context:
        raise click.UsageError("--kubeconfig and --context are for pod/NAME; files are explained offline")
    elif wrong := [
        each for each in targets if each != "-" and not (Path(each).suffix or os.path.lexists(each))
    ]:
        raise UnreadableError(f"there is no file {quoted(wrong[0])}; for a pod in a cluster, write pod/NAME")
    else:
        policy, manifests = read_policy_and_objects(policy_file, targets)
        surroundings = Surroundings(policy, manifests, namespace or "default")
        for problem in (problems := surroundings.problems):
            say(problem, "red")
        explanations = [*filter(None, (explain_manifest(surroundings, each.object) for each in manifests))]
        if not explanations:
            raise UnreadableError("nothing to explain: the files hold no pod and no workload")
    if output == "json":
        show_json({"items": [as_json(each) for each in explanations]})
    else:
        for position, each in enumerate(explanations):
            if position:
                show()
            show_explanation(each)
    if problems or any(each.is_finding for each in explanations):
        sys.exit(FINDING)


def _of_cluster(
    names: list[str],
    policy_file: str | None,
    namespace: str | None,
    kubeconfig: str | None,
    context: str | None,
) -> list[Explanation]:
    from webhook.reports.live_pods import explain_pods  # It brings aiohttp, which files do not need.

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
