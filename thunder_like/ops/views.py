"""Operators whose results share their operand's memory."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Size, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import view_strides
from thunder_like.ops import prims
from thunder_like.ops.registry import aten, decomposition, shape_rule

VIEW = Tag.VIEW | Tag.EXACT_LAYOUT
_END = 2**63 - 1  # how torch spells an open-ended slice


def wrap_dim(dim: Size, ndim: int) -> int:
    """A tensor with no dimensions accepts 0 and -1."""
    count = max(ndim, 1)
    if not -count <= int(dim) < count:
        raise IndexError(f"dimension {dim} is out of range")
    return int(dim) % count


def replaced(values: Sequence[Any], position: int, *new: Any) -> tuple[Any, ...]:
    return (*values[:position], *new, *values[position + 1 :])


def _as_reshape(*symbols: Symbol) -> None:
    for symbol in symbols:
        symbol.decompose = lambda x, *rest, infer=symbol.infer: prims.reshape(
            x, infer(x, *rest).shape
        )


@shape_rule(aten.alias.default, aten._conj.default, tags=VIEW)
@shape_rule(aten.detach.default, tags=VIEW, run=torch.Tensor.detach)
def _alias(x: TensorProxy) -> TensorProxy:
    return x.aliased()


# Torch gives `_unsafe_view` only temporaries, so its result counts as a new tensor.
@shape_rule(aten._unsafe_view.default, tags=Tag.EXACT_LAYOUT)
@shape_rule(aten.view.default, tags=VIEW, run=torch.Tensor.view)
def _view(x: TensorProxy, sizes: Sequence[Size]) -> TensorProxy:
    shape = tuple(sizes)
    unknown = [dim for dim, size in enumerate(shape) if size < 0]
    if unknown:
        known = math.prod(replaced(shape, unknown[0]))
        if len(unknown) > 1 or shape[unknown[0]] != -1 or known == 0:
            raise RuntimeError(f"{shape} is not a valid shape")
        shape = replaced(shape, unknown[0], x.numel // known)
    strides = view_strides(x.shape, x.strides, shape) if math.prod(shape) == x.numel else None
    if strides is None:
        raise RuntimeError(f"{x} cannot be viewed as {shape}")
    return x.viewed(shape, strides)


RESHAPES = frozenset(
    {aten.view.default, aten.unsqueeze.default, aten.alias.default, aten.detach.default}
    | {aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims}
)
# For a view of part of a tensor: the operator that returns the tensor with that part replaced.
SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


@shape_rule(aten.permute.default, tags=VIEW, run=torch.permute)
def _permute(x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    order = [wrap_dim(dim, x.ndim) for dim in dims]
    if sorted(order) != list(range(x.ndim)):
        raise RuntimeError(f"{dims} is not a permutation")
    return x.viewed([x.shape[dim] for dim in order], [x.strides[dim] for dim in order])


def _swapped(x: TensorProxy, first: int, second: int) -> list[int]:
    first, second = wrap_dim(first, x.ndim), wrap_dim(second, x.ndim)
    return [{first: second, second: first}.get(dim, dim) for dim in range(x.ndim)]


@shape_rule(aten.transpose.int, tags=VIEW, run=torch.transpose)
def _transpose(x: TensorProxy, first: int, second: int) -> TensorProxy:
    return _permute(x, _swapped(x, first, second))


@shape_rule(aten.t.default, tags=VIEW, run=torch.t)
def _t(x: TensorProxy) -> TensorProxy:
    if x.ndim > 2:
        raise RuntimeError("t() expects at most 2 dimensions")
    return _transpose(x, 0, -1)


def permutation_of(line: BoundSymbol) -> list[int] | None:
    """The order in which a line shows its operand's dimensions, if that is all it does."""
    if line.symbol is aten.permute.default:
        return [wrap_dim(dim, line.args[0].ndim) for dim in line.args[1]]
    if line.symbol in (aten.t.default, aten.transpose.int):
        return _swapped(line.args[0], *(line.args[1:] or (0, -1)))
    return None


@decomposition(aten.permute.default)
def _permute_prims(x: TensorProxy, dims: Sequence[int]) -> Any:
    return prims.permute(x, [wrap_dim(dim, x.ndim) for dim in dims])


@decomposition(aten.transpose.int, aten.t.default)
def _transpose_prims(x: TensorProxy, first: int = 0, second: int = -1) -> Any:
    return prims.permute(x, _swapped(x, first, second))


def _run_expand(x: torch.Tensor, sizes: Sequence[int], *, implicit: bool = False) -> torch.Tensor:
    return x.expand(sizes)


@shape_rule(aten.expand.default, tags=VIEW, run=_run_expand)
def _expand(x: TensorProxy, sizes: Sequence[Size], *, implicit: bool = False) -> TensorProxy:
    added = len(sizes) - x.ndim
    if added < 0:
        raise RuntimeError("expand cannot drop dimensions")
    shape: list[Size] = list(sizes)
    strides: list[Size] = [0] * len(sizes)
    for dim in reversed(range(len(sizes) if x.ndim else 0)):
        if dim >= added:
            size, stride = x.shape[dim - added], x.strides[dim - added]
            shape[dim] = size if shape[dim] == -1 else shape[dim]
        else:
            size, stride = 1, shape[dim + 1] * strides[dim + 1]
        if same(size, 1) and not same(shape[dim], 1):
            continue
        if size == shape[dim]:
            strides[dim] = stride
        elif size != 1:
            raise RuntimeError(f"{x} cannot be expanded to {sizes}")
    if any(size < 0 for size in shape):
        raise RuntimeError(f"{sizes} is not a valid shape")
    return x.viewed(shape, strides)


@decomposition(aten.expand.default)
def _expand_prims(x: TensorProxy, sizes: Sequence[Size], *, implicit: bool = False) -> Any:
    return prims.broadcast(x, _expand(x, sizes).shape)


@shape_rule(aten.unsqueeze.default, tags=VIEW, run=torch.unsqueeze)
def _unsqueeze(x: TensorProxy, dim: int) -> TensorProxy:
    dim = wrap_dim(dim, x.ndim + 1)
    stride = 1 if dim == x.ndim else x.shape[dim] * x.strides[dim]
    return x.viewed(
        (*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:])
    )


@shape_rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, tags=VIEW)
def _squeeze(x: TensorProxy, dims: Any = None) -> TensorProxy:
    dims = range(x.ndim) if dims is None else dims if isinstance(dims, list | tuple) else [dims]
    chosen = {wrap_dim(dim, x.ndim) for dim in dims}
    if len(chosen) != len(dims):
        raise RuntimeError("a dimension is named twice")
    kept = [dim for dim in range(x.ndim) if dim not in chosen or x.shape[dim] != 1]
    return x.viewed([x.shape[dim] for dim in kept], [x.strides[dim] for dim in kept])


_as_reshape(*RESHAPES, aten._unsafe_view.default)


def slice_extent(size: Size, start: Size | None, end: Size | None, step: Size) -> tuple[Size, Size]:
    """The first index and the length of a slice."""

    def clamped(index: Size | None, default: Size, lowest: Size) -> Size:
        if index is None:
            return default
        if same(index, _END):
            return size
        index = index + size if index < 0 else index
        return lowest if index < lowest else size if index > size else index

    if step <= 0:
        raise RuntimeError("a slice's step must be positive")
    first = clamped(start, 0, 0)
    return first, (clamped(end, size, first) - first + step - 1) // step


@shape_rule(aten.slice.Tensor, tags=VIEW)
def _slice(
    x: TensorProxy, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> TensorProxy:
    dim = wrap_dim(dim, x.ndim)
    first, length = slice_extent(x.shape[dim], start, end, step)
    strides = replaced(x.strides, dim, x.strides[dim] * step)
    return x.viewed(replaced(x.shape, dim, length), strides, first * x.strides[dim])


@decomposition(aten.slice.Tensor)
def _slice_prims(
    x: TensorProxy, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Any:
    dim = wrap_dim(dim, x.ndim)
    return prims.slice(x, dim, *slice_extent(x.shape[dim], start, end, step), int(step))


def wrap_index(index: Size, size: Size) -> Size:
    wrapped = index + size if index < 0 else index
    if wrapped < 0 or wrapped >= size:
        raise IndexError(f"index {index} is out of range")
    return wrapped


@shape_rule(aten.select.int, tags=VIEW, run=torch.select)
def _select(x: TensorProxy, dim: int, index: Size) -> TensorProxy:
    dim = wrap_dim(dim, x.ndim)
    shift = wrap_index(index, x.shape[dim]) * x.strides[dim]
    return x.viewed(replaced(x.shape, dim), replaced(x.strides, dim), shift)


@decomposition(aten.select.int)
def _select_prims(x: TensorProxy, dim: int, index: Size) -> Any:
    dim = wrap_dim(dim, x.ndim)
    row = prims.slice(x, dim, wrap_index(index, x.shape[dim]), 1, 1)
    return prims.reshape(row, replaced(x.shape, dim))


def _split_pieces(x: TensorProxy, length: Size, dim: int = 0) -> list[tuple[Symbol, Any]]:
    size = x.shape[wrap_dim(dim, x.ndim)]
    if length < 0 or (length == 0 and size != 0):
        raise RuntimeError(f"cannot split into pieces of {length}")
    count = 1 if size == 0 else int((size + length - 1) // length)
    return _sized_pieces(x, [length] * (count - 1) + [size - length * (count - 1)], dim)


def _sized_pieces(x: TensorProxy, sizes: Sequence[Size], dim: int = 0) -> list[tuple[Symbol, Any]]:
    if any(size < 0 for size in sizes) or sum(sizes) != x.shape[wrap_dim(dim, x.ndim)]:
        raise RuntimeError(f"{x} cannot be split into {sizes}")
    pieces = []
    start: Size = 0
    for size in sizes:
        pieces.append((aten.slice.Tensor, (dim, start, start + size)))
        start += size
    return pieces


def _unbind_pieces(x: TensorProxy, dim: int = 0) -> list[tuple[Symbol, Any]]:
    return [(aten.select.int, (dim, index)) for index in range(x.shape[wrap_dim(dim, x.ndim)])]


# For views with several results: each result as a view of its own, with its further arguments.
PIECES: dict[Symbol, Any] = {
    aten.split.Tensor: _split_pieces,
    aten.split_with_sizes.default: _sized_pieces,
    aten.unbind.int: _unbind_pieces,
}
for _symbol, _pieces in PIECES.items():
    shape_rule(_symbol, tags=VIEW)(
        lambda x, *rest, pieces=_pieces: [view.infer(x, *a) for view, a in pieces(x, *rest)]
    )


@shape_rule(aten.diagonal.default, tags=VIEW, run=torch.diagonal)
def _diagonal(x: TensorProxy, offset: Size = 0, rows: int = 0, columns: int = 1) -> TensorProxy:
    rows, columns = wrap_dim(rows, x.ndim), wrap_dim(columns, x.ndim)
    if rows == columns:
        raise RuntimeError("a diagonal needs two dimensions")
    down, across = max(-offset, 0), max(offset, 0)
    length = max(min(x.shape[rows] - down, x.shape[columns] - across), 0)
    shift = 0 if length == 0 else down * x.strides[rows] + across * x.strides[columns]
    kept = [dim for dim in range(x.ndim) if dim not in (rows, columns)]
    strides = [x.strides[dim] for dim in kept] + [x.strides[rows] + x.strides[columns]]
    return x.viewed([x.shape[dim] for dim in kept] + [length], strides, shift)


@shape_rule(aten.unfold.default, tags=VIEW, run=torch.Tensor.unfold)
def _unfold(x: TensorProxy, dim: int, window: Size, step: Size) -> Any:
    if not x.ndim:
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    if not 0 <= window <= x.shape[dim] or step <= 0:
        raise RuntimeError("the window or the step is out of range")
    shape = (*replaced(x.shape, dim, (x.shape[dim] - window) // step + 1), window)
    return x.viewed(shape, (*replaced(x.strides, dim, x.strides[dim] * step), x.strides[dim]))


@shape_rule(aten.view_as_real.default, tags=VIEW, run=torch.view_as_real)
def _view_as_real(x: TensorProxy) -> TensorProxy:
    if not x.dtype.is_complex:
        raise RuntimeError("view_as_real needs a complex tensor")
    strides = (*(2 * stride for stride in x.strides), 1)
    return TensorProxy((*x.shape, 2), x.dtype.to_real(), x.device, strides, 2 * x.offset)


@shape_rule(aten.view_as_complex.default, tags=VIEW, run=torch.view_as_complex)
def _view_as_complex(x: TensorProxy) -> Any:
    *outer, pair = x.strides
    even = all(number % 2 == 0 for number in (*outer, x.offset))
    if x.dtype not in (torch.float32, torch.float64) or (x.shape[-1], pair, even) != (2, 1, True):
        return NotImplemented
    strides = [stride // 2 for stride in outer]
    return TensorProxy(x.shape[:-1], x.dtype.to_complex(), x.device, strides, x.offset // 2)


def _run_restride(x: torch.Tensor, shape: Any, strides: Any, shift: int) -> torch.Tensor:
    return x.as_strided(shape, strides, x.storage_offset() + shift)


# `as_strided` with an offset that counts from its operand's first element, so that it stays right
# wherever that operand is placed.
restride = Symbol("prims.restride", _run_restride, TensorProxy.viewed, tags=VIEW)


def _run_restride_scatter(x: torch.Tensor, value: torch.Tensor, *view: Any) -> torch.Tensor:
    result = x.new_empty_strided(x.shape, x.stride()).copy_(x)
    _run_restride(result, *view).copy_(value)
    return result


# A dense tensor, with the elements that `restride` shows replaced.
restride_scatter = Symbol(
    "prims.restride_scatter",
    _run_restride_scatter,
    lambda x, *rest: x.fresh(strides=x.strides),
    tags=Tag.EXACT_LAYOUT,
)

# Changes the strides of dimensions of size 1, which is how pooling keeps a channels-last format.
same_elements = Symbol(
    "prims.same_elements",
    lambda x, strides: x.as_strided(x.shape, strides),
    lambda x, strides: x.viewed(x.shape, strides),
    lambda x, strides: prims.reshape(x, x.shape),
    lambda needs, cotangent, *rest: (cotangent,),
    VIEW,
)


def is_same_part(left: Any, right: Any) -> bool:
    """Whether two views have the same arguments. `==` on symbolic ones would leave a guard."""
    return repr(left) == repr(right)
