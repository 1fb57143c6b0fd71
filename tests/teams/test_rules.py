"""What a team's rules come to, with no cluster."""

import json

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engine import admit, policy, rule, rules
from tests.support.objects import ZUN_TAINT, expression, team_policy, term
from tests.support.strategies import actions, maybe, pods
from webhook.placement.decision import Namespace
from webhook.placement.engine import place_pod
from webhook.policy.teams import combine, compile_team_policy

EMPTY = policy()
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def judged(name, count, created):
    obj = team_policy(name, *rules(count))
    obj["metadata"]["creationTimestamp"] = created
    return compile_team_policy(obj, EMPTY)


def test_the_oldest_get_room_first_and_all_run_by_name():
    result = combine([judged("a", 1, "2003"), judged("b", 2, "2002"), judged("c", 99, "2001")])
    assert [each.name for each in result.rules[:2]] == ["a/r0", "c/r0"]
    assert {name: problem.reason for name, problem in result.problems.items()} == {"b": "OverLimit"}


def test_bytes_add_up_over_a_namespace():
    large = [
        compile_team_policy(team_policy(name, rule(excludeHosts=["h" * 60] * 2100)), EMPTY) for name in "ab"
    ]
    assert "may have 256 KiB" in combine(large).problems["b"].message


@pytest.mark.parametrize(
    ("annotation", "is_valid"),
    [
        (json.dumps(team_policy("a", rule(match={"images": None})), separators=(",", ":")), False),
        (json.dumps(team_policy("a", rule(tolerations=None)), separators=(",", ":")), True),
        (json.dumps(team_policy("a", rule("edited", match={"images": None})), separators=(",", ":")), True),
        ('{"spec":null', True),
        ('[{"spec":null}]', True),
    ],
)
def test_the_annotation_of_kubectl_counts_only_while_it_is_current(annotation, is_valid):
    obj = team_policy("a", rule())
    obj["metadata"]["annotations"] = {LAST_APPLIED: annotation}
    assert (compile_team_policy(obj, EMPTY).error is None) == is_valid


to_the_virtual_node = st.sampled_from(
    [
        {"tolerations": [ZUN_TAINT]},
        {"tolerations": [ZUN_TAINT], "nodeSelector": {"type": "virtual-kubelet"}},
        {"nodeAffinity": {"required": [term(expression("type", "NotIn", "virtual-kubelet"))]}},
    ]
)
matchers = maybe(images=st.sampled_from([["ngin?"], ["other"]]))
routes = maybe(route=st.sampled_from([{"to": "zun"}, {"to": "zun", "when": "Overflow"}]))
modes = maybe(mode=st.sampled_from(["Enforce", "Audit", "Disabled"]))


def rule_lists(*parts):
    merged = st.tuples(*parts).map(lambda dicts: {key: each[key] for each in dicts for key in each})
    return st.lists(st.tuples(matchers, merged), min_size=1, max_size=3).map(
        lambda drawn: [rule(f"r{number}", match, **fields) for number, (match, fields) in enumerate(drawn)]
    )


@settings(max_examples=200)
@given(
    rule_lists(actions | to_the_virtual_node, modes),
    rule_lists(actions, routes, modes),
    pods(),
    st.booleans(),
)
def test_a_team_can_do_only_what_it_could_write_into_its_pods(own, central, original, zun_cannot_run_it):
    original["spec"]["hostNetwork"] = zun_cannot_run_it
    cluster = policy(*central, virtualNodes={"zun": {}})
    compiled = compile_team_policy(team_policy("own", *own), cluster)
    assert compiled.error is None
    together = place_pod(cluster, original, Namespace("team", {}, compiled.rules))

    alone, written_in = admit(policy(*own), original, "team")
    if alone.denial:
        assert together.denial == alone.denial.replace('rule "', 'rule "own/')
        return
    after, expected = admit(cluster, written_in, "team")
    assert bool(together.denial) == bool(after.denial)
    if not after.denial:
        assert (
            jsonpatch.apply_patch(original, json.loads(json.dumps(together.patch)))["spec"]
            == expected["spec"]
        )
        assert together.route == after.route
        assert together.applied == [f"own/{name}" for name in alone.applied] + after.applied
