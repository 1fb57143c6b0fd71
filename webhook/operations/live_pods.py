"""Reads what it takes to explain pods that are in a cluster."""

from collections.abc import Sequence

from webhook.cluster.client import Client
from webhook.documents.manifests import Manifest
from webhook.offline.explanation import Explanation, explain_live
from webhook.operations.live_surroundings import read_surroundings
from webhook.operations.templates import Templates
from webhook.policy.compiled import Policy


async def explain_pods(
    client: Client, names: Sequence[str], namespace: str, given: Policy | None
) -> tuple[list[Explanation], list[str]]:
    """Returns the explanations, and notes for the user. Raises NamespaceUnknownError."""
    pods = [await client.get(f"/api/v1/namespaces/{namespace}/pods/{name}") for name in names]
    manifests = [Manifest(pod, "", None, pod) for pod in pods]
    surroundings, found_notes = await read_surroundings(client, given, manifests, namespace, are_stored=True)
    notes = [*found_notes, *surroundings.problems]
    explanations, templates = [], Templates(client)
    for name, pod in zip(names, pods, strict=True):
        is_covered = surroundings.is_covered(surroundings.cluster.pod_coverage, namespace, pod)
        if not is_covered:
            notes.append(f"the webhook's registration leaves out pod/{name}: no rule applies")
        explanations.append(explain_live(surroundings, pod, await templates.of(pod), is_covered))
    return explanations, notes
