"""The policy's ConfigMap, the team policies, and the controller that they may need."""

import asyncio
from collections.abc import Mapping
from datetime import datetime

from webhook.cluster.client import Client
from webhook.cluster.lease import Timing
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.reports.commands import Commands
from webhook.reports.doctor.findings import Finding, some
from webhook.reports.installation import Installation, Served, find_deployment, flags_of
from webhook.scheduling.names import MODE_ANNOTATION
from webhook.scheduling.pods import EMPTY

Teams = Mapping[str, teams.TeamRules]


def check_configmap(installation: Installation, served: Served, commands: Commands) -> list[Finding]:
    if installation.policy_configmap is None:
        return []
    namespace, name = installation.policy_configmap
    found = []
    if served.problem:
        effect = "the last good policy serves" if served.policy else "there is no good one to fall back on"
        source = commands.kubectl(namespace, "get", f"configmap/{name}", "-o", "yaml")
        message = f"{some(served.problem.splitlines())}; {effect}"
        found.append(
            Finding("policy-invalid", message, "Correct the ConfigMap.", f"{source} | usher check -")
        )
    if served.override in ("Audit", "Disabled"):
        found.append(
            Finding(
                "switched-off",
                f"an annotation on the ConfigMap sets the mode {served.override}, so no pod is changed",
                "Remove it when the policy should act again.",
                commands.kubectl(namespace, "annotate", f"configmap/{name}", f"{MODE_ANNOTATION}-"),
            )
        )
    return found


async def check_teams(
    client: Client, installation: Installation, found: Teams, commands: Commands
) -> list[Finding]:
    if not installation.has_team_policies:
        if not found:
            return []
        message = f"team policies are off, so the PlacementPolicies in {some([*found])} do nothing"
        remedy = "Set teamPolicies.enabled=true, or delete them."
        return [Finding("team-policies-ignored", message, remedy, objects=[*found])]
    if not found and await client.find(teams.PATH.rpartition("/")[0]) is None:
        message = "team policies are on but their CRD does not exist, so no new replica turns Ready"
        return [Finding("team-crd-missing", message, "Run `helm upgrade` with teamPolicies.enabled=true.")]
    return [
        Finding(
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
) -> list[Finding]:
    if not (policy.needs_controller or found) or installation.namespace is None:
        return []
    deployment = await find_deployment(client, installation, "controller")
    flags = flags_of(deployment) if deployment else {}
    namespace, name = flags.get("namespace") or installation.namespace, flags.get("lease") or "usher"
    if await _is_held(client, f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}", now):
        return []
    needs = [f'the init "{each}"' for each in policy.node_inits]
    needs += [f'the rule "{rule.name}"' for rule in policy.rules if rule.needs_controller]
    needs += ["the team policies"] if found else []
    message = f"no controller holds the Lease {namespace}/{name}, and one is needed for {some(needs)}"
    if deployment is None:
        return [Finding("controller-not-running", message, "Set controller.enabled=true.")]
    describe = commands.kubectl(namespace, "describe", "pods", "-l", "app.kubernetes.io/component=controller")
    return [
        Finding("controller-not-running", message, "See why its pods are missing or not Ready.", describe)
    ]


async def _is_held(client: Client, path: str, now: datetime) -> bool:
    spec = (await client.find(path) or EMPTY).get("spec") or EMPTY
    if not spec.get("holderIdentity") or not spec.get("renewTime"):
        return False
    age = (now - datetime.fromisoformat(spec["renewTime"])).total_seconds()
    if abs(age) <= spec.get("leaseDurationSeconds", Timing.duration):
        return True
    await asyncio.sleep(2 * Timing.retry)  # This machine's clock may be wrong: see whether it is renewed.
    return bool((await client.find(path) or EMPTY).get("spec", spec) != spec)
