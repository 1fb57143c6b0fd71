"""A real kubectl reads what `mutate` prints as it reads the input, apart from Usher's changes."""

import json
import os
import random
import subprocess
from pathlib import Path

import jsonpatch
import pytest

from tests.commands.running import policy_file, usher, write
from tests.support.binaries import NEWEST, UnavailableError, control_plane_program
from tests.support.engine import rule

HEAD = "apiVersion: v1\nkind: Pod\nmetadata: {name: web}\n"
POD = HEAD + "spec:\n  containers:\n  - name: main\n    image: nginx\n"
OTHER = "apiVersion: example.com/v1\nkind: Other\nmetadata: {name: other}\nspec: "
INPUTS = {
    "a literal block at the end": POD + "    args:\n    - |\n      x",
    "a folded block at the end": OTHER + ">\n  x",
    "kept blank lines": OTHER + "|+\n  x\n\n---\n" + POD,
    "a merge below a key": OTHER + "{other: &other {a: theirs}, own: {a: mine, <<: *other}}",
    "a merge above a key": OTHER + "{<<: {a: theirs}, a: mine}",
    "several merges": OTHER + "{<<: [{a: 1}, {a: 2, b: 2}], <<: {b: 3}, !!merge <<: {c: 4}}",
    "a quoted merge key": OTHER + '{"<<": {a: 1}}',
    "binary": OTHER + "[!!binary aGVsbG8=, !!binary 4oJh, {!!binary aGk=: 1}]",
    "tags": OTHER + '[!!str 1, !!int "1", !!float 1, !!bool "yes", !!null "", ! ~, !own 1, !!set {a}]',
    "boolean and integer keys": OTHER + "{on: a, N: b, 010: c, 0x1F: d, 1_000: e, 'on': f, 2020-01-01: g}",
    "float keys": OTHER + "{1.10: a, 1e3: b, 1.23456789012: c, 1234567.0: d, 1e-7: e, 1e50: f, .nan: g}",
    "numbers": OTHER
    + "[1.0, 08, 0o17, -0b11, 0b-11, 1_, ._5, 1., 1e400, 1e21, 0000000000000000000000000010]",
    "text that looks like numbers": OTHER + "['0b-11', '.inf', '1_', '0000000000000000000000000010', '<<']",
    "seconds as a float": POD + "  tolerations: [{key: a, effect: NoExecute, tolerationSeconds: 3.6e+03}]",
    "seconds as a float in JSON": '{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}, "spec": '
    '{"tolerations": [{"key": "a", "effect": "NoExecute", "tolerationSeconds": 3600.0}]}}',
    "an empty argument": POD + "    args:\n    - a\n    -\n",
    "an empty label": POD.replace("web}", "web, labels: {a: }}"),
    "a boolean for text": POD + "    env: [{name: A, value: true}]\n",
    "a number for text": POD + "    args: [--port, 0800, 010]\n",
}


@pytest.fixture
def policy():
    return policy_file(rule(tolerations=[{"key": "added"}], excludeHosts=["old"], onConflict="Skip"))


def kubectl(*paths):
    """Returns the objects that kubectl reads, in order."""
    command = [
        control_plane_program("kubectl", NEWEST),
        "--kubeconfig",
        write("empty.conf"),
        "patch",
        "--local",
    ]
    command += ["--type", "merge", "-p", "{}", "-o", "json", *(f"--filename={path}" for path in paths)]
    text = subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout
    return json.loads("[" + text.replace("\n}\n{\n", "\n},\n{\n") + "]")


def assert_only_usher_changed(policy, *paths):
    """Returns how many objects Usher changed."""
    printed = usher("mutate", "-p", policy, *paths, status=None)
    assert printed.exit_code != 2, printed.stderr
    patches = usher("mutate", "-p", policy, *paths, "-o", "patch", status=printed.exit_code).stdout
    waiting = [patch for patch in map(json.loads, patches.splitlines()) if patch]
    changed = len(waiting)
    Path("out.yaml").write_text(printed.stdout, encoding="utf-8")
    for before, after in zip(kubectl(*paths), kubectl("out.yaml"), strict=True):
        was_changed = "pod-usher.io/rules" in json.dumps(after)
        expected = jsonpatch.apply_patch(before, waiting.pop(0)) if was_changed else before
        # As text, since True equals 1 in Python.
        assert json.dumps(after, sort_keys=True, indent=1) == json.dumps(expected, sort_keys=True, indent=1)
    assert waiting == []
    return changed


@pytest.mark.parametrize("name", INPUTS)
def test_an_input(policy, name):
    changed = assert_only_usher_changed(policy, write("in.yaml", INPUTS[name]))
    assert changed == INPUTS[name].count("Pod")


def test_public_manifests(policy):
    folder = os.environ.get("WORKLOAD_MANIFESTS")
    if not folder:
        raise UnavailableError("WORKLOAD_MANIFESTS names no folder of manifests")
    paths = sorted(path for path in Path(folder).rglob("*") if path.suffix in (".yaml", ".yml", ".json"))
    assert assert_only_usher_changed(policy, *paths) > 0


def test_any_text_survives_as_a_key_and_as_a_value(policy):
    dice = random.Random(1)
    pieces = [*"01 8_.+-:#~<=|>'\"\\\t\n\r\x85\xa0\u2028\ufeffeExobyNé", "---", "...", "null", "inf", "\n "]
    texts = ["".join(dice.choices(pieces, k=dice.randint(0, 5))) for _ in range(5000)]
    other = {"apiVersion": "example.com/v1", "kind": "Other", "metadata": {"name": "a"}}
    write("in.json", other | {"spec": {text: text for text in texts}})
    assert assert_only_usher_changed(policy, "in.json") == 0


def test_any_unquoted_scalar_means_the_same(policy):
    dice = random.Random(2)
    scalars = ["".join(dice.choices("0011789__.+-exXobB", k=dice.randint(2, 6))) for _ in range(5000)]
    lines = [f"\n- {scalar}: {scalar}" for scalar in scalars]
    assert assert_only_usher_changed(policy, write("in.yaml", OTHER + "".join(lines))) == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{~: a}", "kubectl reads this key as null"),
        ("[.inf]", "a number that JSON cannot hold"),
        ("!!int 1.5", '"1.5" is not a !!int'),
        ("!!binary a", "must be base64"),
        ("&a 1\n---\n" + OTHER + "*a", "an alias with no anchor"),
    ],
)
def test_what_kubectl_refuses_is_refused(text, message):
    assert message in usher("mutate", write("in.yaml", OTHER + text), status=2).stderr
    with pytest.raises(subprocess.CalledProcessError):
        kubectl("in.yaml")


def test_a_value_that_the_api_server_rejects_is_a_finding_of_each_command():
    write("in.yaml", INPUTS["a boolean for text"])
    said = "in.yaml:8: spec.containers[0].env[0].value: Kubernetes does not read this as text; quote it"
    assert said in usher("mutate", "in.yaml", status=1).stderr
    assert said in usher("explain", "in.yaml", status=1).stderr
    write("a.test.yaml", "cases: [{name: a, object: in.yaml, expect: {rules: []}}]")
    assert said in usher("test", "a.test.yaml", status=1).stdout


def test_a_test_file_keeps_its_spellings():
    write(
        "policy.yaml", "rules: [{name: a, match: {podSelector: {matchLabels: {on: 010}}}, excludeHosts: [x]}]"
    )
    subject = "{kind: Pod, metadata: {labels: {on: 010}}, spec: {containers: []}}"
    write(
        "a.test.yaml", f"policy: policy.yaml\ncases: [{{name: a, object: {subject}, expect: {{rules: [a]}}}}]"
    )
    assert "1 passed" in usher("test", "a.test.yaml").stdout
