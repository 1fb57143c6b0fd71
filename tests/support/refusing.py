"""An admission policy that refuses some updates, as a managed cluster's own do."""

import contextlib

from tests.support.api import RefusedError, url_path
from tests.support.waiting import eventually

_GROUP = "admissionregistration.k8s.io/v1"
ANSWER = "the provider forbids this"


@contextlib.contextmanager
def refusing(api, resource, allowed, probe):
    """Refuses updates for which the CEL expression `allowed` is false. `probe()` makes one such dry run."""
    common = {"apiVersion": _GROUP, "metadata": {"name": "refusing"}}
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": [resource]}
    policy = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": allowed, "message": ANSWER}],
    }
    binding = {"policyName": "refusing", "validationActions": ["Deny"]}
    api.create({**common, "kind": "ValidatingAdmissionPolicy", "spec": policy})
    api.create({**common, "kind": "ValidatingAdmissionPolicyBinding", "spec": binding})

    def is_refused():
        try:
            probe()
        except RefusedError as error:
            return ANSWER in str(error)
        return False

    try:
        eventually(is_refused)
        yield
    finally:
        for plural in ("validatingadmissionpolicybindings", "validatingadmissionpolicies"):
            api.request("DELETE", url_path(plural, "refusing", root=f"apis/{_GROUP}"))
    eventually(lambda: not is_refused())


def dry_patch(api, plural, name, body, namespace=None):
    options = {"headers": {"Content-Type": "application/merge-patch+json"}, "params": {"dryRun": "All"}}
    api.request("PATCH", url_path(plural, name, namespace), json=body, **options)


def keeping_taints(api, node):
    """As AKS does. `node` must have a taint."""
    allowed = "!has(oldObject.spec.taints) || has(object.spec.taints) && "
    allowed += "size(object.spec.taints) >= size(oldObject.spec.taints)"
    return refusing(api, "nodes", allowed, lambda: dry_patch(api, "nodes", node, {"spec": {"taints": None}}))
