"""Which pods a rule is for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from webhook.scheduling import pods
from webhook.scheduling.budget import Budget
from webhook.scheduling.globs import Globs
from webhook.scheduling.names import NAMESPACE_NAME, Json
from webhook.scheduling.requirements import Labels, Requirement, first_unmet
from webhook.scheduling.text import quoted, shortened

# What `unmet` gives when all else holds and the namespace's labels are not known.
UNKNOWN = "unknown"


class Candidate:
    """What matchers may ask of a pod."""

    __slots__ = ("_texts", "budget", "labels", "metadata", "namespace", "namespace_labels", "spec")

    def __init__(self, metadata: Json, spec: Json, namespace: str, namespace_labels: Labels | None) -> None:
        self.metadata, self.spec = metadata, spec
        self.labels: Labels = metadata.get("labels") or pods.EMPTY
        self.namespace, self.namespace_labels = namespace, namespace_labels
        self.budget = Budget()
        self._texts: dict[str, Collection[str]] = {}

    def texts(self, field: str) -> Collection[str]:
        """What the entries of a matcher's field are compared with."""
        if field == "namespaces":
            return (self.namespace,)
        if field == "serviceAccounts":
            return (pods.service_account(self.spec),)
        if field == "ownerKinds":
            return pods.owner_kinds(self.metadata)
        if field not in self._texts:
            self._texts[field] = (pods.images if field == "images" else pods.resource_names)(self.spec)
        return self._texts[field]


@dataclass(frozen=True, slots=True)
class Matcher:
    globs: Sequence[tuple[str, Globs]]  # by the key in the policy
    pod_selector: Sequence[Requirement]
    namespace_selector: Sequence[Requirement]

    @property
    def needs_namespace_labels(self) -> bool:
        return any(each.key != NAMESPACE_NAME for each in self.namespace_selector)

    def unmet(self, pod: Candidate) -> str | None:
        """The first field that does not hold."""
        pod.budget.spend(5 + 3 * (len(self.pod_selector) + len(self.namespace_selector)))
        if first_unmet(self.pod_selector, pod.labels):
            return "podSelector"
        for field, globs in self.globs:
            if not globs.match_any(pod.texts(field), pod.budget):
                return field
        if not self.namespace_selector:
            return None
        if self._unmet_by_namespace(pod):
            return "namespaceSelector"
        return UNKNOWN if pod.namespace_labels is None and self.needs_namespace_labels else None

    def _unmet_by_namespace(self, pod: Candidate) -> Requirement | None:
        if pod.namespace_labels is not None:
            return first_unmet(self.namespace_selector, pod.namespace_labels)
        on_the_name = (each for each in self.namespace_selector if each.key == NAMESPACE_NAME)
        return first_unmet(on_the_name, {NAMESPACE_NAME: pod.namespace})

    def why_not(self, pod: Candidate) -> str:
        field = self.unmet(pod)
        if field == "podSelector":
            return _lack(field, first_unmet(self.pod_selector, pod.labels), "pod", pod.labels)
        if field == "namespaceSelector":
            labels = pod.namespace_labels or {NAMESPACE_NAME: pod.namespace}
            return _lack(field, self._unmet_by_namespace(pod), "namespace", labels)
        if field is None or field == UNKNOWN:
            return "namespaceSelector needs the namespace's labels, which are not known"
        found = shortened(", ".join(sorted(pod.texts(field))), 200) or "none"
        return f"{field} wants {dict(self.globs)[field]}; the pod has {found}"

    def __str__(self) -> str:
        selectors = (("podSelector", self.pod_selector), ("namespaceSelector", self.namespace_selector))
        parts = [f"{field} {', '.join(map(str, selector))}" for field, selector in selectors if selector]
        return " and ".join([*parts, *(f"{field} {globs}" for field, globs in self.globs)]) or "every pod"


def _lack(field: str, wanted: Requirement | None, owner: str, labels: Labels) -> str:
    assert wanted is not None
    found = quoted(labels[wanted.key]) if wanted.key in labels else "no such label"
    return f"{field} wants {wanted}; the {owner} has {found}"


def any_holds(matchers: Sequence[Matcher], pod: Candidate) -> bool | None:
    """None if the answer hangs on a namespace whose labels are not known."""
    result: bool | None = False
    for matcher in matchers:
        unmet = matcher.unmet(pod)
        if unmet is None:
            return True
        if unmet == UNKNOWN:
            result = None
    return result
