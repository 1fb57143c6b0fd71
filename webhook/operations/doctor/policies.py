"""The policy's ConfigMap, the team policies, and the controller that they may need."""

import asyncio
from collections.abc import Mapping
from datetime import datetime

from webhook.cluster.client import Client
from webhook.cluster.lease import Timing
from webhook.common.json import EMPTY, Json
from webhook.common.names import MODE_ANNOTATION
from webhook.operations.commands import Commands
from webhook.operations.doctor.findings import DoctorFinding, Id, some
from webhook.operations.doctor.own_pods import describe_command
from webhook.operations.installation import Installation, find_deployment, flags_of
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.policy.last_good import Served

Teams = Mapping[str, teams.TeamRules]  # by namespace

TEAM_FINDINGS: tuple[Id, ...] = ("team-crd-missing", "team-policies-ignored", "team-policy-invalid")


def check_configmap(installation: Installation, served: Served, commands: Commands) -> list[DoctorFinding]:
    if installation.policy_configmap is None:
        return []
    namespace, name = installation.policy_configmap
    found = []
    if served.problem:
        message = some(served.problem.splitlines())
        if served.is_fallback:
            message += (
                "; the last good policy serves" if served.policy else "; there is no good one to fall back on"
            )
        if served.is_missing:
            remedy, command = "Create it again; `helm upgrade` does if the chart made it.", None
        else:
            source = commands.kubectl(namespace, "get", f"configmap/{name}", "-o", "yaml")
            remedy, command = (
                "Correct the ConfigMap, and the file that it came from.",
                f"{source} | usher check -",
            )
        found.append(DoctorFinding("policy-invalid", message, remedy, command))
    if served.override in ("Audit", "Disabled"):
        message = f"an annotation on the ConfigMap sets the mode {served.override}, so no pod is changed"
        remedy = "Someone may have set it to stop a fault. Remove it once the policy should act again."
        command = commands.kubectl(namespace, "annotate", f"configmap/{name}", f"{MODE_ANNOTATION}-")
        if served.is_missing:
            message = (
                f"the ConfigMap had the mode {served.override} when it was deleted, so no pod is changed"
            )
            remedy, command = "Creating the ConfigMap again without the annotation switches Usher on.", None
        found.append(DoctorFinding("switched-off", message, remedy, command))
    return found


async def check_teams(
    client: Client, installation: Installation, found: Teams, commands: Commands
) -> list[DoctorFinding]:
    if not installation.has_team_policies:
        if not found:
            return []
        message = f"team policies are off, so the PlacementPolicies in {some([*found])} do nothing"
        remedy = (
            "Ask the teams whether they still want them: teamPolicies.enabled=true puts all in force at once."
        )
        return [DoctorFinding("team-policies-ignored", message, remedy, objects=[*found])]
    if not found and await client.find(teams.PATH.rpartition("/")[0]) is None:
        message = "team policies are on but their CRD does not exist, so no new replica turns Ready"
        return [
            DoctorFinding("team-crd-missing", message, "Run `helm upgrade` with teamPolicies.enabled=true.")
        ]
    return [
        DoctorFinding(
            "team-policy-invalid",
            f"placementpolicy/{name} in {namespace} is left out: {some(problem.message.splitlines())}",
            "Ask the team to correct it.",
            commands.kubectl(namespace, "edit", f"placementpolicy/{name}"),
            [f"{namespace}/{name}"],
        )
        for namespace, team in found.items()
        for name, problem in team.problems.items()
    ]


async def check_controller(
    client: Client,
    installation: Installation,
    policy: Policy,
    found: Teams,
    commands: Commands,
    now: datetime,
) -> list[DoctorFinding]:
    if not (policy.needs_controller or found):
        return []
    deployment = await find_deployment(client, installation, "controller")
    namespace, name = _lease_of(installation, deployment)
    if await _is_held(client, _lease_path(namespace, name), now):
        return []
    needs = [f'the init "{init}"' for init in policy.node_inits]
    needs += [f'the rule "{rule.name}"' for rule in policy.rules if rule.needs_controller]
    needs += ["the team policies"] if found else []
    message = f"no controller holds the Lease {namespace}/{name}, and one is needed for {some(needs)}"
    if deployment is None:
        return [DoctorFinding("controller-not-running", message, "Set controller.enabled=true.")]
    describe = describe_command(installation, "controller", commands)
    return [
        DoctorFinding(
            "controller-not-running", message, "See why its pods are missing or not Ready.", describe
        )
    ]


async def find_lease(client: Client, installation: Installation) -> Json | None:
    """Returns the controller's Lease, if there is one."""
    if installation.namespace is None:
        return None
    deployment = await find_deployment(client, installation, "controller")
    return await client.find(_lease_path(*_lease_of(installation, deployment)))


def _lease_of(installation: Installation, controller: Json | None) -> tuple[str, str]:
    """Returns the namespace and name of the Lease."""
    flags = flags_of(controller) if controller else {}
    return flags.get("namespace") or str(installation.namespace), flags.get("lease") or "usher"


def _lease_path(namespace: str, name: str) -> str:
    return f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"


async def _is_held(client: Client, path: str, now: datetime) -> bool:
    spec = (await client.find(path) or EMPTY).get("spec") or EMPTY
    if not spec.get("holderIdentity") or not spec.get("renewTime"):
        return False
    age = (now - datetime.fromisoformat(spec["renewTime"])).total_seconds()
    if abs(age) <= spec.get("leaseDurationSeconds", Timing.duration):
        return True
    await asyncio.sleep(2 * Timing.retry)  # This machine's clock may be wrong: see whether it is renewed.
    return bool((await client.find(path) or EMPTY).get("spec", spec) != spec)
