"""Custom resources with pod templates, through `mutate`, `explain` and `test`."""

import json

import jsonpatch
import pytest
import yaml

from tests.commands.running import policy_file, usher, write
from tests.support.damage import each_damaged
from tests.support.engine import rule
from tests.support.objects import ZUN_LABEL, container, expression, node, required_terms, term

ROUTED = {"metadata": {"labels": ZUN_LABEL}, "spec": {"containers": [container()]}}
LIMITED = ROUTED | {"spec": {"containers": [container(resources={"limits": {"cpu": "1"}})]}}
ROLLOUT = ("argoproj.io/v1alpha1", "Rollout")
CLONE_SET = ("apps.kruise.io/v1alpha1", "CloneSet")
VOLCANO_JOB = ("batch.volcano.sh/v1alpha1", "Job")


def custom(api_version, kind, **spec):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "web"}, "spec": spec}


def cases(obj, expect):
    return write("a.test.yaml", {"cases": [{"name": "case", "object": obj, "expect": expect}]})


@pytest.mark.parametrize("kind", [ROLLOUT, CLONE_SET, ("example.com/v1", "Deployment")])
def test_each_command_judges_the_pod_template(kind):
    title = f"{kind[1].lower()}/web"
    limited = write("limited.yaml", custom(*kind, template=LIMITED))
    assert f"Denied: {title}: its pods will be denied" in usher("mutate", limited, status=1).stderr
    assert usher("explain", limited, status=1).stdout.startswith(f"{title} in default has its pods denied")
    assert "1 passed" in usher("test", cases(limited, {"denied": True, "because": "[limits]"})).stdout
    admitted = yaml.safe_load(usher("mutate", write("in.yaml", custom(*kind, template=ROUTED))).stdout)
    assert required_terms(admitted["spec"]["template"]) == [term(expression("type", "In", "virtual-kubelet"))]


@pytest.mark.parametrize(("kind", "owner"), [(ROLLOUT, "ReplicaSet"), (CLONE_SET, "CloneSet")])
def test_the_pods_have_the_owner_that_their_controller_gives_them(kind, owner):
    rules = [rule(name.lower(), {"ownerKinds": [name]}, excludeHosts=["a"]) for name in ("Deployment", owner)]
    subject = write("in.yaml", custom(*kind, template=ROUTED))
    admitted = yaml.safe_load(usher("mutate", "-p", policy_file(*rules), subject).stdout)
    assert admitted["spec"]["template"]["metadata"]["annotations"] == {"pod-usher.io/rules": owner.lower()}


def test_a_claim_template_is_a_volume_of_the_pods():
    template = ROUTED | {"spec": {"containers": [container(volumeMounts=[{"name": "a", "mountPath": "/a"}])]}}
    template["spec"]["volumes"] = [{"name": "a", "emptyDir": {}}]
    subject = custom(*CLONE_SET, template=template, volumeClaimTemplates=[{"metadata": {"name": "a"}}])
    assert "[volumes]" in usher("mutate", write("in.yaml", subject), status=1).stderr


def test_several_templates_are_each_judged():
    subject = custom(*VOLCANO_JOB, tasks=[{"template": LIMITED}, {"template": ROUTED}])
    result = usher("mutate", write("in.yaml", subject), "-o", "patch", status=1)
    assert "Denied: job/web (spec.tasks[0].template)" in result.stderr
    first, second = jsonpatch.apply_patch(json.loads(json.dumps(subject)), result.stdout)["spec"]["tasks"]
    assert first == {"template": LIMITED}
    assert required_terms(second["template"])
    items = json.loads(usher("explain", "in.yaml", "-o", "json", status=1).stdout)["items"]
    assert [(item["template"], bool(item["denial"])) for item in items] == [
        ("spec.tasks[0].template", True),
        ("spec.tasks[1].template", False),
    ]
    failed = usher("test", cases(subject, {"denied": True}), status=1).stdout
    assert "spec.tasks[1].template: denied: expected a denial" in failed


PATTERN = {"rules": [{"mutate": {"patchStrategicMerge": {"spec": {"template": ROUTED}}}}]}


@pytest.mark.parametrize(
    ("subject", "why"),
    [
        (custom(*ROLLOUT, workloadRef={"kind": "Deployment", "name": "a"}), "workloadRef"),
        (custom("app/v1", "Deployment", template=ROUTED), 'its apiVersion "app/v1"'),
        (custom("monitoring.coreos.com/v1", "Prometheus", replicas=2), "no pod template"),
        (custom("kyverno.io/v1", "ClusterPolicy", **PATTERN), "no pod template"),
        (custom(*CLONE_SET, podTemplate={"spec": {"containers": [{"name": "a"}]}}), "without an image"),
        (custom(*CLONE_SET, template={"spec": {"containers": "a"}}), "spec.containers must be a list"),
    ],
)
def test_one_that_cannot_be_judged_is_named_and_passes_through(subject, why):
    result = usher("mutate", write("in.yaml", subject))
    assert yaml.safe_load(result.stdout) == subject
    for text in (result.stderr, usher("explain", "in.yaml", status=2).stderr):
        assert f"Not judged: {subject['kind'].lower()}/web: " in text
        assert why in text
    assert why in usher("test", cases(subject, {"rules": []}), status=1).stdout


def test_a_resource_that_makes_no_pods_gets_no_word():
    objects = [
        custom("cert-manager.io/v1", "Certificate", secretName="a"),
        custom("apiextensions.k8s.io/v1", "CustomResourceDefinition", versions=[{"containers": {}}]),
    ]
    assert usher("mutate", "-p", policy_file(), write("in.yaml", *objects)).stderr == ""


def test_no_damaged_resource_gives_a_traceback():
    claims = [{"metadata": {"name": "a"}}]
    subjects = [custom(*kind, template=ROUTED, volumeClaimTemplates=claims) for kind in (ROLLOUT, CLONE_SET)]
    statuses = {
        usher(command, "-", stdin=json.dumps([damaged, node("a")]), status=None).exit_code
        for subject in subjects
        for damaged in each_damaged(subject, [None, 1, "", [None], {"x": None}])
        for command in ("explain", "mutate")
    }
    assert statuses == {0, 1, 2}
