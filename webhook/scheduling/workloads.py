"""Workloads, and the pods that their controllers will make."""

from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY

TEMPLATE_PATHS = {
    "Deployment": ("spec", "template"),
    "ReplicaSet": ("spec", "template"),
    "ReplicationController": ("spec", "template"),
    "StatefulSet": ("spec", "template"),
    "DaemonSet": ("spec", "template"),
    "Job": ("spec", "template"),
    "CronJob": ("spec", "jobTemplate", "spec", "template"),
}
_GROUPS = ("", "apps", "batch", "extensions")


def builtin_kind(obj: Json) -> str | None:
    """The kind, unless it is a custom resource that only shares the name."""
    kind = obj.get("kind")
    group = str(obj.get("apiVersion") or "").rpartition("/")[0]
    return kind if isinstance(kind, str) and group in _GROUPS else None


def template_of(kind: str, workload: Json) -> Json:
    for key in TEMPLATE_PATHS[kind]:
        workload = workload.get(key) or EMPTY
    return workload


def template_pointer(kind: str) -> str:
    return "/" + "/".join(TEMPLATE_PATHS[kind])


def future_pod(kind: str, workload: Json) -> Json:
    """A pod as the workload's controller will submit it, but for hashes and ids, which are made up."""
    template = template_of(kind, workload)
    name = (workload.get("metadata") or EMPTY).get("name") or ""
    metadata = dict(template.get("metadata") or EMPTY)
    labels = dict(metadata.get("labels") or EMPTY)
    metadata.pop("name", None)
    metadata["generateName"] = f"{name}-"
    if kind == "Deployment":
        labels["pod-template-hash"] = "0"
    elif kind in ("Job", "CronJob"):
        job = name if kind == "Job" else f"{name}-0"
        labels = {"job-name": job, "batch.kubernetes.io/job-name": job} | labels
    elif kind == "StatefulSet":
        metadata["name"] = labels["statefulset.kubernetes.io/pod-name"] = f"{name}-0"
    owner = {"Deployment": "ReplicaSet", "CronJob": "Job"}.get(kind, kind)
    metadata["labels"] = labels
    metadata["ownerReferences"] = [{"kind": owner, "name": name, "controller": True}]
    spec = template.get("spec") or EMPTY
    if kind == "StatefulSet":
        volumes = [*_claims(workload), *(spec.get("volumes") or ())]
        spec = spec | {"volumes": volumes, "hostname": metadata["name"]}
    return {"metadata": metadata, "spec": spec}


def _claims(stateful_set: Json) -> list[Json]:
    templates = (stateful_set.get("spec") or EMPTY).get("volumeClaimTemplates") or ()
    names = [(each.get("metadata") or EMPTY).get("name") for each in templates]
    return [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in names]
