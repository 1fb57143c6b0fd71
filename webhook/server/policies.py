"""Judges policies before they are stored: ConfigMaps that hold one, and PlacementPolicies."""

import re

from webhook import __version__
from webhook.placement.decision import Decision
from webhook.policy.compiled import Policy
from webhook.policy.load import load_policy, mode_override, policy_data
from webhook.policy.mistakes import InvalidError
from webhook.runtime.live import in_background
from webhook.runtime.teams import Teams, objection
from webhook.scheduling.names import POLICY_KEY, POLICY_LABEL
from webhook.scheduling.pods import EMPTY
from webhook.server.review import Review


class PolicyJudge:
    """`followed` is the namespace and name of the ConfigMap that holds the policy in force."""

    def __init__(self, team_policies: Teams | None, followed: tuple[str, str] | None) -> None:
        self._teams, self._followed = team_policies, followed

    async def configmap(self, review: Review) -> Decision:
        decision = Decision()
        metadata = review.object.get("metadata") or EMPTY
        labels, name = metadata.get("labels") or EMPTY, metadata.get("name")
        if (review.namespace, name) != self._followed and POLICY_LABEL not in labels:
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

    async def team_policy(self, review: Review, policy: Policy) -> Decision:
        decision = Decision()
        team = self._teams.by_namespace.get(review.namespace) if self._teams else None
        if problem := await objection(review.object, review.old, policy, team):
            decision.deny("the PlacementPolicy is invalid:", *problem.splitlines())
        return decision


def _is_newer(version: str | None) -> bool:
    def numbers(text: str) -> list[int]:
        found = re.match(r"v?(\d{1,9})\.(\d{1,9})\.(\d{1,9})", text)
        return [*map(int, found.groups())] if found else []

    return numbers(version or "") > numbers(__version__)
