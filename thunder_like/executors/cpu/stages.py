"""Turns a region's prims into stages: loop nests that each fill one tensor, or one box of it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch

from thunder_like.executors.cpu import expressions, materialization
from thunder_like.executors.cpu.evaluation import REDUCTIONS, Cut, Evaluator, Position, Split
from thunder_like.executors.cpu.expressions import (
    Buffer,
    Index,
    Node,
    Rewriter,
    along,
    apply,
    combine,
    convert,
    count,
    load,
    number,
    offset,
    reduce,
    walk,
)
from thunder_like.ir import BoundSymbol, Size, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.strides import contiguous_strides, iteration_order, strides_in_order
from thunder_like.ops import prims
from thunder_like.ops.lowering import lower_to_prims
from thunder_like.ops.views import replaced

_MOST_PIECES = 64
_SMALL_REDUCTION = 1 << 14  # elements
_SHORT_COLUMN = 32
# A share of a column is added up one row after another, so its length bounds the rounding error.
_SHORTEST_SHARE, _LONGEST_SHARE = 16, 128


class Store(NamedTuple):
    buffer: Buffer
    index: Index
    value: Node
    combine: str = ""  # the prim that merges the value with what the rows before it left there

    def rewritten(self, rewriter: Rewriter) -> "Store":
        return self._replace(index=rewriter.index(self.index), value=rewriter.node(self.value))


@dataclass(eq=False, frozen=True)
class Stage:
    """Stores for each point of a domain. The last axis becomes the lanes of vectors.

    Note [Two kinds of reduction]
    One thread does all of the `reduced` axes, so it can use the result at once, in another pass.
    That needs enough other work to keep the threads busy, and is slow down long columns. Then the
    `shared` axes are dealt out instead, in one range for each value of the axis `share`, and a
    later stage combines the shares' results.
    """

    axes: list[Node]  # from the outermost in memory to the innermost
    stores: list[Store]
    reduced: frozenset[Node] = frozenset()
    shared: frozenset[Node] = frozenset()
    share: Node | None = None
    overwrites: frozenset[Buffer] = (
        frozenset()
    )  # what it stores to in place of values that it may load

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([store.value for store in self.stores])

    @cached_property
    def loads(self) -> dict[Buffer, set[Index]]:
        return _by_buffer((n.data, n.index) for n in self.nodes if n.operation == "load")

    @cached_property
    def stored(self) -> dict[Buffer, set[Index]]:
        return _by_buffer((store.buffer, store.index) for store in self.stores)

    @property
    def buffers(self) -> Iterable[Buffer]:
        return self.loads | self.stored

    def rewritten(self, rewriter: Rewriter) -> "Stage":
        for member in self.nodes:  # operands first, so that it does not recurse deeply
            rewriter.node(member)
        return replace(self, stores=[store.rewritten(rewriter) for store in self.stores])


def _by_buffer(places: Iterable[tuple[Buffer, Index]]) -> dict[Buffer, set[Index]]:
    found: dict[Buffer, set[Index]] = {}
    for buffer, index in places:
        found.setdefault(buffer, set()).add(index)
    return found


class Piece(NamedTuple):
    axes: list[Node]
    position: Position
    value: Node


class Staging:
    """The stages of a region, in a valid order."""

    def __init__(self, region: Trace) -> None:
        lowered = lower_to_prims(region)
        self.stages: list[Stage] = []
        self._names = (f"t{count}" for count in itertools.count())
        self._evaluator = Evaluator(lowered.producers)
        self._buffers = self._evaluator.buffers
        for position, x in enumerate(region.inputs):
            if isinstance(x, TensorProxy):
                self._buffers[x] = Buffer(f"in{position}", x.dtype, x.shape, x.strides)
        self.inputs = dict(self._buffers)
        self.outputs: list[Buffer] = []
        self._wanted: dict[TensorProxy, list[Buffer]] = {}
        for position, (x, value) in enumerate(zip(region.output, lowered.output, strict=True)):
            self.outputs.append(self._output(f"out{position}", x, value))
        self._add_lines(lowered.lines)

    def _output(self, name: str, x: TensorProxy, value: TensorProxy) -> Buffer:
        line = self._evaluator.producers.get(value)
        if line is not None and line.output is x and line.symbol is prims.write:
            return self._destination(line)
        buffer = Buffer(name, x.dtype, x.shape, x.strides)
        self._wanted.setdefault(value, []).append(buffer)
        return buffer

    def _destination(self, write: BoundSymbol) -> Buffer:
        x = write.args[0]
        while x not in self.inputs:
            write = self._evaluator.producers[x]
            if write.symbol is not prims.write:
                raise NotImplementedError("a region can overwrite only the whole of an input")
            x = write.args[0]
        return self.inputs[x]

    def _add_lines(self, lines: list[BoundSymbol]) -> None:
        writes = [line for line in lines if line.symbol is prims.write]
        required = {*self._wanted, *(line.args[1] for line in writes)}
        # An unused gather must still check its indices.
        read = {x for line in lines for x in line.inputs}
        checks = {n.output for n in lines if n.has(Tag.MAY_RAISE)} - read - required
        lines = _live(lines, required | checks)
        chosen = materialization.choose(lines, required | checks)
        for line in lines:
            if line.symbol in REDUCTIONS:
                self._reduce(line)
            elif line.output in chosen:
                self._materialize(line.output)
        for x in checks:
            self._buffers[x].is_temporary = False
        for x, buffers in self._wanted.items():
            for buffer in buffers:
                self._fill(buffer, self._pieces(x))
        for line in writes:
            destination = self._destination(line)
            self._fill(destination, self._pieces(line.args[1]), {destination})

    # Tensors that are not reductions

    def _materialize(self, x: TensorProxy) -> None:
        if x not in self._buffers:
            line = self._evaluator.producers[x]
            is_joined = line.symbol in (prims.cat, prims.pad)
            pieces = list(self._pieces_by_part(line)) if is_joined else self._pieces(x)
            self._buffers[x] = self._buffer_for(x, pieces, range(x.ndim))
            self._fill(self._buffers[x], pieces)

    def _buffer_for(self, x: TensorProxy, pieces: list[Piece], dims: Sequence[int]) -> Buffer:
        """An output if `x` is one, and otherwise a temporary laid out like what it comes from."""
        if self._wanted.get(x):
            return self._wanted[x].pop()
        if not pieces:
            return self._temporary(x.dtype, x.shape, contiguous_strides(x.shape))
        piece = max(pieces, key=lambda piece: hint(count(piece.axes)))
        ranks = {member: rank for rank, member in enumerate(_in_memory_order(piece))}
        places = [
            min(map(ranks.__getitem__, piece.position[dim].terms), default=-1) for dim in dims
        ]
        order = sorted(range(x.ndim), key=places.__getitem__)
        return self._temporary(x.dtype, x.shape, strides_in_order(x.shape, order))

    def _temporary(
        self, dtype: torch.dtype, shape: Sequence[Size], strides: Sequence[Size]
    ) -> Buffer:
        return Buffer(next(self._names), dtype, tuple(shape), tuple(strides), is_temporary=True)

    def _fill(self, buffer: Buffer, pieces: list[Piece], overwrites: Iterable[Buffer] = ()) -> None:
        for piece in pieces:
            store = Store(buffer, offset(piece.position, buffer.strides), piece.value)
            axes = _in_memory_order(piece, store.index)
            self.stages.append(Stage(axes, [store], overwrites=frozenset(overwrites)))

    def _pieces(self, x: TensorProxy, uncut: Sequence[int] = ()) -> list[Piece]:
        """Boxes that cover `x`, none of which spans two parts of a concatenation."""
        pending, pieces = [_box(x.shape)], []
        while pending:
            axes, position = pending.pop()
            if any(same(member.extent, 0) for member in axes):
                continue
            try:
                pieces.append(Piece(axes, position, self._evaluator.read(x, position)))
            except Split as split:
                pending.append(_split(axes, position, split))
            except Cut as cut:
                is_barred = any(cut.axis in position[dim].terms for dim in uncut)
                if cut.axis is None or is_barred or len(pieces) + len(pending) > _MOST_PIECES:
                    self._materialize(cut.tensor)
                    return self._pieces(x, uncut)
                pending += reversed(list(_halves(axes, position, cut.axis, cut.point)))
        return pieces

    def _pieces_by_part(self, line: BoundSymbol) -> Iterator[Piece]:
        """Those of a `cat` or a `pad`, even if too little is known of its sizes to cut it."""
        whole, dim = line.output, line.args[1]
        parts = (
            line.args[0] if line.symbol is prims.cat else [line.args[2], line.args[0], line.args[3]]
        )
        start: Size = 0
        for part in parts:
            if isinstance(part, TensorProxy):
                length, pieces = part.shape[dim], self._pieces(part)
            else:
                length, box = part, _box(replaced(whole.shape, dim, part))
                pieces = [] if same(length, 0) else [Piece(*box, number(line.args[4], whole.dtype))]
            for axes, position, value in pieces:
                shifted = combine([(position[dim], 1)], start)
                yield Piece(axes, replaced(position, dim, shifted), value)
            start += length

    # Reductions

    def _reduce(self, line: BoundSymbol) -> None:
        x, dims = line.args
        kept = [dim for dim in range(x.ndim) if dim not in dims]
        pieces = self._pieces(x, uncut=dims)
        results = [self._buffer_for(result, pieces, kept) for result in line.outputs]
        self._buffers.update(zip(line.outputs, results, strict=True))
        if not pieces:
            self._fill_empty_reduction(line, results)
        for piece in pieces:
            reduced = frozenset(a for dim in dims for a in piece.position[dim].terms)
            targets = [(b, offset([piece.position[d] for d in kept], b.strides)) for b in results]
            stage = Stage(_in_memory_order(piece), [], reduced)
            shares = _share_count(stage)
            if shares is None:
                values = _reduce_in_place(line, piece.value, stage)
            else:
                stage, values = self._reduce_in_shares(line, piece.value, stage, shares)
            stores = [Store(*t, convert(v, x.dtype)) for t, v in zip(targets, values, strict=True)]
            self.stages.append(replace(stage, stores=stores))

    def _fill_empty_reduction(self, line: BoundSymbol, results: list[Buffer]) -> None:
        value = number(math.nan if line.symbol is prims.var_mean else 0, line.outputs[0].dtype)
        for x, buffer in zip(line.outputs, results, strict=True):
            self._fill(buffer, [piece._replace(value=value) for piece in self._pieces(x)])

    def _reduce_in_shares(
        self, line: BoundSymbol, x: Node, stage: Stage, shares: Size
    ) -> tuple[Stage, list[Node]]:
        """Add the stage that reduces each share. Return the one that combines them."""
        combining, share = REDUCTIONS[line.symbol], expressions.axis("share", shares)
        terms = [_widened(x)]
        if line.symbol is prims.var_mean:
            pivot = self._typical_value(terms[0], stage)
            distance = apply("sub", terms[0], pivot)
            terms = [distance, apply("mul", distance, distance)]
        axes = [share, *(member for member in stage.axes if member not in stage.reduced)]
        pairs = [(self._temporary_over(axes, term.dtype), term) for term in terms]
        if stage.axes[-1] in stage.reduced:
            stores = [Store(*place, reduce(combining, term)) for place, term in pairs]
            self.stages.append(Stage(stage.axes, stores, stage.reduced, stage.reduced, share))
        else:
            stores = [Store(*place, term, combining) for place, term in pairs]
            self.stages.append(Stage(stage.axes, stores, shared=stage.reduced, share=share))
        parts = [load(*place) for place, _ in pairs]
        if line.symbol is prims.var_mean:
            sums = [reduce(combining, convert(part, torch.float64)) for part in parts]
            values = _moments(convert(pivot, torch.float64), sums[0], sums[1], count(stage.reduced))
        else:
            values = [reduce(combining, part) for part in parts]
        return Stage(axes, [], frozenset([share])), values

    def _typical_value(self, x: Node, stage: Stage) -> Node:
        """The median of three samples from the inside of each row, which is hardly an outlier."""
        a, b, c = (
            Rewriter(
                {n: expressions.constant(n.extent * eleventh // 11) for n in stage.reduced}
            ).node(x)
            for eleventh in (3, 5, 9)
        )
        median = apply(
            "maximum", apply("minimum", a, b), apply("minimum", apply("maximum", a, b), c)
        )
        rows = [member for member in stage.axes if member not in stage.reduced]
        buffer, index = self._temporary_over(rows, x.dtype)
        self.stages.append(Stage(rows, [Store(buffer, index, _finite_or_zero(median))]))
        return load(buffer, index)

    def _temporary_over(self, axes: Sequence[Node], dtype: torch.dtype) -> tuple[Buffer, Index]:
        shape = [member.extent for member in axes]
        strides = contiguous_strides(shape)
        index = offset([expressions.make_index({member: 1}) for member in axes], strides)
        return self._temporary(dtype, shape, strides), index


def _live(lines: list[BoundSymbol], needed: set[TensorProxy]) -> list[BoundSymbol]:
    needed, live = set(needed), []
    for line in reversed(lines):
        if not needed.isdisjoint(line.outputs):
            needed.update(line.inputs)
            live.append(line)
    return live[::-1]


def _box(shape: Sequence[Size]) -> tuple[list[Node], Position]:
    axes = [expressions.axis(dim, size) for dim, size in enumerate(shape)]
    return [member for member in axes if not same(member.extent, 1)], tuple(map(along, axes))


def _substituted(
    axes: list[Node], position: Position, old: Node, new: list[Node], index: Index
) -> tuple[list[Node], Position]:
    place, kept = axes.index(old), [member for member in new if not same(member.extent, 1)]
    return axes[:place] + kept + axes[place + 1 :], tuple(
        map(Rewriter({old: index}).index, position)
    )


def _split(axes: list[Node], position: Position, split: Split) -> tuple[list[Node], Position]:
    old = split.axis
    extent = expressions.exact_quotient(old.extent, split.inner)
    assert extent is not None
    outer, inner = expressions.axis((old, 0), extent), expressions.axis((old, 1), split.inner)
    index = combine([(along(outer), split.inner), (along(inner), 1)])
    return _substituted(axes, position, old, [outer, inner], index)


def _halves(
    axes: list[Node], position: Position, old: Node, point: Size
) -> Iterator[tuple[list[Node], Position]]:
    for start, extent in ((0, point), (point, old.extent - point)):
        new = expressions.axis(old.name, extent)
        yield _substituted(axes, position, old, [new], combine([(along(new), 1)], start))


def _in_memory_order(piece: Piece, leading: Index | None = None) -> list[Node]:
    """The order that suits `leading`, and then the loads that cover the most memory."""
    axes = piece.axes
    if len(axes) < 2:
        return axes
    loads = {
        member.index: member.axes for member in walk([piece.value]) if member.operation == "load"
    }
    indices = sorted(loads, key=lambda index: -hint(count(loads[index])))
    strides = [
        [abs(hint(index.terms.get(member, 0))) for member in axes]
        for index in ([leading] if leading else indices)
    ]
    return [axes[dim] for dim in iteration_order([hint(a.extent) for a in axes], strides)]


def _share_count(stage: Stage) -> Size | None:
    """See Note [Two kinds of reduction]. None stands for the first kind."""
    length, total = count(stage.reduced), hint(count(stage.axes))
    may_grow = not isinstance(length, int)
    if (total <= _SMALL_REDUCTION and not may_grow) or hint(length) <= _SHORT_COLUMN:
        return None
    if not expressions.at_most(1, length):
        return None
    tasks = max(8, 2 * torch.get_num_threads())
    if stage.axes[-1] in stage.reduced:
        rows = total // hint(length)
        wanted = tasks if may_grow else min(tasks, hint(length) // _SMALL_REDUCTION)
        return None if 2 * rows >= tasks or wanted < 2 else wanted
    inner = itertools.takewhile(lambda member: member not in stage.reduced, reversed(stage.axes))
    rows = total // hint(count(inner))
    rows_each = min(max(rows // tasks, _SHORTEST_SHARE), _LONGEST_SHARE)
    shares: Size = (length + rows_each - 1) // rows_each
    return shares


def _widened(x: Node) -> Node:
    return convert(x, torch.float32) if x.dtype in (torch.bfloat16, torch.float16) else x


def _finite_or_zero(x: Node) -> Node:
    is_finite = apply("lt", apply("abs", x), number(math.inf, x.dtype))
    return apply("where", is_finite, x, number(0, x.dtype))


def _reduce_in_place(line: BoundSymbol, x: Node, stage: Stage) -> list[Node]:
    def total(value: Node) -> Node:
        return reduce(REDUCTIONS[line.symbol], value) if stage.reduced else value

    x, length = _widened(x), count(stage.reduced)
    if line.symbol is not prims.var_mean:
        return [(line.symbol is prims.sum and _sum_of_one_hot(x, stage.reduced)) or total(x)]
    pivot = _finite_or_zero(apply("div", total(x), number(length, x.dtype)))
    distance = apply("sub", x, pivot)
    return _moments(pivot, total(distance), total(apply("mul", distance, distance)), length)


def _sum_of_one_hot(x: Node, reduced: frozenset[Node]) -> Node | None:
    """That of `where(position == label, value, 0)` needs no loop, as in a loss's gradient."""
    if x.operation != "where" or x.operands[0].operation != "eq" or len(reduced) != 1:
        return None
    (axis,), (condition, value, other) = reduced, x.operands
    position, label = condition.operands
    if position is not expressions.node("index", torch.int64, index=along(axis)):
        return None
    if other is not number(0, x.dtype) or axis in label.axes | value.axes:
        return None
    ends = (
        apply("ge", label, number(0, label.dtype)),
        apply("lt", label, number(axis.extent, label.dtype)),
    )
    return apply("where", apply("bitwise_and", *ends), apply("add", value, other), other)


def _moments(pivot: Node, distances: Node, squares: Node, length: Size) -> list[Node]:
    """The variance and the mean, from sums measured from a value near the mean."""
    divisor = number(length, pivot.dtype)
    shift = apply("div", distances, divisor)
    variance = apply("sub", apply("div", squares, divisor), apply("mul", shift, shift))
    return [apply("maximum", variance, number(0, pivot.dtype)), apply("add", pivot, shift)]
