"""Packs a right operand ahead of time, where it is frozen or serves several products."""

import weakref
from collections import Counter
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from thunder_like.executors.base import Context
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.products import dots
from thunder_like.executors.cpu.products.panels import (
    packed_shape,
    plan_packed_product,
    plan_packing,
)
from thunder_like.executors.cpu.products.planning import prefers_library
from thunder_like.executors.cpu.toolkit.activations import activation_of
from thunder_like.executors.cpu.toolkit.tiles import Tile, choose_tile, may_narrow, multiplies_pairs
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import bounds, hint, same
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten, structure, views
from thunder_like.transforms.optimize.freeze import frozen_value, lies_in_frozen
from thunder_like.transforms.rewrite import Producers, rewrite

_NAME = "cpu_packed_mm"
_FEW_ROWS = 256  # with more, packing on each call is too little of the time for a loop to share it
_FEWEST_USES = 4
_MOST_FROZEN_BYTES = 512 << 20  # a copy of more is not worth the few percent that it gains
_MOST_CACHED_BYTES = 64 << 20  # with more, few rows wait for main memory, packed or not

_frozen_panels: weakref.WeakValueDictionary[Any, torch.Tensor] = weakref.WeakValueDictionary()


def frozen_to_pack(
    trace: Trace, frozen: Mapping[TensorProxy, Any], machine: Machine
) -> set[TensorProxy]:
    """The frozen right operands that are worth a packed copy."""
    lines = [line for line in trace.lines if _can_pack(line, machine)]
    rows = {x.args[-1]: hint(x.output.shape[0]) for x in lines}
    rights = {x for x in rows if lies_in_frozen(trace, frozen, x)}
    size = sum(x.bytes_hint for x in rights)
    if size <= _MOST_CACHED_BYTES:
        return rights
    return {x for x in rights if rows[x] > _FEW_ROWS and size <= _MOST_FROZEN_BYTES}


def prepack(
    trace: Trace,
    context: Context,
    to_pack: Container[TensorProxy],
    machine: Machine,
    machines: Mapping[TensorProxy, Machine],
) -> Trace:
    """`machines` has what was measured for some results."""

    def is_ours(line: BoundSymbol) -> bool:
        rows, columns = map(hint, line.output.shape)
        told = machines.get(line.output, machine)
        is_wanted = rows <= _FEW_ROWS or line.args[-1] in to_pack
        return is_wanted and not prefers_library(rows, columns, line.output.dtype, told)

    lines = [line for line in trace.lines if _can_pack(line, machine) and is_ours(line)]
    uses = Counter(line.args[-1] for line in lines)
    reused = {x for x in uses if uses[x] >= _FEWEST_USES or trace.storage(x) in context.repeated}
    found = {x: frozen_value(trace, context.frozen, x) for x in uses if x in to_pack}
    values = {x: value for x, value in found.items() if value is not None}
    chosen = {x.output: x for x in lines if x.args[-1] in reused or x.args[-1] in values}
    if not chosen:
        return trace
    returned, activated = set(tensors_in(trace.output)), set[TensorProxy]()
    packed: dict[tuple[TensorProxy, Tile], TensorProxy] = {}

    def use_panels(line: BoundSymbol, producers: Producers) -> Any:
        if line.outputs and line.outputs[0] in activated:
            return line.args[0]
        if not line.outputs or line.outputs[0] not in chosen:
            return None
        (*addends, left, right), weight = line.args, chosen[line.output].args[-1]
        is_frozen, options = weight in values, {}
        # Any number of rows may come later.
        rows = _FEW_ROWS if is_frozen and left.variables else hint(left.shape[0])
        if (weight, tile := _tile_for(machine, rows, right)) not in packed:
            packed[weight, tile] = _panels(right, values.get(weight), tile, machine)
        reader = _only_reader(trace, line.output, returned) if is_frozen else None
        if reader and (name := activation_of(reader)):
            options["activation"] = name
            activated.add(reader.output)
        operands = *addends, left, packed[weight, tile]
        settings = tile, right.shape[1], weight in reused
        function = planned(_NAME, plan_packed_product, machine, operands, options, *settings)
        symbol = Symbol(
            _NAME, function, lambda *_, **__: line.output.fresh(), tags=Tag.EXACT_LAYOUT
        )
        return symbol(*operands, **options)

    return rewrite(trace, "Weights packed", use_panels)


def _only_reader(trace: Trace, x: TensorProxy, returned: set[TensorProxy]) -> BoundSymbol | None:
    """The one line that reads a tensor's values, perhaps in another shape."""
    readers = trace.consumers.get(x, ())
    if x in returned or len(readers) != 1:
        return None
    (line,) = readers
    is_reshape = line.symbol in views.RESHAPES or line.symbol is aten._unsafe_view.default
    return _only_reader(trace, line.output, returned) if is_reshape else line


def packer_and_product(
    machine: Machine, left: TensorProxy, right: TensorProxy
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """As they would run with a frozen weight, to be timed."""
    tile = _tile_for(machine, hint(left.shape[0]), right)
    operands = left, right.fresh(packed_shape(tile, *map(hint, right.shape)), torch.float32)
    settings = tile, right.shape[1], False
    packer = planned("cpu_pack", plan_packing, machine, (right,), {}, tile)
    return packer, planned(_NAME, plan_packed_product, machine, operands, {}, *settings)


def _tile_for(machine: Machine, rows: int, right: TensorProxy) -> Tile:
    return choose_tile(machine.target, rows, hint(right.shape[1]), right.dtype == torch.bfloat16)


def _can_pack(line: BoundSymbol, machine: Machine) -> bool:
    if line.symbol not in (aten.mm.default, aten.addmm.default) or line.kwargs:
        return False
    (*by_rows, right), target = line.args, machine.target
    rows, columns = line.output.shape
    if hint(rows) <= dots.MOST_ROWS or right.device.type != "cpu" or right.variables:
        return False
    is_paired = right.dtype == torch.bfloat16 and multiplies_pairs(target)
    if not (right.dtype == torch.float32 or (is_paired and right.shape[0] % 2 == 0)):
        return False
    widths = [columns] * (len(by_rows) - 1) + [right.shape[0]]
    for x, width in zip(by_rows, widths, strict=True):
        if not same((*x.shape[-1:], *x.strides[-1:]), (width, 1)):
            return False
    has_work = bounds(rows)[0] > 0 and right.numel > 0
    return bool(has_work) and not may_narrow(target, right.dtype, "matmul")


def _panels(
    right: TensorProxy, value: torch.Tensor | None, tile: Tile, machine: Machine
) -> TensorProxy:
    function = planned("cpu_pack", plan_packing, machine, (right,), {}, tile)
    if value is not None:
        return structure.constant(_shared(value, function(value)))
    shape = packed_shape(tile, *map(hint, right.shape))
    symbol = Symbol(
        "cpu_pack", function, lambda x: x.fresh(shape, torch.float32), tags=Tag.EXACT_LAYOUT
    )
    return symbol(right)


def _shared(weight: torch.Tensor, panels: torch.Tensor) -> torch.Tensor:
    """One copy serves all traces. Bits are compared, since a weight may have changed unseen."""
    key = weight.data_ptr(), panels.shape
    earlier = _frozen_panels.get(key)
    if earlier is not None and torch.equal(earlier.view(torch.int64), panels.view(torch.int64)):
        return earlier
    _frozen_panels[key] = panels
    return panels
