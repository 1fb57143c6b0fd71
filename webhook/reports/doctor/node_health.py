"""Nodes that wait at a gate, that flap, or that are too small."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime

from webhook.cluster.client import Client
from webhook.nodes.change import startup_taint_on
from webhook.nodes.daemons import DaemonSet, InitPod
from webhook.nodes.gates import STUCK_MINUTES
from webhook.nodes.records import init_record
from webhook.nodes.unstable import stability_of
from webhook.policy.compiled import NodeInit, Policy
from webhook.reports.commands import Commands
from webhook.reports.doctor.findings import Finding, some
from webhook.scheduling.names import INIT_DONE, INIT_LABEL_PREFIX, UNSTABLE_LABEL, Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import EMPTY

NOT_READY_EVENTS = "involvedObject.kind=Node,reason=NodeNotReady"

_MIB = 2**20
_LEAST_SPARE = 512 * _MIB  # System pods use far more than they request.


async def check_gates(
    client: Client, init: NodeInit, nodes: Sequence[Node], commands: Commands, now: datetime
) -> list[Finding]:
    """`nodes` are the real ones."""
    where = f"{init.namespace}/{init.daemon_set}"
    raw = await client.find(f"/apis/apps/v1/namespaces/{init.namespace}/daemonsets/{init.daemon_set}")
    if raw is None:
        message = f'the DaemonSet {where} does not exist, so the gate of the init "{init.name}" stays shut'
        remedy = f"Create it, or correct nodeInit.{init.name}.daemonSet."
        return [Finding("init-daemonset-missing", message, remedy, objects=[where])]
    daemon_set = DaemonSet.parse(raw)
    stuck = [node for node in nodes if _is_stuck(node, init, daemon_set, now)]
    if not stuck:
        return []
    path = f"/api/v1/namespaces/{init.namespace}/pods"
    pods = {
        pod.node: pod
        async for page in client.pages(path, {"labelSelector": daemon_set.selector})
        for pod in filter(None, map(daemon_set.own_pod, page["items"]))
    }
    by_cause: dict[tuple[str, str], list[str]] = {}
    for node in stuck:
        by_cause.setdefault(_cause(node, daemon_set, pods.get(node.name)), []).append(node.name)
    found = []
    for (cause, remedy), names in by_cause.items():
        message = f'{some(names)} waited over {STUCK_MINUTES} minutes for the init "{init.name}": {cause}'
        pod = pods.get(names[0])
        words = ("logs", f"pod/{pod.name}") if pod else ("describe", f"daemonset/{init.daemon_set}")
        found.append(Finding("gate-stuck", message, remedy, commands.kubectl(init.namespace, *words), names))
    return found


def _is_stuck(node: Node, init: NodeInit, daemon_set: DaemonSet, now: datetime) -> bool:
    if node.labels.get(INIT_LABEL_PREFIX + init.name) == INIT_DONE or node.ready_since is None:
        return False
    since: float | None = init_record(node, init.name).waiting
    # No controller has seen it.
    if (
        since is None
        and node.ready_since
        and (startup_taint_on(node, init.startup_taint) or daemon_set.selects(node))
    ):
        since = datetime.fromisoformat(node.ready_since).timestamp()
    return since is not None and now.timestamp() - since > STUCK_MINUTES * 60


def _cause(node: Node, daemon_set: DaemonSet, pod: InitPod | None) -> tuple[str, str]:
    if pod is None and not daemon_set.selects(node):
        remedy = "Make it select the node and tolerate its taints, or take the startup taint off the pool."
        return "its DaemonSet leaves the node out", remedy
    if pod is None:
        return "its DaemonSet has no pod there", "See the DaemonSet's events, and its Pending pods."
    if pod.ready:
        remedy = "See that the controller runs. If the node has rebooted, delete the pod."
        return "its pod is Ready, but the gate has not been opened", remedy
    return f"its pod {f'fails ({pod.failure})' if pod.failure else 'is not Ready'}", "Read the pod's log."


def check_flapping(
    policy: Policy, nodes: Sequence[Node], events: Sequence[Json], commands: Commands, now: datetime
) -> list[Finding]:
    """By Usher's marks and, as most policies ask for none, by Kubernetes' Events."""
    flaps: Counter[tuple[str, str]] = Counter()  # The kubelet and the node controller may both tell of one.
    for event in events:
        source = (event.get("source") or EMPTY).get("component", "")
        flaps[event["involvedObject"].get("name", ""), source] += _recent(
            event, policy.unstable_nodes.within, now
        )
    often = {name for (name, _), count in flaps.items() if count >= policy.unstable_nodes.flaps}
    names = [
        node.name
        for node in nodes
        if node.name in often or UNSTABLE_LABEL in node.labels or stability_of(node).unstable
    ]
    if not names:
        return []
    remedy = "Look for memory pressure, and use larger machines."
    if not any(rule.avoids_unstable_nodes for rule in policy.rules):
        remedy += " A rule with avoidUnstableNodes keeps new pods off."
    describe = commands.kubectl(None, "describe", f"node/{names[0]}")
    return [
        Finding("node-flapping", f"these nodes keep going NotReady: {some(names)}", remedy, describe, names)
    ]


def _recent(event: Json, within: float, now: datetime) -> int:
    """An Event counts its repeats. They are taken as evenly spread between the first and the last."""
    last = event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]
    newest, oldest = (
        (now - datetime.fromisoformat(each)).total_seconds()
        for each in (last, event.get("firstTimestamp") or last)
    )
    count: int = event.get("count") or 1
    if newest > within:
        return 0
    return count if oldest <= within else 1 + int((count - 1) * (within - newest) / (oldest - newest))


def check_memory(
    nodes: Sequence[Node], allocatable: Mapping[str, float], system: Mapping[str, float]
) -> Iterator[Finding]:
    spare = {
        node.name: allocatable[node.name] - system.get(node.name, 0)
        for node in nodes
        if allocatable[node.name]
    }
    if names := sorted((name for name in spare if spare[name] < _LEAST_SPARE), key=spare.__getitem__):
        worst = names[0]
        message = (
            f"less than {_LEAST_SPARE // _MIB} MiB is left beside the system pods on {some(names)}: on "
            f"{worst} they request {system.get(worst, 0) / _MIB:.0f} of {allocatable[worst] / _MIB:.0f} MiB"
        )
        remedy = "Such nodes go NotReady under load. Use machines with more memory, or fewer add-ons."
        yield Finding("node-low-memory", message, remedy, objects=names)
