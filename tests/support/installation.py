"""Usher's namespace on a control plane: the policy's ConfigMap, and the processes that follow it."""

import base64
import json

from tests.support.objects import policy_configmap
from tests.support.usher import Usher


class Installation:
    """Stands for a namespace and a ConfigMap that exist already. `Installation.new` makes them."""

    def __init__(self, cluster, namespace, configmap="policy", user="admin", secret_name="tls"):
        self.cluster, self.namespace, self.user = cluster, namespace, user
        self.configmap, self.secret_name = configmap, secret_name

    @classmethod
    def new(cls, cluster, policy):
        installation = cls(cluster, cluster.api.new_namespace())
        installation.create_policy(policy)
        return installation

    @property
    def api(self):
        return self.cluster.api

    def create_policy(self, policy):
        """`policy` is the text, or what it would be parsed to."""
        self.api.create(policy_configmap(_text(policy), self.configmap), self.namespace)

    def policy(self):
        """Returns the policy's ConfigMap."""
        return self.api.get("configmaps", self.configmap, self.namespace)

    def set_policy(self, policy, labels=None):
        change = {"metadata": {"labels": labels or {}}, "data": {"policy.yaml": _text(policy)}}
        self.api.patch("configmaps", self.configmap, change, self.namespace)

    def set_mode(self, mode):
        """Sets the off switch, or removes it if `mode` is None."""
        change = {"metadata": {"annotations": {"pod-usher.io/mode": mode}}}
        self.api.patch("configmaps", self.configmap, change, self.namespace)

    def last_good(self):
        configmap = self.api.get("configmaps", f"{self.configmap}-last-good", self.namespace)
        return configmap["data"]["policy.yaml"]

    def replica(self, *flags, **options):
        """Returns `usher serve`, not started yet. It takes `user` or `kubeconfig`, and `Usher`'s options."""
        return self._process("serve", *flags, **options)

    def controller(self, *flags, **options):
        """Returns `usher control`, as `replica` does."""
        return self._process("control", *flags, **options)

    def _process(self, command, *flags, user=None, kubeconfig=None, **options):
        kubeconfig = kubeconfig or self.cluster.kubeconfig_as(user or self.user)
        following = ["--namespace", self.namespace, "--policy-configmap", self.configmap]
        return Usher(command, "--kubeconfig", kubeconfig, *following, *flags, **options)

    def secret(self):
        """Returns the Secret of self-managed certificates, which replicas name with `--cert-secret`."""
        return self.api.get("secrets", self.secret_name, self.namespace)

    def pem(self, key):
        return base64.b64decode(self.secret()["data"][key]).decode()

    def rotate(self, what):
        change = {"metadata": {"annotations": {"pod-usher.io/rotate": what}}}
        self.api.patch("secrets", self.secret_name, change, self.namespace)


def _text(policy):
    return policy if isinstance(policy, str) else json.dumps(policy)
