"""Makes one line of the products that multiply the same few rows: see Note [Siblings]."""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from thunder_like.executors.base import Context
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.products import dots, quantized
from thunder_like.executors.cpu.products.coded import Coding
from thunder_like.executors.cpu.products.planning import plan_siblings
from thunder_like.executors.cpu.toolkit.tiles import may_narrow
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ops import aten
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32

_NAME = "cpu_sibling_mm"
_SHORTEST_SIDE = 16


class _Kind(NamedTuple):
    """What siblings have in common."""

    left: TensorProxy
    dtype: torch.dtype
    coding: Coding | None
    addends: int
    layouts: Hashable


def merge_siblings(trace: Trace, context: Context, machine: Machine) -> Trace:
    """Only in inference. The views of later weights move up to the first product."""
    if context.cotangents:
        return trace
    families = defaultdict(list)
    for line in trace.lines:
        if kind := _kind_of(line, trace, machine):
            families[kind].append(line)
    merged = {}
    for kind, family in families.items():
        for start in range(0, len(family) - 1, dots.MOST_SIBLINGS):
            members = family[start : start + dots.MOST_SIBLINGS]
            merged[members[0]] = members, kind
    if not merged:
        return trace
    placed: dict[BoundSymbol, BoundSymbol | None] = {}
    for line in trace.lines:
        if line in merged:
            members, kind = merged[line]
            weights = [x for member in members for x in _others(member, kind.addends)]
            for view in trace.cone(weights, ()):
                placed.setdefault(view, view)
            placed |= dict.fromkeys(members) | {line: _line(members, kind, weights, machine)}
        placed.setdefault(line, line)
    return trace.derive("Sibling products merged", [*filter(None, placed.values())])


def _others(line: BoundSymbol, addends: int) -> tuple[TensorProxy, ...]:
    """All its operands but the left one."""
    return line.args[:addends] + line.args[addends + 1 :]


def _kind_of(line: BoundSymbol, trace: Trace, machine: Machine) -> _Kind | None:
    is_quantized = line.symbol.name == quantized.NAME
    if not (is_quantized or line.symbol in (aten.mm.default, aten.addmm.default)) or line.kwargs:
        return None
    addends, result = int(line.symbol is aten.addmm.default), line.output
    left, right, others = line.args[addends], line.args[addends + 1], _others(line, addends)
    if any(x.variables for x in line.inputs) or not 0 < left.shape[0] <= dots.MOST_ROWS:
        return None
    if result.device.type != "cpu" or result.dtype not in SUMMED_AS_FLOAT32:
        return None
    if may_narrow(machine.target, left.dtype, "matmul") or min(right.shape) < _SHORTEST_SIDE:
        return None
    if not (left.strides[1] == right.strides[0] == 1 and result.is_contiguous):
        return None
    if not all(_is_at_hand(x, trace) and x.shape[-1:] == result.shape[1:] for x in others):
        return None
    layouts = tuple((x.dtype, x.shape[:-1], x.strides) for x in others)
    coding = quantized.coding_of(line) if is_quantized else None
    return _Kind(left, result.dtype, coding, addends, layouts)


def _is_at_hand(x: TensorProxy, trace: Trace) -> bool:
    """Whether it is a fixed part of an input or a constant."""
    while (line := trace.producers.get(x)) and line.has(Tag.VIEW) and len(line.uses) == 1:
        x = line.args[0]
    return line is None or (line.has(Tag.CONSTANT) and not line.uses)


def _line(
    members: list[BoundSymbol], kind: _Kind, weights: list[TensorProxy], machine: Machine
) -> BoundSymbol:
    results, operands = tuple(line.output for line in members), (kind.left, *weights)
    settings = kind.dtype, kind.coding, kind.addends, len(members)
    function = planned(_NAME, plan_siblings, machine, operands, {}, *settings)

    def infer(*_: Any) -> tuple[TensorProxy, ...]:
        return tuple(x.fresh() for x in results)

    symbol = Symbol(_NAME, function, infer, tags=Tag.EXACT_LAYOUT)
    return BoundSymbol(symbol, operands, {}, results, location=members[0].location)
