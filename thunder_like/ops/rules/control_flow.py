"""Branches and loops: lines that carry traces of their own.

Note [Bodies]
The arguments of such a line are `(bodies, given, closed, numbers)`. Each body is a `Trace` that
reads nothing but its inputs: its own parameters, then the tensors that the line's bodies close
over, then their number variables. So other passes see an ordinary operator. A body returns a tuple
of tensors, and writes to nothing. What a loop carries keeps its layout from step to step.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace, builder
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.numbers import current
from thunder_like.ir.proxies import map_leaves, substitute, tensors_in
from thunder_like.ops import structure
from thunder_like.ops.layouts import dense_strides

Tensors = Sequence[torch.Tensor]
Proxies = Sequence[TensorProxy]


class Block(NamedTuple):
    """A body that is still open: its lines may read any tensor of the trace around it."""

    name: str
    parameters: Proxies
    lines: Sequence[BoundSymbol]
    output: Proxies

    def substitute(self, tensors: Mapping[TensorProxy, TensorProxy]) -> "Block":
        lines = [line.substitute(tensors) for line in self.lines]
        return self._replace(lines=lines, output=substitute(self.output, tensors))


def _run_cond(bodies: Sequence[Trace], given: Tensors, closed: Tensors, numbers: Any) -> Any:
    return bodies[0 if given[0] else 1](*closed, *numbers)


def _run_while(bodies: Sequence[Trace], carried: Tensors, closed: Tensors, numbers: Any) -> Any:
    test, step, state = bodies[0].function, bodies[1].function, carried
    while test(*state, *closed, *numbers)[0]:
        state = step(*state, *closed, *numbers)
    return tuple(x.clone() for x in carried) if state is carried else state


def _run_while_backward(
    bodies: Sequence[Trace], given: Tensors, closed: Tensors, numbers: Any, *, carries: int
) -> Any:
    """Run the loop again, and then take the cotangents back through each of its states."""
    test, step, step_back = (body.function for body in bodies)
    state, cotangents, history = given[:carries], given[carries:], []
    while test(*state, *closed, *numbers)[0]:
        history.append(state)
        state = step(*state, *closed, *numbers)
    if not history:
        return tuple(x.clone() for x in cotangents)
    while history:
        cotangents = step_back(*history.pop(), *cotangents, *closed, *numbers)
    return cotangents


def run_scan(
    bodies: Sequence[Trace], given: Tensors, closed: Tensors, numbers: Any, *, carries: int,
    reverse: bool,
) -> Any:  # fmt: skip
    """`given` is what is carried, and then some contiguous sequences, which are not empty.

    The step takes and returns what is carried, and then one element of each sequence.
    """
    step, state, order = bodies[0].function, given[:carries], -1 if reverse else 1
    emitted = []
    for elements in [*zip(*(x.unbind() for x in given[carries:]), strict=True)][::order]:
        results = step(*state, *elements, *closed, *numbers)
        state = results[:carries]
        emitted.append(results[carries:])
    return *state, *(torch.stack(column) for column in zip(*emitted[::order], strict=True))


def _like(x: TensorProxy) -> TensorProxy:
    shape, strides = map_leaves(current, (x.shape, x.strides))
    return x.fresh(shape, strides=strides)


def _infer_last(bodies: Sequence[Trace], *rest: Any, **settings: Any) -> Proxies:
    return tuple(map(_like, bodies[-1].output))


def _infer_scan(
    bodies: Sequence[Trace], given: Proxies, *rest: Any, carries: int, reverse: bool
) -> Proxies:
    length, results = given[carries].shape[0], [*map(_like, bodies[0].output)]
    return *results[:carries], *(x.fresh((length, *x.shape)) for x in results[carries:])


cond = Symbol("prims.cond", _run_cond, _infer_last, tags=Tag.MAY_RAISE)
while_loop = Symbol("prims.while_loop", _run_while, _infer_last, tags=Tag.MAY_RAISE)
while_backward = Symbol("prims.while_backward", _run_while_backward, _infer_last)
scan = Symbol("prims.scan", run_scan, _infer_scan, tags=Tag.MAY_RAISE)
KINDS = {symbol.name: symbol for symbol in (cond, while_loop, while_backward, scan)}


@functools.cache
def _drawing(symbol: Symbol) -> Symbol:
    return replace(symbol, tags=symbol.tags | Tag.RANDOM)


def kind_of(line: BoundSymbol) -> Symbol | None:
    return KINDS.get(line.symbol.name)


def bodies_of(line: BoundSymbol) -> Sequence[Trace]:
    first = line.args[0] if line.args and type(line.args[0]) is tuple else ()
    return first if first and type(first[0]) is Trace else ()


def parameter_like(x: TensorProxy, strides: Any = None) -> TensorProxy:
    parameter = x.fresh(strides=dense_strides(x) if strides is None else strides)
    parameter.name = builder().names.numbered("t")
    return parameter


def element_of(sequence: TensorProxy) -> TensorProxy:
    """The parameter through which a scan's step sees a sequence."""
    return parameter_like(sequence.fresh(sequence.shape[1:]))


def contiguous(x: TensorProxy) -> TensorProxy:
    return structure.with_layout(x, x.fresh().strides)


def call(kind: Symbol, blocks: Sequence[Block], given: Proxies, **settings: Any) -> Any:
    """Close the blocks, and add their line."""
    free = dict.fromkeys(
        x
        for block in blocks
        for x in free_proxies(block.lines, block.output)
        if type(x) is not TensorProxy or x not in block.parameters
    )
    closed = tuple(tensors_in([*free]))
    layouts = [x.variables for block in blocks for x in (*block.parameters, *closed)]
    numbers = tuple(dict.fromkeys(x for x in (*free, *sum(layouts, ())) if x not in closed))
    bodies = tuple(_closed(block, [*closed, *numbers]) for block in blocks)
    draws = any(line.has(Tag.RANDOM) for block in blocks for line in block.lines)
    return (_drawing(kind) if draws else kind)(bodies, tuple(given), closed, numbers, **settings)


def _closed(block: Block, shared: list[Any]) -> Trace:
    """Until it is claimed, it may run as it is, and under autograd."""
    lines = [replace(line, check_layout=not line.has(Tag.VIEW)) for line in block.lines]
    inputs, output = [*block.parameters, *shared], tuple(block.output)
    return Trace(block.name, inputs, lines, output, builder().names, differentiable=True)


def signature(body: Trace, closed: Proxies) -> tuple[list[TensorProxy], list[TensorProxy]]:
    """Its own parameters, and those that stand for `closed`."""
    tensors = tensors_in(body.inputs)
    count = len(tensors) - len(closed)
    return tensors[:count], tensors[count:]


def opened(body: Trace, closed: Proxies) -> Block:
    parameters, inner = signature(body, closed)
    block = Block(body.name, parameters, body.lines, body.output)
    return block.substitute(dict(zip(inner, closed, strict=True)))


def hoisted(block: Block) -> Block:
    """Move the lines that give the same at every step of a loop to the trace around it."""
    varying, kept = set(block.parameters), []
    moved: dict[TensorProxy, TensorProxy] = {}
    for line in block.lines:
        # Fills and constants cost nothing where they are. A loop may not run, and so not raise.
        stays = not line.inputs or line.has(Tag.RANDOM | Tag.EFFECT | Tag.MAY_RAISE)
        if stays or not varying.isdisjoint(line.inputs):
            varying.update(line.outputs)
            kept.append(line)
            continue
        # Several lines may share one body, and a tensor is bound only once.
        moved |= {x: x.renamed(builder().names.numbered("t")) for x in line.outputs}
        builder().lines.append(line.with_tensors(moved))
    return block._replace(lines=kept).substitute(moved)


def scan_with(
    step: Callable[[Proxies, Proxies], Proxies], carried: Proxies, sequences: Proxies, reverse: bool
) -> Any:
    """`step` calls symbols on what is carried and on the elements, as `run_scan` describes."""
    built, given = builder(), [*map(contiguous, (*carried, *sequences))]
    state = [parameter_like(x, x.fresh().strides) for x in carried]
    elements, start = [*map(element_of, sequences)], len(built.lines)
    output = [*map(contiguous, step(state, elements))]
    block = Block("step", [*state, *elements], built.lines[start:], output)
    del built.lines[start:]
    return call(scan, [hoisted(block)], given, carries=len(carried), reverse=reverse)
