"""Lays a stage's axes over a tile of rows and columns, and chooses the tile's size by rule.

A kernel's source depends on the tiling alone. The sizes are arguments, and the tile is chosen when
they are known, so layers of many sizes share a few kernels.
"""

import enum
from typing import NamedTuple

from thunder_like.executors.triton.machine import Machine
from thunder_like.fusion.expressions import Node, count
from thunder_like.fusion.stages import Stage
from thunder_like.ir.numbers import hint

LONGEST_HELD = 8192  # elements of a row that stay in registers
COALESCED = 64  # neighbours in memory that fill a cache line, in half precision
_SECTOR = 8  # and those that fill the least that memory delivers, in float32
_SHORT_COLUMN = 32
_SMALL = 1 << 16  # elements, for which sharing a launch matters more than the order of the loads


class Form(enum.Enum):
    FLAT = "pointwise"  # no rows: a program takes a run of all the points
    TILED = "tiled"  # pointwise too, but what depends on a row or a column alone is computed once
    HELD = "rows"  # the columns are reduced, and each row is loaded once
    LOOPED = "looped"  # the columns, or a share of them, are reduced in one loop for each pass
    TWO_WAY = "two_way"  # held rows, in a loop over a share of them that also reduces the columns


class Shape(NamedTuple):
    """What the choice of a tile depends on, apart from the sizes."""

    form: Form
    runs_down: bool = False  # whether neighbours in memory are in neighbouring rows


class Tiling(NamedTuple):
    shape: Shape
    rows: list[Node]
    columns: list[Node]
    outer: list[Node]  # a program has one point of these


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int
    programs: int


def is_two_way(stage: Stage) -> bool:
    return bool(stage.share and stage.reduced and stage.reduced != stage.shared)


def tiling_of(stage: Stage) -> Tiling:
    reduced = [member for member in stage.axes if member in stage.reduced]
    shared = [member for member in stage.axes if member in stage.shared]
    others = [member for member in stage.axes if member not in stage.reduced | stage.shared]
    if is_two_way(stage):
        return Tiling(Shape(Form.TWO_WAY), shared, reduced, others)
    if not (reduced or shared):
        return _pointwise(stage)
    length, runs_down = count(reduced), stage.axes[-1] in others
    longest = _SHORT_COLUMN if runs_down else LONGEST_HELD
    is_held = not stage.share and type(length) is int and 0 < length <= longest
    form = Form.HELD if is_held else Form.LOOPED
    return Tiling(Shape(form, runs_down), others, reduced or shared, [])


def _pointwise(stage: Stage) -> Tiling:
    flat = Tiling(Shape(Form.FLAT), [], stage.axes, [])
    if len(stage.axes) < 2 or hint(count(stage.axes)) <= _SMALL:
        return flat
    *outer, inner = stage.axes
    for index in sorted(stage.indices(stage.nodes), key=lambda index: -len(index.terms)):
        nearest = [member for member in outer if hint(index.terms.get(member, 0)) == 1]
        if nearest and abs(hint(index.terms.get(inner, 0))) > 1:
            if min(hint(nearest[0].extent), hint(inner.extent)) < 2 * _SECTOR:
                return flat  # the cache serves a few interleaved streams well enough
            outer.remove(nearest[0])
            return Tiling(Shape(Form.TILED, True), [*outer, nearest[0]], [inner], [])
    width = hint(inner.extent)
    fills_tiles = width % (COALESCED // 2) == 0 or (width % _SECTOR == 0 and width > 4 * COALESCED)
    return Tiling(Shape(Form.TILED), outer, [inner], []) if fills_tiles else flat


def ceiling(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


def choose_tile(shape: Shape, rows: int, columns: int, copies: int, machine: Machine) -> Tile:
    """`copies` counts the shares and the outer points, each of which has programs of its own."""
    form, whole_height, whole_width = shape.form, _power_of_two(rows), _power_of_two(columns)
    each = 8  # elements for a thread: 16 bytes in half precision
    if form is Form.FLAT:
        height, width = 1, 1024
    elif form is Form.TILED:
        is_wide = not shape.runs_down and (columns % 256 == 0 or columns > 2048)
        width, each = min(whole_width, 256 if is_wide else COALESCED), 16
        height = 2048 // width
    elif form is Form.TWO_WAY:
        # With fewer for each thread, the sums do not fit in the registers that a thread may have.
        width, each = whole_width, 16
        height = max(2048 // width, 1)
    elif shape.runs_down:
        is_enough = copies * ceiling(rows, COALESCED) >= machine.processors // 2
        height = min(whole_height, COALESCED if is_enough else _SECTOR)
        width = whole_width if form is Form.HELD else 2048 // height
        height = min(whole_height, max(height, 1024 // width)) if is_enough else height
    else:
        width = whole_width if form is Form.HELD else min(max(whole_width, 128), 4096)
        height = min(whole_height, max(1024 // width, 1))
    threads = min(max(height * width // each, machine.warp_size), 512)
    down = 1 if form is Form.TWO_WAY else ceiling(rows, height)
    across = ceiling(columns, width) if form in (Form.FLAT, Form.TILED) else 1
    return Tile(height, width, threads // machine.warp_size, copies * down * across)
