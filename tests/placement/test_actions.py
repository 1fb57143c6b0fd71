"""What each action does to a pod, with the faults that other webhooks have had."""

import gc

import pytest

from tests.support.engine import admit, policy, rule, warnings
from tests.support.objects import PREFERRED, ZUN_LABEL, affinity, expression, pod, required_terms, term
from webhook.policy.load import default_policy

HOST = "kubernetes.io/hostname"
PREFIX = "pod-usher.node-restriction.kubernetes.io/"
A = {"key": "a", "operator": "Exists"}
B = {"key": "b", "value": "1", "effect": "NoSchedule"}
NOT_READY = {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"}
UNREACHABLE = NOT_READY | {"key": "node.kubernetes.io/unreachable"}
DEFAULTS = [each | {"tolerationSeconds": 300} for each in (NOT_READY, UNREACHABLE)]
SSD, GPU = expression("disk", "In", "ssd"), expression("gpu", "Exists")
INITS = {"setup": {"daemonSet": {"namespace": "x", "name": "y"}}}


def tolerations_after(own, *added):
    return admit(policy(rule(tolerations=added)), pod(tolerations=own))[1]["spec"]["tolerations"]


def requiring(*terms, **fields):
    return rule(nodeAffinity={"required": terms}, **fields)


def test_a_toleration_is_appended_and_the_others_stay():
    assert tolerations_after([A, *DEFAULTS], B) == [A, *DEFAULTS, B]
    assert tolerations_after(None, B) == tolerations_after([], B) == [B]


@pytest.mark.parametrize(
    "own", [B, B | {"operator": "Equal"}, {"key": "b", "value": "1"}, {"key": "b", "operator": "Exists"}]
)
def test_a_toleration_that_is_covered_is_not_added(own):
    assert tolerations_after([own], B) == [own]


@pytest.mark.parametrize(
    "own", [B | {"value": "2"}, B | {"effect": "NoExecute"}, B | {"operator": "Gt"}, B | {"key": "c"}]
)
def test_a_toleration_with_only_a_like_one_is_added(own):
    assert tolerations_after([own], B) == [own, B]


def test_the_default_300_seconds_are_replaced_in_place_but_not_the_pods_own_choice():
    assert tolerations_after([A, *DEFAULTS], NOT_READY) == [A, NOT_READY, DEFAULTS[1]]
    chosen = NOT_READY | {"tolerationSeconds": 20}
    assert tolerations_after([chosen], NOT_READY) == [chosen]


@pytest.mark.parametrize(
    ("action", "expected"),
    [
        ({"excludeHosts": ["Host2", "host1", "HOST1"]}, expression(HOST, "NotIn", "host1", "host2")),
        ({"excludeNodes": ["gpu-*"]}, expression(f"{PREFIX}excluded.rule", "DoesNotExist")),
        ({"nodeSelector": {"pool": "$(namespace)"}}, expression("pool", "In", "shop")),
        ({"requireNodeInit": ["setup"]}, expression(f"{PREFIX}init.setup", "In", "done")),
        ({"avoidUnstableNodes": True}, expression(f"{PREFIX}unstable", "DoesNotExist")),
    ],
)
def test_a_requirement_goes_into_every_term(action, expected):
    compiled = policy(rule(**action), nodeInit=INITS)
    assert required_terms(admit(compiled, pod(), "shop")[1]) == [term(expected)]
    patched = admit(compiled, pod(affinity=affinity(term(SSD), term(GPU))), "shop")[1]
    assert required_terms(patched) == [term(SSD, expected), term(GPU, expected)]


def test_an_empty_list_of_hosts_does_nothing():
    assert "affinity" not in admit(policy(rule(excludeHosts=[], excludeNodes=[])), pod())[1]["spec"]


def test_alternatives_multiply_into_a_flat_list_without_the_impossible_ones():
    own, hdd = expression(HOST, "NotIn", "x"), expression("disk", "In", "hdd")
    patched = admit(policy(requiring(term(SSD), term(GPU))), pod(affinity=affinity(term(own), term(hdd))))[1]
    assert required_terms(patched) == [term(own, SSD), term(own, GPU), term(hdd, GPU)]


def test_a_term_that_holds_an_alternative_or_matches_nothing_stays_as_it_is():
    invalid = term(expression("zone", "NotIn", "not a value"))
    own = [term(GPU | {"values": []}), {}, invalid]
    assert (
        required_terms(admit(policy(requiring(term(SSD), term(GPU))), pod(affinity=affinity(*own)))[1]) == own
    )


def test_a_preference_is_appended_once():
    wanted = {"weight": 50, "preference": term(expression("pool", "In", "$(namespace)"))}
    own = {"weight": 1, "preference": term(GPU)}
    compiled = policy(*(rule(name, nodeAffinity={"preferred": [wanted]}) for name in "ab"))
    patched = admit(compiled, pod(affinity={"nodeAffinity": {PREFERRED: [own]}}), "shop")[1]
    in_shop = {"weight": 50, "preference": term(expression("pool", "In", "shop"))}
    assert patched["spec"]["affinity"] == {"nodeAffinity": {PREFERRED: [own, in_shop]}}


def test_a_route_tolerates_the_taint_and_requires_the_label():
    spec = admit(default_policy(), pod(labels=ZUN_LABEL))[1]["spec"]
    assert spec["affinity"] == affinity(term(expression("type", "In", "virtual-kubelet")))
    assert spec["tolerations"] == [
        {
            "key": "virtual-kubelet.io/provider",
            "operator": "Equal",
            "value": "openstack",
            "effect": "NoSchedule",
        }
    ]
    assert admit(default_policy(), pod())[0].patch == []


def test_all_rules_apply_in_order_and_are_named():
    compiled = policy(
        rule("z", tolerations=[B]), rule("no", {"namespaces": ["x"]}), requiring(term(SSD), name="a")
    )
    patched = admit(compiled, pod(annotations={"kept": "yes"}))[1]
    assert patched["metadata"]["annotations"] == {"kept": "yes", "pod-usher.io/rules": "z,a"}
    assert (patched["spec"]["tolerations"], required_terms(patched)) == ([B], [term(SSD)])


@pytest.mark.parametrize("metadata", [None, {}, {"annotations": None}, {"generateName": "job-"}])
@pytest.mark.parametrize("own", [None, {}, {"nodeAffinity": None}, {"nodeAffinity": {}}])
def test_missing_parents_are_made(metadata, own):
    patched = admit(policy(requiring(term(SSD))), pod(affinity=own) | {"metadata": metadata})[1]
    assert patched["metadata"]["annotations"] == {"pod-usher.io/rules": "rule"}
    assert required_terms(patched) == [term(SSD)]


def test_a_copied_annotation_decides_nothing_and_is_corrected():
    copied = pod(annotations={"pod-usher.io/rules": "rule,other"})
    patched = admit(policy(rule(tolerations=[B])), copied)[1]
    assert patched["spec"]["tolerations"] == [B]
    assert patched["metadata"]["annotations"] == {"pod-usher.io/rules": "rule"}
    assert admit(policy(), copied)[1]["metadata"]["annotations"] == {}


@pytest.mark.parametrize(("spare", "fits"), [(22, True), (21, False)])
def test_the_annotation_is_left_out_if_it_would_not_fit(spare, fits):
    full = pod(annotations={"a": "é" * 1000 + "x" * (256 * 1024 - 2001 - spare)})
    patched = admit(policy(rule(tolerations=[B])), full)[1]
    assert ("pod-usher.io/rules" in patched["metadata"]["annotations"]) == fits
    assert patched["spec"]["tolerations"] == [B]


@pytest.mark.parametrize(
    ("spec", "earlier", "source"),
    [
        ({"nodeSelector": {"disk": "hdd"}}, {}, "the pod's nodeSelector"),
        ({"affinity": affinity(term(expression("disk", "In", "hdd")))}, {}, "the pod's nodeAffinity"),
        ({}, {"nodeSelector": {"disk": "hdd"}}, 'rule "first"'),
    ],
)
def test_a_denial_names_the_rule_and_the_clash(spec, earlier, source):
    decision, _ = admit(
        policy(rule("first", **earlier), rule("fast", nodeSelector={"disk": "ssd"})), pod(**spec)
    )
    assert (
        decision.denial
        == f'rule "fast": nodeSelector requires disk In [ssd], but {source} requires disk In [hdd]'
    )
    assert decision.patch == []


def test_skip_leaves_out_the_whole_rule():
    skipped = rule("fast", onConflict="skip", tolerations=[A], nodeSelector={"disk": "ssd"})
    decision, patched = admit(
        policy(skipped, rule("next", tolerations=[B])), pod(nodeSelector={"disk": "hdd"})
    )
    assert patched["spec"]["tolerations"] == [B]
    assert patched["metadata"]["annotations"] == {"pod-usher.io/rules": "next"}
    assert warnings(decision).startswith('rule "fast" is skipped: nodeSelector requires')


def alternatives(key, count):
    return [term(expression(key, "In", str(number))) for number in range(count)]


def test_too_many_terms_are_a_denial_even_under_skip():
    def placed(own, added):
        compiled = policy(requiring(*alternatives("b", added), onConflict="Skip"))
        return admit(compiled, pod(affinity=affinity(*alternatives("a", own))))

    assert len(required_terms(placed(16, 16)[1])) == 256
    assert len(required_terms(placed(300, 1)[1])) == 300
    assert "more than 256 required" in placed(16, 17)[0].denial
    assert "more than 300 required" in placed(300, 2)[0].denial


def test_a_thousand_rules_may_all_apply_to_one_pod():
    compiled = policy(*(rule(f"r{number}", excludeHosts=[f"h{number}"]) for number in range(1000)))
    assert len(required_terms(admit(compiled, pod())[1])[0]["matchExpressions"]) == 1000


def test_globs_that_would_take_too_long_are_a_denial_but_never_in_audit():
    costly = {"images": [f"*{number}*a*b*c" for number in range(5000)]}
    subject = pod(containers=[{"name": "main", "image": "a" * 100_000}])
    assert "too much work" in admit(policy(rule(match=costly)), subject)[0].denial
    decision, _ = admit(policy(rule("costly", costly, mode="Audit"), rule(tolerations=[B])), subject)
    assert (decision.denial, decision.applied) == (None, ["rule"])


def test_a_policy_that_is_replaced_leaves_nothing_for_the_garbage_collector():
    written = rule(match={"podSelector": {"matchLabels": {"a": "b"}}}, nodeAffinity={"required": [term(SSD)]})
    policy(written)  # The first load builds the models' validators.
    gc.collect()
    gc.disable()
    try:
        policy(written)
        assert gc.collect() == 0
    finally:
        gc.enable()
