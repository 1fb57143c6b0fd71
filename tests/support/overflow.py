"""Pods that wait to overflow."""

from tests.support.objects import ZUN_TAINT, container, pod

SINCE = "2026-01-01T00:00:00Z"
TOO_BIG = [container(resources={"requests": {"cpu": "4100m"}})]  # for a real node
LARGE_PODS = 250


def stuck(reason="Unschedulable", status=None, metadata=None, **fields):
    obj = pod(**fields)
    obj["metadata"] |= {
        "resourceVersion": "7",
        "creationTimestamp": "2025-01-01T00:00:00Z",
        **(metadata or {}),
    }
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "lastTransitionTime": SINCE}
    return obj | {"status": {"phase": "Pending", "conditions": [condition], **(status or {})}}


def add_unschedulable(api, made, namespace):
    name = api.create(made, namespace)["metadata"]["name"]
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    status = {"conditions": [condition | {"lastTransitionTime": "2020-01-01T00:00:00Z"}]}
    api.patch("pods", f"{name}/status", {"status": status}, namespace)


def large_pod(number):
    return pod(f"large-{number}", containers=[container(args=["a" * 1_000_000])])


def tolerations_for_zun(obj):
    return [each for each in obj["spec"]["tolerations"] if each.get("key") == ZUN_TAINT["key"]]
