"""The guarantees, on generated pods and policies.

The nodes are every combination of the values in use and of one more, so "no node" in this small world
means no node in any.
"""

import copy
import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.placement import oracle
from tests.support.engine import admit, policy, warnings
from tests.support.objects import REQUIRED, affinity, container, expression, pod, required_terms
from webhook.placement.decision import Namespace
from webhook.placement.engine import place_pod
from webhook.placement.errors import NamespaceUnknownError

HOST = "kubernetes.io/hostname"
VALUES = {"pool": ["a", "team"], "cores": ["1", "3"], HOST: ["h1", "h2"]}
SPARE = {"pool": ["z"], "cores": ["0", "01", "2", "03", "4"], HOST: ["z"]}
NODES = [
    (name, {key: value for key, value in zip(VALUES, chosen, strict=True) if value})
    for name in ("n1", "n2", "z")
    for chosen in itertools.product(*([*VALUES[key], *SPARE[key], None] for key in VALUES))
]
EFFECTS = ["NoSchedule", "NoExecute"]
TAINTS = [
    {"key": key, "value": value, "effect": effect}
    for key in ("k", "node.kubernetes.io/not-ready", "other")
    for value in ("", "v", "other")
    for effect in EFFECTS
]
DEFAULTS = [
    {
        "key": f"node.kubernetes.io/{key}",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 300,
    }
    for key in ("not-ready", "unreachable")
]


def some(choices, least=1):
    return st.lists(st.sampled_from(choices), min_size=least, max_size=2, unique=True)


def maybe(**fields):
    return st.fixed_dictionaries({}, optional=fields)


def label_expressions(values):
    return st.sampled_from(sorted(values)).flatmap(
        lambda key: st.one_of(
            st.builds(
                lambda op, listed: expression(key, op, *listed),
                st.sampled_from(["In", "NotIn"]),
                some(values[key]),
            ),
            st.sampled_from([expression(key, "Exists"), expression(key, "DoesNotExist")]),
        )
    )


def labels(values):
    return maybe(**{key: st.sampled_from(each) for key, each in values.items()})


numeric = st.builds(expression, st.just("cores"), st.sampled_from(["Gt", "Lt"]), st.sampled_from("13"))
names = st.builds(
    expression, st.just("metadata.name"), st.sampled_from(["In", "NotIn"]), st.sampled_from(["n1", "n2"])
)
terms = st.fixed_dictionaries(
    {"matchExpressions": st.lists(label_expressions(VALUES) | numeric, min_size=1, max_size=2)},
    optional={"matchFields": st.lists(names, min_size=1, max_size=1)},
)
preferences = st.lists(
    st.fixed_dictionaries({"weight": st.sampled_from([1, 50]), "preference": terms}), max_size=2
)
keys = st.sampled_from(["k", "node.kubernetes.io/not-ready"])
tolerations = st.one_of(
    st.fixed_dictionaries(
        {"key": keys}, optional={"value": st.just("v"), "effect": st.sampled_from(EFFECTS)}
    ),
    st.fixed_dictionaries(
        {"operator": st.just("Exists")}, optional={"key": keys, "effect": st.sampled_from(EFFECTS)}
    ),
    st.builds(lambda seconds: DEFAULTS[0] | {"tolerationSeconds": seconds}, st.sampled_from([60, 300])),
)
actions = maybe(
    onConflict=st.just("Skip"),
    tolerations=st.lists(tolerations, max_size=2),
    excludeHosts=some(VALUES[HOST], least=0),
    nodeSelector=maybe(pool=st.sampled_from(["a", "$(namespace)"])),
    nodeAffinity=maybe(required=st.lists(terms, min_size=1, max_size=3), preferred=preferences),
)
rule_lists = st.lists(actions, min_size=1, max_size=3).map(
    lambda each: [{"name": f"r{number}", "match": {}, **fields} for number, fields in enumerate(each)]
)


@st.composite
def pods(draw):
    spec = draw(
        maybe(nodeSelector=labels({"pool": VALUES["pool"]}), tolerations=st.lists(tolerations, max_size=2))
    )
    if own := draw(st.lists(terms | st.just({}), max_size=3)):
        spec["affinity"] = affinity(*own) | {"podAffinity": {"future": 1}}
        spec["affinity"]["nodeAffinity"][REQUIRED]["future"] = 2
    if draw(st.booleans()):
        spec["tolerations"] = spec.get("tolerations", []) + DEFAULTS
    return pod(annotations=draw(labels({"note": ["x"]})), future={"field": [None]}, **spec)


def without_what_usher_may_change(original):
    rest = copy.deepcopy(original)
    rest["spec"].pop("tolerations", None)
    rest["metadata"].setdefault("annotations", {}).pop("pod-usher.io/rules", None)
    node_affinity = rest["spec"].setdefault("affinity", {}).setdefault("nodeAffinity", {})
    node_affinity.pop("preferredDuringSchedulingIgnoredDuringExecution", None)
    node_affinity.setdefault(REQUIRED, {}).pop("nodeSelectorTerms", None)
    return rest


@settings(max_examples=400)
@given(rule_lists, pods())
def test_exactly_the_right_nodes_and_taints_no_second_patch_and_nothing_else_touched(rules, original):
    compiled = policy(*rules)
    decision, patched = admit(compiled, original, "team")

    expected = [node for node in NODES if oracle.pod_admits(original, node)]
    was_stranded, applied = not expected, []
    for rule in rules:
        left = [node for node in expected if oracle.rule_admits(rule, node, "team")]
        if left or was_stranded:
            expected = left
            applied.append(rule)
        elif "onConflict" in rule:
            assert f'rule "{rule["name"]}" is skipped' in warnings(decision)
        else:
            assert decision.denial.startswith(f'rule "{rule["name"]}": ')
            return
    assert decision.denial is None
    assert decision.applied == [rule["name"] for rule in applied]
    assert [node for node in NODES if oracle.pod_admits(patched, node)] == expected
    if was_stranded:
        assert required_terms(patched) == required_terms(original)
        assert "no node can meet" in warnings(decision)

    wanted = [each for holder in (original["spec"], *applied) for each in holder.get("tolerations", [])]
    for taint in TAINTS:
        assert oracle.tolerated(patched["spec"].get("tolerations", []), taint) == oracle.tolerated(
            wanted, taint
        )

    assert admit(compiled, patched, "team")[0].patch == []
    assert without_what_usher_may_change(patched) == without_what_usher_may_change(original)


POD_LABELS = {"app": ["a", "b"], "tier": ["x", ""]}
NAMESPACES = ["shop", "shop-1", "s"]
NAMESPACE_LABELS = {"env": ["dev", "prod"]}


def selectors(values):
    return maybe(matchLabels=labels(values), matchExpressions=st.lists(label_expressions(values), max_size=2))


fields = {
    "namespaces": some(["shop", "shop-*", "s*", "*-1", "s?op", "*"], least=0),
    "serviceAccounts": some(["default", "ci", "c*", "[bc]i"]),
    "ownerKinds": some(["Job", "None", "StatefulSet"]),
    "images": some(["nginx", "ghcr/*", "*:1", "n*x"]),
    "requests": some(["cpu", "nvidia.com/gpu"]),
    "podSelector": selectors(POD_LABELS),
    "namespaceSelector": selectors(NAMESPACE_LABELS | {"kubernetes.io/metadata.name": NAMESPACES}),
}
matchers = some(sorted(fields), least=0).flatmap(
    lambda keys: st.fixed_dictionaries({k: fields[k] for k in keys})
)
containers = st.builds(
    container,
    image=st.sampled_from(["nginx", "ghcr/a/b:1"]),
    resources=maybe(requests=st.just({"cpu": "1"}), limits=st.just({"nvidia.com/gpu": "1"})),
)


@settings(max_examples=250)
@given(
    st.lists(
        st.tuples(st.lists(matchers, max_size=2), st.lists(matchers, max_size=1)), min_size=1, max_size=4
    ),
    st.builds(
        pod,
        labels=labels(POD_LABELS),
        owner=st.sampled_from([None, "Job"]),
        serviceAccountName=st.sampled_from(["default", "ci"]),
        initContainers=st.lists(containers, max_size=1),
    ),
    st.sampled_from(NAMESPACES),
    labels(NAMESPACE_LABELS),
)
def test_the_index_and_the_explanation_agree_with_plain_matching(pairs, subject, namespace, namespace_labels):
    namespace_labels |= {"kubernetes.io/metadata.name": namespace}
    rules = [{"name": f"r{n}", "match": match, "except": others} for n, (match, others) in enumerate(pairs)]

    def holds(listed):
        return any(oracle.matcher_holds(each, subject, namespace, namespace_labels) for each in listed)

    expected = [rule["name"] for rule in rules if holds(rule["match"]) and not holds(rule["except"])]
    compiled = policy(*rules)
    for explain in (False, True):
        decision = place_pod(compiled, subject, Namespace(namespace, namespace_labels), explain)
        assert decision.applied == expected
    assert [step.rule for step in decision.steps] == [rule["name"] for rule in rules]
    try:
        blind = place_pod(compiled, subject, Namespace(namespace))
    except NamespaceUnknownError:
        assert "env" in str(rules)
    else:
        assert blind.applied == expected
