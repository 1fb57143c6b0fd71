"""Finds Usher in a cluster, and the rules that it serves.

The search starts at the webhook registration: any tenant can label a Deployment or a ConfigMap as
Usher's, but none can write a cluster-scoped object.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from webhook.cluster.client import Client
from webhook.cluster.errors import ApiError, ClusterError
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.policy.load import (
    LAST_GOOD_SUFFIX,
    default_policy,
    load_policy,
    mode_override,
    policy_data,
    with_mode,
)
from webhook.policy.mistakes import InvalidError
from webhook.scheduling.coverage import POD_ENTRY, Coverage, pod_coverage
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY, labels_of

REGISTRATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
NOT_REGISTERED = f"Usher is not installed here: no MutatingWebhookConfiguration has the entry {POD_ENTRY}"

_INSTANCE = "app.kubernetes.io/instance"
_TRUE = ("1", "true", "t", "yes", "y", "on")


class Installation(NamedTuple):
    registration: Json  # the MutatingWebhookConfiguration
    namespace: str | None  # None where the registration names a URL, and Helm did not make it
    deployment: Json | None  # of the webhook

    @property
    def name(self) -> str:
        return str(self.registration["metadata"]["name"])

    @property
    def pod_entry(self) -> Json:
        return _pod_entry(self.registration)

    @property
    def coverage(self) -> Coverage:
        return pod_coverage(self.registration)

    @property
    def flags(self) -> Mapping[str, str]:
        return flags_of(self.deployment) if self.deployment else {}

    @property
    def has_team_policies(self) -> bool:
        return self.flags.get("team-policies", "").lower() in _TRUE

    @property
    def policy_configmap(self) -> tuple[str, str] | None:
        """Its namespace and name."""
        name = self.flags.get("policy-configmap")
        return (self.flags.get("namespace") or str(self.namespace), name) if name else None


class Served(NamedTuple):
    policy: Policy | None  # None where there is no good one, not even a copy
    problem: str | None = None  # what is wrong with the ConfigMap; may be several lines
    override: str | None = None  # the mode that the ConfigMap's annotation sets
    is_missing: bool = False  # the ConfigMap does not exist
    is_fallback: bool = False  # it holds no valid policy, so `policy` is the last good one, if any


class Rules(NamedTuple):
    policy: Policy
    teams: Mapping[str, teams.TeamRules]  # by namespace
    installation: Installation | None  # None only if the policy was given
    notes: Sequence[str]  # for the user: where these differ from what they would expect
    not_judged: Sequence[str] = ()  # those of the notes that stand for something that could not be read


async def read_rules(client: Client, given: Policy | None, namespace: str | None = None) -> Rules:
    """The installed policy unless one is `given`, and the team policies of one namespace or of all."""
    notes: list[str] = []
    installation, is_known = None, True
    try:
        installation = await find_installation(client)
        if given is None:
            policy, notes = await _installed_policy(client, installation)
        else:
            policy = given
    except ClusterError as error:
        if type(error) is not ClusterError and not is_forbidden(error):
            raise
        if given is None:
            raise ClusterError(f"cannot read the installed policy, so pass one with -p: {error}") from None
        policy, is_known = given, False
    by_namespace: Mapping[str, teams.TeamRules] = {}
    not_judged = [] if is_known else ["cannot tell how Usher is installed: assuming that it sees every pod"]
    # A team member cannot see whether team policies are on, but can see their own.
    if not is_known or (installation and installation.has_team_policies):
        try:
            by_namespace = await team_rules(client, policy, namespace)
        except ApiError as error:
            if is_known or not is_forbidden(error):
                raise
            not_judged.append(f"team policies are not judged: {error}")
    return Rules(policy, by_namespace, installation, [*notes, *not_judged], not_judged)


async def _installed_policy(client: Client, installation: Installation | None) -> tuple[Policy, list[str]]:
    if installation is None:
        raise ClusterError(NOT_REGISTERED)
    served = await served_policy(client, installation)
    first_line = (served.problem or "").partition("\n")[0]
    if served.policy is None:
        raise ClusterError(first_line)
    if served.is_fallback:
        return served.policy, [f"using the last good policy, as the replicas do: {first_line}"]
    return served.policy, [first_line] if first_line else []


def is_forbidden(error: ClusterError) -> bool:
    return isinstance(error, ApiError) and error.status == 403


async def list_all(client: Client, path: str, **params: str) -> list[Json]:
    return [item async for page in client.pages(path, params) for item in page["items"]]


async def find_registrations(client: Client) -> list[Json]:
    return [each for each in await list_all(client, REGISTRATIONS) if _pod_entry(each)]


async def find_installation(client: Client) -> Installation | None:
    found = await find_registrations(client)
    if len(found) > 1:
        names = ", ".join(each["metadata"]["name"] for each in found)
        raise ClusterError(f"Usher is registered more than once ({names})")
    if not found:
        return None
    installation = located(found[0])
    return installation._replace(deployment=await find_deployment(client, installation, "webhook"))


def located(registration: Json) -> Installation:
    """Still without its Deployment."""
    service = _pod_entry(registration)["clientConfig"].get("service") or EMPTY
    annotations = registration["metadata"].get("annotations") or EMPTY
    namespace = service.get("namespace") or annotations.get("meta.helm.sh/release-namespace")
    return Installation(registration, namespace, None)


async def find_deployment(client: Client, installation: Installation, component: str) -> Json | None:
    if installation.namespace is None:
        return None
    selector = f"app.kubernetes.io/name=pod-usher,app.kubernetes.io/component={component}"
    if instance := labels_of(installation.registration).get(_INSTANCE):
        selector += f",{_INSTANCE}={instance}"
    path = f"/apis/apps/v1/namespaces/{installation.namespace}/deployments"
    return next(iter(await list_all(client, path, labelSelector=selector)), None)


def flags_of(deployment: Json) -> dict[str, str]:
    """By name, without the dashes. As in Usher itself, an argument beats a variable, and the last wins."""
    containers = deployment["spec"]["template"]["spec"]["containers"]
    commands = [(each, [*each.get("command", ()), *each.get("args", ())]) for each in containers]
    container, words = next((each for each in commands if {"serve", "control"} & {*each[1]}), commands[0])
    flags = {
        each["name"].removeprefix("USHER_").lower().replace("_", "-"): each.get("value", "")
        for each in container.get("env", ())
        if each["name"].startswith("USHER_")
    }
    for word, following in zip(words, [*words[1:], "-"], strict=False):
        if word.startswith("-"):
            name, equals, value = ("policy" if word == "-p" else word.lstrip("-")).partition("=")
            flags[name] = value if equals else "true" if following.startswith("-") else following
    return flags


async def served_policy(client: Client, installation: Installation) -> Served:
    if installation.deployment is None:
        where = f"in namespace {installation.namespace}" if installation.namespace else "behind its URL"
        raise ClusterError(f"the registration {installation.name} has no Deployment of the webhook {where}")
    if installation.policy_configmap is None:
        if path := installation.flags.get("policy"):
            raise ClusterError(f"the replicas read their policy from the file {path}")
        return Served(default_policy())
    namespace, name = installation.policy_configmap
    path, source = f"/api/v1/namespaces/{namespace}/configmaps/{name}", f"configmap/{name}"
    configmap = await client.find(path)
    policy, mode, problems = None, None, []
    try:
        if configmap is None:
            problems.append(f"{source} does not exist")
        else:
            policy = load_policy(policy_data(configmap), source)
    except InvalidError as error:
        problems.append(str(error))
    try:
        mode = mode_override(configmap or EMPTY, source)
    except InvalidError as error:
        problems.append(str(error))
    is_fallback = policy is None
    policy = policy or await _last_good(client, path + LAST_GOOD_SUFFIX)
    if policy is None and mode == "Disabled":
        policy = load_policy(b"mode: Disabled", source)
    problem = "\n".join(problems) or None
    return Served(policy and with_mode(policy, mode), problem, mode, configmap is None, is_fallback)


async def _last_good(client: Client, path: str) -> Policy | None:
    try:
        return load_policy(policy_data(await client.find(path) or EMPTY), path)
    except InvalidError:
        return None


async def team_rules(
    client: Client, policy: Policy, namespace: str | None = None
) -> dict[str, teams.TeamRules]:
    """By namespace. Empty without the CRD."""
    root, _, plural = teams.PATH.rpartition("/")
    compiled: dict[str, list[teams.TeamPolicy]] = {}
    try:
        async for page in client.pages(
            f"{root}/namespaces/{namespace}/{plural}" if namespace else teams.PATH
        ):
            for obj in page["items"]:
                team_policy = teams.compile_team_policy(obj, policy)
                compiled.setdefault(obj["metadata"]["namespace"], []).append(team_policy)
    except ApiError as error:
        if error.status != 404:
            raise
    return {name: teams.combine(each) for name, each in compiled.items()}


def _pod_entry(registration: Json) -> Json:
    return next((each for each in registration.get("webhooks") or () if each["name"] == POD_ENTRY), EMPTY)
