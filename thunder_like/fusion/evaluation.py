"""Says what the element of a tensor at a symbolic position is, by looking through its prims.

Views become index arithmetic. Where that would need a division or a branch for each element, it
asks for the loops to be arranged differently instead: see `Refinement`.
"""

import itertools
import math
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from thunder_like.fusion import expressions
from thunder_like.fusion.expressions import Index, Node, at_most, combine, exact_quotient, offset
from thunder_like.ir import BoundSymbol, Shape, Size, Symbol, TensorProxy
from thunder_like.ir.numbers import hint, same
from thunder_like.launch.plan import Buffer
from thunder_like.ops import prims
from thunder_like.ops.views import replaced

Position: TypeAlias = tuple[Index, ...]


class Refinement(Exception):
    """Evaluation should start again, after the change that a subclass describes."""


class Split(Refinement):
    """Make two nested axes of one, the inner with the given extent."""

    def __init__(self, axis: Node, inner: Size) -> None:
        self.axis, self.inner = axis, inner


class Cut(Refinement):
    """Treat an axis before and after a point separately, or else put `tensor` in memory."""

    def __init__(self, tensor: TensorProxy, axis: Node | None = None, point: Size = 0) -> None:
        self.tensor, self.axis, self.point = tensor, axis, point


class Evaluator:
    def __init__(self, producers: dict[Any, BoundSymbol], has_masks: bool) -> None:
        self.producers, self.has_masks = producers, has_masks
        self.buffers: dict[TensorProxy, Buffer] = {}  # the tensors that are in memory
        # Where one of these is false, the position may be out of range, and the value is not used.
        self.masks: tuple[Node, ...] = ()
        self._values: dict[tuple[TensorProxy, Position, tuple[Node, ...]], Node] = {}

    def read(self, x: TensorProxy, position: Position) -> Node:
        if buffer := self.buffers.get(x):
            index = offset(position, buffer.strides)
            if self.masks and not all(map(expressions.is_within, position, x.shape)):
                masks = expressions.make_index(dict.fromkeys(self.masks, 1))
                index = combine([(index, 1), (masks, 1)])
            return expressions.load(buffer, index)
        key = x, position, self.masks
        value = self._values.get(key)
        if value is None:
            line = self.producers[x]
            rule = _RULES.get(line.symbol, _elementwise)
            value = self._values[key] = rule(self, line, position, *line.args, **line.kwargs)
        return value

    def read_part(self, x: TensorProxy, at: Position, dim: int, elsewhere: Node | None) -> Node:
        """An element of `x` if the position is inside it, and otherwise `elsewhere`."""
        if expressions.is_within(at[dim], x.shape[dim]):
            return self.read(x, at)
        mask, outer = expressions.node("inside", torch.bool, (), x.shape[dim], at[dim]), self.masks
        self.masks += (mask,)
        try:
            value = self.read(x, at)
        finally:
            self.masks = outer
        return expressions.apply("where", mask, value, elsewhere) if elsewhere else value


_RULES: dict[Symbol, Callable[..., Node]] = {}
VIEWS = (prims.broadcast, prims.reshape, prims.permute, prims.slice, prims.flip)
REDUCTIONS = {prims.sum: "add", prims.amax: "maximum", prims.amin: "minimum", prims.var_mean: "add"}


def _rule(symbol: Symbol) -> Callable[[Callable[..., Node]], Callable[..., Node]]:
    return lambda rule: _RULES.setdefault(symbol, rule)


def is_elementwise(prim: BoundSymbol) -> bool:
    """Whether it becomes a node named `operation_name`, which each target has its own code for."""
    return prim.symbol not in _RULES and prim.symbol not in REDUCTIONS


def operation_name(symbol: Symbol) -> str:
    return symbol.name.removeprefix("prims.")


def _elementwise(scope: Evaluator, line: BoundSymbol, at: Position, *operands: Any) -> Node:
    dtype = line.inputs[-1].dtype
    values = [
        scope.read(x, at) if type(x) is TensorProxy else expressions.number(x, dtype)
        for x in operands
    ]
    return expressions.apply(operation_name(line.symbol), *values)


@_rule(prims.convert)
def _convert(scope: Evaluator, line: Any, at: Position, x: TensorProxy, dtype: Any) -> Node:
    return expressions.convert(scope.read(x, at), dtype)


@_rule(prims.relayout)
def _relayout(scope: Evaluator, line: Any, at: Position, x: TensorProxy, strides: Shape) -> Node:
    return scope.read(x, at)


@_rule(prims.write)
def _written(scope: Evaluator, line: Any, at: Position, destination: Any, value: Any) -> Node:
    return scope.read(value, at)


@_rule(prims.full)
def _full(
    scope: Evaluator, line: Any, at: Position, shape: Shape, value: Any, dtype: Any, device: Any
) -> Node:
    return expressions.number(value, dtype)


@_rule(prims.iota)
def _iota(scope: Evaluator, line: Any, at: Position, length: Size, device: Any) -> Node:
    return expressions.node("index", torch.int64, index=at[0])


@_rule(prims.broadcast)
def _broadcast(scope: Evaluator, line: Any, at: Position, x: TensorProxy, shape: Shape) -> Node:
    zero, trailing = expressions.constant(0), at[len(at) - x.ndim :]
    pairs = zip(x.shape, trailing, strict=True)
    return scope.read(x, tuple([zero if same(size, 1) else index for size, index in pairs]))


@_rule(prims.permute)
def _permute(scope: Evaluator, line: Any, at: Position, x: TensorProxy, dims: Any) -> Node:
    places = {dim % x.ndim: index for dim, index in zip(dims, at, strict=True)}
    return scope.read(x, tuple([places[dim] for dim in range(x.ndim)]))


@_rule(prims.slice)
def _slice(
    scope: Evaluator,
    line: Any,
    at: Position,
    x: Any,
    dim: int,
    start: Size,
    length: Size,
    step: int,
) -> Node:
    return scope.read(x, replaced(at, dim, combine([(at[dim], step)], start)))


@_rule(prims.flip)
def _flip(scope: Evaluator, line: Any, at: Position, x: TensorProxy, dims: Any) -> Node:
    for dim in dims:
        at = replaced(at, dim, combine([(at[dim], -1)], x.shape[dim] - 1))
    return scope.read(x, at)


@_rule(prims.gather)
def _gather(scope: Evaluator, line: Any, at: Position, x: Any, dim: int, index: Any) -> Node:
    place = scope.read(index, at)
    for mask in scope.masks:
        place = expressions.apply("where", mask, place, expressions.number(0, place.dtype))
    checked = expressions.node("checked", torch.int64, (place,), x.shape[dim])
    value = scope.read(x, replaced(at, dim, expressions.make_index({checked: 1})))
    if checked in expressions.walk([value]):
        return value
    # Every index gives this value, but a bad one must still raise.
    return expressions.apply("where", expressions.apply("eq", checked, checked), value, value)


@_rule(prims.reshape)
def _reshape(scope: Evaluator, line: Any, at: Position, x: TensorProxy, shape: Shape) -> Node:
    pending = [pair for pair in zip(shape, at, strict=True) if not same(pair[0], 1)]
    position: list[Index] = []
    run: list[Size] = []
    flat = expressions.constant(0)
    covered: Size = 1
    for size in reversed(x.shape):
        if same(size, 1) and not run:
            position.append(expressions.constant(0))
            continue
        run.append(size)
        wanted = math.prod(run)
        while pending and not same(covered, wanted) and hint(covered) <= hint(wanted):
            length, index = pending.pop()
            flat, covered = combine([(flat, 1), (index, covered)]), covered * length
        if same(covered, wanted):
            position += _unravel(flat, run)
            run, flat, covered = [], expressions.constant(0), 1
    for length, index in reversed(pending):
        flat, covered = combine([(flat, 1), (index, covered)]), covered * length
    return scope.read(x, tuple(reversed(position + _unravel(flat, run))))


def _unravel(flat: Index, sizes: Sequence[Size]) -> list[Index]:
    """Both `sizes` and the result go from the innermost dimension outward."""
    indices = []
    for size in sizes[:-1]:
        _prefer_split(flat, size)
        outer = expressions.divide(flat, size)
        indices.append(combine([(flat, 1), (outer, -size)]))
        flat = outer
    return indices + [flat] * bool(sizes)


def _prefer_split(index: Index, divisor: Size) -> None:
    for atom, coefficient in index.terms.items():
        inner = exact_quotient(divisor, coefficient) if atom.operation == "axis" else None
        if inner is not None and at_most(2, inner):
            outer = exact_quotient(atom.extent, inner)
            if outer is not None and not same(outer, 1):
                raise Split(atom, inner)


@_rule(prims.cat)
def _cat(scope: Evaluator, line: Any, at: Position, tensors: Any, dim: int) -> Node:
    lengths = [x.shape[dim] for x in tensors]
    try:
        part, index = _locate(line.output, at[dim], lengths)
    except Cut:
        if not scope.has_masks:
            raise
    else:
        return scope.read(tensors[part], replaced(at, dim, index))
    value: Any = None
    for x, start in zip(tensors, [0, *itertools.accumulate(lengths)], strict=False):
        if not same(x.shape[dim], 0):
            shifted = replaced(at, dim, combine([(at[dim], 1)], -start))
            value = scope.read_part(x, shifted, dim, value)
    return typing.cast(Node, value)


@_rule(prims.pad)
def _pad(
    scope: Evaluator,
    line: Any,
    at: Position,
    x: Any,
    dim: int,
    before: Size,
    after: Size,
    value: Any,
) -> Node:
    filling = expressions.number(value, x.dtype)
    try:
        part, index = _locate(line.output, at[dim], [before, x.shape[dim], after])
    except Cut:
        if not scope.has_masks:
            raise
        shifted = replaced(at, dim, combine([(at[dim], 1)], -before))
        return filling if same(x.shape[dim], 0) else scope.read_part(x, shifted, dim, filling)
    return scope.read(x, replaced(at, dim, index)) if part == 1 else filling


def _locate(whole: TensorProxy, index: Index, lengths: list[Size]) -> tuple[int, Index]:
    """Which of the parts that follow one another the index lies in, and where in it."""
    ends = index.range
    if ends is None:
        raise Cut(whole)
    starts = [0, *itertools.accumulate(lengths)]
    parts = [part for part, length in enumerate(lengths) if not same(length, 0)]
    while len(parts) > 1:
        middle = len(parts) // 2
        boundary = starts[parts[middle]]
        if at_most(boundary, ends[0]):
            parts = parts[middle:]
        elif at_most(ends[1] + 1, boundary):
            parts = parts[:middle]
        else:
            raise _cut_at(whole, index, boundary)
    return parts[0], combine([(index, 1)], -starts[parts[0]])


def _cut_at(whole: TensorProxy, index: Index, boundary: Size) -> Cut:
    for atom, step in index.terms.items():
        if atom.operation != "axis" or not at_most(1, step):
            continue
        ends = combine([(index, 1), (expressions.make_index({atom: 1}), -step)]).range
        if ends is None or (type(step) is not int):
            continue
        point = (boundary - ends[0] + step - 1) // step
        separates = at_most(step * (point - 1) + ends[1] + 1, boundary)
        if separates and at_most(boundary, step * point + ends[0]):
            is_inside = at_most(0, point) and at_most(point, atom.extent)
            if is_inside and not same(point, 0) and not same(point, atom.extent):
                return Cut(whole, atom, point)
    return Cut(whole)
