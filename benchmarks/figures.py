"""A measured figure beside its target."""

import re
from typing import NamedTuple

TIMES = "\N{MULTIPLICATION SIGN}"


class Figure(NamedTuple):
    what: str
    value: float
    unit: str
    most: float | None = None  # the target
    detail: str = ""

    @property
    def is_missed(self):
        return self.most is not None and self.value > self.most

    def row(self):
        measured = _with_unit(self.value, self.unit) + (f" ({self.detail})" if self.detail else "")
        target = "" if self.most is None else f"≤ {_with_unit(self.most, self.unit)}"
        return f"| {self.what} | {measured} | {target}{' **missed**' if self.is_missed else ''} |"


def table(figures):
    return "\n".join(["| | Measured | Target |", "|---|---|---|", *(each.row() for each in figures)])


def with_rows(page, figures):
    """Returns the page with these rows renewed in its first table.

    A new row follows the figure before it, or ends the table if it is the first.
    """
    found = re.search(r"(^\|.*\n)+", page, flags=re.MULTILINE)
    rows = found[0].splitlines()
    position = len(rows) - 1
    for figure in figures:
        old = [number for number, row in enumerate(rows) if row.startswith(f"| {figure.what} |")]
        if old:
            position = old[0]
            rows[position] = figure.row()
        else:
            position += 1
            rows.insert(position, figure.row())
    return page[: found.start()] + "\n".join(rows) + "\n" + page[found.end() :]


def _with_unit(value, unit):
    number = f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 1 else f"{value:.2g}"
    return number + unit if unit == TIMES else f"{number} {unit}".strip()


def microseconds(*seconds):
    return " against ".join(f"{each * 1e6:,.0f}" for each in seconds) + " µs"
