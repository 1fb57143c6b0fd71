"""Tolerations and taints, as raw JSON."""

from collections.abc import Iterable, Sequence

from webhook.scheduling.names import Json

_DEFAULT_KEYS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_DEFAULT_SECONDS = 300


def tolerates(toleration: Json, taint: Json) -> bool:
    key, effect = toleration.get("key"), toleration.get("effect")
    if (key and key != taint.get("key")) or (effect and effect != taint.get("effect")):
        return False
    operator = toleration.get("operator") or "Equal"
    value, wanted = taint.get("value") or "", toleration.get("value") or ""
    if operator in ("Gt", "Lt"):
        try:
            return int(value) > int(wanted) if operator == "Gt" else int(value) < int(wanted)
        except ValueError:
            return False
    return operator == "Exists" or value == wanted


def untolerated(tolerations: Sequence[Json], taints: Iterable[Json]) -> list[Json]:
    """The taints that keep the scheduler from choosing a node."""
    left = []
    for taint in taints:
        for toleration in tolerations:
            if tolerates(toleration, taint):
                break
        else:
            if taint.get("effect") != "PreferNoSchedule":
                left.append(taint)
    return left


def toleration_for(taint: Json) -> Json:
    if not taint.get("value"):
        return {"key": taint["key"], "operator": "Exists", "effect": taint["effect"]}
    return {"key": taint["key"], "operator": "Equal", "value": taint["value"], "effect": taint["effect"]}


def covers(wide: Json, narrow: Json) -> bool:
    """Whether `wide` tolerates every taint that `narrow` does. For how long is another matter."""
    key, effect = wide.get("key"), wide.get("effect")
    if (key and key != narrow.get("key")) or (effect and effect != narrow.get("effect")):
        return False
    operator = wide.get("operator") or "Equal"
    if operator == "Exists":
        return True
    same_value = (wide.get("value") or "") == (narrow.get("value") or "")
    return same_value and operator == (narrow.get("operator") or "Equal")


def _is_default(toleration: Json) -> bool:
    return (
        toleration.get("tolerationSeconds") == _DEFAULT_SECONDS
        and toleration.get("key") in _DEFAULT_KEYS
        and toleration.get("operator") == "Exists"
        and toleration.get("effect") == "NoExecute"
    )


def with_toleration(tolerations: Sequence[Json], new: Json) -> Sequence[Json]:
    """Returns `tolerations` itself if nothing need change."""
    # The first match sets the time until eviction, so one appended after the API server's default would lose.
    may_replace = new.get("operator") == "Exists" and not _is_default(new)
    if may_replace and any(_is_default(each) and covers(new, each) for each in tolerations):
        return [new if _is_default(each) and covers(new, each) else each for each in tolerations]
    for each in tolerations:
        if covers(each, new):
            return tolerations
    return [*tolerations, new]


def describe(entry: Json) -> str:
    """A taint or a toleration as kubectl writes it."""
    text = entry.get("key") or "every taint"
    if value := entry.get("value"):
        text += f"={value}"
    if effect := entry.get("effect"):
        text += f":{effect}"
    if (seconds := entry.get("tolerationSeconds")) is not None:
        text += f" for {seconds}s"
    return str(text)
