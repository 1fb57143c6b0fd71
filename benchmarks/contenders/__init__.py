"""Usher and the webhooks that it is compared with, shown to give the same pods."""

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from benchmarks import samples
from benchmarks.load import Load, admitted
from tests.support.binaries import fetch
from tests.support.objects import affinity, container, expression, term
from tests.support.usher import Usher
from tests.support.waiting import eventually, free_port
from webhook.providers import PROVIDERS

HERE = Path(__file__).parent
USHER, OPA, OPA_UNCHECKED, BARE = "Usher", "OPA", "OPA without checks", "a bare handler"

_MOUNT = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
_POD_IP = {"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
# For each check, fields of a pod's spec and of its container that fail it.
_FAILING = {
    "limits": ({}, {"resources": {"requests": {"cpu": "1"}, "limits": {"cpu": "1"}}}),
    "volumes": ({"volumes": [{"name": "data", "configMap": {"name": "data"}}]}, _MOUNT),
    "init-containers": ({"initContainers": [container()]}, {}),
    "restart-policy": ({"restartPolicy": "Never"}, {}),
    "security-context": ({"securityContext": {"runAsNonRoot": True}}, {}),
    "host-access": ({"hostNetwork": True}, {}),
    "status-env": ({}, {"env": [_POD_IP]}),
    "command-variables": ({}, {"args": ["$(REGION)"]}),
    "extended-resources": ({}, {"resources": {"requests": {"example.com/gpu": "1"}}}),
    "names": ({}, {"image": "a" * 256}),
    "command": ({}, {"command": ["checkout"]}),
    "probes": ({}, {}),
    "requests": ({}, {}),
    "pull-secrets": ({"imagePullSecrets": [{"name": "registry"}]}, {}),
    "image": ({}, {"imagePullPolicy": "Never"}),
    "env": ({}, {"envFrom": [{"secretRef": {"name": "keys"}}]}),
    "empty-dir": ({"volumes": [{"name": "data", "emptyDir": {}}]}, _MOUNT),
    "dns": ({"hostname": "checkout"}, {}),
    "lifecycle": ({"terminationGracePeriodSeconds": 5}, {}),
    "service-account": ({"serviceAccountName": "checkout"}, {}),
    "other": ({}, {"tty": True}),
}


@contextlib.contextmanager
def webhooks():
    """By name. All present the same certificate."""
    with contextlib.ExitStack() as stack:
        usher = stack.enter_context(Usher("serve"))
        certs = usher.ca_file.parent
        expected, answer = admitted(usher, samples.review())

        def start(path, command):
            port = free_port()
            process = subprocess.Popen(command(port), stderr=subprocess.DEVNULL)
            stack.callback(process.wait)
            stack.callback(process.kill)
            server = SimpleNamespace(port=port, path=path, ca_file=usher.ca_file, process=process)
            eventually(Load(server, samples.review()).ask)
            return server

        def opa(checks):
            command = [fetch("opa ==1.17.0") / "opa", "run", "--server", "--log-level=error"]
            command += ["--skip-version-check", HERE / "route.rego", HERE / checks]
            command += [f"--tls-cert-file={certs}/tls.crt", f"--tls-private-key-file={certs}/tls.key"]
            return start("/", lambda port: [*command, f"--addr=127.0.0.1:{port}"])

        servers = {
            USHER: usher,
            OPA: opa("checks.rego"),
            OPA_UNCHECKED: opa("no_checks.rego"),
            BARE: start(
                "/", lambda port: [sys.executable, HERE / "bare.py", str(port), certs, answer["patch"]]
            ),
        }
        assert expected["spec"]["affinity"] == affinity(term(expression("type", "In", "virtual-kubelet")))
        for name, server in servers.items():
            assert admitted(server, samples.review())[0] == expected, f"{name} gives another pod"
        _compare_checks(usher, servers[OPA])
        yield servers


def _compare_checks(usher, opa):
    assert PROVIDERS["Zun"].checks.keys() - _FAILING.keys() == {"node-labels"}, (
        "checks.rego is behind Usher's checks"
    )
    for check, fields in _FAILING.items():
        verdict = _verdict(usher, *fields)
        assert check in verdict[1], f"the pod does not fail {check}"
        assert _verdict(opa, *fields) == verdict, f"OPA differs on {check}"
    own_terms = {"affinity": affinity(*(term(expression(key, "DoesNotExist")) for key in ("gpu", "spot")))}
    assert _verdict(opa, own_terms, {}) == _verdict(usher, own_terms, {})


def _verdict(server, spec_fields, container_fields):
    """The admitted pod, and the checks that the answer names."""
    review = samples.review()
    spec = review["request"]["object"]["spec"]
    spec |= spec_fields
    spec["containers"][0] |= container_fields
    pod, answer = admitted(server, review)
    said = " ".join(answer["warnings"]) if pod else answer["status"]["message"]
    return pod, PROVIDERS["Zun"].checks.keys() & re.findall(r"\[([a-z-]+)\] ", said)
