"""Bar charts as SVG."""

import html
import itertools
from collections.abc import Sequence
from typing import NamedTuple

COLOURS = ("#999999", "#0072b2", "#e69f00", "#009e73")
_LABEL_WIDTH, _BAR_WIDTH, _VALUE_WIDTH, _PITCH = 400, 400, 110, 18


class Bar(NamedTuple):
    label: str
    value: float
    caption: str
    colour: str


def bar_chart(title: str, bars: Sequence[Bar], longest: float) -> str:
    """A dashed line marks 1, and bars are cut off at `longest`."""
    scale, height = _BAR_WIDTH / longest, _PITCH * (len(bars) + 3)
    shapes = [_text(_LABEL_WIDTH, _PITCH, title)]
    for y, bar in zip(itertools.count(2 * _PITCH, _PITCH), bars):
        length = min(_BAR_WIDTH, bar.value * scale)
        shapes += [
            _text(_LABEL_WIDTH - 6, y + 12, bar.label, "end"),
            f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{length:.1f}" height="{_PITCH - 3}" '
            f'fill="{bar.colour}"/>',
            _text(_LABEL_WIDTH + length + 4, y + 12, bar.caption),
        ]
    one = f"M{_LABEL_WIDTH + scale:.1f} {1.5 * _PITCH}V{height - _PITCH}"
    shapes.append(f'<path d="{one}" stroke="black" stroke-dasharray="3"/>')
    size = f'width="{_LABEL_WIDTH + _BAR_WIDTH + _VALUE_WIDTH}" height="{height}"'
    style = "font: 12px sans-serif; background: white"
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} style="{style}">'
    return "\n".join([opening, *shapes, "</svg>\n"])


def _text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}">{html.escape(content)}</text>'
