"""One run of the rules and the guard over a pod, with every rule that it is given enforced."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.common.budget import CLUSTER_STEPS, TEAM_STEPS, Budget, TooComplexError
from webhook.common.json import Json
from webhook.placement import guard
from webhook.placement.actions import apply_rule
from webhook.placement.annotation import annotation_patch
from webhook.placement.conflicts import ConflictError
from webhook.placement.decision import Decision, NamespaceUnknownError, Outcome
from webhook.placement.draft import Draft
from webhook.placement.fields import NODE_AFFINITY, spec_patch
from webhook.placement.routing import cannot_run, failed_label_check
from webhook.policy.compiled import Policy
from webhook.policy.matchers import any_holds
from webhook.policy.rules import Rule
from webhook.policy.virtual_nodes import VirtualNode
from webhook.scheduling.subject import Subject


class Act(NamedTuple):
    """What a rule that matched, or the guard of a virtual node, did."""

    actor: Rule | VirtualNode
    outcome: Outcome
    why: str = ""  # empty for a rule that was applied
    drafts: tuple[Draft, Draft] | None = None  # before and after, if it was applied


class Run(NamedTuple):
    decision: Decision
    acts: Sequence[Act]


def run_rules(
    policy: Policy, raw: Json, pod: Subject, team_rules: Sequence[Rule], rules: Sequence[Rule]
) -> Run:
    """Raises NamespaceUnknownError."""
    placement = _Placement(policy, pod)
    if team_rules:
        placement.enforce(team_rules, TEAM_STEPS)
    placement.enforce(rules, CLUSTER_STEPS)
    return placement.finish(raw)


class _Placement:
    __slots__ = ("_acts", "_applied", "_decision", "_draft", "_is_stranded", "_pod", "_policy")

    def __init__(self, policy: Policy, pod: Subject) -> None:
        self._policy, self._pod = policy, pod
        self._decision = Decision(unknown_nodes=pod.unknown_nodes)
        self._draft = Draft(pod)
        self._is_stranded = False
        self._applied: list[Rule] = []
        self._acts: list[Act] = []

    def enforce(self, rules: Sequence[Rule], steps: int) -> None:
        self._pod.budget = Budget(steps)
        for rule in rules:
            if self._decision.denial:
                return
            try:
                if self._matches(rule):
                    self._apply(rule)
            except (ConflictError, TooComplexError) as error:
                if self._pod.is_daemon or (rule.skips_on_conflict and isinstance(error, ConflictError)):
                    self._skip(rule, str(error))
                else:
                    self._deny(rule, str(error))

    def _matches(self, rule: Rule) -> bool:
        matched = any_holds(rule.match, self._pod)
        if matched is False:
            return False
        excepted = any_holds(rule.except_, self._pod)
        if not excepted and None in (matched, excepted):
            raise NamespaceUnknownError(self._pod.namespace)
        return not excepted

    def _apply(self, rule: Rule) -> None:
        before, self._is_stranded = self._draft, self._pod.is_stranded
        after, caveats, is_idle = apply_rule(rule, before, self._applied)
        if is_idle:
            self._skip(rule, "; ".join(caveats))
            return
        self._draft = after
        self._applied.append(rule)
        self._decision.outcomes.append((rule, "applied"))
        self._acts.append(Act(rule, "applied", "", (before, after)))
        for caveat in caveats:
            self._decision.warn("ineffective", f'rule "{rule.name}": {caveat}')

    def _skip(self, rule: Rule, why: str) -> None:
        self._decision.warn("skipped", f'rule "{rule.name}" is skipped: {why}')
        self._decision.outcomes.append((rule, "skipped"))
        self._acts.append(Act(rule, "skipped", why))

    def _deny(self, actor: Rule | VirtualNode, why: str) -> None:
        if isinstance(actor, Rule):
            self._decision.deny(f'rule "{actor.name}": {why}')
            self._decision.outcomes = [(actor, "denied")]
        else:
            self._decision.deny(why)
            self._decision.outcomes = []
        self._acts.append(Act(actor, "denied", why))

    def finish(self, raw: Json) -> Run:
        decision, pod = self._decision, self._pod
        # A rule that was skipped for such a pod has named the cause already.
        if self._applied and self._is_stranded and all(act.outcome == "applied" for act in self._acts):
            decision.warn("stranded", "no node can meet the pod's own nodeAffinity, so no affinity is added")
        for node in () if pod.is_daemon else self._policy.guarded_nodes:
            if not decision.denial:
                try:
                    self._guard(node)
                except TooComplexError as error:
                    self._deny(node, f'the guard of "{node.name}": {error}')
        if not decision.denial:
            decision.route = self._draft.route
            decision.patch = spec_patch(self._draft)
            decision.patch += annotation_patch(raw, [rule.name for rule in self._applied])
        return Run(decision, self._acts)

    def _guard(self, node: VirtualNode) -> None:
        pod, draft = self._pod, self._draft
        if draft.route and draft.route.node is node and not draft.route.is_overflow:
            self._warn_of_checks(node, draft)
        elif guard.reaches(self._policy, node, draft):
            failed = node.failed_checks(pod, "Deny")
            if not guard.has_nowhere_else(node, draft):
                if failed:
                    self._keep_off(node, draft, cannot_run(node, failed))
            elif failed:
                self._deny(node, cannot_run(node, failed))
            else:
                self._warn_of_checks(node, draft)

    def _warn_of_checks(self, node: VirtualNode, draft: Draft) -> None:
        pod = self._pod
        for finding in node.failed_checks(pod, "Warn") + failed_label_check(
            node, pod, draft.value(NODE_AFFINITY).terms, "Warn"
        ):
            self._decision.warn("check", f"{node.name}: {finding}")

    def _keep_off(self, node: VirtualNode, draft: Draft, why: str) -> None:
        self._draft = guard.kept_off(node, draft)
        self._decision.warn("guard", f"kept on real nodes, as {why}")
        self._acts.append(Act(node, "applied", why, (draft, self._draft)))
