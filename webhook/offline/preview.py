"""What admission would make of manifests."""

from collections.abc import Sequence
from typing import NamedTuple

from webhook.common.json import EMPTY, Json
from webhook.common.patches import patched
from webhook.common.text import quoted
from webhook.documents.custom_workloads import custom_pod, pod_templates
from webhook.documents.manifests import Manifest
from webhook.offline.surroundings import Surroundings
from webhook.placement.daemonsets import place_daemon_set
from webhook.placement.decision import Decision, Namespace, Step
from webhook.placement.engine import place_pod
from webhook.placement.errors import NamespaceUnknownError
from webhook.scheduling.limit_ranges import with_default_resources
from webhook.scheduling.names import NAMESPACE_NAME
from webhook.scheduling.pods import display_name
from webhook.scheduling.workloads import (
    TEMPLATE_PATHS,
    builtin_kind,
    future_pod,
    template_of,
    template_patch,
    template_pointer,
)

_LEFT_OUT = "the webhook's registration leaves it out"
_DAEMON_SET_CONTROLLER = "system:serviceaccount:kube-system:daemon-set-controller"


class Preview(NamedTuple):
    """The fate of a pod, or of the pods of one template."""

    kind: str
    name: str
    namespace: Namespace
    decision: Decision  # its patch applies to the object in the file
    pod: Json  # as admission gets it; for a DaemonSet, before its template is patched
    placed: Json  # the pod by which nodes are chosen
    not_judged: Sequence[str]
    is_refused: bool = False  # whether the object itself is denied, and not only its pods
    template: str | None = None  # which one, where the object has several

    @property
    def title(self) -> str:
        return title_of(self.kind, self.name, self.template)


def title_of(kind: str, name: str, template: str | None = None) -> str:
    return f"{kind.lower()}/{name}" + (f" ({template})" if template else "")


def name_of(obj: Json) -> str:
    return display_name(obj.get("metadata") or EMPTY)


def makes_pods(obj: Json) -> bool:
    """Returns whether an object has a preview."""
    is_builtin = builtin_kind(obj) in ("Pod", *TEMPLATE_PATHS)
    return is_builtin or any(not template.problem for template in pod_templates(obj))


def rejections(manifest: Manifest) -> list[str]:
    """Returns a line for each field for which the API server will reject a manifest."""
    return [mistake.at(manifest.source) for mistake in manifest.unquoted]


def previews_of(surroundings: Surroundings, obj: Json, explain: bool = False) -> list[Preview]:
    """Returns one preview for a pod or a workload, one for each template of a custom one, and otherwise none.

    Raises NamespaceUnknownError if a rule needs labels that a cluster did not let the user read.
    """
    kind = builtin_kind(obj)
    if kind == "Pod":
        found = _preview_pod(surroundings, obj, obj, explain)
        return [found._replace(is_refused=bool(found.decision.denial))]
    if kind == "DaemonSet":
        return [_preview_daemon_set(surroundings, obj, explain)]
    if kind in TEMPLATE_PATHS:
        return [_preview_builtin(surroundings, kind, obj, explain)]
    templates = pod_templates(obj)
    previews = []
    for custom in templates:
        if custom.problem:
            continue
        found = _preview_pod(surroundings, obj, custom_pod(obj, custom), explain)
        found.decision.patch = template_patch(found.decision.patch, custom.template, custom.pointer)
        previews.append(found._replace(template=custom.field if len(templates) > 1 else None))
    return previews


def _preview_builtin(surroundings: Surroundings, kind: str, workload: Json, explain: bool) -> Preview:
    found = _preview_pod(surroundings, workload, future_pod(kind, workload), explain)
    found.decision.patch = template_patch(
        found.decision.patch, template_of(kind, workload), template_pointer(kind)
    )
    return found


def _preview_daemon_set(surroundings: Surroundings, daemon_set: Json, explain: bool) -> Preview:
    """Admission sees a DaemonSet first, and then its pods."""
    namespace = surroundings.namespace_of(daemon_set)
    own = Decision()
    if surroundings.is_covered(surroundings.cluster.daemon_set_coverage, namespace, daemon_set):
        own = place_daemon_set(
            surroundings.policy, daemon_set, surroundings.namespace(namespace), nodes=surroundings.nodes
        )
    stored = patched(daemon_set, own.patch)
    found = _preview_builtin(surroundings, "DaemonSet", stored, explain)
    unknown = list(dict.fromkeys([*found.not_judged, *unknown_nodes(own)]))
    found = found._replace(not_judged=unknown)
    if own.denial:
        return found._replace(decision=own, is_refused=True)
    found.decision.patch[:0] = own.patch
    found.decision.warnings[:0] = own.warnings
    # Its controller chooses nodes from the stored template, before any rule has seen a pod.
    return found._replace(pod=future_pod("DaemonSet", daemon_set), placed=future_pod("DaemonSet", stored))


def _preview_pod(surroundings: Surroundings, obj: Json, pod: Json, explain: bool) -> Preview:
    """Returns the preview of one pod of `obj`, with a patch that still applies to the pod."""
    namespace = surroundings.namespace(surroundings.namespace_of(obj))
    pod = with_default_resources(pod, surroundings.limit_ranges(namespace.name))

    def place(where: Namespace) -> Decision:
        return place_pod(surroundings.policy, pod, where, explain, surroundings.nodes, _creator(obj))

    if not surroundings.is_covered(surroundings.cluster.pod_coverage, namespace.name, pod):
        decision = Decision(
            steps=[Step(rule.name, "disabled", _LEFT_OUT) for rule in surroundings.policy.rules]
        )
        decision.warn("policy", f"{_LEFT_OUT}: no rule applies")
    elif surroundings.is_live:
        decision = place(namespace)
    else:
        try:
            decision = place(namespace)
            needs_labels = decision.lacks_namespace_labels
        except NamespaceUnknownError:
            needs_labels = True
        if needs_labels:
            namespace = namespace._replace(labels={NAMESPACE_NAME: namespace.name})
            decision = place(namespace)
            decision.warn("policy", f'namespace "{namespace.name}" is not among the files: no labels assumed')
    not_judged = [*surroundings.not_judged(namespace.name), *unknown_nodes(decision)]
    return Preview(
        obj["kind"], name_of(obj), namespace, decision, pod, patched(pod, decision.patch), not_judged
    )


def _creator(obj: Json) -> Json | None:
    """Returns the `userInfo` with which the object's pods reach admission; None if a file cannot tell."""
    kind = builtin_kind(obj)
    if kind == "Pod":
        return None
    return {"username": _DAEMON_SET_CONTROLLER} if kind == "DaemonSet" else {}


def unknown_nodes(decision: Decision) -> list[str]:
    """Returns the nodes that the engine lacked, as entries of a "Not judged" list."""
    return [f"the node {quoted(name)} (not known)" for name in sorted(decision.unknown_nodes)]
