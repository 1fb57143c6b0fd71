"""Whether a pod may run on a node, by its selectors, required terms and tolerations."""

from typing import Literal, NamedTuple

from webhook.scheduling import pods
from webhook.scheduling.names import PREFERRED, Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.requirements import Labels, Requirement
from webhook.scheduling.terms import Term
from webhook.scheduling.tolerations import describe, untolerated

_CORDON = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}


class Obstacle(NamedTuple):
    kind: Literal["nodeName", "nodeSelector", "nodeAffinity", "taint", "cordon"]
    text: str
    wanted: tuple[Requirement, ...] = ()  # the node fails them all; with several, one from each term


class Placeable:
    """A pod's scheduling fields, parsed once for all nodes."""

    def __init__(self, spec: Json) -> None:
        self.node_name: str = spec.get("nodeName") or ""
        self.selector = pods.selector_term(spec)
        self.terms = pods.required_terms(spec)
        self._tolerations = spec.get("tolerations") or ()
        self._preferred = [
            (each.get("weight") or 0, Term.parse(each.get("preference") or pods.EMPTY))
            for each in pods.node_affinity(spec).get(PREFERRED) or ()
        ]

    def obstacles(self, node: Node) -> list[Obstacle]:
        name, labels = node.name, node.labels
        if self.node_name and name != self.node_name:
            return [Obstacle("nodeName", f"the pod's nodeName is {self.node_name}")]
        unmet = self.selector.unmet(name, labels) if self.selector else ()
        found = [Obstacle("nodeSelector", f"needs {each}", (each,)) for each in unmet]
        return found + self._of_terms(name, labels) + self._of_taints(node)

    def weight(self, node: Node) -> int:
        name, labels = node.name, node.labels
        return sum(weight for weight, term in self._preferred if term.admits(name, labels))

    def _of_terms(self, name: str, labels: Labels) -> list[Obstacle]:
        if self.terms is None:
            return []
        by_term = [term.unmet(name, labels) for term in self.terms if term.possible]
        if not by_term:
            return [Obstacle("nodeAffinity", "no node can meet the pod's nodeAffinity")]
        if not all(by_term):
            return []
        if common := [each for each in by_term[0] if all(each in unmet for unmet in by_term)]:
            return [Obstacle("nodeAffinity", f"needs {each}", (each,)) for each in common]
        wanted = tuple(dict.fromkeys(unmet[0] for unmet in by_term))
        text = " or ".join([*map(str, wanted[:3]), *(["..."] if wanted[3:] else [])])
        return [Obstacle("nodeAffinity", f"needs {text}", wanted)]

    def _of_taints(self, node: Node) -> list[Obstacle]:
        taints = [*node.taints, _CORDON] if node.is_cordoned else node.taints
        if self.node_name:  # No scheduler sees the pod, and the kubelet minds only these.
            taints = [each for each in taints if each.get("effect") == "NoExecute"]
        found = (
            Obstacle("cordon", "is cordoned")
            if each.get("key") == _CORDON["key"]
            else Obstacle("taint", f"has the taint {describe(each)}")
            for each in untolerated(self._tolerations, taints)
        )
        return list(dict.fromkeys(found))
