"""The standings as an SVG bar chart."""

from html import escape

from benchmarks.contenders import USHER

_PANELS = (
    ("CPU a review, µs", lambda each: each.cpu * 1e6),
    ("p99 latency at 16 connections, ms", lambda each: each.p99 * 1e3),
    ("Peak memory, MiB", lambda each: each.mebibytes),
)
_LEFT, _LONGEST, _ROW = 150, 420, 22


def draw(standings):
    shapes, top = [], 8
    for title, value_of in _PANELS:
        shapes.append(f'<text x="12" y="{top + 16}" font-weight="bold">{escape(title)}</text>')
        scale = _LONGEST / max(map(value_of, standings))
        for each in sorted(standings, key=lambda each: each.cpu):
            top += _ROW
            value, colour = value_of(each), "#0b6bcb" if each.name == USHER else "#9aa4af"
            end = _LEFT + value * scale
            shapes += [
                f'<text x="{_LEFT - 8}" y="{top + 16}" text-anchor="end">{escape(each.name)}</text>',
                f'<rect x="{_LEFT}" y="{top + 4}" width="{value * scale:.1f}" height="16" fill="{colour}"/>',
                f'<text x="{end + 6:.1f}" y="{top + 16}">{value:,.{int(value < 50)}f}</text>',
            ]
        top += _ROW + 14
    size = f'width="{_LEFT + _LONGEST + 70}" height="{top}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
