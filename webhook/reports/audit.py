"""The running pods and DaemonSets that a policy would place differently, by workload."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import orjson

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.placement.decision import Namespace
from webhook.policy.compiled import Policy
from webhook.policy.load import with_mode
from webhook.reports import drift
from webhook.reports.commands import Commands
from webhook.reports.coverage import Coverage
from webhook.reports.drift_daemonsets import daemon_set_drift
from webhook.reports.installation import Rules, is_forbidden, read_rules
from webhook.reports.templates import Templates
from webhook.scheduling import pods
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import Node
from webhook.scheduling.pods import EMPTY, labels_of
from webhook.scheduling.workloads import builtin_kind

OnProgress = Callable[[int, int | None], None]  # the pods read so far, and how many there are

_UNBIND = '{"spec":{"nodeName":null}}'


class Workload(NamedTuple):
    namespace: str
    kind: str
    name: str
    can_restart: bool = False


@dataclass(slots=True)
class Finding:
    id: str
    workload: Workload
    message: str
    rules: Sequence[str] = ()
    pods: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)  # those on a node that the policy rules out
    command: str | None = None


@dataclass
class Audit:
    policy: Policy
    notes: list[str]
    findings: list[Finding] = field(default_factory=list)
    pods: int = 0  # that were judged
    daemon_sets: int = 0


async def audit_cluster(
    client: Client,
    given: Policy | None,
    namespace: str | None,
    commands: Commands,
    on_progress: OnProgress | None,
) -> Audit:
    auditor = _Auditor(client, await read_rules(client, given, namespace), namespace, commands)
    await auditor.read_surroundings()
    await auditor.judge_pods(on_progress)
    await auditor.judge_daemon_sets()
    auditor.report.findings.sort(key=lambda each: (each.workload, each.id, each.message))
    return auditor.report


class _Auditor:
    def __init__(self, client: Client, rules: Rules, namespace: str | None, commands: Commands) -> None:
        self._client, self._rules, self._only, self._commands = client, rules, namespace, commands
        self._scope = f"/namespaces/{namespace}" if namespace else ""
        self._coverage = Coverage(rules.installation.pod_entry if rules.installation else EMPTY)
        self._namespaces: dict[str, Namespace | None] = {}  # None: the registration leaves it out
        self._nodes: dict[str, Node] = {}
        self._templates = Templates(client)
        self._groups: dict[tuple[str, Workload, str], Finding] = {}
        self._policy = with_mode(rules.policy, "Enforce")
        self.report = Audit(rules.policy, [*rules.notes])
        if rules.policy.mode != "Enforce":
            self.report.notes.append(
                f"the policy's mode is {rules.policy.mode}. Pods are judged as if it were Enforce, "
                "but none that is replaced now would be placed."
            )
        self.report.notes += [
            f"placementpolicy/{name} in {where} is left out: {problem.message.splitlines()[0]}"
            for where, team in rules.teams.items()
            for name, problem in team.problems.items()
        ]

    async def read_surroundings(self) -> None:
        if self._only:
            self._add_namespace(await self._client.get(f"/api/v1{self._scope}"))
            if self._namespaces[self._only] is None:
                self.report.notes.append(f"the registration leaves out the pods of {self._only}")
        else:
            try:
                async for page in self._client.pages("/api/v1/namespaces"):
                    for namespace in page["items"]:
                        self._add_namespace(namespace)
            except ApiError as error:
                if is_forbidden(error):
                    raise ClusterError(
                        f"cannot audit every namespace, so name one with -n: {error}"
                    ) from None
                raise
        try:
            async for page in self._client.pages("/api/v1/nodes"):
                self._nodes |= {node.name: node for node in map(Node.parse, page["items"])}
        except ApiError as error:
            self._go_without("the nodes", error)

    def _add_namespace(self, obj: Json) -> None:
        name, team = obj["metadata"]["name"], self._rules.teams.get(obj["metadata"]["name"])
        namespace = Namespace(name, pods.namespace_labels(obj), team.rules if team else ())
        self._namespaces[name] = namespace if self._coverage.has_namespace(obj) else None

    def _go_without(self, what: str, error: ApiError) -> None:
        if not is_forbidden(error):
            raise error
        self.report.notes.append(f"going on without {what}: {error}")

    async def judge_pods(self, on_progress: OnProgress | None) -> None:
        read = 0
        # With a field selector the API server would not say how many are left.
        async for page in self._client.pages(f"/api/v1{self._scope}/pods"):
            for pod in page["items"]:
                await self._judge(pod)
            read += len(page["items"])
            if on_progress:
                left = page["metadata"].get(
                    "remainingItemCount", None if page["metadata"].get("continue") else 0
                )
                on_progress(read, None if left is None else read + left)
            page.clear()  # or it would stay in memory beside the next
        for finding in self._groups.values() if self.report.policy.mode == "Enforce" else ():
            finding.command = _mending(finding, self._commands)
        self.report.findings += self._groups.values()

    async def _judge(self, pod: Json) -> None:
        metadata, policy = pod["metadata"], self._policy
        namespace = self._namespaces.get(metadata["namespace"])
        is_over = metadata.get("deletionTimestamp") or pod["status"].get("phase") in ("Succeeded", "Failed")
        if not namespace or is_over or pods.is_mirror(metadata) or not self._coverage.has_object(pod):
            return
        self.report.pods += 1
        if drift.is_as_admitted(policy, pod, namespace):
            return
        found = drift.drift_of(policy, pod, namespace, await self._templates.of(pod))
        if found is None:
            return
        if found.denial:
            kind, message = "denied", f"would be denied: {found.denial}"
        else:
            kind = "outdated" if drift.rules_of(pod) else "unplaced"
            message = f"would {', '.join(found.changes)}"
        key = (kind, _workload(pod), message)
        finding = self._groups.setdefault(key, Finding(*key, found.rules))
        finding.pods.append(metadata["name"])
        node = self._nodes.get(pod["spec"].get("nodeName"))
        if node and found.terms and not any(term.admits(node.name, node.labels) for term in found.terms):
            finding.misplaced.append(metadata["name"])

    async def judge_daemon_sets(self) -> None:
        """In every namespace: their entry in the registration leaves none out."""
        policy = self._policy
        nodes = [node for node in self._nodes.values() if policy.is_virtual(node)]
        try:
            async for page in self._client.pages(f"/apis/apps/v1{self._scope}/daemonsets"):
                for daemon_set in page["items"]:
                    self.report.daemon_sets += 1
                    if found := daemon_set_drift(policy, daemon_set, nodes):
                        self._add_daemon_set(daemon_set["metadata"], *found)
        except ApiError as error:
            self._go_without("the DaemonSets", error)

    def _add_daemon_set(
        self, metadata: Json, is_on_virtual_node: bool, message: str, patch: list[Json]
    ) -> None:
        workload = Workload(metadata["namespace"], "DaemonSet", metadata["name"])
        finding = Finding("on-virtual-node" if is_on_virtual_node else "unpatched", workload, message)
        if patch:
            words = ("patch", f"daemonset/{workload.name}", "--type=json", "-p", orjson.dumps(patch).decode())
            finding.command = self._commands.kubectl(workload.namespace, *words)
        self.report.findings.append(finding)


def _workload(pod: Json) -> Workload:
    metadata = pod["metadata"]
    namespace, owner = metadata["namespace"], pods.controller_of(metadata)
    if owner is None:
        return Workload(namespace, "Pod", metadata["name"])
    kind, name = builtin_kind(owner), owner["name"]
    suffix = f"-{labels_of(pod).get('pod-template-hash')}"
    if kind == "ReplicaSet" and name.endswith(suffix):
        return Workload(namespace, "Deployment", name.removesuffix(suffix), can_restart=True)
    return Workload(namespace, owner["kind"], name, can_restart=kind in ("StatefulSet", "DaemonSet"))


def _mending(finding: Finding, commands: Commands) -> str | None:
    namespace, kind, name, can_restart = finding.workload
    if finding.id == "denied":  # Replacing these pods would lose them.
        return None
    if can_restart:
        return commands.kubectl(namespace, "rollout", "restart", f"{kind.lower()}/{name}")
    if (kind, [name]) != ("Pod", finding.pods):
        return commands.kubectl(namespace, "delete", "pod", *finding.pods)
    if finding.id == "outdated":  # A copy would keep what the old rules added.
        return None
    steps = (
        ("get", f"pod/{name}", "-o", "json"),
        ("patch", "--local", "-f", "-", "--type=merge", "-p", _UNBIND, "-o", "json"),
        ("replace", "--force", "-f", "-"),
    )
    return " | ".join(commands.kubectl(namespace, *step) for step in steps)
