"""Gives each large product to the candidate that is measured to be the fastest for its kind.

Products of one kind have the same dtype and layouts, and about as many rows. One small product is
timed for each kind, so that measuring takes only milliseconds of a first step.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from thunder_like.executors.base import Context
from thunder_like.executors.cpu import onednn
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import background, pool
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.products import dots, implement, prepacking
from thunder_like.executors.cpu.products.planning import plan_product, prefers_library
from thunder_like.executors.cpu.toolkit.tiles import has_matrix_unit, library_keeps_up, may_narrow
from thunder_like.ir import BoundSymbol, Symbol, TensorProxy, Trace
from thunder_like.ir.numbers import bounds, hint, same
from thunder_like.launch import tuning
from thunder_like.launch.tuning import LIBRARY, OURS
from thunder_like.ops import aten
from thunder_like.transforms.optimize.freeze import frozen_value, lies_in_frozen
from thunder_like.transforms.rewrite import Producers, rewrite

PACKED_LIBRARY = "library, packed"
_ROWS = (16, 64, 256)  # of the products that are timed
_SIDE = 512  # and their other sizes
_WORTH_A_COPY = 0.8  # of the time without one. A copy of the weights costs memory, and seconds
_SHORTEST_SIDE = 256  # of a product that they can stand for


class _Kind(NamedTuple):
    dtype: torch.dtype
    rows: int
    is_left_by_rows: bool
    is_right_by_rows: bool
    is_frozen: bool
    is_packed: bool  # whether our kernel would have the weight packed


def choose_products(trace: Trace, context: Context, machine: Machine) -> Trace:
    """For a trace whose gradients are already known. It also packs the weights that gain by it."""
    choose, frozen = functools.cache(functools.partial(_fastest, machine)), context.frozen
    to_pack = prepacking.frozen_to_pack(trace, frozen, machine)
    changes = {}  # where the rule is wrong: the winner, and the line as it was
    for line, kind in _kinds(trace, context, to_pack, machine).items():
        rows, columns = map(hint, line.output.shape)
        if choose(kind) != _by_rule(rows, columns, kind.dtype, machine):
            changes[line.output] = choose(kind), line
    told = {x: machine._replace(library_wins=name != OURS) for x, (name, _) in changes.items()}
    packed = prepacking.prepack(trace, context, to_pack, machine, told)

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if not line.outputs or line.outputs[0] not in changes:
            return None
        winner, original = changes[line.output]
        if winner == PACKED_LIBRARY:
            value = frozen_value(trace, frozen, original.args[-1])
            return None if value is None else _with_packed_weight(line, value)
        symbol = implement(line, told[line.output])
        return symbol(*line.args) if symbol else None

    return rewrite(packed, "Products chosen by measurement", rule) if changes else packed


def begin_races(trace: Trace, context: Context, machine: Machine) -> None:
    """Begin the kernels that will be timed for the products with weights, as far as is known."""
    to_pack = prepacking.frozen_to_pack(trace, context.frozen, machine)
    kinds = _kinds(trace, context, to_pack, machine)
    with_inputs = [x for x in kinds if trace.storage(x.args[-1]) not in trace.producers]
    for kind in dict.fromkeys(map(kinds.__getitem__, with_inputs)):
        if not tuning.is_answered(_question(machine, kind)):
            pool.prepare()
            _ours(machine, kind)


def _kinds(
    trace: Trace, context: Context, to_pack: set[TensorProxy], machine: Machine
) -> dict[BoundSymbol, _Kind]:
    lines = trace.lines if tuning.is_allowed() and not context.exact else ()
    kinds = {x: k for x in lines if (k := _kind_of(x, trace, context.frozen, to_pack, machine))}

    @functools.cache
    def already_timed(kind: _Kind) -> _Kind:
        others = [kind, *(kind._replace(rows=rows) for rows in reversed(_ROWS))]
        return next((x for x in others if tuning.is_answered(_question(machine, x))), kind)

    # Symbolic rows take many values, so the answer for any of them saves another race.
    return {x: k if type(x.output.shape[0]) is int else already_timed(k) for x, k in kinds.items()}


def _kind_of(
    line: BoundSymbol,
    trace: Trace,
    frozen: Mapping[TensorProxy, Any],
    to_pack: set[TensorProxy],
    machine: Machine,
) -> _Kind | None:
    if line.symbol not in (aten.mm.default, aten.addmm.default) or line.kwargs:
        return None
    *addends, left, right = line.args
    rows, dtype, target = left.shape[0], left.dtype, machine.target
    if hint(rows) <= dots.MOST_ROWS or min(map(hint, right.shape)) < _SHORTEST_SIDE:
        return None
    if left.device.type != "cpu" or may_narrow(target, dtype, "matmul"):
        return None
    if not (library_keeps_up(target, dtype) or has_matrix_unit(target, dtype)):
        return None
    is_layer = left.is_contiguous and all(same(x.shape, right.shape[1:]) for x in addends)
    is_frozen = is_layer and bounds(rows)[0] > 0 and lies_in_frozen(trace, frozen, right)
    timed = next((n for n in _ROWS if hint(rows) <= 2 * n), _ROWS[-1])
    by_rows = same(left.strides[1], 1), same(right.strides[1], 1)
    return _Kind(dtype, timed, *by_rows, is_frozen, right in to_pack)


def _by_rule(rows: int, columns: int, dtype: torch.dtype, machine: Machine) -> str:
    return LIBRARY if prefers_library(rows, columns, dtype, machine) else OURS


def _question(machine: Machine, kind: _Kind) -> Any:
    return "product", kind, machine.as_timed


def _fastest(machine: Machine, kind: _Kind) -> str:
    usual = _by_rule(kind.rows, _SIDE, kind.dtype, machine)
    prepare = functools.partial(_candidates, machine, kind)
    margins = {} if kind.is_packed else {PACKED_LIBRARY: _WORTH_A_COPY}
    return tuning.fastest(_question(machine, kind), usual, prepare, margins)


def _operands(kind: _Kind) -> list[TensorProxy]:
    cpu, sides = torch.device("cpu"), (kind.is_left_by_rows, kind.is_right_by_rows)
    return [
        TensorProxy((rows, _SIDE), kind.dtype, cpu, (_SIDE, 1) if is_by_rows else (1, rows))
        for rows, is_by_rows in zip((kind.rows, _SIDE), sides, strict=True)
    ]


def _ours(machine: Machine, kind: _Kind) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """What prepares the right operand, and the product."""
    operands = _operands(kind)
    if kind.is_packed:
        return prepacking.packer_and_product(machine, *operands)
    told = machine._replace(library_wins=False)
    return lambda right: right, planned("cpu_mm", plan_product, told, operands, {})


def _candidates(machine: Machine, kind: _Kind) -> dict[str, Callable[[], Any]]:
    layouts: Any = [(x.shape, x.strides) for x in _operands(kind)]
    left, right = (
        torch.empty_strided(*layout, dtype=kind.dtype, device="cpu").fill_(0.125)
        for layout in layouts
    )
    prepare, product = _ours(machine, kind)
    ours = functools.partial(product, left, prepare(right))
    found: dict[str, Callable[[], Any]] = {OURS: ours, LIBRARY: lambda: torch.mm(left, right)}
    if kind.is_frozen and onednn.takes(kind.dtype):
        weight = onednn.pack_weight(right.T.contiguous(), kind.rows)
        found[PACKED_LIBRARY] = lambda: onednn.product(left, weight, None)
    background.finish()  # LLVM would take a core from whichever candidate ran meanwhile
    return found


def _with_packed_weight(line: BoundSymbol, value: Any) -> Any:
    *addends, left, _ = line.args
    weight = onednn.pack_weight(value.T.contiguous(), hint(left.shape[0]))
    shape = line.output.shape

    def run(left: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return onednn.product(left, weight, None if bias is None else bias.contiguous())

    return Symbol("onednn_linear", run, lambda x, *_: x.fresh(shape))(left, *addends)
