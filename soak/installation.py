"""Two replicas of each command on a control plane, registered as the chart registers them."""

import contextlib
import threading

from soak import expectation
from soak.service import Service
from tests.support.api import RefusedError
from tests.support.objects import zun_node
from tests.support.registration import KINDS, configurations
from tests.support.usher import Usher
from tests.support.waiting import eventually

NAME = "pod-usher"  # of the namespace and of all that is in it
_CA_OVERLAP = 10


class Installation:
    def __init__(self, cluster, stack):
        self.cluster, self._local = cluster, threading.local()
        api = self.api
        for name, labels in (
            (NAME, {}),
            (expectation.SHARED, {}),
            (expectation.POOLED, {"own-pool": "true"}),
        ):
            api.create(
                {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
            )
        api.create(zun_node())
        self.unmutated = {
            kind: api.create(pod, namespace, dry_run=True)
            for kind, (namespace, pod) in expectation.PODS.items()
        }
        metadata = {"name": NAME, "labels": {"pod-usher.io/policy": "true"}}
        data = {"policy.yaml": expectation.policy(0)}
        api.create({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data}, NAME)

        flags = ["--kubeconfig", cluster.kubeconfig, "--namespace", NAME, "--policy-configmap", NAME]
        tls = [
            "--cert-secret",
            NAME,
            "--webhook-config",
            NAME,
            "--service",
            NAME,
            "--ca-overlap",
            _CA_OVERLAP,
        ]
        self.replicas = [Usher("serve", *flags, *tls) for _ in range(2)]
        self.controllers = [Usher("control", *flags) for _ in range(2)]
        self.service = Service(self.replicas)
        for configuration in configurations(cluster, self.service.new_url()):
            api.create(configuration)
        for each in self.replicas + self.controllers:
            stack.enter_context(each)
        eventually(lambda: len(self.service.endpoints) == len(self.replicas) and self._is_called())

    @property
    def api(self):
        """A client for each thread."""
        if not hasattr(self._local, "api"):
            self._local.api = self.cluster.api_as("admin")
        return self._local.api

    def _is_called(self):
        namespace, pod = expectation.PODS["plain"]
        return self.api.create(pod, namespace, dry_run=True)["metadata"].get("annotations")

    def leader(self):
        return eventually(
            lambda: [each for each in self.controllers if each.metric("usher_controller_leader")]
        )[0]

    def connect_anew(self):
        """An API server keeps to the connections that it has, so a replica that starts late gets no calls."""
        url = self.service.new_url()
        for plural in (kind.lower() + "s" for kind in KINDS):
            paths = [each["clientConfig"]["url"].rpartition("/")[2] for each in self.entries(plural)]
            patch = [
                {"op": "replace", "path": f"/webhooks/{index}/clientConfig/url", "value": f"{url}/{path}"}
                for index, path in enumerate(paths)
            ]
            self.api.patch(plural, NAME, patch)

    def entries(self, plural):
        return self.api.get(plural, NAME)["webhooks"]

    def ensure(self, obj, namespace=None):
        """Tries through an outage, in which a call can succeed and lose its answer."""

        def created():
            try:
                return self.api.create(obj, namespace)
            except RefusedError as error:
                if error.status != 409:
                    raise
                return True

        eventually(created)

    def discard(self, plural, name, namespace=None):
        with contextlib.suppress(RefusedError, OSError):
            self.api.delete(plural, name, namespace)
