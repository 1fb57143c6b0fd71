"""The latency that each contender adds to the creation of a pod, through a real API server."""

import base64
import random
import statistics
import time

import yaml

from benchmarks import samples
from benchmarks.contenders import HERE, OPA, USHER, webhooks
from benchmarks.figures import TIMES, Figure
from tests.support.binaries import NEWEST
from tests.support.control_plane import ControlPlane
from tests.support.objects import expression, namespace
from tests.support.registration import configurations
from tests.support.waiting import eventually

_FLAGS = (
    "--feature-gates=MutatingAdmissionPolicy=true",
    "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
)
_PODS = 600


def measure():
    with ControlPlane(NEWEST, _FLAGS) as cluster, webhooks() as servers:
        api, names = cluster.api, ["none", "usher", "guarded", "opa", "cel"]
        for name in names:
            api.create(namespace(name, contender=name))
        # The chart also registers /validate, a second call that neither rival's policy has a match for.
        usher = servers[USHER]
        for configuration in configurations(cluster, usher.url, usher.ca_file):
            called_for = ["usher", "guarded"] if configuration["kind"].startswith("Mutating") else ["guarded"]
            for entry in configuration["webhooks"]:
                entry["namespaceSelector"] = {
                    "matchExpressions": [expression("contender", "In", *called_for)]
                }
            api.create(configuration)
        api.create(_registration_of_opa(servers[OPA]))
        for obj in yaml.safe_load_all((HERE / "admission-policy.yaml").read_text()):
            api.create(obj)

        def create(name):
            began = time.perf_counter()
            stored = api.create(samples.pod(), name)
            return time.perf_counter() - began, (stored["spec"], stored["metadata"]["annotations"])

        eventually(lambda: create("usher")[1] == create("opa")[1] == create("cel")[1] != create("none")[1])
        eventually(lambda: create("guarded") and usher.metric("usher_reviews_total", path="validate"))
        seconds, chance = {name: [] for name in names}, random.Random(1)
        for _ in range(_PODS):
            for name in chance.sample(names, len(names)):
                seconds[name].append(create(name)[0])
    plain = statistics.median(seconds["none"])
    added = {name: (statistics.median(each) - plain) * 1e3 for name, each in seconds.items()}
    for what, mine, other, most in (
        ("Latency added to a pod's creation, against OPA, one call each", "usher", "opa", 1),
        ("The same, against MutatingAdmissionPolicy", "usher", "cel", None),
        ("The same with the guard's second call, against OPA's one", "guarded", "opa", None),
    ):
        detail = f"{added[mine]:.1f} against {added[other]:.1f} ms"
        yield Figure(what, added[mine] / added[other], TIMES, most, detail)


def _registration_of_opa(server):
    """One call, and none when a later webhook changes the pod."""
    bundle = base64.b64encode(server.ca_file.read_bytes()).decode()
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}
    entry = {
        "name": "opa.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{server.port}/", "caBundle": bundle},
        "rules": [rule],
        "namespaceSelector": {"matchLabels": {"contender": "opa"}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
    }
    kind, version = "MutatingWebhookConfiguration", "admissionregistration.k8s.io/v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": "opa"}, "webhooks": [entry]}
