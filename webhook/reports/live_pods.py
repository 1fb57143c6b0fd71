"""Reads what it takes to explain pods that are in a cluster."""

from collections.abc import Sequence

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.placement.decision import Namespace, NamespaceUnknownError
from webhook.policy.compiled import Policy
from webhook.policy.load import with_mode
from webhook.reports.coverage import Coverage
from webhook.reports.explanation import Explanation, explain_live
from webhook.reports.installation import is_forbidden, read_rules
from webhook.reports.templates import Templates
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import EMPTY, namespace_labels


async def explain_pods(
    client: Client, names: Sequence[str], namespace: str, given: Policy | None
) -> tuple[list[Explanation], list[str]]:
    """The explanations, and notes for the user. A team member may read neither nodes nor namespaces."""
    pods = [await client.get(f"/api/v1/namespaces/{namespace}/pods/{name}") for name in names]
    rules = await read_rules(client, given, namespace)
    notes, labels = list(rules.notes), None
    nodes: list[Node] = []
    coverage, covers_namespace = Coverage(rules.installation.pod_entry if rules.installation else EMPTY), True
    try:
        stored = await client.get(f"/api/v1/namespaces/{namespace}")
        labels, covers_namespace = namespace_labels(stored), coverage.has_namespace(stored)
    except ApiError as error:
        if not is_forbidden(error):
            raise
    try:
        async for page in client.pages("/api/v1/nodes"):
            nodes += map(Node.parse, page["items"])
    except ApiError as error:
        if not is_forbidden(error):
            raise
        notes.append(f"nodes are not judged: {error}")
    team = rules.teams.get(namespace)
    for name, problem in team.problems.items() if team else ():
        notes += [f"placementpolicy/{name} is left out: {line}" for line in problem.message.splitlines()]
    explanations, templates = [], Templates(client)
    for pod in pods:
        policy = rules.policy
        if not (covers_namespace and coverage.has_object(pod)):
            notes.append(
                f"the webhook's registration leaves out pod/{pod['metadata']['name']}: no rule applies"
            )
            policy = with_mode(policy, "Disabled")
        try:
            where = Namespace(namespace, labels, team.rules if team else ())
            explanations.append(explain_live(policy, pod, where, nodes, await templates.of(pod)))
        except NamespaceUnknownError:
            raise ClusterError(
                f"a rule needs the labels of the namespace {namespace}, which you may not get"
            ) from None
    return explanations, notes
