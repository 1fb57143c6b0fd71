"""Runs the checks in order. One that cannot run is named, and the rest go on."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.policy.compiled import Policy
from webhook.policy.load import default_policy
from webhook.reports.commands import Commands
from webhook.reports.doctor import (
    certificates,
    dry_run,
    exclusions,
    node_health,
    policies,
    registration,
    survey,
    virtual_nodes,
)
from webhook.reports.doctor.findings import CannotCheckError, Finding
from webhook.reports.installation import (
    Installation,
    find_deployment,
    find_registrations,
    list_all,
    located,
    served_policy,
    team_rules,
)
from webhook.scheduling.coverage import Coverage
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import Node


class Skipped(NamedTuple):
    check: str
    reason: str


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)


async def examine(
    client: Client, given: Policy | None, namespace: str | None, commands: Commands
) -> Diagnosis:
    """`given` replaces the installed policy, and `namespace` is where the dry-run pod goes."""
    examination = _Examination(client, commands)
    installation = await examination.find()
    served = await examination.of_installation(installation, namespace) if installation else None
    await examination.of_cluster(given or served, installation)
    return examination.diagnosis


class _Examination:
    def __init__(self, client: Client, commands: Commands) -> None:
        self._client, self._commands, self._now = client, commands, datetime.now(UTC)
        self.diagnosis = Diagnosis()
        self._found = self.diagnosis.findings
        self._has_answered = False

    @contextlib.contextmanager
    def _check(self, name: str) -> Iterator[None]:
        try:
            yield
        except (ClusterError, CannotCheckError) as error:
            is_shut_out = isinstance(error, ApiError) and error.status == 401
            if not self._has_answered and (is_shut_out or not isinstance(error, ApiError)):
                raise  # No cluster, or not ours: every check would say the same.
            self.diagnosis.skipped.append(Skipped(name, str(error)))
        self._has_answered = True

    async def find(self) -> Installation | None:
        installation = None
        with self._check("the installation"):
            registrations = await find_registrations(self._client)
            self._found += registration.check_count(registrations)
            if len(registrations) == 1:
                installation = located(registrations[0])
        if installation:
            with self._check("the Deployment"):
                deployment = await find_deployment(self._client, installation, "webhook")
                installation = installation._replace(deployment=deployment)
                self._found += await registration.check_deployment(self._client, installation)
        return installation

    async def of_installation(self, installation: Installation, namespace: str | None) -> Policy | None:
        """Returns the policy that it serves."""
        client, commands = self._client, self._commands
        validating: Json | None = None
        with self._check("the validating registration"):
            validating = await client.find(f"{registration.VALIDATING}/{installation.name}")
            self._found += registration.check_entries(installation, validating)
        with self._check("the endpoints"):
            self._found += await registration.check_endpoints(client, installation, commands)
        entries = registration.entries_of(installation.registration, validating)
        self._found += certificates.check_bundles(installation, entries, commands)
        with self._check("the certificate"):
            self._found += await certificates.check_certificate(
                client, installation, entries, commands, self._now
            )
        policy = None
        if installation.deployment:
            with self._check("the installed policy"):
                served = await served_policy(client, installation)
                self._found += policies.check_configmap(installation, served, commands)
                policy = served.policy
        failures: list[Finding] = []
        with self._check("a dry-run pod"):
            is_enforced = policy is not None and policy.mode == "Enforce"
            failures = await dry_run.check_pod(client, installation, namespace, is_enforced, commands)
        entry = next((each for each in entries if each["name"] == registration.POLICY_ENTRY), None)
        if entry and not failures:
            with self._check("a dry-run policy"):
                failures = await dry_run.check_configmap(client, installation, entry, commands)
        self._found += failures
        return policy

    async def of_cluster(self, policy: Policy | None, installation: Installation | None) -> None:
        client = self._client
        nodes, pods = None, None
        with self._check("the nodes"):
            nodes = await survey.survey_nodes(client)
        with self._check("the pods"):
            pods = await survey.survey_pods(client) if nodes else None
        if policy is None:
            reason = "the installed one is not known; pass one with -p"
            self.diagnosis.skipped.append(Skipped("the policy against the cluster", reason))
        else:
            teams = await self._of_teams_and_controller(policy, installation) if installation else {}
            with self._check("Karpenter"):
                self._found += await exclusions.check_karpenter(client, policy, teams)
            if nodes:
                self._found += exclusions.check_names(policy, teams, nodes.every)
                await self._of_virtual_nodes(policy, installation, nodes.every, pods)
        if nodes:
            await self._of_real_nodes(policy or default_policy(), nodes, pods)

    async def _of_teams_and_controller(self, policy: Policy, installation: Installation) -> policies.Teams:
        client, commands = self._client, self._commands
        teams: policies.Teams = {}
        if installation.deployment:
            with self._check("the team policies"):
                stored = await team_rules(client, policy)
                teams = stored if installation.has_team_policies else {}
                self._found += await policies.check_teams(client, installation, stored, commands)
        with self._check("the controller"):
            self._found += await policies.check_controller(
                client, installation, policy, teams, commands, self._now
            )
        return teams

    async def _of_virtual_nodes(
        self,
        policy: Policy,
        installation: Installation | None,
        nodes: Sequence[Node],
        pods: survey.Pods | None,
    ) -> None:
        self._found += virtual_nodes.check_nodes(policy, nodes, self._commands)
        self._found += virtual_nodes.check_absent(policy, nodes, pods.unscheduled if pods else {})
        with self._check("the LimitRanges"):
            coverage = Coverage(installation.pod_entry if installation else {})
            self._found += await virtual_nodes.check_limit_ranges(self._client, policy, nodes, coverage)

    async def _of_real_nodes(self, policy: Policy, nodes: survey.Nodes, pods: survey.Pods | None) -> None:
        client, commands = self._client, self._commands
        real = [node for node in nodes.every if not policy.is_virtual(node)]
        for init in policy.node_inits.values():
            with self._check(f'the init "{init.name}"'):
                self._found += await node_health.check_gates(client, init, real, commands, self._now)
        events: list[Json] = []
        with self._check("the nodes' Events"):
            events = await list_all(client, "/api/v1/events", fieldSelector=node_health.NOT_READY_EVENTS)
        self._found += node_health.check_flapping(policy, real, events, commands, self._now)
        if pods:
            self._found += node_health.check_memory(real, nodes.memory, pods.system_memory)
