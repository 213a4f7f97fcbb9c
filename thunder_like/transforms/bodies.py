"""Takes the passes into the bodies of branches and loops: see Note [Bodies]."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from thunder_like.ir import BoundSymbol, Shape, TensorProxy, Trace, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ops import prims, structure
from thunder_like.ops.rules import control_flow as flow
from thunder_like.transforms.rewrite import Producers, rewrite

# Takes a body, and those of its inputs that are the same at every step of a loop.
Change = Callable[[Trace, frozenset[TensorProxy]], Trace]


def change_bodies(trace: Trace, change: Change, is_differentiated: bool = True) -> Trace:
    """Inner bodies come first. Each body's results get their layouts back afterwards."""
    if not any(map(flow.kind_of, trace.lines)):
        return trace

    @functools.cache
    def changed(body: Trace, repeated: frozenset[TensorProxy], stacked: int) -> Trace:
        layouts = [x.strides for x in body.output[:stacked]]
        layouts += [x.fresh().strides for x in body.output[stacked:]]
        body = change(change_bodies(body, change, is_differentiated), repeated)
        return _with_results(body, layouts, structure.with_layout)

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if (kind := flow.kind_of(line)) is None:
            return None
        bodies, given, closed, _ = line.args
        blocks = []
        for body in bodies:
            repeated = frozenset(() if kind is flow.cond else flow.signature(body, closed)[1])
            stacked = line.kwargs["carries"] if kind is flow.scan else len(body.output)
            block = flow.opened(changed(body, repeated, stacked), closed)
            blocks.append(flow.hoisted(block) if repeated and is_differentiated else block)
        results = flow.call(kind, blocks, given, **line.kwargs)
        for new, old in zip(results, line.output, strict=True):
            new.requires_grad = old.requires_grad
        return results

    return rewrite(trace, trace.stage, rule)


def claim_bodies(trace: Trace, claim: Callable[[Trace], Trace]) -> Trace:
    if not any(map(flow.kind_of, trace.lines)):
        return trace

    def claimed(line: BoundSymbol) -> BoundSymbol:
        bodies = tuple(claim(_ready_to_claim(body)) for body in line.args[0])
        return replace(line, args=(bodies, *line.args[1:]))

    return trace.derive(trace.stage, [claimed(n) if flow.kind_of(n) else n for n in trace.lines])


def _ready_to_claim(body: Trace) -> Trace:
    """Each result gets memory of its own, since later lines may take that over."""
    taken: set[TensorProxy] = set()

    def owned(x: TensorProxy, strides: Shape) -> Any:
        line = body.producers.get(x)
        is_new = line is not None and bool(line.inputs) and body.storage(x) is x and x not in taken
        taken.add(x)
        return x if is_new else prims.relayout(x, strides)

    body = _with_results(body, [x.strides for x in body.output], owned)
    lines = [replace(line, check_layout=False) for line in body.lines]
    return body.derive(body.stage, lines, differentiable=False)


def _with_results(
    body: Trace, layouts: list[Shape], fit: Callable[[TensorProxy, Shape], TensorProxy]
) -> Trace:
    with building(body.names) as built:
        output = tuple(map(fit, body.output, layouts))
    return body.derive(body.stage, live_lines(body.lines + built.lines, output), output=output)
