"""The costliest rules that fit a namespace's limits. Work is counted, not timed."""

import json
import sys

import pytest

from tests.support.damage import each_damaged
from tests.support.engine import policy, rule, rules
from tests.support.objects import affinity, container, expression, pod, team_policy, term
from webhook.placement.decision import Namespace
from webhook.placement.engine import place_pod
from webhook.policy.teams import compile_team_policy

EMPTY = policy()
VALUES = [f"v{number}" for number in range(14000)]
ZONES = [term(expression("zone", "In", value)) for value in VALUES[:256]]
ONE_KEY = term(
    expression("k", "In", "$(namespace)", *VALUES),
    *(expression("k", "NotIn", f"x{number}") for number in range(2000)),
    expression("k", "Gt", "1"),
)
WIDE = term(expression("k", "In", *VALUES))
TOO_MUCH = "take too much work"


def calls_of(work):
    """How many functions it calls, and its result."""
    count = 0

    def counter(_frame, event, _argument):
        nonlocal count
        count += event in ("call", "c_call")

    sys.setprofile(counter)
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return count, result


@pytest.mark.parametrize(
    ("written", "subject"),
    [
        pytest.param(
            rules(1, match={"images": [f"{'*a' * 250}b{number}" for number in range(10)]}),
            pod(containers=[container(image="a" * 250 + str(number)) for number in range(20)]),
            id="stars",
        ),
        pytest.param(rules(1, tolerations=[{"key": value} for value in VALUES]), pod(), id="tolerations"),
        pytest.param(
            rules(1, excludeHosts=VALUES), pod(affinity=affinity(*ZONES)), id="a list in every term"
        ),
        pytest.param(
            [rule("a", excludeHosts=VALUES), rule("b", nodeAffinity={"required": ZONES})],
            pod(),
            id="a term for every alternative",
        ),
        pytest.param(
            [rule(nodeAffinity={"required": [WIDE]}), *rules(99, onConflict="Skip", nodeSelector={"k": "b"})],
            pod(),
            id="conflicts",
        ),
        pytest.param(
            rules(2, nodeAffinity={"preferred": [{"weight": 1, "preference": WIDE}]}), pod(), id="preferences"
        ),
        pytest.param(
            [rule(excludeHosts=VALUES), rule("b", mode="Audit", nodeAffinity={"required": ZONES})],
            pod(),
            id="audits",
        ),
    ],
)
def test_a_review_gives_up_early(written, subject):
    calls, compiled = calls_of(lambda: compile_team_policy(team_policy("a", *written), EMPTY))
    assert compiled.error is None
    assert calls < 3_000_000
    calls, decision = calls_of(lambda: place_pod(EMPTY, subject, Namespace("team", {}, compiled.rules)))
    assert TOO_MUCH in (decision.denial or decision.warnings[-1].text)
    assert calls < 1_000_000
    assert len(json.dumps(decision.patch)) < 2**20


def test_thousands_of_requirements_on_one_key_are_judged_with_little_work():
    written = team_policy("a", *rules(1, nodeAffinity={"required": [ONE_KEY]}))
    calls, compiled = calls_of(lambda: compile_team_policy(written, EMPTY))
    assert calls < 3_000_000
    calls, decision = calls_of(lambda: place_pod(EMPTY, pod(), Namespace("team", {}, compiled.rules)))
    assert decision.denial == 'rule "a/r0": no node can meet its nodeAffinity'
    assert calls < 1_000_000


def test_audited_rules_are_put_into_words_only_so_far():
    audited = [rule(f"r{number}", mode="Audit", nodeSelector={f"k{number}": "b"}) for number in range(99)]
    compiled = compile_team_policy(team_policy("a", rule(excludeHosts=VALUES), *audited), EMPTY)
    calls, decision = calls_of(lambda: place_pod(EMPTY, pod(), Namespace("team", {}, compiled.rules)))
    assert decision.warnings[-1].text.endswith("would change the pod's nodeAffinity")
    assert calls < 1_000_000


def test_a_team_does_not_use_up_the_work_of_the_cluster():
    compiled = compile_team_policy(
        team_policy("a", *rules(1, tolerations=[{"key": v} for v in VALUES])), EMPTY
    )
    daemon = pod(owner="DaemonSet")
    decision = place_pod(
        policy(rule(tolerations=[{"key": "k"}])), daemon, Namespace("team", {}, compiled.rules)
    )
    assert [outcome for _, outcome in decision.outcomes] == ["skipped", "applied"]


@pytest.mark.parametrize(
    "written",
    [[{}] * 80000, rules(1, excludeHosts=[1] * 120000), rules(100, tolerations=[1] * 999)],
    ids=["rules", "one list", "many lists"],
)
def test_the_search_for_mistakes_ends(written):
    calls, compiled = calls_of(lambda: compile_team_policy(team_policy("a", *written), EMPTY))
    assert str(compiled.error).endswith("and many more")
    assert calls < 500_000


def test_a_mistake_far_into_a_list_keeps_its_place():
    compiled = compile_team_policy(team_policy("a", rule(excludeHosts=[*VALUES[:2500], "{a} b"])), EMPTY)
    assert str(compiled.error).startswith('spec.rules[0].excludeHosts[2500]: "{a} b" is not a host name')


def test_wrong_types_and_nulls_at_every_level_are_mistakes_or_harmless():
    zone = term(expression("zone", "In", "$(namespace)"))
    everything = rule(
        match={"podSelector": {"matchLabels": {"a": "b"}}, "images": ["*"], "ownerKinds": ["Job"]},
        tolerations=[{"key": "k", "effect": "NoExecute", "tolerationSeconds": 5}],
        nodeAffinity={"required": [zone], "preferred": [{"weight": 1, "preference": zone}]},
        nodeSelector={"disk": "ssd"},
        excludeHosts=["old"],
    )
    sound, outcomes = team_policy("team", everything), set()
    for spec in each_damaged(sound["spec"]):
        compiled = compile_team_policy(sound | {"spec": spec}, EMPTY)
        decision = place_pod(
            EMPTY, pod(labels={"a": "b"}, owner="Job"), Namespace("shop", {}, compiled.rules)
        )
        outcomes.add((bool(compiled.rules), bool(decision.patch)))
    assert outcomes == {(False, False), (True, False), (True, True)}
