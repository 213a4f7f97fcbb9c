"""Keeps a trace functional while the program writes to tensors and their views.

Note [Writes become values]
The tensors that share a block of memory form a tree: the root owns it, and every other one is a
view of its parent. A write computes a new value for the root, by undoing the views on the way up.
A view is derived again from that value when it is next read. Inputs receive their last values at
the end of the trace.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Obstacle, Size, Symbol, TensorProxy, Unsupported, builder
from thunder_like.ir.numbers import bounds, same, usual_sizes
from thunder_like.ir.strides import dimension_order, is_dense, last_offset
from thunder_like.ops import prims, structure, views
from thunder_like.ops.registry import aten

_MOST_COMPARED_ELEMENTS = 2**24


@contextlib.contextmanager
def tracking(tracked: bool) -> Iterator[None]:
    active = builder()
    outer, active.tracked = active.tracked, tracked
    try:
        yield
    finally:
        active.tracked = outer


class Alias:
    """A node of the tree in Note [Writes become values]."""

    def __init__(
        self,
        value: TensorProxy | None,
        parent: Alias | None = None,
        view: tuple[Symbol, Any] | None = None,
        tracked: bool = True,
    ) -> None:
        self._value, self.parent, self._view, self._tracked = value, parent, view, tracked
        self._root: Alias | None = parent and parent.root
        self.writes: int = 0 if parent is None else -1 if value is None else parent.root.writes
        self.is_detached = view is not None and view[0] is aten.detach.default
        self.is_absent = False  # whether it is the zeros that stand for a missing tangent
        self.has_new_history = False  # whether autograd recorded a write
        self.origin: BoundSymbol | None = None  # see Note [Operators with a backward of their own]
        self.pieces: Sequence[Alias] = ()  # with itself, the views that are known not to overlap

    @property
    def root(self) -> Alias:
        return self._root or self

    @property
    def last_value(self) -> TensorProxy | None:
        """Unlike `read`, it adds no line, and so may be out of date."""
        return self._value

    def attached(self) -> Alias:
        """What it is a detached view of."""
        return self.parent.attached() if self.is_detached and self.parent else self

    def is_in_piece(self) -> bool:
        return bool(self.pieces) or (self.parent is not None and self.parent.is_in_piece())

    def detached(self) -> Alias:
        has_history = self._view is not None and self._view[0] is structure.keep_history
        return Alias(None, self.parent if has_history else self, (aten.detach.default, ()), False)

    def is_borrowed(self) -> bool:
        """Whether it has one tensor's memory and another's history, as after `x.data = y`."""
        if self.parent is None or self._view is None:
            return False
        return self._view[0] is structure.keep_history or self.parent.is_borrowed()

    def is_same_as(self, other: Alias) -> bool:
        """Whether it is the other, or was only detached from it."""
        if self is other or self.parent is None or self._view is None:
            return self is other
        return self._view[0] is aten.detach.default and self.parent.is_same_as(other)

    def is_conjugated(self) -> bool:
        if self.parent is None or self._view is None:
            return False
        return self.parent.is_conjugated() != (self._view[0] is aten._conj.default)

    def read(self) -> TensorProxy:
        stale = []
        alias = self
        while alias.writes != self.root.writes:
            assert alias.parent is not None
            stale.append(alias)
            alias = alias.parent
        for child in reversed(stale):
            assert child._view is not None
            symbol, arguments = child._view
            with tracking(child._tracked):
                child._value, child.writes = symbol(alias._value, *arguments), alias.writes
            alias = child
        assert self._value is not None
        return self._value

    def write(self, value: TensorProxy, tracked: bool, keep_history: bool) -> None:
        root, alias = self.root, self
        old = root.read()
        _require_distinct_elements(old)
        # Pieces are read without being put together again, which a recurrent cell never needs.
        part = _successor(self.read(), value, tracked, keep_history, True) if self.pieces else None
        intact = [piece for piece in self.pieces if piece.writes == root.writes]
        with tracking(tracked):
            while alias.parent is not None:
                _require_distinct_elements(alias.read())
                if tracked and not alias._tracked:
                    raise Unsupported("a differentiable write to a detached tensor")
                value, alias = alias._undo_view(value), alias.parent
        root.has_new_history |= tracked
        # A root's value is never a view.
        root.rebind(_successor(old, value, tracked, keep_history, self is not root))
        self._value = part or self._value
        for piece in intact:
            piece.writes = root.writes

    def rebind(self, value: TensorProxy) -> None:
        """Give a root a new value, which its views will be derived from."""
        self._value, self.origin, self.is_absent = value, None, False
        self.writes += 1

    def _undo_view(self, value: TensorProxy) -> Any:
        assert self.parent is not None and self._view is not None
        base = self.parent.read()
        symbol, arguments = self._view
        if symbol is structure.keep_history:
            return value
        if symbol in views.SCATTERS:
            return views.SCATTERS[symbol](base, value, *arguments)
        if symbol is views.restride:
            return views.restride_scatter(base, value, *arguments)
        if symbol in views.RESHAPES or symbol in (aten.expand.default, views.same_elements):
            return structure.reshaped(value, base.shape)
        if symbol in (aten.t.default, aten.transpose.int):
            return symbol(value, *arguments)
        if symbol is aten.permute.default:
            order = [views.wrap_dim(dim, base.ndim) for dim in arguments[0]]
            return symbol(value, [order.index(dim) for dim in range(base.ndim)])
        raise Unsupported(f"a write through {symbol}")


def _successor(
    old: TensorProxy, value: TensorProxy, tracked: bool, keep_history: bool, copy: bool
) -> TensorProxy:
    """`value` with the layout of the tensor that it replaces."""
    if copy or not value.has_layout(old.strides):
        with tracking(tracked):
            value = prims.relayout(value, old.strides)
    if keep_history:
        with tracking(True):
            value = structure.keep_history(value, old)
    return value


@usual_sizes()
def has_distinct_elements(x: TensorProxy) -> bool:
    if is_dense(x.shape, x.strides):
        return True
    reach: Size = 0
    for dim in reversed(dimension_order(x.strides)):
        if x.shape[dim] > 1:
            if x.strides[dim] <= reach:
                return bool(x.numel == 0)
            reach += x.strides[dim] * (x.shape[dim] - 1)
    return True


def _require_distinct_elements(x: TensorProxy) -> None:
    if not has_distinct_elements(x):
        raise Unsupported("a write to a tensor whose elements share memory", Obstacle.SHARED_MEMORY)


def last_element(x: TensorProxy) -> Size:
    return x.offset + last_offset(x.shape, x.strides)


def is_same_place(left: TensorProxy, right: TensorProxy) -> bool:
    return left.can_replace(right) and same(left.offset, right.offset)


def _are_side_by_side(first: TensorProxy, second: TensorProxy) -> bool:
    """Whether they are separate slices along one dimension of a tensor with distinct elements."""
    if not same(first.strides, second.strides):
        return False
    shift = second.offset - first.offset
    for dim, stride in enumerate(first.strides):
        others = [views.replaced(x.shape, dim) for x in (first, second)]
        if bounds(stride)[0] > 0 and same(*others) and same(shift % stride, 0):
            whole = views.replaced(first.shape, dim, shift // stride + second.shape[dim])
            if shift // stride >= first.shape[dim] and has_distinct_elements(
                first.viewed(whole, first.strides)
            ):
                return True
    return False


def may_overlap(left: TensorProxy, right: TensorProxy) -> bool:
    """Whether two views of one value could have an element in common."""
    if left.dtype != right.dtype:
        return True
    if left.numel == 0 or right.numel == 0:
        return False
    if last_element(left) < right.offset or last_element(right) < left.offset:
        return False
    if _are_side_by_side(left, right) or _are_side_by_side(right, left):
        return False
    if left.variables or right.variables:
        return True
    extent = int(max(last_element(left), last_element(right))) + 1
    if extent > _MOST_COMPARED_ELEMENTS:
        return True
    marks = torch.zeros(extent, dtype=torch.bool, device="cpu")
    places: Any = [(x.shape, x.strides, x.offset) for x in (left, right)]
    marks.as_strided(*places[0]).fill_(True)
    return bool(marks.as_strided(*places[1]).any())
