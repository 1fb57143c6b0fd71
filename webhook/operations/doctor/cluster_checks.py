"""Runs the checks of the policy against the cluster. One whose input could not be read is left out."""

from datetime import datetime

from webhook.cluster.client import Client
from webhook.common.json import Json
from webhook.operations.commands import Commands
from webhook.operations.doctor import (
    bound_pods,
    inits,
    karpenter,
    node_health,
    policies,
    rollouts,
    routed_namespaces,
    rule_targets,
    survey,
    virtual_nodes,
)
from webhook.operations.doctor.diagnosis import Diagnosis
from webhook.operations.doctor.findings import Id
from webhook.operations.doctor.rules import rules_in_use
from webhook.operations.installation import Installation, list_all
from webhook.policy.compiled import Policy
from webhook.policy.load import default_policy
from webhook.scheduling.coverage import Coverage
from webhook.scheduling.nodes import Nodes


class ClusterChecks:
    def __init__(
        self,
        client: Client,
        commands: Commands,
        diagnosis: Diagnosis,
        now: datetime,
        installation: Installation | None,
    ) -> None:
        self._client, self._commands, self._now, self._installation = client, commands, now, installation
        self._check, self._found, self._notes = diagnosis.check, diagnosis.findings, diagnosis.notes

    async def run(self, policy: Policy | None, teams: policies.Teams | None) -> None:
        """`policy` and `teams` are None where they are not known."""
        nodes, pods = None, None
        with self._check("the nodes"):
            nodes = await survey.survey_nodes(self._client)
        if nodes:
            with self._check("the pods"):
                pods = await survey.survey_pods(self._client)
        if policy:
            await self._check_rules(policy, teams, nodes.by_name if nodes else None)
        if policy and nodes:
            await self._check_virtual_nodes(policy, nodes.by_name, pods)
            await self._check_namespaces(policy, teams or {}, nodes.by_name, pods)
            await self._check_inits(policy, nodes.by_name)
        if nodes:
            await self._check_node_health(policy or default_policy(), nodes, pods)

    async def _check_rules(self, policy: Policy, teams: policies.Teams | None, nodes: Nodes | None) -> None:
        def if_complete(*findings: Id) -> tuple[Id, ...]:
            """Without the teams' rules, what is found holds, but more may be there."""
            return () if teams is None else findings

        rules = rules_in_use(policy, teams or {})
        with self._check("Karpenter", *if_complete("exclude-hosts-under-karpenter", "rule-under-karpenter")):
            self._found += await karpenter.check_rules(self._client, rules)
        if nodes is not None:
            with self._check("the rules", *if_complete("exclusion-matches-nothing", "rule-matches-no-node")):
                self._found += rule_targets.check_exclusions(rules, nodes)
                self._found += rule_targets.check_requirements(policy, rules, nodes)
                self._notes += rule_targets.check_preferences(rules, nodes)

    async def _check_virtual_nodes(self, policy: Policy, nodes: Nodes, pods: survey.Pods | None) -> None:
        with self._check("the virtual nodes", *virtual_nodes.FINDINGS):
            self._found += virtual_nodes.check_nodes(policy, nodes, self._commands)
        if pods:
            with self._check("the pods on virtual nodes", "virtual-node-missing", *bound_pods.FINDINGS):
                self._found += virtual_nodes.check_absent(policy, nodes, pods.unscheduled)
                self._found += await bound_pods.check_pods(
                    self._client, policy, nodes, self._commands, self._now
                )

    async def _check_namespaces(
        self, policy: Policy, teams: policies.Teams, nodes: Nodes, pods: survey.Pods | None
    ) -> None:
        client, installation = self._client, self._installation
        namespaces = None
        with self._check("the namespaces"):
            namespaces = await list_all(client, "/api/v1/namespaces") if policy.rules else []
        if namespaces is None:
            return
        coverage = installation.coverage if installation else Coverage({})
        if installation:
            with self._check("the registration's namespaces", "rule-not-reached"):
                self._found += routed_namespaces.check_reach(policy, namespaces, coverage)
        covered = [namespace for namespace in namespaces if coverage.has_namespace(namespace)]
        targets = routed_namespaces.targets(policy, nodes, covered)
        with self._check("the LimitRanges", "limit-range"):
            self._found += await routed_namespaces.check_limit_ranges(client, targets)
        if pods:
            with self._check("the service links", "service-links"):
                self._found += await routed_namespaces.check_service_links(client, policy, targets, pods)
            with self._check("the overflow caps", "overflow-stalls-rollout"):
                self._found += await rollouts.check_caps(
                    client, installation, policy, teams, nodes, covered, self._commands, self._now
                )

    async def _check_inits(self, policy: Policy, nodes: Nodes) -> None:
        client, commands = self._client, self._commands
        real = [node for node in nodes.values() if not policy.is_virtual(node)]
        for init in policy.node_inits.values():
            with self._check(f'the init "{init.name}"', *inits.FINDINGS):
                self._found += await inits.check_init(client, init, real, commands, self._now)
        # A policy without inits has none of their findings.
        with self._check("the startup taints", "startup-taint-stays", *inits.FINDINGS):
            self._found += inits.check_startup_taints(policy, real, commands)

    async def _check_node_health(self, policy: Policy, nodes: survey.Nodes, pods: survey.Pods | None) -> None:
        real = [node for node in nodes.by_name.values() if not policy.is_virtual(node)]
        events: list[Json] = []
        with self._check("the nodes' Events", "node-flapping"):
            events = await list_all(
                self._client, "/api/v1/events", fieldSelector=node_health.NOT_READY_EVENTS
            )
        self._found += node_health.check_flapping(policy, real, events, self._commands, self._now)
        if pods:
            with self._check("the nodes' memory", "node-low-memory"):
                self._found += node_health.check_memory(real, nodes.memory, pods.system_memory)
