"""The defaults that LimitRanges give to containers before any webhook sees the pod."""

from collections.abc import Sequence

from webhook.common.json import EMPTY, Json


def with_default_resources(pod: Json, limit_ranges: Sequence[Json]) -> Json:
    """Returns a pod, or a pod template, with the limits and requests that the API server would add."""
    defaults: dict[str, Json] = {"limits": {}, "requests": {}}
    for limit_range in limit_ranges:
        for item in (limit_range.get("spec") or EMPTY).get("limits") or ():
            if item.get("type") == "Container":
                # A LimitRange has defaults of its own: `max` for `default`, and that for `defaultRequest`.
                limits = (item.get("max") or EMPTY) | (item.get("default") or EMPTY)
                defaults["limits"] |= limits
                defaults["requests"] |= (
                    (item.get("min") or EMPTY) | limits | (item.get("defaultRequest") or EMPTY)
                )
    if not defaults["requests"]:
        return pod
    spec = dict(pod["spec"])
    for field in ("containers", "initContainers"):
        if spec.get(field):
            spec[field] = [_with_defaults(container, defaults) for container in spec[field]]
    return pod | {"spec": spec}


def _with_defaults(container: Json, defaults: dict[str, Json]) -> Json:
    resources = container.get("resources") or EMPTY
    limits = resources.get("limits") or EMPTY
    requests = limits | (resources.get("requests") or EMPTY)  # A limit without a request becomes one.
    filled = {"limits": defaults["limits"] | limits, "requests": defaults["requests"] | requests}
    return container | {"resources": resources | filled}
