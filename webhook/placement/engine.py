"""A policy and a new pod in, a decision out."""

from collections.abc import Sequence

from webhook.placement import guard
from webhook.placement.actions import ConflictError, apply_rule, cannot_run, label_findings
from webhook.placement.decision import Decision, Namespace, NamespaceUnknownError, Outcome, Step
from webhook.placement.draft import Draft, Subject, changes
from webhook.placement.patch import annotation_patch, spec_patch
from webhook.policy.compiled import Policy, Rule, VirtualNode
from webhook.policy.matchers import any_holds
from webhook.scheduling.budget import CLUSTER_STEPS, TEAM_STEPS, Budget, TooComplexError
from webhook.scheduling.names import Json
from webhook.scheduling.nodes import NO_NODES, Nodes
from webhook.scheduling.pods import is_mirror


def place_pod(
    policy: Policy, pod: Json, namespace: Namespace, explain: bool = False, nodes: Nodes = NO_NODES
) -> Decision:
    """Never changes `pod`. Raises NamespaceUnknownError if the namespace's labels matter and are missing."""
    subject = Subject(pod, namespace.name, namespace.labels)
    if policy.mode == "Disabled" or is_mirror(subject.metadata):
        why = "the policy is disabled" if policy.mode == "Disabled" else "a mirror pod is never changed"
        rules = [*namespace.team_rules, *policy.rules] if explain else ()
        return Decision(steps=[Step(rule.name, "disabled", why) for rule in rules])
    placement = _Placement(policy, subject, explain)
    if namespace.team_rules:
        placement.run(namespace.team_rules, TEAM_STEPS)
    positions = range(len(policy.rules)) if explain else policy.index.positions(subject)
    placement.run([policy.rules[each] for each in positions], CLUSTER_STEPS)
    return placement.finish(pod)


class _Placement:
    __slots__ = ("_applied", "_decision", "_draft", "_explain", "_pod", "_policy")

    def __init__(self, policy: Policy, pod: Subject, explain: bool) -> None:
        self._policy, self._pod, self._explain = policy, pod, explain
        self._decision = Decision()
        self._draft: Draft | None = None
        self._applied: list[Rule] = []

    def run(self, rules: Sequence[Rule], steps: int) -> None:
        # Audit rules have a budget apart, since they must not cause a denial even by using one up.
        budget, audit_budget = Budget(steps), Budget(steps)
        self._pod.budget = budget
        for rule in rules:
            if self._decision.denial:
                self._step(Step(rule.name, "unreached", "an earlier rule denied the pod"))
            elif rule.mode == "Disabled":
                self._step(Step(rule.name, "disabled", "its mode is Disabled"))
            elif rule.mode == "Audit" or self._policy.mode == "Audit":
                self._pod.budget = audit_budget
                self._audit(rule)
                self._pod.budget = budget
            else:
                self._enforce(rule)

    def _enforce(self, rule: Rule) -> None:
        decision = self._decision
        try:
            matches = self._matches(rule)
            if matches is None:
                raise NamespaceUnknownError(self._pod.namespace)
            if not matches:
                return
            before = self._draft or self._begin()
            self._draft = apply_rule(rule, self._pod, before, self._applied)
        except (ConflictError, TooComplexError) as error:
            if self._would_skip(rule, error):
                decision.warn("skipped", f'rule "{rule.name}" is skipped: {error}')
                self._record(rule, "skipped", str(error))
            else:
                decision.deny(f'rule "{rule.name}": {error}')
                decision.outcomes.clear()
                self._record(rule, "denied", str(error))
            return
        self._applied.append(rule)
        decision.outcomes.append((rule, "applied"))
        if self._explain:
            self._step(Step(rule.name, "applied", self._why(rule, before), changes(before, self._draft)))

    def _audit(self, rule: Rule) -> None:
        try:
            if not self._matches(rule):
                return
            before = self._draft or self._begin()
            after = apply_rule(rule, self._pod, before, self._applied)
            for term in () if after.terms is before.terms else after.terms or ():
                self._pod.budget.spend(2 * term.weight)  # for putting it into words
            would = changes(before, after)
            why = self._why(rule, before) if self._explain else ""
        except (ConflictError, TooComplexError) as error:
            would = [f"{'be skipped' if self._would_skip(rule, error) else 'deny the pod'}: {error}"]
            why = str(error)
        if would:
            self._decision.warn("audit", f'audit: rule "{rule.name}" would {", ".join(would)}')
        self._record(rule, "audited", why, would)

    def _would_skip(self, rule: Rule, error: Exception) -> bool:
        return self._pod.is_daemon or (rule.skips_on_conflict and isinstance(error, ConflictError))

    def _matches(self, rule: Rule) -> bool | None:
        matched = any_holds(rule.match, self._pod)
        excepted = any_holds(rule.except_, self._pod) if rule.except_ and matched is not False else False
        if matched and excepted is False:
            return True
        if self._explain and excepted:
            holds = next(each for each in rule.except_ if each.unmet(self._pod) is None)
            self._step(Step(rule.name, "excepted", f"except holds: {holds}"))
        elif self._explain:
            matchers = rule.except_ if matched else rule.match
            why = "; or ".join(each.why_not(self._pod) for each in matchers[:10])
            self._step(Step(rule.name, "unmatched", why or "match is an empty list"))
        return False if matched is False or excepted else None

    def _why(self, rule: Rule, before: Draft) -> str:
        pod, route = self._pod, rule.route
        why = f"matches {next(each for each in rule.match if each.unmet(pod) is None)}"
        if pod.is_daemon:
            return f"{why}; a DaemonSet's pod gets only tolerations"
        if route and before.route:
            return f"{why}; an earlier route wins"
        if route and route.is_overflow and (failed := pod.findings(route.node, "Deny")):
            return f"{why}; it cannot overflow, as {cannot_run(route.node, failed)}"
        if route and route.is_overflow:
            return f'{why}; it may overflow to "{route.node.name}" once unschedulable for {route.after:g}s'
        return f"{why}; a pod with nodeName gets no affinity" if pod.node_name else why

    def _begin(self) -> Draft:
        self._draft = self._pod.begin()
        return self._draft

    def finish(self, pod: Json) -> Decision:
        decision, subject = self._decision, self._pod
        if self._applied and subject.is_stranded and not decision.denial:
            decision.warn("stranded", "no node can meet the pod's own nodeAffinity, so no affinity is added")
        for node in () if subject.is_daemon else self._policy.guarded_nodes:
            if not decision.denial:
                try:
                    self._guard(node)
                except TooComplexError as error:
                    self._refuse(node, f'the guard of "{node.name}": {error}')
        if decision.denial or self._policy.mode == "Audit":
            return decision
        if draft := self._draft:
            decision.route = draft.route
            decision.patch = spec_patch(subject, draft)
        decision.patch += annotation_patch(pod, [rule.name for rule in self._applied])
        return decision

    def _guard(self, node: VirtualNode) -> None:
        pod, draft = self._pod, self._draft
        if draft is None and not guard.may_reach(node, pod.node_name, pod.spec.get("tolerations") or ()):
            return
        draft = draft or self._begin()
        if draft.route and draft.route.node is node and not draft.route.is_overflow:
            self._warn_of_checks(node, draft)
        elif guard.reaches(self._policy, node, pod, draft):
            failed = pod.findings(node, "Deny")
            if not guard.has_nowhere_else(node, pod, draft):
                if failed:
                    self._keep_off(node, draft, cannot_run(node, failed))
            elif failed:
                self._refuse(node, cannot_run(node, failed))
            else:
                self._warn_of_checks(node, draft)

    def _warn_of_checks(self, node: VirtualNode, draft: Draft) -> None:
        pod = self._pod
        for finding in pod.findings(node, "Warn") + label_findings(node, pod, draft.terms, "Warn"):
            self._decision.warn("check", f"{node.name}: {finding}")

    def _keep_off(self, node: VirtualNode, draft: Draft, why: str) -> None:
        after = guard.kept_off(node, self._pod, draft)
        is_audit = self._policy.mode == "Audit"
        if is_audit:
            self._decision.warn("audit", f"audit: the guard would keep the pod on real nodes, as {why}")
        else:
            self._decision.warn("guard", f"kept on real nodes, as {why}")
            self._draft = after
        self._step(Step(node.name, "audited" if is_audit else "applied", why, changes(draft, after), True))

    def _refuse(self, node: VirtualNode, why: str) -> None:
        if self._policy.mode == "Audit":
            self._decision.warn("audit", f"audit: the guard would deny the pod: {why}")
        else:
            self._decision.deny(why)
            self._decision.outcomes.clear()
        self._step(Step(node.name, "denied" if self._decision.denial else "audited", why, is_guard=True))

    def _record(self, rule: Rule, outcome: Outcome, why: str, changed: Sequence[str] = ()) -> None:
        self._decision.outcomes.append((rule, outcome))
        self._step(Step(rule.name, outcome, why, changed))

    def _step(self, step: Step) -> None:
        if self._explain:
            self._decision.steps.append(step)
