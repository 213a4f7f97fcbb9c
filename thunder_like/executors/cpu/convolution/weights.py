"""Rearranges weights into the panels that tiles read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    look_up,
)
from thunder_like.executors.cpu.native import Kernel, Table, Value, compile_kernel, pool
from thunder_like.executors.cpu.planning import Held
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.elements import widen
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import Tile, paired
from thunder_like.launch.plan import Buffer, Deferred, Launch, WorkingBuffer
from thunder_like.launch.status import Status

_STREAMS = 8  # more rows than this, a power of two apart, would evict one another
_TASK_WORDS = 1 << 13


@dataclass(frozen=True)
class Format:
    """A layout of weights, which `launch(tasks, weight, packed, *numbers)` writes."""

    key: Hashable  # equal for formats that lie alike
    words: int
    launch: Callable[..., None] = field(compare=False)
    tasks: int = field(compare=False)
    numbers: tuple[int, ...] = field(compare=False)
    must_be_finite: bool = field(default=False, compare=False)  # or the launch declines


class FrozenWeight(Held):
    """A weight that never changes, and so is packed once for each format."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.strides = tensor, tensor.shape, tensor.stride()
        self.dtype = tensor.dtype
        self._copies: dict[Format, torch.Tensor] = {}
        self._is_known_finite = False

    def packed(self, form: Format) -> torch.Tensor:
        if form not in self._copies or (form.must_be_finite and not self._is_known_finite):
            copy = pool.empty((form.words,), torch.float32)
            form.launch(form.tasks, self.tensor, copy, *form.numbers)
            self._is_known_finite |= form.must_be_finite
            self._copies.setdefault(form, copy)  # a sequence may have the first one's address
        return self._copies[form]


Weight: TypeAlias = Buffer | FrozenWeight


def unpacked(weight: Weight) -> Buffer | Deferred:
    return Deferred(lambda: weight.tensor) if isinstance(weight, FrozenWeight) else weight


def packed(weight: Weight, form: Format) -> tuple[Buffer | Deferred, list[Launch]]:
    """The weight in a format, and the launches that put it there.

    A plain tensor is packed on every call: a write through `.data` would go unnoticed.
    """
    if isinstance(weight, FrozenWeight):
        return Deferred(functools.partial(weight.packed, form)), []
    panels = WorkingBuffer(form.words)
    return panels, [Launch(form.launch, (form.tasks, weight, panels, *form.numbers))]


class _Record(NamedTuple):
    tap_table: Number
    taps: Number
    summed: Number  # in words
    summed_stride: Number
    results: Number
    result_stride: Number
    group_stride: Number
    group_columns: Number  # `results`, rounded up to whole panels
    task_steps: Number
    task_columns: Number


def panel_format(sweep: Sweep, tile: Tile, is_skipped: bool = False) -> Format:
    """The layout [group][panel][tap][summed word][column].

    If rows may be skipped, packing declines infinities, and keeps the two rows of a pair apart:
    see `interleaved`.
    """
    matrix, offsets = sweep.filter, tuple(offset for *_, offset in sweep.taps)
    summed = matrix.summed // (1 + tile.pairs)
    columns = parts(matrix.results, tile.columns) * tile.columns
    if matrix.result_stride < matrix.summed_stride:
        steps = _STREAMS * max(_TASK_WORDS // (_STREAMS * columns * max(len(offsets), 1)), 1)
        task = steps, columns
    else:
        panels = max(_TASK_WORDS // (max(summed * len(offsets), 1) * tile.columns), 1)
        task = summed, min(panels * tile.columns, columns)
    sizes = summed, matrix.summed_stride, matrix.results, matrix.result_stride
    record = _Record(Table(offsets), len(offsets), *sizes, matrix.group_stride, columns, *task)
    tasks = matrix.groups * parts(summed, task[0]) * parts(columns, task[1])
    words = matrix.groups * columns * len(offsets) * summed
    launch = _kernel(tile, matrix.dtype, is_skipped)
    key = matrix, offsets, tile, is_skipped and tile.pairs
    return Format(key, words, launch, tasks, record, is_skipped)


def gather(weight: Matrix, offset: Value, columns: Sequence[Value]) -> Value:
    """A vector of single loads, as they are in memory. Gather instructions are no quicker."""
    kernel = offset.function
    vector = kernel.constant(0, weight.pointer.pointee, len(columns))
    for lane, column in enumerate(columns):
        vector = kernel.insert(vector, kernel.load(weight.at(column, 0) + offset), lane)
    return vector


@functools.cache
def _kernel(tile: Tile, dtype: torch.dtype, is_skipped: bool) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    weight = declare_tensor(kernel, dtype)
    panels = kernel.pointer("float")
    record = declare(kernel, _Record)
    lanes = min(tile.lanes, _STREAMS)
    depth, probe = record.taps * record.summed, kernel.variable(kernel.constant(0, "i32", lanes))
    down = parts(record.summed, record.task_steps)
    across = parts(record.group_columns, record.task_columns)
    with kernel.loop(kernel.first, kernel.last) as task:
        group, first = task // (down * across), task // across % down * record.task_steps
        last = kernel.minimum(first + record.task_steps, record.summed)
        start = task % across * record.task_columns
        stop = kernel.minimum(
            start + record.task_columns, parts(record.results, tile.lanes) * tile.lanes
        )
        source = weight.starting_at(group * record.group_stride, 0)
        with kernel.loop(start, stop, lanes) as column:
            inside = column % tile.columns
            panel = panels + (group * record.group_columns + column - inside) * depth

            def copy(read: Callable[[Value], Value]) -> None:
                with kernel.loop(0, record.taps) as tap:
                    (origin,) = look_up(record.tap_table, tap)
                    target = panel + tap * record.summed * tile.columns
                    with kernel.loop(first, last) as step:
                        at = origin + step * (1 + tile.pairs) * record.summed_stride
                        rows = [read(at + record.summed_stride * n) for n in range(1 + tile.pairs)]
                        _store(tile, target + step * tile.columns, inside, rows, dtype, is_skipped)
                        for wide in (widen(row, dtype) for row in rows if is_skipped):
                            probe.set(probe.get() | kernel.bitcast(wide - wide, "i32"))

            with kernel.when(
                record.result_stride.equals(1) & (column + lanes <= record.results)
            ) as other:
                copy(lambda offset: kernel.load(source.at(offset, column), lanes))
                other()
                picked = [
                    kernel.minimum(column + lane, record.results - 1) for lane in range(lanes)
                ]
                columns = [each * record.result_stride for each in picked]
                copy(lambda offset: gather(source, offset, columns))
    kernel.fail_if(kernel.any(probe.get().differs(0)), Status.NOT_FINITE)
    return compile_kernel(kernel)


def interleaved(tile: Tile, low: Value, high: Value) -> list[Value]:
    """The words that pair two rows of bfloat16, which were packed to be skipped.

    x86's unpacking instructions take the first or the last four of every eight values. So each
    eight are four columns of one vector, and the same four of the next.
    """
    kernel, size = low.function, 2 * tile.lanes
    picks = [at + n + side for at in range(0, size, 8) for n in range(4) for side in (0, size)]
    words = []
    for start in range(0, tile.columns, size):
        rows = [kernel.load(row.pointing_to("i16") + start, size) for row in (low, high)]
        words += [kernel.shuffle(rows[0], rows[1], [n + half for n in picks]) for half in (0, 4)]
    return [kernel.bitcast(each, "float") for each in words]


def _store(
    tile: Tile, step: Value, column: Value, rows: list[Value], dtype: torch.dtype, is_skipped: bool
) -> None:
    kernel = step.function
    if not (tile.pairs and is_skipped):
        kernel.store(step + column, paired(*rows) if tile.pairs else widen(rows[0], dtype))
        return
    for number, row in enumerate(rows):
        for start in range(0, row.lanes, 4):
            at = column + start
            place = (at & -2 * tile.lanes) + (at & tile.lanes - 1) * 2 + (at // tile.lanes & 1) * 4
            four = kernel.shuffle(row, None, range(start, start + 4))
            kernel.store(step.pointing_to("i16") + (place + number * tile.columns), four)
