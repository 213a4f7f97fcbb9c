"""Chooses which tensors of a region get loops of their own. The rest are computed where used.

Choosing one too many seldom costs anything: if all its readers end up in its kernel, they take its
value from a register and it never reaches memory.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from thunder_like.fusion.evaluation import REDUCTIONS, VIEWS, operation_name
from thunder_like.fusion.expressions import Node
from thunder_like.ir import BoundSymbol, TensorProxy
from thunder_like.ir.dataflow import descendants
from thunder_like.ir.numbers import hint, same
from thunder_like.ops import prims

# Costs are roughly in vector instructions.
MEMORY_COST = 4
_COSTS = {"div": 4, "sqrt": 6, "rsqrt": 10, "exp": 15, "expm1": 15, "tanh": 18, "sigmoid": 18}
_COSTS |= {"erf": 20, "log1p": 34, "pow": 100}
_COSTS |= dict.fromkeys(("log", "log2", "log10", "sin", "cos"), 24)
_MOST_RECOMPUTED = 45
_WORTH_A_LAUNCH = 3 * MEMORY_COST
_MOST_INLINED = 400
_DEEPEST = 60  # evaluation recurses
MOST_INLINED_PARTS = 4
_TINY = 1024  # recomputing this many elements is quicker than launching a kernel

_FREE = {*VIEWS, prims.relayout, prims.write, prims.full, prims.iota, prims.cat, prims.pad}
_MOVING = {*VIEWS, prims.cat, prims.pad, prims.gather}


def cost(operation: str) -> int:
    return _COSTS.get(operation, 1)


def total_cost(nodes: Iterable[Node]) -> int:
    working = [member.operation for member in nodes if member.operation not in ("axis", "number")]
    return sum(MEMORY_COST if operation == "load" else cost(operation) for operation in working)


def choose(
    lines: Sequence[BoundSymbol], required: set[TensorProxy], has_cheap_launches: bool
) -> set[TensorProxy]:
    """The tensors to materialise, among them the required ones and the results of reductions."""
    chosen = required | {x for line in lines if line.symbol in REDUCTIONS for x in line.outputs}
    shared, repeats = _uses(lines, chosen)
    readers = Counter(x for line in lines for x in set(line.inputs))
    work: dict[TensorProxy, dict[Any, int]] = {}  # by part, so that shared parts count once
    arithmetic: set[TensorProxy] = set()
    # What follows a kernel of the region can join that kernel, and needs no launch of its own.
    following = descendants(lines, chosen)
    depths: dict[TensorProxy, int] = {}
    for line in lines:
        x = line.outputs[0]
        if x in chosen:
            continue
        parts: dict[Any, int] = {}
        for operand in line.inputs:
            parts |= work.get(operand) or {operand: MEMORY_COST}
        if line.symbol in _MOVING:
            parts = {line: sum(parts.values())}
        if line.symbol not in _FREE:
            parts[x] = cost(operation_name(line.symbol))
        total = sum(parts.values())
        depth = 1 + max([depths.get(operand, 0) for operand in line.inputs], default=0)
        computes = line.symbol not in _FREE or not arithmetic.isdisjoint(line.inputs)
        most_repeated = MEMORY_COST + 1 if has_cheap_launches or x in following else _WORTH_A_LAUNCH
        if (
            (x in shared and total > _MOST_RECOMPUTED and line.symbol is not prims.broadcast)
            or (x in repeats and computes and total > most_repeated)
            or (line.symbol is prims.cat and len(line.inputs) > MOST_INLINED_PARTS)
            # A long chain is best cut where it forks, so that neither side redoes the other's work.
            or max(total / _MOST_INLINED, depth / _DEEPEST) > (0.5 if readers[x] > 1 else 1)
        ):
            chosen.add(x)
            continue
        work[x], depths[x] = parts or {x: 0}, depth
        if computes:
            arithmetic.add(x)
    return chosen


def _uses(
    lines: Sequence[BoundSymbol], chosen: set[TensorProxy]
) -> tuple[set[TensorProxy], set[TensorProxy]]:
    """The tensors that are evaluated in several places, and those that a loop would redo."""
    places: dict[TensorProxy, Any] = {}
    shared: set[TensorProxy] = set()
    repeats: set[TensorProxy] = set()
    for line in reversed(lines):
        x = line.outputs[0]
        starts_anew = x in chosen or line.symbol in _MOVING
        place = line if starts_anew else places.get(x)
        for operand in line.inputs:
            if places.setdefault(operand, place) is not place or (x in shared and x not in chosen):
                shared.add(operand)
        if _repeats_operand(line):
            repeats.add(line.inputs[0])
    return shared, repeats


def _repeats_operand(line: BoundSymbol) -> bool:
    if line.symbol not in (prims.broadcast, prims.gather):
        return False
    source, result = line.inputs[0], line.outputs[0]
    elements, results = (math.prod(map(hint, x.shape)) for x in (source, result))
    if results < 2 * elements or results <= _TINY:
        return False
    if line.symbol is prims.gather:
        return True
    # What is repeated only along the last dimensions moves out of the inner loop by itself.
    sizes = (1,) * (result.ndim - source.ndim) + source.shape
    kept = [not same(a, 1) for a, b in zip(sizes, result.shape, strict=True) if not same(b, 1)]
    return kept != sorted(kept, reverse=True)
