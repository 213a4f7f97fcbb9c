"""Packs a right operand ahead of time, where it is frozen or serves several products.

That pays only for products with few rows, since the others spend little of their time packing.
Their kernel takes one panel after another, and sweeps each with all the strips of `left`.
"""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Kernel, Value, compile_kernel
from thunder_like.executors.cpu.planning import planned, shared_out
from thunder_like.executors.cpu.products import dots
from thunder_like.executors.cpu.products.packing import pack
from thunder_like.executors.cpu.products.planning import prefers_library
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.executors.cpu.toolkit.matrices import Arguments, Matrix
from thunder_like.executors.cpu.toolkit.tiles import (
    LINE_WORDS,
    SUM_DEPTH,
    Tile,
    choose_tile,
    may_narrow,
)
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import bounds, hint, same
from thunder_like.launch.plan import Buffer, Plan
from thunder_like.ops import aten, structure
from thunder_like.transforms.optimize.freeze import frozen_value
from thunder_like.transforms.rewrite import Producers, rewrite

_MOST_ROWS = 256
_FEWEST_USES = 4
_MOST_FROZEN_BYTES = 512 << 20  # a copy of more is not worth the few percent that it gains
_FEWEST_STRIPS = 8  # with fewer, fetching a panel takes longer than using it

_frozen_panels: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()


def prepack(
    trace: Trace,
    frozen: Mapping[TensorProxy, Any],
    machine: Machine,
    repeated: Container[TensorProxy],
    machines: Mapping[TensorProxy, Machine],
) -> Trace:
    """A loop shares its `repeated` inputs. `machines` has what was measured for some results."""
    tiles = {
        line.output: tile
        for line in trace.lines
        if line.outputs and (tile := _tile_for(line, machines.get(line.outputs[0], machine)))
    }
    uses = Counter((trace.producers[x].args[-1], tile) for x, tile in tiles.items())
    uses.update({key: _FEWEST_USES for key in uses if trace.storage(key[0]) in repeated})
    values = {right: frozen_value(trace, frozen, right) for right, _ in uses}
    if sum(x.bytes_hint for x in values if values[x] is not None) > _MOST_FROZEN_BYTES:
        values = dict.fromkeys(values)
    wanted = {
        key for key, count in uses.items() if count >= _FEWEST_USES or values[key[0]] is not None
    }
    if not wanted:
        return trace
    packed: dict[Any, TensorProxy] = {}

    def use_panels(line: BoundSymbol, producers: Producers) -> Any:
        tile = tiles.get(line.outputs[0]) if line.outputs else None
        key = tile and (trace.producers[line.output].args[-1], tile)
        if not tile or key not in wanted:
            return None
        *addends, left, right = line.args
        value = values[key[0]]
        if value is not None and left.variables:  # any number of rows may come later
            tile = choose_tile(machine.target, _MOST_ROWS, right.shape[1])
        if (key[0], tile) not in packed:
            packed[key[0], tile] = _panels(right, value, tile, machine)
        operands = *addends, left, packed[key[0], tile]
        settings = tile, right.shape[1], uses[key] >= _FEWEST_USES
        function = planned("cpu_packed_mm", _plan_product, machine, operands, {}, *settings)
        packed_mm = Symbol(
            "cpu_packed_mm", function, lambda *_: line.output.fresh(), tags=Tag.EXACT_LAYOUT
        )
        return packed_mm(*operands)

    return rewrite(trace, "Weights packed", use_panels)


def packed_product(machine: Machine, left: torch.Tensor, right: torch.Tensor) -> Callable[[], Any]:
    """The product as it would run with a frozen weight, to be timed."""
    tile = choose_tile(machine.target, len(left), right.shape[1])
    operands = left, planned("cpu_pack", _plan_packing, machine, (right,), {}, tile)(right)
    settings = tile, right.shape[1], False
    function = planned("cpu_packed_mm", _plan_product, machine, operands, {}, *settings)
    return functools.partial(function, *operands)


def _tile_for(line: BoundSymbol, machine: Machine) -> Tile | None:
    if line.symbol not in (aten.mm.default, aten.addmm.default) or line.kwargs:
        return None
    (*by_rows, right), target = line.args, machine.target
    rows, columns = line.output.shape
    if right.dtype != torch.float32 or right.device.type != "cpu" or right.variables:
        return None
    widths = [columns] * (len(by_rows) - 1) + [right.shape[0]]
    for x, width in zip(by_rows, widths, strict=True):
        if not same((*x.shape[-1:], *x.strides[-1:]), (width, 1)):
            return None
    if not (dots.MOST_ROWS < hint(rows) <= _MOST_ROWS and bounds(rows)[0] > 0 and right.numel):
        return None
    if prefers_library(hint(rows), columns, right.dtype, machine):
        return None
    if may_narrow(target, right.dtype, "matmul"):
        return None
    return choose_tile(target, hint(rows), columns)


def _panels(
    right: TensorProxy, value: torch.Tensor | None, tile: Tile, machine: Machine
) -> TensorProxy:
    function = planned("cpu_pack", _plan_packing, machine, (right,), {}, tile)
    if value is not None:
        return structure.constant(_shared(value, function(value)))
    shape = _packed_shape(tile, *map(hint, right.shape))
    symbol = Symbol("cpu_pack", function, lambda x: x.fresh(shape), tags=Tag.EXACT_LAYOUT)
    return symbol(right)


def _shared(weight: torch.Tensor, panels: torch.Tensor) -> torch.Tensor:
    """One copy serves all traces. Bits are compared, since a weight may have changed unseen."""
    key = weight.data_ptr(), panels.shape
    earlier = _frozen_panels.get(key)
    if earlier is not None and torch.equal(earlier.view(torch.int64), panels.view(torch.int64)):
        return earlier
    _frozen_panels[key] = panels
    return panels


def _packed_shape(tile: Tile, depth: int, columns: int) -> tuple[int, int, int]:
    return parts(columns, tile.columns), depth, tile.columns


def _plan_packing(machine: Machine, tile: Tile, right: Buffer) -> Plan:
    shape = _packed_shape(tile, *right.shape)
    unit_axis = next((axis for axis in (1, 0) if right.strides[axis] == 1), None)
    workers = min(machine.threads_for(16 * shape[0] * shape[1] * shape[2]), shape[0])
    result = Buffer.contiguous(shape, torch.float32)
    numbers = (workers, *right.shape, *right.strides)
    kernel = _packing_kernel(tile, unit_axis)
    return Plan([shared_out(kernel, workers, numbers, 0, result, right)], result)


def _share(kernel: Kernel, sharers: Value, size: Value, unit: int) -> tuple[Value, Value]:
    """A worker's part of `range(size)`, which is all of it if there is one sharer."""
    units = (size + (unit - 1)) // unit
    first, last = (n * units // sharers * unit for n in (kernel.first, kernel.last))
    return kernel.select(sharers > 1, first, 0), kernel.minimum(last, size)


@functools.cache
def _packing_kernel(tile: Tile, unit_axis: int | None) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    arguments, _, panels = Arguments(kernel), kernel.pointer("float"), kernel.pointer("float")
    workers, depth, columns = (arguments.number() for _ in range(3))
    right = arguments.batch(torch.float32, unit_axis, rank=2).at()
    first, last = _share(kernel, workers, columns, tile.columns)
    pack(
        kernel,
        panels + first * depth,
        right.starting_at(0, first),
        depth,
        last - first,
        tile.columns,
    )
    return compile_kernel(kernel)


def _plan_product(
    machine: Machine, tile: Tile, columns: int, is_reused: bool, *operands: Buffer
) -> Plan:
    *addends, left, panels = operands
    rows, depth = left.shape
    strips = max(machine.cache_bytes // 8 // depth // tile.rows, _FEWEST_STRIPS)
    block_rows = parts(parts(rows, parts(rows, strips * tile.rows)), tile.rows) * tile.rows
    workers = machine.threads_for(max(rows, 8) * columns * depth)
    # Neighbouring kernels share out rows too, so then no core has to wait for another's results.
    by_rows = (
        is_reused
        and 8 * columns * depth <= machine.cache_bytes
        and rows % (workers * tile.rows) == 0
    )
    workers = workers if by_rows else min(workers, panels.shape[0])
    sharers = (workers, 1) if by_rows else (1, workers)
    strides = [n for x in (*addends, left) for n in x.broadcast_strides(2)]
    numbers = (*sharers, rows, columns, depth, block_rows, columns, 1, *strides)
    result = Buffer((rows, columns), (columns, 1), torch.float32)
    kernel = _product_kernel(tile, len(addends))
    return Plan([shared_out(kernel, workers, numbers, 0, result, *operands)], result)


@functools.cache
def _product_kernel(tile: Tile, addends: int) -> Callable[..., None]:
    kernel = Kernel(tile.target)
    arguments, _ = Arguments(kernel), kernel.pointer("float")
    down, across, rows, columns, depth, block_rows = (arguments.number() for _ in range(6))
    *results, left = (arguments.batch(torch.float32, 1, rank=2).at() for _ in range(2 + addends))
    panels, sums = kernel.pointer("float"), kernel.local("float", tile.rows * tile.columns)
    first_row, last_row = _share(kernel, down, rows, tile.rows)
    first, last = _share(kernel, across, columns, tile.columns)
    with (
        kernel.loop(first_row, last_row, block_rows) as top,
        kernel.loop(first, last, tile.columns) as column,
    ):
        panel, bottom = panels + column * depth, kernel.minimum(top + block_rows, last_row)
        # Each strip fetches its part of the next panel, a little in every round.
        strips = (bottom - top + (tile.rows - 1)) // tile.rows
        pace = (strips + (tile.columns - 1)) // strips
        with kernel.loop(top, bottom, tile.rows) as row:
            height = kernel.minimum(bottom - row, tile.rows)
            ahead = panel + (pace * ((row - top) // tile.rows) + tile.columns) * depth
            with kernel.loop(0, depth, SUM_DEPTH) as done:

                def fetch(step: Value) -> None:
                    for line in range(parts(tile.columns, 2 * LINE_WORDS // 4)):
                        kernel.prefetch(ahead + (done + step) * pace + line * LINE_WORDS, level=2)

                strip = tile.row_pointers(left.at(row, done), left.row_stride, height)
                steps, start = kernel.minimum(depth - done, SUM_DEPTH), panel + done * tile.columns
                part = tile.multiply(
                    tile.zeros(kernel), strip, 1, start, tile.columns, steps, fetch
                )
                tile.accumulate(sums, tile.columns, part, done > 0)
            places = [x.starting_at(row, column) for x in results]
            width = kernel.minimum(last - column, tile.columns)
            tile.finish(Matrix(sums, torch.float32, tile.columns), places, height, width)
    return compile_kernel(kernel)
