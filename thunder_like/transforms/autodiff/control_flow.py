"""The gradients of branches and loops, which are branches and loops: see Note [Bodies].

As in torch's own, a tensor that only the other branch reads gets zeros, and not None.

Note [Residuals]
The backward of a scan reads values from each step of the forward. Its rule adds a second scan that
has the same lines and emits those too. `merge_scans` then lets that one do the work of both.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace
from typing import Any

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace, builder, building
from thunder_like.ir.dataflow import cone, descendants, free_proxies, live_lines
from thunder_like.ir.proxies import proxies_in, substitute, tensors_in
from thunder_like.ops import aten, structure, views
from thunder_like.ops.registry import gradient
from thunder_like.ops.rules import control_flow as flow
from thunder_like.ops.rules.control_flow import Block, Proxies
from thunder_like.transforms.autodiff.pullback import pull_back, reached_from
from thunder_like.transforms.autodiff.saving import choose_saved

Needs = Container[TensorProxy]
Cotangents = Sequence[TensorProxy | None]
_SAME = (aten.detach.default, aten.alias.default)


def _fitted(x: TensorProxy | None, like: TensorProxy) -> TensorProxy:
    return structure.filled_like(like, 0) if x is None else structure.with_layout(x, like.strides)


def _wanted(inner: Proxies, outer: Proxies, needs: Needs) -> list[TensorProxy]:
    return [x for x, operand in zip(inner, outer, strict=True) if operand in needs]


@gradient(flow.cond)
def _cond(
    needs: Needs, cotangents: Cotangents, results: Any, bodies: Any, given: Any, closed: Any,
    numbers: Any,
) -> Any:  # fmt: skip
    """The branch that was taken runs again."""
    sources = [x for x in dict.fromkeys(closed) if x in needs]

    def backward(body: Trace) -> Block:
        block = flow.opened(body, closed)
        arriving = [(x, g) for x, g in zip(block.output, cotangents, strict=True) if g is not None]
        with building(builder().names) as built:
            found = pull_back(block.lines, arriving, sources)
            output = [_fitted(g, x.fresh()) for g, x in zip(found, sources, strict=True)]
        lines = live_lines([*block.lines, *built.lines], output)
        return Block(f"{body.name}_backward", [], lines, output)

    found = dict(zip(sources, flow.call(flow.cond, [*map(backward, bodies)], given), strict=True))
    return None, None, [found.pop(x, None) for x in closed]


def _carrying(body: Trace, sources: Proxies, carries: int) -> list[int]:
    """The places of the carried values that depend on `sources` after any number of steps."""
    state, known = body.inputs[:carries], set(sources)
    while True:
        reached = reached_from(body.lines, known)
        places = [n for n, x in enumerate(state) if x in reached or body.output[n] in reached]
        if known.issuperset(state[n] for n in places):
            return places
        known.update(state[n] for n in places)  # type: ignore[misc]


@gradient(flow.while_loop)
def _while(
    needs: Needs, cotangents: Cotangents, results: Any, bodies: Any, given: Any, closed: Any,
    numbers: Any,
) -> Any:  # fmt: skip
    step = bodies[1]
    state, inner = flow.signature(step, closed)
    shared = _wanted(inner, closed, needs)
    places = _carrying(step, [*_wanted(state, given, needs), *shared], len(state))
    varying = [state[n] for n in places]
    arriving, totals = ([*map(flow.parameter_like, group)] for group in (varying, shared))
    with building(builder().names) as built:
        seeds = zip([step.output[n] for n in places], arriving, strict=True)
        found = pull_back(step.lines, seeds, [*varying, *shared])
        pairs = zip(totals, found[len(places) :], strict=True)
        found[len(places) :] = [x if g is None else aten.add.Tensor(x, g) for x, g in pairs]
        output = [*map(_fitted, found, [*arriving, *totals])]
    lines = live_lines([*step.lines, *built.lines], output)
    back = Block("step_backward", [*state, *arriving, *totals], lines, output)
    blocks = [flow.opened(body, closed) for body in bodies]
    blocks.append(back.substitute(dict(zip(inner, closed, strict=True))))
    first = [*(cotangents[n] for n in places), *[None] * len(totals)]
    operands = [*given, *map(_fitted, first, [*arriving, *totals])]
    last = flow.call(flow.while_backward, blocks, operands, carries=len(state))
    by_input = dict(zip([*varying, *shared], last, strict=True))
    return None, [*map(by_input.get, state)], [*map(by_input.get, inner)]


@gradient(flow.scan)
def _scan(
    needs: Needs, cotangents: Cotangents, results: Any, bodies: Any, given: Any, closed: Any,
    numbers: Any, *, carries: int, reverse: bool,
) -> Any:  # fmt: skip
    (step,) = bodies
    own, inner = flow.signature(step, closed)
    shared, sliced = _wanted(inner, closed, needs), _wanted(own[carries:], given[carries:], needs)
    places = _carrying(step, [*_wanted(own, given, needs), *shared], carries)
    varying = [own[n] for n in places]
    arriving = [*map(flow.parameter_like, varying)]
    seeds = [*zip([step.output[n] for n in places], arriving, strict=True)]
    sequences = dict(zip(own[carries:], given[carries:], strict=True))
    for x, cotangent in zip(step.output[carries:], cotangents[carries:], strict=True):
        if cotangent is not None:
            seeds.append((x, flow.element_of(cotangent)))
            sequences[seeds[-1][1]] = flow.contiguous(cotangent)
    sources = [*varying, *sliced, *shared]
    with building(builder().names) as built:
        by_input = dict(zip(sources, pull_back(step.lines, seeds, sources), strict=True))
    parameters = [parameter for _, parameter in seeds]
    lines, saved = _split_step(step, built.lines, parameters, [*by_input.values()])

    residuals = [x for x in saved if x not in sequences and x not in inner]
    if residuals:  # see Note [Residuals]
        longer = step.derive(step.stage, step.lines, output=(*step.output, *residuals))
        stacks = flow.scan((longer,), given, closed, numbers, carries=carries, reverse=reverse)
        sequences.update(zip(residuals, stacks[len(step.output) :], strict=True))
    loop = _BackwardScan(lines, sequences, [*arriving, *parameters, *own, *residuals])
    for x, n, parameter in zip(varying, places, arriving, strict=True):
        loop.carry(parameter, _fitted(cotangents[n], parameter), by_input[x])
    later = {x: loop.last(parameter) for x, parameter in zip(varying, arriving, strict=True)}
    later |= {x: loop.stack(g) for x in sliced if (g := by_input[x])}
    # A bias comes after its weight, whose product leaves a stack that it can share.
    shared.sort(key=lambda x: -x.ndim)
    later |= {x: loop.total(g) for x in shared if (g := by_input[x])}
    loop.run(dict(zip(inner, closed, strict=True)), given[carries], not reverse)

    def found(x: TensorProxy, operand: TensorProxy) -> TensorProxy | None:
        if operand not in needs:
            return None
        return later[x]() if x in later else _fitted(None, operand.fresh())

    return None, [*map(found, own, given)], [*map(found, inner, closed)]


def _split_step(
    step: Trace, added: list[BoundSymbol], cotangents: Proxies, gradients: Cotangents
) -> tuple[list[BoundSymbol], list[TensorProxy]]:
    """The lines of one step's backward, and the values of the forward that they read."""
    inputs, output = [*step.inputs, *cotangents], (step.output, tuple(gradients))
    joint = step.derive("", [*step.lines, *added], inputs=inputs, output=output)
    saved = choose_saved(joint, step.lines, cotangents, (), _may_be_fused)
    # Only the forward's own values can be emitted. The backward makes the others from those.
    made = {x for line in added for x in line.outputs}
    behind = tensors_in(free_proxies(cone(added, saved & made), ()))
    saved = (saved - made).union(map(step.storage, behind))
    lines = cone(joint.lines, proxies_in(gradients), saved)
    # What a line gives anyway, because it is recomputed for another result, is not saved too.
    read = free_proxies(lines, gradients)
    return lines, [x for x in read if type(x) is TensorProxy and x not in cotangents]


def _may_be_fused(line: BoundSymbol) -> bool:
    return line.has(Tag.PRIM) or line.symbol.decompose is not None


Later = Callable[[], TensorProxy]  # adds the lines that give a value, once the scan has been added


class _BackwardScan:
    """Collects what the backward's scan must carry and emit."""

    def __init__(
        self, lines: list[BoundSymbol], sequences: dict[TensorProxy, TensorProxy], changing: Proxies
    ) -> None:
        self._lines, self._sequences = lines, sequences
        self._producers = {x: line for line in lines for x in line.outputs}
        self._changing = descendants(lines, changing)
        self._carried: dict[TensorProxy, tuple[TensorProxy, TensorProxy]] = {}  # first and next
        self._emitted: dict[TensorProxy, None] = {}
        self._last: dict[TensorProxy, TensorProxy] = {}

    def carry(self, parameter: TensorProxy, first: TensorProxy, new: TensorProxy | None) -> None:
        with building(builder().names) as built:
            self._carried[parameter] = first, _fitted(new, parameter)
        self._lines += built.lines

    def last(self, parameter: TensorProxy) -> Later:
        return lambda: self._last[parameter]

    def stack(self, x: TensorProxy) -> Later:
        """The values of `x` at all the steps."""
        x = self._original(x)
        if dims := self._permutation(x):
            base = self.stack(self._producers[x].inputs[0])
            return lambda: aten.permute.default(base(), [0, *(dim + 1 for dim in dims)])
        if x not in self._sequences:
            self._emitted[x] = None
        return lambda: self._sequences[x]

    def total(self, x: TensorProxy) -> Later:
        """The sum of `x` over the steps. A sum of products is one long product, after the loop."""
        x = self._original(x)
        line = self._producers.get(x)
        if line and not line.kwargs and self._changing.issuperset(line.inputs):
            symbol, first, rest = line.symbol, line.args[0], line.args[1:]
            if symbol is aten.mm.default:
                left, right = map(self.stack, line.args)
                return lambda: _one_product(left(), right())
            if symbol in (aten.t.default, aten.view.default):
                base = self.total(first)
                is_view = symbol is aten.view.default
                return lambda: structure.reshaped(base(), x.shape) if is_view else symbol(base())
            is_pair = len(line.inputs) == len(line.args) == 2
            if symbol is aten.add.Tensor and is_pair and all(y.dtype == x.dtype for y in line.args):
                one, other = map(self.total, line.args)
                return lambda: symbol(one(), other())
            if (
                symbol is aten.sum.dim_IntList
                and rest[0]
                and self._original(first) in self._emitted
            ):
                terms, dims = self.stack(first), [views.wrap_dim(n, first.ndim) for n in rest[0]]
                if first.ndim:
                    dims = [0, *(dim + 1 for dim in dims)]
                    return lambda: structure.reshaped(symbol(terms(), dims), x.shape)
        running = flow.parameter_like(x)
        with building(builder().names) as built:
            new = aten.add.Tensor(running, x)
        self._lines += built.lines
        self.carry(running, structure.filled_like(running, 0), new)
        return self.last(running)

    def _original(self, x: TensorProxy) -> TensorProxy:
        while (line := self._producers.get(x)) and line.symbol in _SAME:
            x = line.args[0]
        return x

    def _permutation(self, x: TensorProxy) -> Sequence[int] | None:
        line = self._producers.get(x)
        return views.permutation_of(line) if line and line.is_plain_view else None

    def run(
        self, closed: dict[TensorProxy, TensorProxy], first: TensorProxy, reverse: bool
    ) -> None:
        """`first` is any of the forward's sequences. It gives the length, if no other is read."""
        output = [*(new for _, new in self._carried.values()), *self._emitted]
        if not output:
            return
        lines = live_lines(self._lines, output)
        read = [x for x in tensors_in(free_proxies(lines, output)) if x in self._sequences]
        sequences = [self._sequences[x] for x in read] or [first]
        elements = [*map(flow.element_of, sequences)]
        with building(builder().names) as built:
            known = {x: _fitted(element, x) for x, element in zip(read, elements, strict=False)}
        block = Block("step_backward", [*self._carried, *elements], [*built.lines, *lines], output)
        given = [*(initial for initial, _ in self._carried.values()), *sequences]
        blocks, count = [flow.hoisted(block.substitute(known | closed))], len(self._carried)
        results = flow.call(flow.scan, blocks, given, carries=count, reverse=reverse)
        self._last.update(zip(self._carried, results, strict=False))
        self._sequences.update(zip(self._emitted, results[count:], strict=True))


def _one_product(lefts: TensorProxy, rights: TensorProxy) -> Any:
    def rows(x: TensorProxy) -> TensorProxy:
        return structure.reshaped(x, (x.shape[0] * x.shape[1], x.shape[2]))

    return aten.mm.default(aten.t.default(rows(aten.transpose.int(lefts, 1, 2))), rows(rights))


def merge_scans(trace: Trace) -> Trace:
    """See Note [Residuals]."""
    lines: list[BoundSymbol] = []
    places: dict[Any, int] = {}
    values: dict[TensorProxy, TensorProxy] = {}
    for original in trace.lines:
        line = original.substitute(values) if values else original
        if line.symbol is flow.scan:
            (step,), given, *rest = line.args
            key = id(step.lines), given, rest[0], *line.kwargs.values()
            place = places.setdefault(key, len(lines))
            if place < len(lines) and (lines[place].tracked or not line.tracked):
                lines[place] = _emitting_too(lines[place], line, values)
                continue
        lines.append(line)
    if not values:
        return trace
    return trace.derive(trace.stage, lines, output=substitute(trace.output, values))


def _emitting_too(
    earlier: BoundSymbol, later: BoundSymbol, values: dict[TensorProxy, TensorProxy]
) -> BoundSymbol:
    (step,), (longer,), count = earlier.args[0], later.args[0], 0
    for x, y in zip(step.output, longer.output, strict=False):
        if x is not y:
            break
        count += 1
    values.update(zip(later.output[:count], earlier.output, strict=False))
    step = step.derive(step.stage, step.lines, output=(*step.output, *longer.output[count:]))
    output = (*earlier.output, *later.output[count:])
    return replace(earlier, args=((step,), *earlier.args[1:]), output=output)
