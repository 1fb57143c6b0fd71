"""Why a pod may run where it may: rule by rule, then node by node."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace, Step
from webhook.placement.draft import Subject, changes
from webhook.placement.engine import place_pod
from webhook.policy.compiled import NAMESPACE_VARIABLE, Policy
from webhook.reports import drift
from webhook.reports.anti_affinity import meant_rule
from webhook.reports.preview import Surroundings, patched
from webhook.scheduling.fit import Obstacle, Placeable
from webhook.scheduling.names import HOSTNAME, Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import EMPTY
from webhook.scheduling.requirements import Requirement
from webhook.scheduling.text import quoted
from webhook.scheduling.workloads import future_pod

_PLACING_FIELDS = ("affinity", "nodeSelector", "tolerations")
_LOST_NODE = [
    {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoExecute"}
    for key in ("not-ready", "unreachable")
]
_DAEMONS_TOLERATE = ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")


class Reason(NamedTuple):
    text: str
    origin: str  # who asks for it; empty for a taint

    def __str__(self) -> str:
        return f"{self.text} ({self.origin})" if self.origin else self.text


class Nodes(NamedTuple):
    """Nodes that fit alike, or that the same things keep the pod off."""

    names: list[str]
    reasons: list[Reason]  # none if they fit
    weight: int  # of the preferred terms that they meet


class Explanation(NamedTuple):
    kind: str
    namespace: str
    name: str
    decision: Decision
    present: dict[str, Sequence[str]]  # by rule: what it asks for, where the pod has all of it already
    nodes: list[Nodes]  # those that fit come first
    unjudged: list[str]
    meant_rule: list[str]
    is_live: bool = False
    node: str | None = None  # that a live pod is bound to
    scheduler_says: str | None = None
    drift: Sequence[str] = ()  # what admission would do otherwise today, in words that can follow "would"

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.name}"

    @property
    def fitting(self) -> list[str]:
        return sorted(name for group in self.nodes if not group.reasons for name in group.names)

    @property
    def is_finding(self) -> bool:
        is_stranded = bool(self.nodes) and not self.fitting and not self.node
        return bool(self.decision.denial) or bool(self.drift) or is_stranded


def explain_manifest(surroundings: Surroundings, obj: Json) -> Explanation | None:
    """None for a kind that makes no pods."""
    preview = surroundings.preview(obj, explain=True)
    if preview is None:
        return None
    policy, kind, decision = surroundings.policy, preview.kind, preview.decision
    namespace = surroundings.labelled(preview.namespace)
    pod, admitted = (each if kind == "Pod" else future_pod(kind, each) for each in (obj, preview.admitted))
    tolerations = _LOST_NODE  # The API server adds these.
    if kind == "DaemonSet":
        # Its controller chooses nodes from the stored template, before any rule has seen a pod.
        admitted = future_pod(kind, patched(obj, place_daemon_set(policy, obj, namespace.name).patch))
        tolerations = _LOST_NODE + _tolerations_of_daemons(pod["spec"])
        if told := _template_changes(pod, admitted, namespace.name):
            why = "a DaemonSet chooses its nodes from its template, so that is patched"
            decision.steps.insert(0, Step("(template)", "applied", why, told))
    spec = admitted["spec"] | {"tolerations": [*(admitted["spec"].get("tolerations") or ()), *tolerations]}
    nodes = () if decision.denial else surroundings.nodes.values()
    return Explanation(
        kind,
        namespace.name,
        preview.name,
        decision,
        _present(policy, pod, namespace, decision),
        _grouped(Placeable(spec), nodes, _origins(policy, decision, namespace.name, pod)),
        _unjudged(spec),
        meant_rule(pod, namespace.name),
    )


def explain_live(
    policy: Policy, pod: Json, namespace: Namespace, nodes: Iterable[Node], template: Json | None
) -> Explanation:
    """The rules say what they would do with the pod today. The nodes are judged for the pod as it is."""
    submitted = drift.as_submitted(policy, pod, namespace, template)
    decision = place_pod(policy, submitted, namespace, explain=True)
    drifted = (
        None
        if policy.mode != "Enforce" or drift.is_as_admitted(policy, pod, namespace)
        else drift.drift_of(policy, pod, namespace, template)
    )
    placeable = Placeable(pod["spec"] | {"nodeName": submitted["spec"].get("nodeName")})
    # The guard's work leaves no annotation, so it is still in `submitted`.
    own = {"affinity": template.get("affinity") if template else drift.submitted_field(pod, "affinity")}
    origins = _origins(policy, decision, namespace.name, submitted | {"spec": submitted["spec"] | own})
    conditions = (pod.get("status") or EMPTY).get("conditions") or ()
    waiting = (each for each in conditions if (each["type"], each["status"]) == ("PodScheduled", "False"))
    return Explanation(
        "Pod",
        namespace.name,
        pod["metadata"]["name"],
        decision,
        _present(policy, submitted, namespace, decision),
        _grouped(placeable, nodes, origins),
        _unjudged(pod["spec"]),
        meant_rule(pod, namespace.name),
        True,
        pod["spec"].get("nodeName"),
        next(waiting, EMPTY).get("message"),
        (["be denied"] if drifted.denial else drifted.changes) if drifted else (),
    )


def _tolerations_of_daemons(spec: Json) -> list[Json]:
    keys = [*_DAEMONS_TOLERATE, *(["network-unavailable"] if spec.get("hostNetwork") else [])]
    return [
        {"key": f"node.kubernetes.io/{key}", "operator": "Exists", "effect": "NoSchedule"} for key in keys
    ]


def _template_changes(pod: Json, stored: Json, namespace: str) -> list[str]:
    if pod == stored:
        return []
    before, after = (Subject(each, namespace).begin() for each in (pod, stored))
    is_same = pod["spec"].get("affinity") == stored["spec"].get("affinity")
    return changes(before, after._replace(terms=before.terms) if is_same else after)


def _present(policy: Policy, pod: Json, namespace: Namespace, decision: Decision) -> dict[str, Sequence[str]]:
    """A rule that was obeyed before changes nothing now, so it is shown a pod without its work."""
    idle = {step.rule for step in decision.steps if step.outcome == "applied" and not step.changes}
    if not idle:
        return {}
    bare = pod | {"spec": pod["spec"] | dict.fromkeys(_PLACING_FIELDS)}
    steps = place_pod(policy, bare, namespace, explain=True).steps
    return {each.rule: each.changes for each in steps if each.rule in idle and not each.is_guard}


def _origins(policy: Policy, decision: Decision, namespace: str, pod: Json) -> dict[Requirement, str]:
    """Who asks for each requirement that is not the pod's own idea."""
    origins: dict[Requirement, str] = {}
    is_daemon = Subject(pod, namespace).is_daemon
    for rule in (rule for rule, outcome in decision.outcomes if outcome == "applied" and not is_daemon):
        terms = [term for clause in rule.clauses for term in clause.alternatives]
        if rule.route and rule.route is decision.route and not rule.route.is_overflow:
            terms.append(rule.route.node.here)
        for each in (each for term in terms for each in term.requirements):
            values = frozenset(namespace if value == NAMESPACE_VARIABLE else value for value in each.values)
            origins.setdefault(each._replace(values=values), f"rule {rule.name}")
    own = {each for term in Placeable(pod["spec"]).terms or () for each in term.requirements}
    for node in policy.virtual_nodes.values():
        for each in node.not_here.requirements.keys() - own:
            origins.setdefault(each, f"guard of {node.name}")
    return origins


def _grouped(pod: Placeable, nodes: Iterable[Node], origins: dict[Requirement, str]) -> list[Nodes]:
    groups: dict[tuple[tuple[Obstacle, ...], int], list[Node]] = {}
    for node in sorted(nodes, key=lambda each: each.name):
        obstacles = tuple(pod.obstacles(node))
        groups.setdefault((obstacles, 0 if obstacles else pod.weight(node)), []).append(node)
    found = [
        Nodes(
            [each.name for each in members],
            [_reason(each, members, origins) for each in obstacles],
            weight,
        )
        for (obstacles, weight), members in groups.items()
    ]
    # Nearest first: a node with one obstacle is the easiest to open.
    return sorted(found, key=lambda group: (len(group.reasons), -group.weight, -len(group.names)))


def _reason(obstacle: Obstacle, nodes: list[Node], origins: dict[Requirement, str]) -> Reason:
    text, wanted = obstacle.text, obstacle.wanted
    if len(wanted) == 1 and not wanted[0].is_field and wanted[0].key != HOSTNAME:
        values = {each.labels.get(wanted[0].key) for each in nodes}
        if len(values) == 1:
            value = values.pop()
            text += f", has {'no such label' if value is None else quoted(value)}"
    own = f"the pod's {obstacle.kind}"
    names = (origins.get(each, own) if obstacle.kind == "nodeAffinity" else own for each in wanted)
    return Reason(text, ", ".join(dict.fromkeys(names)))


def _unjudged(spec: Json) -> list[str]:
    """What else the scheduler will weigh for this pod."""
    affinity = spec.get("affinity") or EMPTY
    ports = (port for each in spec.get("containers") or () for port in each.get("ports") or ())
    uses = {
        "free capacity": True,
        "pod affinity": affinity.get("podAffinity"),
        "pod anti-affinity": affinity.get("podAntiAffinity"),
        "topology spread": spec.get("topologySpreadConstraints"),
        "volumes": any(
            each.keys() & {"persistentVolumeClaim", "ephemeral"} for each in spec.get("volumes") or ()
        ),
        "host ports": spec.get("hostNetwork") or any(port.get("hostPort") for port in ports),
        "resource claims": spec.get("resourceClaims"),
        "scheduling gates": spec.get("schedulingGates"),
        "the runtime class": spec.get("runtimeClassName"),
    }
    return [name for name, is_used in uses.items() if is_used]
