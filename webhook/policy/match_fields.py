"""The keys of a matcher: what each reads from a pod. A key of the model that is missing here is an error."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from webhook.scheduling import pods
from webhook.scheduling.subject import Subject

POD_SELECTOR, NAMESPACE_SELECTOR = "podSelector", "namespaceSelector"


class GlobField(NamedTuple):
    """A list of globs, of which one must match one of the pod's texts."""

    texts: Callable[[Subject], Collection[str]]
    ignores_case: bool = False  # The texts are in lower case, so the globs are made so too.


# In the order in which they are tried: the cheapest first.
GLOB_FIELDS = {
    "namespaces": GlobField(lambda pod: (pod.namespace,)),
    "serviceAccounts": GlobField(lambda pod: (pods.service_account(pod.spec),)),
    "ownerKinds": GlobField(lambda pod: pods.owner_kinds(pod.metadata), ignores_case=True),
    "requests": GlobField(lambda pod: pods.resource_names(pod.spec)),
    "images": GlobField(lambda pod: pods.images(pod.spec)),
}


def texts_of(pod: Subject, field: str) -> Collection[str]:
    return pod.once(GLOB_FIELDS[field].texts)
