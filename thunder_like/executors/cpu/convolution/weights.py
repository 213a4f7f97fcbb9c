"""Rearranges weights into the panels that tiles read."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu.convolution.geometry import Sweep
from thunder_like.executors.cpu.convolution.records import (
    declare,
    declare_tensor,
    look_up,
    working_memory,
)
from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel, empty
from thunder_like.executors.cpu.native.recipes import Table
from thunder_like.executors.cpu.toolkit.division import Number, parts
from thunder_like.executors.cpu.toolkit.elements import widen
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.tiles import Tile, paired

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


class FrozenWeight:
    """A weight that never changes, and so is packed once for each format."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.strides = tensor, tensor.shape, tensor.stride()
        self._copies: dict[Format, torch.Tensor] = {}

    def packed(self, form: Format) -> torch.Tensor:
        if (copy := self._copies.get(form)) is None:
            copy = empty((form.words,), torch.float32)
            form.launch(form.tasks, self.tensor, copy, *form.numbers)
            self._copies[form] = copy
        return copy


Weight: TypeAlias = torch.Tensor | FrozenWeight


def as_tensor(weight: Weight) -> torch.Tensor:
    return weight.tensor if isinstance(weight, FrozenWeight) else weight


def packed(weight: Weight, form: Format, thread_words: int) -> tuple[torch.Tensor, int, Any]:
    """The weight in a format, the address of the threads' scratch, and the owner of that.

    A plain tensor is packed on every call: a write through `.data` would go unnoticed.
    """
    if isinstance(weight, FrozenWeight):
        memory, scratch = working_memory(0, thread_words)
        return weight.packed(form), scratch, memory
    memory, scratch = working_memory(form.words, thread_words)
    form.launch(form.tasks, weight, memory, *form.numbers)
    return memory, scratch, memory


class _Plan(NamedTuple):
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


def panel_format(sweep: Sweep, tile: Tile, must_be_finite: bool = False) -> Format:
    """The layout [group][panel][tap][summed word][column]. Packing raises IndexError if it must."""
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
    plan = _Plan(Table(offsets), len(offsets), *sizes, matrix.group_stride, columns, *task)
    tasks = matrix.groups * parts(summed, task[0]) * parts(columns, task[1])
    words = matrix.groups * columns * len(offsets) * summed
    launch = _kernel(tile, matrix.dtype, must_be_finite)
    return Format((matrix, offsets, tile), words, launch, tasks, plan)


def gather(weight: Matrix, offset: Value, columns: Sequence[Value]) -> Value:
    """A vector of single loads, as they are in memory. Gather instructions are no quicker."""
    kernel = offset.function
    vector = kernel.constant(0, weight.pointer.pointee, len(columns))
    for lane, column in enumerate(columns):
        vector = kernel.insert(vector, kernel.load(weight.at(column, 0) + offset), lane)
    return vector


@functools.cache
def _kernel(tile: Tile, dtype: torch.dtype, must_be_finite: bool) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    weight, panels, plan = (
        declare_tensor(kernel, dtype),
        kernel.pointer("float"),
        declare(kernel, _Plan),
    )
    lanes = min(tile.lanes, _STREAMS)
    depth, probe = plan.taps * plan.summed, kernel.variable(kernel.constant(0, "i32", lanes))
    down, across = parts(plan.summed, plan.task_steps), parts(plan.group_columns, plan.task_columns)
    with kernel.loop(kernel.first, kernel.last) as task:
        group, first = task // (down * across), task // across % down * plan.task_steps
        last = kernel.minimum(first + plan.task_steps, plan.summed)
        start = task % across * plan.task_columns
        stop = kernel.minimum(
            start + plan.task_columns, parts(plan.results, tile.lanes) * tile.lanes
        )
        source = weight.starting_at(group * plan.group_stride, 0)
        with kernel.loop(start, stop, lanes) as column:
            inside = column % tile.columns
            panel = panels + (group * plan.group_columns + column - inside) * depth + inside

            def copy(read: Callable[[Value], Value]) -> None:
                with kernel.loop(0, plan.taps) as tap:
                    (origin,) = look_up(plan.tap_table, tap)
                    target = panel + tap * plan.summed * tile.columns
                    with kernel.loop(first, last) as step:
                        at = origin + step * (1 + tile.pairs) * plan.summed_stride
                        if tile.pairs:
                            words = paired(read(at), read(at + plan.summed_stride))
                        else:
                            words = widen(read(at), dtype)
                        kernel.store(target + step * tile.columns, words)
                        if must_be_finite:
                            probe.set(probe.get() | kernel.bitcast(words - words, "i32"))

            with kernel.when(
                plan.result_stride.equals(1) & (column + lanes <= plan.results)
            ) as other:
                copy(lambda offset: kernel.load(source.at(offset, column), lanes))
                other()
                picked = [kernel.minimum(column + lane, plan.results - 1) for lane in range(lanes)]
                columns = [each * plan.result_stride for each in picked]
                copy(lambda offset: gather(source, offset, columns))
    kernel.fail_if(kernel.any(probe.get().differs(0)))
    return compile_kernel(kernel)
