"""Which part of the engine answers which review."""

import contextlib

from webhook.cluster.errors import ClusterError
from webhook.common.json import EMPTY, Json
from webhook.common.names import TEAM_POLICY_KIND
from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace
from webhook.placement.engine import place_pod
from webhook.placement.errors import NamespaceUnknownError
from webhook.placement.final import check_final_pod
from webhook.placement.workloads import warn_of_workload
from webhook.policy.compiled import Policy
from webhook.runtime.live import LivePolicy
from webhook.runtime.namespaces import Namespaces
from webhook.runtime.nodes import NodeLookup
from webhook.runtime.teams import Teams
from webhook.scheduling.nodes import NO_NODES, Node, Nodes
from webhook.scheduling.pods import controller_of, labels_of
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
        nodes: NodeLookup | None = None,
    ) -> None:
        self._live, self._namespaces, self._nodes = live, namespaces, nodes or NodeLookup(None)
        self._policies = PolicyJudge(team_policies, configmap)
        self._own_namespace = configmap[0] if configmap and configmap[1] else None

    async def decide(self, path: str, review: Review) -> Decision:
        if review.namespace == self._own_namespace and _is_ushers_pod(review):
            return Decision()
        if path == "validate" and review.kind == "ConfigMap":
            return await self._policies.configmap(review)
        policy = self._live.policy
        if policy is None:
            raise NoPolicyError
        if path == "validate" and review.kind == TEAM_POLICY_KIND:
            return await self._policies.team_policy(review, policy)
        judge = _mutate if path == "mutate" else _validate
        namespace = self._namespaces.get(review.namespace)
        try:
            decision = judge(policy, review, namespace, NO_NODES)
        except NamespaceUnknownError:
            namespace = await self._namespaces.fetch(review.namespace)
            decision = judge(policy, review, namespace, NO_NODES)
        if decision.lacks_namespace_labels:
            with contextlib.suppress(ClusterError):  # Only Audit mode needs them, and that fails no pod.
                namespace = await self._namespaces.fetch(review.namespace)
                decision = judge(policy, review, namespace, NO_NODES)
        # What one node shows can lead a later rule to another.
        nodes: dict[str, Node] = {}
        asked: set[str] = set()
        while decision.unknown_nodes and (wanted := decision.unknown_nodes - asked):
            asked |= wanted
            if not (found := await self._nodes.fetch(sorted(wanted))):
                break
            nodes |= found
            decision = judge(policy, review, namespace, nodes)
        return decision


def _is_ushers_pod(review: Review) -> bool:
    """No policy may hold these up. Before 1.21 the registration cannot leave out their namespace."""
    return review.kind == "Pod" and labels_of(review.object).get("app.kubernetes.io/name") == "pod-usher"


def _mutate(policy: Policy, review: Review, namespace: Namespace, nodes: Nodes) -> Decision:
    if review.kind == "Pod" and review.operation == "CREATE":
        return place_pod(policy, review.object, namespace, nodes=nodes, user=review.user)
    if review.kind == "DaemonSet":
        return place_daemon_set(policy, review.object, namespace, review.old, nodes)
    return Decision()


def _validate(policy: Policy, review: Review, namespace: Namespace, nodes: Nodes) -> Decision:
    kind, obj = review.kind, review.object
    if kind == "Pod":
        return check_final_pod(policy, obj, namespace, review.old, nodes, review.user)
    if kind in TEMPLATE_PATHS and _is_news(kind, obj, review.old):
        return warn_of_workload(policy, kind, obj, namespace, nodes)
    return Decision()


def _is_news(kind: str, workload: Json, old: Json | None) -> bool:
    """Controllers scale workloads and make Jobs all day, and read no warnings."""
    if (controller_of(workload.get("metadata") or EMPTY) or EMPTY).get("kind") in TEMPLATE_PATHS:
        return False
    return old is None or template_of(kind, old) != template_of(kind, workload)
