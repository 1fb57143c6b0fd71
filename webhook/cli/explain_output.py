"""An explanation for people, with the answer in its first line, and for programs."""

import shutil
import sys
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from webhook.cli.terminal import show, styled
from webhook.placement.decision import Step
from webhook.reports.explanation import TEMPLATE_STEP, Explanation
from webhook.reports.node_groups import NodeGroup
from webhook.scheduling.names import Json
from webhook.scheduling.text import counted, printable

_MOST_IDLE_RULES = 8
_MOST_GROUPS = 10
_WIDEST_NAME = 28
_IDLE = ("unmatched", "disabled", "unreached")
_COLOURS = {"applied": "green", "denied": "red", "skipped": "yellow", "audited": "yellow"}
_WORDS = {"unmatched": "no match", "audited": "audit"}
_TOLD_BY_STEPS = ("skipped", "guard")


class _Row(NamedTuple):
    verdict: str
    colour: str | None
    name: str
    lines: Sequence[str]


def show_explanation(it: Explanation) -> None:
    colour = "red" if it.is_finding else "yellow" if it.unknown else "green"
    show(styled(f"{it.title} in {it.namespace} ", bold=True), styled(_answer(it), colour, bold=True))
    if it.drift:
        would = ", ".join(it.drift)
        _paragraph(
            f"It is older than the policy, or slipped past the webhook: today it would {would}.", "yellow"
        )
    if it.scheduler_says:
        _paragraph(f"The scheduler says: {it.scheduler_says}")
    _table("Rules", _rule_rows(it))
    _table("Nodes", _node_rows(it))
    audited = any(step.outcome == "audited" for step in it.decision.steps)
    told = (*_TOLD_BY_STEPS, "audit") if audited else _TOLD_BY_STEPS
    if warnings := [each.text for each in it.decision.warnings if each.reason not in told]:
        show()
        show(styled("Warnings", bold=True))
        for text in warnings:
            _paragraph(text, "yellow", "  ")
    if it.meant_rule:
        show()
        _paragraph(
            "podAntiAffinity selects pods, not hosts, so it keeps this pod off none of them.", "yellow"
        )
        _paragraph("This rule in the policy does:", "yellow")
        for line in it.meant_rule:
            show(styled(f"  {line}"))
    if not_judged := [*it.unknown, *(it.unjudged if it.nodes else ())]:
        show()
        _paragraph(f"Not judged: {', '.join(not_judged)}.", "yellow" if it.unknown else None)
    if not (it.nodes or it.has_cluster or it.decision.denial):
        show()
        _paragraph("To see which nodes fit, add --cluster or a file of nodes.")


def _answer(it: Explanation) -> str:
    decision, fitting = it.decision, it.fitting
    total = sum(len(group.names) for group in it.nodes)
    fits = f"fits {len(fitting) or 'none'} of {counted(total, 'node')}"
    if it.node and total > 1 and fitting == [it.node]:
        return f"is on {it.node}, the only one of {total} nodes that fits"
    if it.node:
        return f"is on {it.node}" + (f", and {fits}" if total else "")
    if fitting:
        fits += f": {_some(fitting)}"
    if it.is_live:
        return "has no node yet" + (f", and {fits}" if total else "")
    if decision.denial:
        by = next((step for step in decision.steps if step.outcome == "denied"), None)
        denied = "is denied" if it.is_refused else "has its pods denied"
        return f"{denied} by {_who(by)}" if by else denied
    if total:
        return fits
    if decision.route and not decision.route.is_overflow:
        return f"goes to the virtual node {decision.route.node.name}"
    acting = [_who(each) for each in decision.steps if each.outcome == "applied"]
    return f"is placed by {_some(acting)}" if acting else "is left as it is"


def _who(step: Step) -> str:
    if step.rule == TEMPLATE_STEP:
        return "the check of DaemonSets"
    return f"the guard of {step.rule}" if step.is_guard else f"rule {step.rule}"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= 3 else f"{names[0]}, {names[1]} and {len(names) - 2} more"


def _rule_rows(it: Explanation) -> list[_Row]:
    steps = it.decision.steps
    idle = sum(step.outcome in _IDLE for step in steps)
    if idle <= _MOST_IDLE_RULES:
        return [_rule_row(it, step) for step in steps]
    rows = [_rule_row(it, step) for step in steps if step.outcome not in _IDLE]
    return [*rows, _Row("no effect", None, counted(idle, "rule"), ["-o json says why, for each"])]


def _rule_row(it: Explanation, step: Step) -> _Row:
    verdict, colour = _WORDS.get(step.outcome, step.outcome), _COLOURS.get(step.outcome)
    lines = [step.why]
    if step.outcome == "audited":
        lines += [f"would {each}" for each in step.changes]
        lines = lines[1:] if lines[-1] != step.why and lines[-1].endswith(step.why) else lines
    elif step.changes:
        lines += [f"+ {each}" for each in step.changes]
    elif not step.is_guard:
        lines += [f"= {each}" for each in it.present.get(step.rule, ())]
    if it.is_live and step.outcome == "denied":
        verdict = "would deny"
    return _Row(verdict, colour, f"guard of {step.rule}" if step.is_guard else step.rule, lines)


def _node_rows(it: Explanation) -> list[_Row]:
    rows, groups = [], []
    for group in it.nodes:
        if it.node in group.names:
            rows.append(_Row("here", "red" if group.reasons else "green", str(it.node), _of_nodes(group)))
        if others := [name for name in group.names if name != it.node]:
            groups.append(group._replace(names=others))
    for group in groups[:_MOST_GROUPS]:
        verdict, colour = ("no", "red") if group.reasons else ("fits", "green")
        rows.append(_Row(verdict, colour, _some(group.names), _of_nodes(group)))
    if rest := sum(len(group.names) for group in groups[_MOST_GROUPS:]):
        rows.append(_Row("...", None, f"{rest} more", ["-o json lists every node"]))
    return rows


def _of_nodes(group: NodeGroup) -> list[str]:
    return [*map(str, group.reasons), *([f"preferred, weight {group.weight}"] if group.weight else [])]


def _table(title: str, rows: list[_Row]) -> None:
    if not rows:
        return
    show()
    show(styled(title, bold=True))
    first = max(len(row.verdict) for row in rows)
    lengths = (len(printable(row.name)) for row in rows if row.lines)
    second = max((each for each in lengths if each <= _WIDEST_NAME), default=0)
    indent = " " * (first + second + 6)
    for row in rows:
        name = printable(row.name)
        head = ["  ", styled(row.verdict, row.colour), " " * (first - len(row.verdict) + 2), name]
        lines = [part for line in row.lines for part in _wrapped(line, len(indent))]
        if lines and len(name) <= second:
            head += [" " * (second - len(name) + 2), lines.pop(0)]
        show(*head)
        for line in lines:
            show(indent, line)


def _paragraph(text: str, colour: str | None = None, indent: str = "") -> None:
    for line in _wrapped(text, len(indent)):
        show(indent, styled(line, colour))


def _wrapped(text: str, taken: int) -> list[str]:
    """In a pipe a line stays whole, for grep."""
    if not sys.stdout.isatty():
        return [printable(text)]
    width = max(40, shutil.get_terminal_size().columns - taken)
    return textwrap.wrap(
        printable(text), width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )


def as_json(it: Explanation) -> Json:
    decision = it.decision
    return {
        "kind": it.kind,
        "namespace": it.namespace,
        "name": it.name,
        "template": it.template,
        "summary": _answer(it),
        "node": it.node,
        "drift": list(it.drift),
        "denial": decision.denial,
        "warnings": [each.text for each in decision.warnings],
        "rules": [
            {
                "name": step.rule,
                "guard": step.is_guard,
                "outcome": step.outcome,
                "reason": step.why,
                "changes": list(step.changes),
            }
            for step in decision.steps
        ],
        "nodes": [
            {"name": name, "fits": not group.reasons, "weight": group.weight, "reasons": reasons}
            for group in it.nodes
            for reasons in [[str(each) for each in group.reasons]]
            for name in group.names
        ],
        "notJudged": [*it.unknown, *it.unjudged],
        "suggestedRule": "\n".join(it.meant_rule) or None,
    }
