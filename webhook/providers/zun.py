"""The OpenStack Zun provider of virtual-kubelet: its node, and what it does with a pod.

Of a pod it passes on only the image, command, args, env, workingDir and imagePullPolicy of regular
containers. Each walk below visits a field once, as every routed pod pays for it.
"""

import re
from collections.abc import Iterator

from webhook.providers.checks import Finding, Level
from webhook.providers.zun_containers import (
    NO_RESTARTS,
    container_findings,
    resource_findings,
    security_findings,
)
from webhook.providers.zun_storage import storage_findings
from webhook.scheduling.names import HOSTNAME, NODE_LABEL_PREFIX, Json
from webhook.scheduling.pods import EMPTY, service_account
from webhook.scheduling.requirements import Labels, Requirement
from webhook.scheduling.systems import OS_LABEL
from webhook.scheduling.terms import Term

NODE_LABEL = {"key": "type", "value": "virtual-kubelet"}
NODE_NAME = "virtual-kubelet"
TAINT = {"key": "virtual-kubelet.io/provider", "value": "openstack", "effect": "NoSchedule"}
SYSTEM = Term.of([Requirement.equal(OS_LABEL, "linux")])
STOCK_LABELS = {"type": "virtual-kubelet", "kubernetes.io/role": "agent", "beta.kubernetes.io/os": "linux"}

CHECKS: dict[str, Level] = {
    "limits": "Deny",
    "volumes": "Deny",
    "init-containers": "Deny",
    "restart-policy": "Deny",
    "security-context": "Deny",
    "host-access": "Deny",
    "status-env": "Deny",
    "command-variables": "Deny",
    "extended-resources": "Deny",
    "names": "Deny",
    "command": "Warn",
    "probes": "Warn",
    "requests": "Warn",
    "pull-secrets": "Warn",
    "image": "Warn",
    "env": "Warn",
    "empty-dir": "Warn",
    "dns": "Warn",
    "lifecycle": "Warn",
    "service-account": "Warn",
    "node-labels": "Warn",
    "other": "Warn",
}

_TOKEN_PATH = "/var/run/secrets/kubernetes.io/serviceaccount"
_TOKEN_SECRET = re.compile(r".+-token-[a-z0-9]{5}")
_TOKEN_CONFIG_MAPS = ("kube-root-ca.crt", "openshift-service-ca.crt")
# Older clusters take these profiles as annotations.
_PROFILE_ANNOTATIONS = (
    "container.apparmor.security.beta.kubernetes.io/",
    "container.seccomp.security.alpha.kubernetes.io/",
    "seccomp.security.alpha.kubernetes.io/pod",
)
_NO_HOST = ("host-access", "Zun drops it, so the pod cannot do its job", "run the pod on a real node")
_NO_DNS = ("dns", "Zun drops it and sets up no cluster DNS", "use names that Neutron resolves")
# Fields that are lost whenever they are set: check, effect, remedy.
_DROPPED = {
    "initContainers": ("init-containers", "Zun never runs them", "move their work into a container"),
    "hostNetwork": _NO_HOST,
    "hostPID": _NO_HOST,
    "hostIPC": _NO_HOST,
    "shareProcessNamespace": _NO_HOST,
    "runtimeClassName": ("security-context", "Zun ignores it and uses its own runtime", "remove it"),
    "resourceClaims": (
        "extended-resources",
        "the node has no devices, so the pod stays Pending",
        "remove them",
    ),
    "imagePullSecrets": ("pull-secrets", "Zun drops them", "give the Zun hosts the registry's credentials"),
    "resources": ("requests", "Zun reserves and caps nothing", "do not rely on them"),
    "dnsConfig": _NO_DNS,
    "hostAliases": _NO_DNS,
    "hostname": _NO_DNS,
    "hostnameOverride": _NO_DNS,
    "subdomain": _NO_DNS,
    "activeDeadlineSeconds": ("lifecycle", "Zun never enforces it", "end the pod yourself"),
    "readinessGates": ("other", "the provider overwrites the status, gates too", "do not rely on them"),
    "ephemeralContainers": ("other", "Zun never runs them", "debug on a real node"),
}


def findings(metadata: Json, spec: Json, namespace: str, service_links: int = 0) -> list[Finding]:
    """Every check but `node-labels`, which judges the patched affinity."""
    found: list[Finding] = []
    for field, value in spec.items():
        if value and field in _DROPPED:
            check, effect, remedy = _DROPPED[field]
            found.append(Finding(check, f"spec.{field}", effect, remedy))
    found += _pod_findings(metadata, spec)
    if security := spec.get("securityContext"):
        found += security_findings(security, "spec.securityContext")
    if resources := spec.get("resources"):
        found += resource_findings(resources, "spec", is_sent=False)
    container_findings(spec, found)
    found += storage_findings(metadata, spec, namespace, service_links)
    if volumes := spec.get("volumes"):
        found += _volume_findings(volumes, spec)
    return found


def _pod_findings(metadata: Json, spec: Json) -> Iterator[Finding]:
    if spec.get("restartPolicy") in ("Never", "OnFailure"):
        yield Finding("restart-policy", "spec.restartPolicy", *NO_RESTARTS)
    if spec.get("hostUsers") is False:
        yield Finding("security-context", "spec.hostUsers", "Zun ignores it and makes no user namespace")
    if (spec.get("dnsPolicy") or "ClusterFirst") != "ClusterFirst":
        yield Finding(_NO_DNS[0], "spec.dnsPolicy", *_NO_DNS[1:])
    if spec.get("terminationGracePeriodSeconds") not in (None, 30):
        field = "spec.terminationGracePeriodSeconds"
        yield Finding("lifecycle", field, "Zun ignores it", "do not rely on it")
    if service_account(spec) != "default" and spec.get("automountServiceAccountToken") is not False:
        effect = "Zun mounts no token"
        yield Finding("service-account", "spec.serviceAccountName", effect, "pass credentials in env")
    for key, value in (metadata.get("annotations") or EMPTY).items():
        if key.startswith(_PROFILE_ANNOTATIONS) and value and value != "unconfined":
            yield Finding("security-context", f"metadata.annotations[{key}]", "Zun applies no profile")


def _volume_findings(volumes: list[Json], spec: Json) -> Iterator[Finding]:
    by_name = {volume.get("name"): volume for volume in volumes}
    users: dict[str, set[int]] = {}
    for index, container in enumerate(spec.get("containers") or ()):
        for mount in container.get("volumeMounts") or ():
            name = mount.get("name")
            if mount.get("mountPath") != _TOKEN_PATH or not _is_token(by_name.get(name, EMPTY), spec):
                users.setdefault(name, set()).add(index)
    for name, mounted_by in users.items():
        field = f"spec.volumes[{name}]"
        # A volume that names no source is an emptyDir.
        sources = {key for key, value in by_name.get(name, EMPTY).items() if value is not None}
        if name not in by_name or sources - {"name", "emptyDir"}:
            effect = "Zun mounts nothing, so files are missing and writes are lost"
            yield Finding("volumes", field, effect, "use env, or a real node")
        elif len(mounted_by) > 1:
            effect = "Zun does not share it between containers"
            yield Finding("volumes", field, effect, "share over localhost, or use a real node")
        else:
            yield Finding("empty-dir", field, "Zun drops it", "make sure that the image has the path")


def _is_token(volume: Json, spec: Json) -> bool:
    """The automatic service-account token: a Secret in old clusters, projected in new ones."""
    if secret := volume.get("secret"):
        name = secret.get("secretName") or ""
        # A generated name keeps 58 characters of its prefix, so a long account's loses "-token-".
        return bool(_TOKEN_SECRET.fullmatch(name)) or name[:-5] == f"{service_account(spec)}-token-"[:58]
    has_token = False
    for source in (volume.get("projected") or EMPTY).get("sources") or ():
        if source.get("serviceAccountToken") is not None:
            has_token = True
        elif not source.get("downwardAPI") and (
            (source.get("configMap") or EMPTY).get("name") not in _TOKEN_CONFIG_MAPS
        ):
            return False
    return has_token and (volume.get("name") or "").startswith("kube-api-access-")


def lacks_label(requirement: Requirement, label: Requirement, labels: Labels = STOCK_LABELS) -> bool:
    """Whether a Zun node with `labels`, known by `label`, fails a requirement."""
    key = requirement.key
    # Its name may be anything, and the controller sets Usher's own labels.
    if requirement.is_field or key in (HOSTNAME, label.key) or key.startswith(NODE_LABEL_PREFIX):
        return False
    return not requirement.admits(labels.get(key))


def label_finding(requirement: Requirement, is_known: bool) -> Finding:
    """`is_known` says that the real node was looked up."""
    if is_known:
        effect = "the Zun node does not meet it, so the pod stays Pending"
    else:
        effect = "a stock Zun node does not meet it, and the real one is not known"
    return Finding("node-labels", str(requirement), effect, "drop the requirement, or label the node")
