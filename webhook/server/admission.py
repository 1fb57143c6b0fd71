"""Which part of the engine answers which review."""

from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace, NamespaceUnknownError
from webhook.placement.engine import place_pod
from webhook.placement.guard import check_final_pod
from webhook.placement.workloads import warn_of_workload
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.runtime.live import LivePolicy
from webhook.runtime.namespaces import Namespaces
from webhook.runtime.teams import Teams
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, controller_of
from webhook.scheduling.workloads import TEMPLATE_PATHS, template_of
from webhook.server.policies import PolicyJudge
from webhook.server.review import Review


class NoPolicyError(Exception):
    def __str__(self) -> str:
        return "no policy is loaded yet"


class Admission:
    def __init__(
        self,
        live: LivePolicy,
        namespaces: Namespaces,
        team_policies: Teams | None = None,
        configmap: tuple[str, str] | None = None,  # the namespace and name of the one that is followed
    ) -> None:
        self._live, self._namespaces = live, namespaces
        self._policies = PolicyJudge(team_policies, configmap)

    async def decide(self, path: str, review: Review) -> Decision:
        if path == "validate" and review.kind == "ConfigMap":
            return await self._policies.configmap(review)
        policy = self._live.policy
        if policy is None:
            raise NoPolicyError
        if path == "validate" and review.kind == teams.KIND:
            return await self._policies.team_policy(review, policy)
        judge = _mutate if path == "mutate" else _validate
        try:
            return judge(policy, review, self._namespaces.get(review.namespace))
        except NamespaceUnknownError:
            return judge(policy, review, await self._namespaces.fetch(review.namespace))


def _mutate(policy: Policy, review: Review, namespace: Namespace) -> Decision:
    if review.kind == "Pod" and review.operation == "CREATE":
        return place_pod(policy, review.object, namespace)
    if review.kind == "DaemonSet":
        return place_daemon_set(policy, review.object, namespace.name, review.old)
    return Decision()


def _validate(policy: Policy, review: Review, namespace: Namespace) -> Decision:
    kind = review.kind
    if kind == "Pod":
        return check_final_pod(policy, review.object, namespace.name, review.old)
    if kind in TEMPLATE_PATHS and _is_news(kind, review.object, review.old):
        return warn_of_workload(policy, kind, review.object, namespace)
    return Decision()


def _is_news(kind: str, workload: Json, old: Json | None) -> bool:
    """Controllers scale workloads and make Jobs all day, and read no warnings."""
    if (controller_of(workload.get("metadata") or EMPTY) or EMPTY).get("kind") in TEMPLATE_PATHS:
        return False
    return old is None or template_of(kind, old) != template_of(kind, workload)
