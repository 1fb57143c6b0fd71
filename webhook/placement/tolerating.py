"""Adds a rule's toleration to a draft, so that it has the effect that it would have in the pod itself.

For a NoExecute taint, the first toleration that matches sets the time until eviction. The API server adds
entries for `not-ready` and `unreachable` before any webhook runs, so one that is appended would lose to them.
"""

from collections.abc import Sequence

from webhook.placement.draft import Draft, Subject
from webhook.scheduling.names import Json
from webhook.scheduling.pods import is_written_by_client
from webhook.scheduling.tolerations import covers, describe, tolerates

_LOST_NODE_TAINTS = [
    {"key": "node.kubernetes.io/not-ready", "effect": "NoExecute"},
    {"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"},
]
_LOST_NODE_KEYS = [taint["key"] for taint in _LOST_NODE_TAINTS]
_USUAL_SECONDS = 300
_STEPS_TO_ADD = 10
_STEPS_TO_COMPARE = 4


def with_toleration(pod: Subject, draft: Draft, new: Json, caveats: list[str]) -> Draft:
    """Adds to `caveats` if an earlier entry sets another time until eviction."""
    pod.budget.spend(_STEPS_TO_ADD + len(draft.tolerations) // 32)  # Copying the list is cheap.
    if not pod.toleration_positions:
        for position, toleration in enumerate(pod.original.tolerations):
            _remember(pod, toleration, position)
    if new.get("key") in (None, *_LOST_NODE_KEYS):
        pod.budget.spend(_STEPS_TO_COMPARE * len(draft.tolerations))
        draft = _with_defaults_overridden(pod, draft, new)
    if alike := _alike(pod, draft, new):
        pod.budget.spend(_STEPS_TO_COMPARE * len(alike))
        if winner := _earlier_time(alike, new):
            caveats.append(
                f"its toleration of {describe(new)} loses to the earlier one of {describe(winner)}, "
                "as the first that matches sets the time until eviction"
            )
        if any(covers(toleration, new) for toleration in alike):
            return draft
    _remember(pod, new, len(draft.tolerations))
    return draft._replace(tolerations=[*draft.tolerations, new])


def _alike(pod: Subject, draft: Draft, new: Json) -> list[Json]:
    """The draft's tolerations that could cover `new`, in their order.

    An index finds them, or a thousand rules would each look at a thousand entries. It may also name
    positions that a skipped rule had filled, which does no harm.
    """
    index = pod.toleration_positions
    key, value = _key_and_value(new)
    positions = {*index.get((key, value), ()), *index.get((key, None), ()), *index.get(("", None), ())}
    return [draft.tolerations[each] for each in sorted(positions) if each < len(draft.tolerations)]


def _remember(pod: Subject, toleration: Json, position: int) -> None:
    pod.toleration_positions.setdefault(_key_and_value(toleration), []).append(position)


def _key_and_value(toleration: Json) -> tuple[str, str | None]:
    """The value is None where any is tolerated."""
    value = None if toleration.get("operator") == "Exists" else toleration.get("value") or ""
    return toleration.get("key") or "", value


def _with_defaults_overridden(pod: Subject, draft: Draft, new: Json) -> Draft:
    tolerations, overridden = list(draft.tolerations), set(draft.overridden)
    for taint in _LOST_NODE_TAINTS:
        first = next((index for index, old in enumerate(draft.tolerations) if tolerates(old, taint)), None)
        if (
            first is not None
            and first not in overridden
            and tolerates(new, taint)
            and _is_default(pod, first)
        ):
            tolerations[first] = (
                new if covers(new, tolerations[first]) else _with_time(tolerations[first], new)
            )
            overridden.add(first)
            _remember(pod, tolerations[first], first)
    if tolerations == draft.tolerations:
        return draft._replace(overridden=frozenset(overridden))
    return draft._replace(tolerations=tolerations, overridden=frozenset(overridden))


def _with_time(default: Json, new: Json) -> Json:
    entry = {key: value for key, value in default.items() if key != "tolerationSeconds"}
    return entry | {key: value for key, value in new.items() if key == "tolerationSeconds"}


def _is_default(pod: Subject, position: int) -> bool:
    """Whether the API server added this entry, as far as the pod shows."""
    if position >= len(pod.original.tolerations):
        return False
    entry = pod.original.tolerations[position]
    seconds = entry.get("tolerationSeconds")
    has_its_shape = (
        entry.get("key") in _LOST_NODE_KEYS
        and entry.get("operator") == "Exists"
        and entry.get("effect") == "NoExecute"
        and seconds is not None
    )
    # Flags can set another time. Such an entry is surely the API server's only if the client wrote none.
    return has_its_shape and (
        seconds == _USUAL_SECONDS or is_written_by_client(pod.metadata, "tolerations") is False
    )


def _earlier_time(tolerations: Sequence[Json], new: Json) -> Json | None:
    """The entry that decides on eviction in place of `new`, if it decides otherwise."""
    if new.get("effect") not in (None, "NoExecute") or not new.get("key"):
        return None
    taint = {"key": new["key"], "value": new.get("value"), "effect": "NoExecute"}
    first = next((old for old in tolerations if tolerates(old, taint)), new)
    return None if first.get("tolerationSeconds") == new.get("tolerationSeconds") else first
