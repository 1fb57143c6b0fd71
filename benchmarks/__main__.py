"""Measures Usher beside its rivals, and against its targets. See docs/performance.md."""

import argparse
import re
import signal
import sys

from benchmarks import (
    audit,
    chart,
    commands,
    controllers,
    creation,
    floods,
    regression,
    replica,
    reviews,
    shortcuts,
    sizes,
)
from benchmarks.figures import table
from benchmarks.processes import ROOT, keep_bytecode
from tests.support.released import RELEASED


def main():
    standings = []
    parts = {
        "reviews": lambda: reviews.measure(standings),
        "regression": lambda: regression.measure(options.against),
        "shortcuts": shortcuts.measure,
        "creation": creation.measure,
        "sizes": sizes.measure,
        "replica": replica.measure,
        "floods": floods.measure,
        "pods": controllers.measure_pods,
        "nodes": controllers.measure_nodes,
        "large-cluster": controllers.measure_large_cluster,
        "large-pods": controllers.measure_large_pods,
        "audit": audit.measure,
        "commands": commands.measure,
    }
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these of: {', '.join(parts)}")
    parser.add_argument("--write", action="store_true", help="put the table and the chart into docs/")
    parser.add_argument(
        "--against", default=RELEASED, metavar="COMMIT", help="what `regression` compares with"
    )
    options = parser.parse_args()
    if unknown := set(options.parts) - parts.keys():
        parser.error(f"no part is called {min(unknown)}")
    if options.write and options.parts:
        parser.error("--write needs every part")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    keep_bytecode()
    figures = []
    for name in options.parts or parts:
        for figure in parts[name]():
            print(figure.row(), file=sys.stderr)
            figures.append(figure)
    print(f"\n{table(figures)}")
    if options.write:
        page = ROOT / "docs" / "performance.md"
        page.write_text(
            re.sub(
                r"(^\|.*\n)+", lambda _: f"{table(figures)}\n", page.read_text(), count=1, flags=re.MULTILINE
            )
        )
        page.with_suffix(".svg").write_text(chart.draw(standings))
    return 1 if any(each.is_missed for each in figures) else 0


if __name__ == "__main__":
    sys.exit(main())
