"""Reads what it takes to explain pods that are in a cluster."""

from collections.abc import Sequence

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.placement.decision import Namespace, NamespaceUnknownError
from webhook.policy.compiled import Policy
from webhook.policy.load import with_mode
from webhook.reports.explanation import Explanation, explain_live
from webhook.reports.installation import Installation, is_forbidden, read_rules
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, namespace_labels
from webhook.scheduling.requirements import Labels, Requirement, first_unmet


async def explain_pods(
    client: Client, names: Sequence[str], namespace: str, given: Policy | None
) -> tuple[list[Explanation], list[str]]:
    """The explanations, and notes for the user. A team member may read neither nodes nor namespaces."""
    pods = [await client.get(f"/api/v1/namespaces/{namespace}/pods/{name}") for name in names]
    rules = await read_rules(client, given, namespace)
    notes, labels, nodes = list(rules.notes), None, []
    try:
        labels = namespace_labels(await client.get(f"/api/v1/namespaces/{namespace}"))
    except ApiError as error:
        if not is_forbidden(error):
            raise
    try:
        async for page in client.pages("/api/v1/nodes"):
            nodes += [{"metadata": each["metadata"], "spec": each.get("spec")} for each in page["items"]]
    except ApiError as error:
        if not is_forbidden(error):
            raise
        notes.append(f"nodes are not judged: {error}")
    team = rules.teams.get(namespace)
    for name, problem in team.problems.items() if team else ():
        notes += [f"placementpolicy/{name} is left out: {line}" for line in problem.message.splitlines()]
    explanations = []
    for pod in pods:
        policy = rules.policy
        if not _is_sent_to(rules.installation, pod, labels):
            notes.append(
                f"the webhook's registration leaves out pod/{pod['metadata']['name']}: no rule applies"
            )
            policy = with_mode(policy, "Disabled")
        try:
            where = Namespace(namespace, labels, team.rules if team else ())
            explanations.append(explain_live(policy, pod, where, nodes))
        except NamespaceUnknownError:
            raise ClusterError(
                f"a rule needs the labels of the namespace {namespace}, which you may not get"
            ) from None
    return explanations, notes


def _is_sent_to(installation: Installation | None, pod: Json, of_namespace: Labels | None) -> bool:
    entry = installation.pod_entry if installation else EMPTY
    if of_namespace is not None and not _selects(entry.get("namespaceSelector") or EMPTY, of_namespace):
        return False
    return _selects(entry.get("objectSelector") or EMPTY, pod["metadata"].get("labels") or EMPTY)


def _selects(selector: Json, labels: Labels) -> bool:
    wanted = [Requirement.equal(*each) for each in (selector.get("matchLabels") or EMPTY).items()]
    return not first_unmet([*wanted, *map(Requirement.parse, selector.get("matchExpressions") or ())], labels)
