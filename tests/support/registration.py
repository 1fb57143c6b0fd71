"""Registers a local `usher serve` with an API server, by the entries that the chart renders."""

import base64
import contextlib

from tests.support.api import RefusedError
from tests.support.helm import render
from tests.support.objects import ZUN_LABEL, pod
from tests.support.waiting import eventually

KINDS = ("MutatingWebhookConfiguration", "ValidatingWebhookConfiguration")


def configurations(cluster, url, ca_file=None, values=None):
    """Both, with `failurePolicy: Fail` unless the values say otherwise."""
    values = dict(values or {})
    values["webhook"] = {"failurePolicy": "Fail", **values.get("webhook", {})}
    rendered = render(values, kubernetes=f"{cluster.version}.0")
    found = [obj for obj in rendered.values() if obj["kind"] in KINDS]
    for entry in (entry for configuration in found for entry in configuration["webhooks"]):
        entry["clientConfig"] = {"url": url + entry["clientConfig"]["service"]["path"]}
        if ca_file:
            entry["clientConfig"]["caBundle"] = base64.b64encode(ca_file.read_bytes()).decode()
    return found


@contextlib.contextmanager
def registered(cluster, usher, values=None):
    """Enters once the API server calls both paths, and leaves once it has stopped."""
    probe = pod("probe", ZUN_LABEL, tolerations=[{"operator": "Exists"}])

    def calls():
        paths = ("mutate", "validate")
        before = [usher.metric("usher_reviews_total", path=path) for path in paths]
        with contextlib.suppress(RefusedError):
            cluster.api.create(probe, "default", dry_run=True)
        return [usher.metric("usher_reviews_total", path=p) > b for p, b in zip(paths, before, strict=True)]

    made = configurations(cluster, usher.url, usher.ca_file, values)
    for configuration in made:
        cluster.api.create(configuration)
    try:
        eventually(lambda: all(calls()))
        yield
    finally:
        for configuration in made:
            cluster.api.delete(configuration["kind"].lower() + "s", configuration["metadata"]["name"])
        if usher.process.poll() is None:
            eventually(lambda: not any(calls()))
