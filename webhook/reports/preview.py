"""What admission would make of manifests, without a cluster."""

from collections.abc import Iterable
from typing import NamedTuple

import jsonpatch
import orjson

from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace, NamespaceUnknownError
from webhook.placement.engine import place_pod
from webhook.placement.workloads import preview_workload
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.reports.manifests import Manifest, is_team_policy
from webhook.scheduling.names import (
    EXCLUDED_LABEL_PREFIX,
    HOSTNAME,
    INIT_DONE,
    INIT_LABEL_PREFIX,
    NAMESPACE_NAME,
    Json,
)
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import EMPTY, display_name, namespace_labels
from webhook.scheduling.requirements import Labels
from webhook.scheduling.workloads import TEMPLATE_PATHS, builtin_kind


class Preview(NamedTuple):
    kind: str
    namespace: str
    name: str
    decision: Decision  # for a workload, that on its pods, with a patch that applies to the workload
    admitted: Json  # the object after the patch

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.name}"


class Surroundings:
    """The Namespaces, Nodes and PlacementPolicies among some manifests."""

    def __init__(
        self, policy: Policy, manifests: Iterable[Manifest], default_namespace: str = "default"
    ) -> None:
        self.policy = policy
        self.nodes: dict[str, Node] = {}
        self.labels: dict[str, Labels] = {}
        self._default_namespace = default_namespace
        by_namespace: dict[str, dict[str, teams.TeamPolicy]] = {}
        for manifest in manifests:
            obj = manifest.object
            if builtin_kind(obj) == "Node":
                self.nodes[obj["metadata"]["name"]] = _as_in_a_cluster(Node.parse(obj), policy)
            elif builtin_kind(obj) == "Namespace":
                self.labels[obj["metadata"]["name"]] = namespace_labels(obj)
            elif is_team_policy(obj):
                team_policy = teams.compile_team_policy(manifest.written, policy, manifest.source)
                by_namespace.setdefault(self.namespace_of(obj), {})[team_policy.name] = team_policy
        self.teams = {namespace: teams.combine(each.values()) for namespace, each in by_namespace.items()}

    @property
    def problems(self) -> list[str]:
        """A line for each mistake of a PlacementPolicy that is left out."""
        return [
            f"placementpolicy/{name} in {namespace} is left out: {line}"
            for namespace, team in self.teams.items()
            for name, problem in team.problems.items()
            for line in problem.message.splitlines()
        ]

    def namespace_of(self, obj: Json) -> str:
        return str((obj.get("metadata") or EMPTY).get("namespace") or self._default_namespace)

    def namespace(self, name: str) -> Namespace:
        return Namespace(name, self.labels.get(name), self.teams[name].rules if name in self.teams else ())

    def labelled(self, name: str) -> Namespace:
        """As `namespace`, assuming no labels where they are not known."""
        return self.namespace(name)._replace(labels=self.labels.get(name, {NAMESPACE_NAME: name}))

    def preview(self, obj: Json, explain: bool = False) -> Preview | None:
        """None for a kind that makes no pods."""
        kind = builtin_kind(obj) or ""
        if kind != "Pod" and kind not in TEMPLATE_PATHS:
            return None
        namespace = self.namespace(self.namespace_of(obj))
        try:
            decision = self._decide(kind, obj, namespace, explain)
        except NamespaceUnknownError:
            decision = self._decide(kind, obj, self.labelled(namespace.name), explain)
            decision.warn("policy", f'namespace "{namespace.name}" is not among the files: no labels assumed')
        name = display_name(obj.get("metadata") or EMPTY)
        return Preview(kind, namespace.name, name, decision, patched(obj, decision.patch))

    def _decide(self, kind: str, obj: Json, namespace: Namespace, explain: bool) -> Decision:
        if kind == "Pod":
            return place_pod(self.policy, obj, namespace, explain)
        own = place_daemon_set(self.policy, obj, namespace.name) if kind == "DaemonSet" else Decision()
        decision = preview_workload(self.policy, kind, patched(obj, own.patch), namespace, explain)
        decision.patch[:0] = own.patch
        decision.warnings[:0] = own.warnings
        return decision


def _as_in_a_cluster(node: Node, policy: Policy) -> Node:
    """With the labels that the kubelet and the controller would give it, whatever its state."""
    name = node.name
    labels = {HOSTNAME: name.lower(), **node.labels}
    for rule in policy.rules:
        if rule.exclude_nodes and rule.exclude_nodes.match(name):
            labels[EXCLUDED_LABEL_PREFIX + rule.name] = "true"
        elif rule.exclude_nodes:  # It may come from a cluster that has an older policy.
            labels.pop(EXCLUDED_LABEL_PREFIX + rule.name, None)
    if policy.is_virtual(node):
        labels |= {INIT_LABEL_PREFIX + init: INIT_DONE for init in policy.node_inits}
    return node._replace(labels=labels)


def patched(obj: Json, patch: list[Json]) -> Json:
    if not patch:
        return obj
    # Through JSON, as it goes to the API server; the result then shares nothing with the policy.
    result: Json = jsonpatch.apply_patch(obj, orjson.loads(orjson.dumps(patch)))
    return result
