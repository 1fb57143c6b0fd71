"""Which part of the engine answers which review."""

import re

from webhook import __version__
from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace, NamespaceUnknownError
from webhook.placement.engine import place_pod
from webhook.placement.guard import check_final_pod
from webhook.placement.workloads import warn_of_workload
from webhook.policy import teams
from webhook.policy.compiled import Policy
from webhook.policy.load import load_policy, mode_override, policy_data
from webhook.policy.mistakes import InvalidError
from webhook.runtime.live import LivePolicy, in_background
from webhook.runtime.namespaces import Namespaces
from webhook.runtime.teams import Teams, objection
from webhook.scheduling.names import POLICY_KEY, POLICY_LABEL, Json
from webhook.scheduling.pods import EMPTY, controller_of
from webhook.scheduling.workloads import TEMPLATE_PATHS, template_of
from webhook.server.review import Review


class NoPolicyError(Exception):
    def __str__(self) -> str:
        return "no policy is loaded yet"


class Admission:
    def __init__(
        self,
        live: LivePolicy,
        namespaces: Namespaces,
        team_policies: Teams | None = None,
        configmap: tuple[str, str] | None = None,  # the namespace and name of the one that is followed
    ) -> None:
        self._live, self._namespaces, self._teams, self._configmap = (
            live,
            namespaces,
            team_policies,
            configmap,
        )

    async def decide(self, path: str, review: Review) -> Decision:
        if path == "validate" and review.kind == "ConfigMap":
            return await self._policy_configmap(review)
        policy = self._live.policy
        if policy is None:
            raise NoPolicyError
        if path == "validate" and review.kind == teams.KIND:
            return await self._team_policy(review, policy)
        judge = _mutate if path == "mutate" else _validate
        try:
            return judge(policy, review, self._namespaces.get(review.namespace))
        except NamespaceUnknownError:
            return judge(policy, review, await self._namespaces.fetch(review.namespace))

    async def _policy_configmap(self, review: Review) -> Decision:
        decision = Decision()
        metadata = review.object.get("metadata") or EMPTY
        labels, name = metadata.get("labels") or EMPTY, metadata.get("name")
        if (review.namespace, name) != self._configmap and POLICY_LABEL not in labels:
            return decision
        try:
            mode_override(review.object, "")
        except InvalidError as error:
            decision.warn("policy", f"{error} The annotation is ignored.")
        data = policy_data(review.object)
        if review.old is not None and policy_data(review.old) == data:  # The off switch must always work.
            return decision
        try:
            await in_background(load_policy, data, POLICY_KEY)
        except InvalidError as error:
            if _is_newer(labels.get("app.kubernetes.io/version")):
                decision.warn("policy", f"Usher {__version__} cannot read this, but a newer one may: {error}")
            else:
                decision.deny("the policy is invalid:", *str(error).splitlines())
        return decision

    async def _team_policy(self, review: Review, policy: Policy) -> Decision:
        decision = Decision()
        team = self._teams.by_namespace.get(review.namespace) if self._teams else None
        if problem := await objection(review.object, review.old, policy, team):
            decision.deny("the PlacementPolicy is invalid:", *problem.splitlines())
        return decision


def _mutate(policy: Policy, review: Review, namespace: Namespace) -> Decision:
    if review.kind == "Pod" and review.operation == "CREATE":
        return place_pod(policy, review.object, namespace)
    if review.kind == "DaemonSet":
        return place_daemon_set(policy, review.object, namespace.name, review.old)
    return Decision()


def _validate(policy: Policy, review: Review, namespace: Namespace) -> Decision:
    kind = review.kind
    if kind == "Pod":
        return check_final_pod(policy, review.object, namespace.name, review.old)
    if kind in TEMPLATE_PATHS and _is_news(kind, review.object, review.old):
        return warn_of_workload(policy, kind, review.object, namespace)
    return Decision()


def _is_news(kind: str, workload: Json, old: Json | None) -> bool:
    """Controllers scale workloads and make Jobs all day, and read no warnings."""
    if (controller_of(workload.get("metadata") or EMPTY) or EMPTY).get("kind") in TEMPLATE_PATHS:
        return False
    return old is None or template_of(kind, old) != template_of(kind, workload)


def _is_newer(version: str | None) -> bool:
    def numbers(text: str) -> list[int]:
        found = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text)
        return [*map(int, found.groups())] if found else []

    return numbers(version or "") > numbers(__version__)
