"""Plays the kubelets of a control plane, and reads what Usher has made of their nodes."""

import itertools
import json
from datetime import UTC, datetime, timedelta

from tests.support.objects import affinity, expression, node, pod, term, workload
from tests.support.waiting import eventually

PREFIX = "pod-usher.node-restriction.kubernetes.io/"
_seconds = itertools.count()


def startup_taint(init, **fields):
    return {"key": f"startup-taint.cluster-autoscaler.kubernetes.io/{init}", **fields, "effect": "NoSchedule"}


def init_entry(name, namespace="default", **fields):
    daemon_set = {"namespace": namespace, "name": name}
    return {"daemonSet": daemon_set, "startupTaint": startup_taint(name)["key"], **fields}


def init_daemon_set(name, **pod_spec):
    return workload("DaemonSet", name, pod_spec={"tolerations": [{"operator": "Exists"}], **pod_spec})


def gated_pod(name, *inits):
    done = [expression(f"{PREFIX}init.{init}", "In", "done") for init in inits]
    return pod(name, affinity=affinity(term(*done)))


def ready_status(status="True"):
    """Each transition has a time of its own, and the clock is years behind the controller's."""
    when = datetime(2020, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_seconds))
    return {"conditions": [{"type": "Ready", "status": status, "lastTransitionTime": f"{when:%FT%TZ}"}]}


def booted_node(name, labels=None, taints=()):
    made = node(name, labels, taints)
    made["status"] |= {**ready_status(), "nodeInfo": {"bootID": "boot-1"}}
    return made


def crash_status(code=1, reason="Error"):
    container = {"name": "main", "image": "nginx", "imageID": "", "ready": False, "restartCount": 1}
    container["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
    container["lastState"] = {"terminated": {"exitCode": code, "reason": reason}}
    return {**ready_status("False"), "containerStatuses": [container]}


def usher_labels(raw):
    return {key.removeprefix(PREFIX) for key in raw["metadata"].get("labels", {}) if key.startswith(PREFIX)}


def taints_of(raw):
    return raw["spec"].get("taints") or []


class Kubelets:
    def __init__(self, api, namespace):
        self.api, self.namespace = api, namespace

    def labels(self, name):
        return usher_labels(self.api.get("nodes", name))

    def taints(self, name):
        return taints_of(self.api.get("nodes", name))

    def record(self, name, key):
        annotations = self.api.get("nodes", name)["metadata"].get("annotations", {})
        return json.loads(annotations.get(f"pod-usher.io/{key}", "{}"))

    def events(self, name, reason):
        return self.api.events("default", reason, name)

    def pod(self, init, name):
        """The one that the DaemonSet controller made for the node, once the scheduler has bound it."""
        where = {"labelSelector": f"app={init}", "fieldSelector": f"spec.nodeName={name}"}
        return eventually(lambda: self.api.list("pods", self.namespace, **where))[0]

    def report(self, init, name, status=None):
        found = self.pod(init, name)["metadata"]["name"]
        self.api.patch("pods", f"{found}/status", {"status": status or ready_status()}, self.namespace)

    def reboot(self, name, boot):
        self.api.patch("nodes", f"{name}/status", {"status": {"nodeInfo": {"bootID": boot}}})

    def set_ready(self, name, status):
        self.api.patch("nodes", f"{name}/status", {"status": ready_status(status)})
