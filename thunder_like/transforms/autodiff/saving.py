"""Chooses which forward values the backward is given, and which it computes again.

A value costs the memory traffic that saving it adds, and a minimum cut finds the cheapest set.
"""

import math
from collections.abc import Callable, Collection, Sequence

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import cone, descendants
from thunder_like.ir.proxies import tensors_in
from thunder_like.transforms.autodiff.min_cut import minimum_cut

_READ, _WRITE_AND_READ, _COPY_AND_READ = 1, 2, 3


def choose_saved(
    joint: Trace,
    forward: Sequence[BoundSymbol],
    cotangents: Collection[TensorProxy],
    fragile: Collection[TensorProxy],
    is_fused: Callable[[BoundSymbol], bool],
) -> set[TensorProxy]:
    """`fragile` tensors may be overwritten before the backward, so saving one takes a copy."""
    in_forward = set(forward)
    gradients = tensors_in(joint.output[1])
    lines = cone(joint.lines, gradients, set(joint.found_numbers))
    fused = {line for line in {*lines, *forward} if line.has(Tag.VIEW) or is_fused(line)}

    def is_cheap(line: BoundSymbol) -> bool:
        cheap = line in fused and line.has(Tag.POINTWISE | Tag.CHEAP | Tag.VIEW)
        return (cheap and not line.has(Tag.RANDOM)) or line.has(Tag.CONSTANT)

    costly = [x for n in lines if n not in in_forward and not is_cheap(n) for x in n.outputs]
    backward_only = descendants(lines, [*cotangents, *costly])
    stored = _stored_anyway(joint, forward, fused)
    kept_by_checkpoints = _leaving_checkpoints(joint, forward)
    outputs = set(map(joint.storage, tensors_in(joint.output[0])))

    def cost(x: TensorProxy) -> float:
        passes = _READ if x in stored or x in outputs else _WRITE_AND_READ
        return 1 + x.bytes_hint * (_COPY_AND_READ if x in fragile else passes)

    sources = [x for x in tensors_in(joint.inputs) if x not in backward_only]
    costs = {x: cost(x) for x in sources}
    sinks = [x for x in gradients if x not in backward_only]
    edges = []
    for line in lines:
        if not backward_only.isdisjoint(line.outputs):
            sinks += [x for x in line.inputs if x not in backward_only]
            continue
        for x in line.outputs:
            is_repeatable = not line.has(Tag.RANDOM | Tag.EFFECT)
            forgotten = line.recompute and x not in kept_by_checkpoints and is_repeatable
            free = line.has(Tag.VIEW | Tag.CONSTANT)
            costs[x] = math.inf if free or forgotten else cost(x)
            if free or forgotten or (is_cheap(line) and x not in stored and not line.recompute):
                edges += [(operand, x) for operand in line.inputs]
            else:
                sources.append(x)
    return set(minimum_cut(costs, edges, sources, sinks))


def _stored_anyway(
    joint: Trace, forward: Sequence[BoundSymbol], fused: Collection[BoundSymbol]
) -> set[TensorProxy]:
    """What the forward puts in memory, because a library call reads or separates it."""
    stored = set(tensors_in(joint.inputs))
    calls_before: dict[TensorProxy, int] = {}
    for line in forward:
        operands = [joint.storage(x) for x in line.inputs]
        level = max((calls_before.get(x, 0) for x in operands), default=0)
        if line not in fused:
            stored.update(operands, line.outputs)
            level += 1
        else:
            stored.update(x for x in operands if 0 < calls_before.get(x, 0) < level)
        calls_before.update(dict.fromkeys(line.outputs, level))
    return stored


def _leaving_checkpoints(joint: Trace, forward: Sequence[BoundSymbol]) -> set[TensorProxy]:
    leaving = set()
    for line in forward:
        for base in map(joint.storage, line.inputs):
            if base in joint.producers and joint.producers[base].recompute != line.recompute:
                leaving.add(base)
    return leaving
