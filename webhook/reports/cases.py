"""Runs the cases of a test file."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from webhook.policy.compiled import Policy
from webhook.policy.documents import Document, decode, parse
from webhook.policy.mistakes import InvalidError, Mistake
from webhook.policy.validation import locate, validate
from webhook.reports.case_models import Case, Expectation, PolicyTest
from webhook.reports.explanation import Explanation, explain_manifest
from webhook.reports.manifests import Manifest, manifests_in
from webhook.reports.preview import Surroundings
from webhook.scheduling.names import Json
from webhook.scheduling.pods import EMPTY
from webhook.scheduling.text import printable, quoted, suggestion
from webhook.scheduling.workloads import TEMPLATE_PATHS, builtin_kind

_Location = tuple[str | int, ...]


class Result(NamedTuple):
    name: str
    line: int | None
    failures: list[str]  # printable lines; none if it passed


class CaseFile:
    def __init__(self, data: bytes, source: str) -> None:
        """Raises InvalidError."""
        documents = parse(decode(data, source, errors="replace"), source)
        if len(documents) > 1:
            message = "a second YAML document begins here; a test file is one"
            raise InvalidError(source, [Mistake(documents[1].line, "", message)])
        self._source = source
        self._document = documents[0] if documents else Document({}, 1, [])
        written = self._document.value if isinstance(self._document.value, dict) else EMPTY
        if "cases" not in written and str(written.get("kind") or "PolicyTest").lower() != "policytest":
            raise self._invalid(("kind",), f"this is a {quoted(written['kind'])}, not a test file")
        self.model = validate(PolicyTest, self._document, source)

    def run(self, policy: Policy, read: Callable[[str], list[Manifest]]) -> list[Result]:
        """`read` gives the objects at a path. Raises InvalidError."""
        shared = self._context(self.model.context, ("context",), read)
        results = []
        for index, case in enumerate(self.model.cases):
            own = self._context(case.context, ("cases", index, "context"), read)
            given = self._objects(case.object, ("cases", index, "object"), read)
            surroundings = Surroundings(policy, [*shared, *own, *given], self.model.namespace)
            found = explain_manifest(surroundings, self._subject(case, index, given))
            assert found is not None
            failures = [*surroundings.problems, *_differences(case.expect, found, surroundings)]
            line = locate(self._document, ("cases", index))[0]
            results.append(Result(printable(case.name), line, [printable(each) for each in failures]))
        return results

    def _context(
        self, sources: Sequence[str | Json], where: _Location, read: Callable[[str], list[Manifest]]
    ) -> list[Manifest]:
        return [
            each
            for index, source in enumerate(sources)
            for each in self._objects(source, (*where, index), read)
        ]

    def _objects(
        self, source: str | Json, where: _Location, read: Callable[[str], list[Manifest]]
    ) -> list[Manifest]:
        if isinstance(source, str):
            return read(source)
        return list(manifests_in(source, self._source, locate(self._document, where)[0]))

    def _subject(self, case: Case, index: int, given: list[Manifest]) -> Json:
        found = [each.object for each in given if builtin_kind(each.object) in ("Pod", *TEMPLATE_PATHS)]
        if len(found) != 1:
            raise self._invalid(
                ("cases", index, "object"), f"must hold one pod or workload, not {len(found)}"
            )
        if case.namespace is None:
            return found[0]
        return found[0] | {"metadata": (found[0].get("metadata") or EMPTY) | {"namespace": case.namespace}}

    def _invalid(self, where: _Location, message: str) -> InvalidError:
        return InvalidError(self._source, [Mistake(*locate(self._document, where), message)])


def _differences(expect: Expectation, found: Explanation, surroundings: Surroundings) -> Iterator[str]:
    denial = found.decision.denial
    if denial and not expect.denied:
        yield f"denied: expected the pod to be admitted, got: {denial}"
        return
    if expect.denied and not denial:
        yield f"denied: expected a denial, but it is admitted with rules {_listed(found.decision.applied)}"
    elif denial and expect.because and expect.because not in denial:
        yield f"because: expected {quoted(expect.because)} in: {denial}"
    if expect.rules is not None:
        yield from _of_rules(expect.rules, found)
    if expect.warnings is not None:
        yield from _of_warnings(expect.warnings, [each.text for each in found.decision.warnings])
    reasons = {name: group.reasons for group in found.nodes for name in group.names}
    for key, names in (("fits", expect.fits), ("doesNotFit", expect.does_not_fit)):
        for name in names:
            if name not in reasons:
                yield f"{key}: the context has no Node {quoted(name)}; {suggestion(name, surroundings.nodes)}"
            elif key == "fits" and reasons[name]:
                yield f"fits: {name} does not fit: {'; '.join(map(str, reasons[name]))}"
            elif key == "doesNotFit" and not reasons[name]:
                yield f"doesNotFit: {name} fits"


def _of_rules(expected: Sequence[str], found: Explanation) -> Iterator[str]:
    applied = found.decision.applied
    if set(expected) == set(applied):
        return
    yield f"rules: expected {_listed(expected)}, got {_listed(applied)}"
    steps = {step.rule: step for step in found.decision.steps if not step.is_guard}
    for name in expected:
        if name not in steps:
            yield f"  - {name}: no such rule; {suggestion(name, steps)}"
        elif name not in applied:
            yield f"  - {name}: {steps[name].outcome}: {steps[name].why}"
    yield from (f"  + {name}: {steps[name].why}" for name in applied if name not in expected)


def _of_warnings(expected: Sequence[str], warnings: Sequence[str]) -> Iterator[str]:
    for text in expected:
        if not any(text in each for each in warnings):
            yield f"warnings: none contains {quoted(text)}"
    for each in warnings:
        if not any(text in each for text in expected):
            yield f"warnings: not expected: {each}"


def _listed(names: Sequence[str]) -> str:
    return f"[{', '.join(names)}]"
