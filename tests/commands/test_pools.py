"""Pools, reservations and the other actions, in the commands that need no cluster."""

import json
from pathlib import Path

import pytest

from tests.commands.running import policy_file, usher, write
from tests.support.damage import each_damaged
from tests.support.engine import rule
from tests.support.objects import manifest, namespace, node, pod, priority_class, workload

POLICY = Path(__file__).parents[1] / "policy" / "pools.yaml"
ZONE = "topology.kubernetes.io/zone"
SPREAD = {"topologySpreadConstraints": [{"topologyKey": ZONE}]}
HARD = {"topologySpreadConstraints": [{"topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}]}
ANYWHERE = {"tolerations": [{"operator": "Exists"}]}
TENANT = namespace("tenant-a", pool="a")
SPOT = {"nodeSelector": {"pool": "spot"}, "taints": [{"key": "spot"}]}


def mutate(space, *objects, status=0):
    return usher("mutate", "-p", POLICY, "-n", space, "-o", "json", write("in.yaml", *objects), status=status)


def explain(space, *objects):
    result = usher("explain", "-p", POLICY, "-n", space, "-o", "json", write("in.yaml", *objects))
    return json.loads(result.stdout)["items"][0]


def test_a_policy_with_all_these_keys_has_no_warning():
    assert usher("check", POLICY).stderr == ""


@pytest.mark.parametrize(
    "made",
    [
        pod(nodeSelector={"pool": "gpu"}, **ANYWHERE),
        workload("DaemonSet", pod_spec={"nodeSelector": {"pool": "gpu"}, **ANYWHERE}),
    ],
)
def test_only_kube_system_is_exempt_from_a_reservation(made):
    assert "reserved. Für GPUs" in mutate("shop", made, status=1).stderr
    assert "no reservation holds for kube-system" in mutate("kube-system", made).stderr


def test_a_daemon_set_of_a_namespace_that_no_file_gives():
    result = mutate("shop", workload("DaemonSet", pod_spec=ANYWHERE))
    assert result.stderr.count("no labels assumed") == 1
    assert "affinity" in json.loads(result.stdout)["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("kind", "key"), [("Deployment", "pod-template-hash"), ("Job", "controller-uid"), ("StatefulSet", None)]
)
def test_a_template_gets_no_made_up_label(kind, key):
    _, admitted = json.loads(mutate("tenant-a", TENANT, workload(kind)).stdout)["items"]
    (constraint,) = admitted["spec"]["template"]["spec"]["topologySpreadConstraints"]
    assert constraint["labelSelector"] == {"matchLabels": {"app": "web"}}
    assert key in constraint["matchLabelKeys"] if key else "matchLabelKeys" not in constraint
    assert json.loads(mutate("tenant-a", TENANT, admitted).stdout)["items"][1] == admitted


def test_a_priority_class_is_assumed_unless_a_file_has_it():
    low = priority_class("batch-low", 1)
    usual = priority_class("usual", 2, globalDefault=True)
    result = mutate("tenant-a", pod(priorityClassName="usual"), TENANT, usual)
    assert 'the PriorityClass "batch-low" (assumed to exist)' in result.stderr
    assert json.loads(result.stdout)["items"][0]["spec"]["priorityClassName"] == "batch-low"
    assert "assumed" not in mutate("tenant-a", pod(), TENANT, low).stderr


def test_adapt_drops_the_limits_of_a_limit_range():
    defaults = manifest(
        "LimitRange", "defaults", spec={"limits": [{"type": "Container", "default": {"cpu": "1"}}]}
    )
    admitted = json.loads(mutate("burst", pod(), defaults).stdout)["items"][0]
    assert admitted["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "1"}}


def test_explain_names_who_asks_for_each_requirement():
    nodes = [node("a", {"pool": "a"}), node("gpu", {"pool": "gpu"})]
    _, gpu = explain("tenant-a", pod(**ANYWHERE), TENANT, *nodes)["nodes"]
    assert gpu["reasons"] == ['needs pool In [a], has "gpu" (rule tenants)']
    _, gpu = explain("shop", pod(**ANYWHERE), *nodes)["nodes"]
    assert gpu["reasons"] == ['needs pool NotIn [gpu], has "gpu" (guard of gpu)']


def test_explain_calls_a_pool_a_pool():
    wants_gpu = pod(containers=[{"name": "a", "image": "a", "resources": {"limits": {"nvidia.com/gpu": 1}}}])
    assert explain("shop", wants_gpu)["summary"] == "goes to the pool gpu"


@pytest.mark.parametrize(
    ("space", "key", "right", "wrong", "failure"),
    [
        ("batch", "routedTo", "spot", "gpu", 'expected "gpu", got "spot"'),
        ("tenant-a", "priorityClassName", "batch-low", "high", 'expected "high", got "batch-low"'),
        (
            "shop",
            "schedulerName",
            "default-scheduler",
            "volcano",
            'expected "volcano", got "default-scheduler"',
        ),
        ("tenant-a", "spreadOver", [ZONE], [], f"expected [], got [{ZONE}]"),
    ],
)
def test_what_a_case_can_expect(space, key, right, wrong, failure):
    cases = [
        {"name": "case", "namespace": space, "object": workload("Deployment"), "expect": {key: value}}
        for value in (right, wrong)
    ]
    output = usher(
        "test", "-p", POLICY, write("a.test.yaml", {"context": [TENANT], "cases": cases}), status=1
    ).stdout
    assert f"{key}: {failure}" in output
    assert output.endswith("1 passed, 1 failed\n")


def test_damage_to_these_fields_gives_no_traceback():
    spread = [{"topologyKey": "rack", "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]
    fields = {
        "topologySpreadConstraints": spread,
        "priorityClassName": "a",
        "priority": 1,
        "schedulerName": "b",
    }
    statuses = set()
    for damaged in each_damaged(fields):
        if isinstance(damaged, dict):
            file = write("in.yaml", TENANT, workload("Deployment", pod_spec=damaged))
            statuses.add(usher("explain", "-p", POLICY, "-n", "tenant-a", file, status=None).exit_code)
    assert {0, 2} <= statuses


@pytest.mark.parametrize(
    ("rules", "top", "text"),
    [
        ([rule("a", **SPREAD), rule("b", schedulerName="b"), rule("c", priorityClassName="c")], {}, None),
        ([rule("a", remove={"nodeLabels": ["a"]})], {}, None),
        ([rule("a", remove={})], {}, "has no action"),
        ([rule("a", schedulerName="default-scheduler")], {}, "changes no scheduler"),
        ([rule("a", route={"to": "zun"}, **SPREAD)], {}, "spreads nothing"),
        ([rule("a", **SPREAD) | {"match": {"ownerKinds": ["None"]}}], {}, "spreads nothing"),
        (
            [rule("a", remove={"tolerations": ["a"]}) | {"match": {"ownerKinds": ["DaemonSet"]}}],
            {},
            "removes nothing",
        ),
        (
            [rule("a", priorityClassName="a"), rule("b", priorityClassName="b")],
            {},
            '"b" never sets priorityClassName',
        ),
        (
            [rule("a", topologySpreadConstraints=[{"topologyKey": ZONE, "nodeTaintsPolicy": "Ignore"}])],
            {},
            "counts nodes",
        ),
        ([rule("a", route={"to": "zun", "when": "Overflow"}), rule("b", **HARD)], {}, "DoNotSchedule spread"),
        ([rule("a", route={"to": "zun", "when": "Overflow"}), rule("b", **SPREAD)], {}, None),
        ([rule("a", route={"to": "spot", "when": "Overflow"}, **HARD)], {"pools": {"spot": SPOT}}, None),
        (
            [rule("a", route={"to": "spot", "when": "Overflow"}, nodeSelector={"pool": "$(namespace)"})],
            {"pools": {"spot": SPOT}},
            None,
        ),
        (
            [rule("a", route={"to": "spot", "when": "Overflow"}, nodeSelector={"pool": "a"})],
            {"pools": {"spot": SPOT}},
            "that pool does not meet it",
        ),
        (
            [rule("a", route={"to": "spot", "when": "Overflow"})],
            {"pools": {"spot": SPOT | {"maxOverflowPods": 0}}},
            "pools.spot.maxOverflowPods is 0",
        ),
        (
            [rule("a", route={"to": "zun", "when": "Overflow"})],
            {"virtualNodes": {"zun": {"adapt": ["limits"]}}},
            "mends nothing",
        ),
        ([], {"pools": {"spot": SPOT | {"reservedFor": []}}}, None),
        ([], {"pools": {"spot": SPOT | {"reservedFor": {}}}}, "reserves nothing"),
        ([], {"pools": {"spot": SPOT | {"reservedFor": {"requests": ["gpu"]}}}}, "admits no pod"),
        ([], {"pools": {"spot": SPOT | {"message": "Ask."}}}, "is never shown"),
        ([], {"pools": {"spot": SPOT | {"daemonSets": "Patch"}}}, "keeps no DaemonSet off"),
    ],
)
def test_the_warnings_of_check(rules, top, text):
    warnings = json.loads(usher("check", policy_file(*rules, **top), "-o", "json").stdout)["warnings"]
    assert [text in warning["message"] for warning in warnings] == ([True] if text else [])
