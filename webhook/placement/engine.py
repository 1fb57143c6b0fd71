"""A policy and a new pod in, a decision out.

Audit mode has no logic of its own: the rules are run once more with the audited ones enforced, and that
run is reported. An explanation is only read from the runs. So neither can differ from enforcement.
"""

from collections.abc import Sequence

from webhook.common.json import Json
from webhook.placement import auditing
from webhook.placement.decision import Decision, Namespace, Step
from webhook.placement.errors import NamespaceUnknownError
from webhook.placement.run import Run, run_rules
from webhook.placement.steps import steps_of
from webhook.policy.compiled import Policy
from webhook.policy.rules import Rule
from webhook.scheduling.nodes import NO_NODES, Nodes
from webhook.scheduling.subject import Subject
from webhook.scheduling.users import is_mirror_pod


def place_pod(
    policy: Policy,
    pod: Json,
    namespace: Namespace,
    explain: bool = False,
    nodes: Nodes = NO_NODES,
    user: Json | None = None,
) -> Decision:
    """Never changes `pod`. Raises NamespaceUnknownError if an enforced rule needs labels that are missing.

    `nodes` are those that the caller knows. `user` is the `userInfo` of whoever creates the pod.
    """

    def subject() -> Subject:
        return namespace.subject(pod, nodes, user)

    def run(judged: Subject, modes: Sequence[str]) -> Run:
        team_rules = [rule for rule in namespace.team_rules if rule.mode in modes]
        return run_rules(policy, pod, judged, team_rules, [rule for rule in candidates if rule.mode in modes])

    first = subject()
    if policy.mode == "Disabled" or is_mirror_pod(first.metadata, user):
        why = "the policy is disabled" if policy.mode == "Disabled" else "a mirror pod is never changed"
        every_rule = [*namespace.team_rules, *policy.rules] if explain else ()
        return Decision(steps=[Step(rule.name, "disabled", why) for rule in every_rule])
    candidates = [policy.rules[position] for position in policy.index.positions(first)]
    enforced = with_audited = None
    try:
        enforced = run(first, ("Enforce",))
        if _any_is_audited(namespace.team_rules) or _any_is_audited(candidates):
            with_audited = run(subject(), ("Enforce", "Audit"))
        lacks_labels = False
    except NamespaceUnknownError:
        if enforced is None and policy.mode == "Enforce":
            raise
        lacks_labels = True  # Audit mode must never fail a pod.
    if enforced and policy.mode == "Enforce" and not (with_audited or lacks_labels or explain):
        return enforced.decision
    decision, audited = auditing.report(policy.mode == "Audit", enforced, with_audited, lacks_labels)
    if explain:
        acts = enforced.acts if enforced and policy.mode == "Enforce" else ()
        decision.steps = steps_of(subject(), [*namespace.team_rules, *policy.rules], acts, audited)
    return decision


def _any_is_audited(rules: Sequence[Rule]) -> bool:
    return any(rule.mode == "Audit" for rule in rules)
