"""What `explain` and `mutate` judge: manifests, and their surroundings from files or from a cluster."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import click

from webhook.cli.cluster import cluster_options, with_cluster
from webhook.cli.inputs import F, read_policy_and_objects, valid_namespace
from webhook.cli.terminal import UnreadableError, say
from webhook.documents.custom_workloads import why_not_judged
from webhook.documents.manifests import Manifest
from webhook.offline.preview import makes_pods, name_of, title_of
from webhook.offline.surroundings import ASSUMED_EXEMPT, LEFT_OUT_BY_CHART, Surroundings, has_reservations
from webhook.placement.errors import NamespaceUnknownError

if TYPE_CHECKING:
    from webhook.cluster.client import Client

_EMBEDDED = "using the embedded policy; pass yours with -p, or use the installed one with --cluster"
_KUBE_SYSTEM = "the chart leaves out the pods of kube-system; --cluster judges by the real registration"

_namespace_option = click.option(
    "-n",
    "--namespace",
    metavar="NAME",
    callback=valid_namespace,
    help="The namespace of objects that name none.  [default: default, or the context's with a cluster]",
)
_cluster_option = click.option(
    "--cluster",
    is_flag=True,
    help="Use the cluster's policy, team rules, nodes and namespaces. --kubeconfig and --context imply it.",
)


def surroundings_options(command: F) -> F:
    """Adds the options that arrive as `namespace`, `cluster`, `kubeconfig` and `context`."""
    return _namespace_option(_cluster_option(cluster_options(command)))


class Inputs(NamedTuple):
    manifests: list[Manifest]
    surroundings: Surroundings


def read_inputs(
    files: Sequence[str],
    policy_file: str | None,
    namespace: str | None,
    cluster: bool,
    kubeconfig: str | None,
    context: str | None,
) -> Inputs:
    """Reads the files, and the cluster if asked. Says on stderr what it assumes and what it cannot judge."""
    policy, manifests = read_policy_and_objects(policy_file, files)
    if cluster or kubeconfig or context:
        # Imported here, as it brings aiohttp, which files alone do not need.
        from webhook.operations.live_surroundings import LiveSurroundings, read_surroundings

        async def read(client: "Client") -> LiveSurroundings:
            given = policy if policy_file else None
            return await read_surroundings(client, given, manifests, namespace or client.namespace)

        surroundings, notes = with_cluster(kubeconfig, context, read)
    else:
        surroundings = Surroundings(policy, manifests, namespace or "default")
        notes = _offline_notes(surroundings, manifests, is_embedded=not policy_file)
    for note in notes:
        say(f"Note: {note}", "yellow")
    for problem in surroundings.problems:
        say(problem, "red")
    for manifest in manifests:
        obj = manifest.object
        for why in why_not_judged(obj):
            say(f"Not judged: {title_of(obj['kind'], name_of(obj))}: {why}", "yellow")
    return Inputs(manifests, surroundings)


def _offline_notes(surroundings: Surroundings, manifests: list[Manifest], is_embedded: bool) -> list[str]:
    notes = [_EMBEDDED] if is_embedded else []
    objects = (manifest.object for manifest in manifests)
    if any(surroundings.namespace_of(obj) == LEFT_OUT_BY_CHART and makes_pods(obj) for obj in objects):
        notes.append(_KUBE_SYSTEM)
        if has_reservations(surroundings.policy):
            notes.append(ASSUMED_EXEMPT)
    return notes


@contextlib.contextmanager
def needing_namespace_labels() -> Iterator[None]:
    """Ends the command if a rule needs labels that the cluster does not let the user read."""
    try:
        yield
    except NamespaceUnknownError as error:
        raise UnreadableError(
            f"a rule needs the labels of the namespace {error}, which you may not get"
        ) from None
