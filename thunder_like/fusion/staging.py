"""Turns a region's prims into stages, each of which fills one tensor or one box of it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from thunder_like.fusion import expressions, materialization
from thunder_like.fusion.evaluation import REDUCTIONS, Cut, Evaluator, Position, Split
from thunder_like.fusion.expressions import (
    Index,
    Node,
    Rewriter,
    along,
    combine,
    count,
    number,
    offset,
    walk,
)
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.reducing import reduction_stages
from thunder_like.fusion.stages import Stage, Store
from thunder_like.ir import BoundSymbol, Size, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import cone
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.strides import iteration_order, strides_in_order
from thunder_like.launch.plan import Buffer
from thunder_like.ops import prims
from thunder_like.ops.lowering import lower_to_prims
from thunder_like.ops.views import replaced

_MOST_PIECES = 64


class Piece(NamedTuple):
    axes: list[Node]
    position: Position
    value: Node


class Staging:
    """The stages of a region, in a valid order."""

    def __init__(self, region: Trace, policy: Policy) -> None:
        self._policy = policy
        lowered = lower_to_prims(region)
        self.stages: list[Stage] = []
        self._evaluator = Evaluator(lowered.producers, policy.has_masks)
        self._buffers = self._evaluator.buffers
        self.inputs = {x: Buffer(x.shape, x.strides, x.dtype) for x in tensors_in(region.inputs)}
        self._buffers.update(self.inputs)
        self.parameters = [
            self.inputs[x] if isinstance(x, TensorProxy) else x for x in region.inputs
        ]
        self._wanted: dict[TensorProxy, list[Buffer]] = {}
        self.outputs = [*map(self._output, region.output, lowered.output)]
        self._add_lines(lowered.lines)

    def _output(self, x: TensorProxy, value: TensorProxy) -> Buffer:
        line = self._evaluator.producers.get(value)
        if line is not None and line.output is x and line.symbol is prims.write:
            return self._destination(line)
        buffer = Buffer(x.shape, x.strides, x.dtype)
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
        lines = cone(lines, required | checks)
        chosen = materialization.choose(lines, required | checks, self._policy.has_cheap_launches)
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
            if self._policy.has_masks and len(line.inputs) <= materialization.MOST_INLINED_PARTS:
                is_joined = False
            pieces = list(self._pieces_by_part(line)) if is_joined else self._pieces(x)
            self._buffers[x] = self._buffer_for(x, pieces, range(x.ndim))
            self._fill(self._buffers[x], pieces)

    def _buffer_for(self, x: TensorProxy, pieces: list[Piece], dims: Sequence[int]) -> Buffer:
        """An output if `x` is one, and otherwise a temporary laid out like what it comes from."""
        if self._wanted.get(x):
            return self._wanted[x].pop()
        if not pieces:
            return Buffer.contiguous(x.shape, x.dtype, is_temporary=True)
        piece = max(pieces, key=lambda piece: hint(count(piece.axes)))
        ranks = {member: rank for rank, member in enumerate(_in_memory_order(piece))}
        places = [
            min(map(ranks.__getitem__, piece.position[dim].terms), default=-1) for dim in dims
        ]
        order = sorted(range(x.ndim), key=places.__getitem__)
        return Buffer(x.shape, strides_in_order(x.shape, order), x.dtype, is_temporary=True)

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
            domain = Stage(_in_memory_order(piece), [], reduced)
            self.stages += reduction_stages(line.symbol, piece.value, domain, targets, self._policy)

    def _fill_empty_reduction(self, line: BoundSymbol, results: list[Buffer]) -> None:
        value = number(math.nan if line.symbol is prims.var_mean else 0, line.outputs[0].dtype)
        for x, buffer in zip(line.outputs, results, strict=True):
            self._fill(buffer, [piece._replace(value=value) for piece in self._pieces(x)])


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
