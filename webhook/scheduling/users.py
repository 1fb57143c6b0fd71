"""Which of a pod's claims its author bears out. Any tenant can write an owner or an annotation.

`user` is the `userInfo` of an admission review. Without one, as for a file, the pod is believed.
"""

from webhook.common.json import EMPTY, Json
from webhook.scheduling.pods import controller_of, is_mirror
from webhook.scheduling.workloads import builtin_kind

_DAEMON_SET_CONTROLLERS = (
    "system:serviceaccount:kube-system:daemon-set-controller",
    "system:kube-controller-manager",  # without --use-service-account-credentials
)
_ADMINISTRATORS = "system:masters"  # Small clusters run their controllers and kubelets as these.
_KUBELETS = "system:nodes"


def is_daemon_pod(metadata: Json, user: Json | None) -> bool:
    """Whether Kubernetes' own DaemonSet controller made the pod."""
    owner = controller_of(metadata)
    if owner is None or owner.get("kind") != "DaemonSet" or not builtin_kind(owner):
        return False
    return user is None or user.get("username") in _DAEMON_SET_CONTROLLERS or _is_in(user, _ADMINISTRATORS)


def is_mirror_pod(metadata: Json, user: Json | None) -> bool:
    """Whether a kubelet made the pod, to show a static pod."""
    if not is_mirror(metadata):
        return False
    if user is None or _is_in(user, _KUBELETS):
        return True
    # A controller copies the annotation from a tenant's template, so its pods do not count.
    return _is_in(user, _ADMINISTRATORS) and (controller_of(metadata) or EMPTY).get("kind") in (None, "Node")


def _is_in(user: Json, group: str) -> bool:
    return group in (user.get("groups") or ())
