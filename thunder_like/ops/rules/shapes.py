"""Operators that join, pad and rearrange tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from thunder_like.ir import Shape, Size, Tag, TensorProxy
from thunder_like.ir.numbers import apply, same
from thunder_like.ir.strides import channels_last_strides, view_strides
from thunder_like.ops import prims
from thunder_like.ops.dtypes import is_ordinary
from thunder_like.ops.layouts import is_empty, looks_channels_last, suggested_strides
from thunder_like.ops.registry import SUBSTITUTES, aten, decomposition, shape_rule
from thunder_like.ops.rules.factories import check_fill, new_like, new_tensor
from thunder_like.ops.rules.reductions import reduced_dims
from thunder_like.ops.symbolic import from_torch, to_torch
from thunder_like.ops.terms import Term, call, formula, positions
from thunder_like.ops.views import replaced, slice_extent, wrap_dim, wrap_index


def _common_dtype(tensors: Sequence[TensorProxy]) -> torch.dtype:
    return functools.reduce(torch.promote_types, {x.dtype for x in tensors})


def _joined(tensors: Sequence[TensorProxy]) -> list[TensorProxy]:
    """An empty vector may be concatenated with anything, and is left out."""
    if all(x.ndim == 1 for x in tensors):
        return [x for x in tensors if not is_empty(x)]
    return [x for x in tensors if x.ndim != 1 or x.numel != 0]


@shape_rule(aten.cat.default, tags=Tag.CHEAP, run=torch.cat)
def _infer_cat(tensors: Sequence[TensorProxy], dim: int = 0) -> Any:
    parts = _joined(tensors)
    if not parts:
        return NotImplemented
    first, dim = parts[0], wrap_dim(dim, parts[0].ndim)
    others = replaced(first.shape, dim)
    if any(x.ndim != first.ndim or replaced(x.shape, dim) != others for x in parts):
        raise RuntimeError(f"{tensors} cannot be concatenated")
    if any(x.device != first.device for x in tensors):
        raise RuntimeError("expected all tensors to be on the same device")
    shape = replaced(first.shape, dim, sum(x.shape[dim] for x in parts))
    last = all(looks_channels_last(x.shape, x.strides) for x in tensors)
    return first.fresh(
        shape, _common_dtype(tensors), channels_last_strides(shape) if last else None
    )


def concatenate(parts: Sequence[Term], dim: int) -> Any:
    parts = [x for x in parts if not same(x.shape[dim], 0)]
    return call(prims.cat, parts, dim) if len(parts) > 1 else parts[0].convert(parts[0].dtype)


@decomposition(aten.cat.default)
def _cat(tensors: Sequence[TensorProxy], dim: int = 0) -> Any:
    if all(same(x.numel, 0) for x in tensors) or not all(map(is_ordinary, tensors)):
        return NotImplemented
    parts = [Term(x).to(_common_dtype(tensors)) for x in _joined(tensors)]
    return concatenate(parts, wrap_dim(dim, parts[0].ndim)).proxy


def _with_new_dim(shape: Shape, dim: int, size: Size = 1) -> Shape:
    return (*shape[:dim], size, *shape[dim:])


@shape_rule(aten.stack.default, tags=Tag.CHEAP, run=torch.stack)
def _infer_stack(tensors: Sequence[TensorProxy], dim: int = 0) -> Any:
    first, dim = tensors[0], wrap_dim(dim, tensors[0].ndim + 1)
    if any(x.shape != first.shape for x in tensors):
        raise RuntimeError("stacked tensors must have the same shape")
    if first.numel == 0:
        return NotImplemented
    if dim == first.ndim:
        return _infer_cat([aten.unsqueeze.default.infer(x, dim) for x in tensors], dim)  # type: ignore[misc]
    joined, shape = _infer_cat(tensors, dim), _with_new_dim(first.shape, dim, len(tensors))
    return joined.fresh(shape, strides=view_strides(joined.shape, joined.strides, shape))


@formula(aten.stack.default)
def _stack(terms: Sequence[Term], dim: int = 0) -> Any:
    dim, dtype = wrap_dim(dim, terms[0].ndim + 1), _common_dtype([x.proxy for x in terms])
    return concatenate([x.to(dtype).shaped(_with_new_dim(x.shape, dim)) for x in terms], dim)


def _widths(x: TensorProxy | Term, padding: Sequence[Size]) -> list[tuple[int, Size, Size]]:
    if len(padding) % 2 or len(padding) > 2 * x.ndim:
        raise RuntimeError(f"{padding} does not pad a tensor of rank {x.ndim}")
    return list(zip(reversed(range(x.ndim)), padding[::2], padding[1::2], strict=False))


@shape_rule(aten.constant_pad_nd.default, tags=Tag.CHEAP, run=torch.constant_pad_nd)
def _infer_pad(x: TensorProxy, padding: Sequence[Size], value: Any = 0) -> Any:
    kept, shape = list(x.shape), list(x.shape)
    for dim, before, after in _widths(x, padding):
        kept[dim] += min(before, 0) + min(after, 0)
        shape[dim] += before + after
    if any(size < 0 for size in kept):
        raise RuntimeError("more is cropped than the tensor has")
    if any(size == 0 for size in kept):
        return NotImplemented
    cropped = x.viewed(kept, x.strides)
    if all(width <= 0 for width in padding):
        return new_like(cropped)
    result = x.fresh(shape, strides=suggested_strides(x, tuple(shape)))
    check_fill(result, value)
    return result


@formula(aten.constant_pad_nd.default)
def _pad(x: Term, padding: Sequence[Size], value: Any = 0) -> Any:
    result = x.convert(x.dtype)
    for dim, before, after in _widths(x, padding):
        if before < 0 or after < 0:
            length = x.shape[dim] + min(before, 0) + min(after, 0)
            if length == 0:
                return NotImplemented
            result = result.slice(dim, -min(before, 0), length, 1)
        if before > 0 or after > 0:
            result = result.pad(dim, max(before, 0), max(after, 0), value)
    return result


def _pad_with_number(
    input: torch.Tensor, pad: Any, mode: Any = "constant", value: Any = None
) -> Any:
    """`pad` takes its value as a plain float, and the operator that it calls takes any number."""
    is_symbolic = isinstance(value, torch.SymInt | torch.SymFloat)
    if not is_symbolic or mode != "constant":
        return F.pad(input, pad, mode, value)
    return torch.constant_pad_nd(input, pad, to_torch(apply("float", from_torch(value))))


SUBSTITUTES[F.pad] = _pad_with_number


@shape_rule(aten.flip.default, tags=Tag.CHEAP, run=torch.flip)
def _infer_flip(x: TensorProxy, dims: Sequence[int]) -> Any:
    reduced_dims(x, dims)
    return new_like(x)


@formula(aten.flip.default)
def _flip(x: Term, dims: Sequence[int]) -> Any:
    return x.flip(reduced_dims(x, dims)) if dims and x.ndim else x.convert(x.dtype)


def _rotation(size: Size, shift: Size) -> list[tuple[Size, Size]]:
    """The start and length of the two pieces that trade places."""
    start = -shift % size
    return [(start, size - start), (0, start)]


@shape_rule(aten.roll.default, tags=Tag.CHEAP, run=torch.roll)
def _infer_roll(x: TensorProxy, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Any:
    if x.numel == 0 or not x.ndim or not dims or len(shifts) != len(dims):
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim(dim, x.ndim)
        pieces = _rotation(x.shape[dim], shift)
        x = _infer_cat([x.viewed(replaced(x.shape, dim, n), x.strides) for _, n in pieces], dim)
    return x


@formula(aten.roll.default)
def _roll(x: Term, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Any:
    if not dims:
        return _roll(x.shaped((x.proxy.numel,)), shifts, [0]).shaped(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim(dim, x.ndim)
        x = concatenate([x.slice(dim, *piece, 1) for piece in _rotation(x.shape[dim], shift)], dim)
    return x


def _tiles(x: TensorProxy | Term, repeats: Sequence[Size]) -> list[tuple[Size, Size]]:
    return list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))


@shape_rule(aten.repeat.default, tags=Tag.CHEAP | Tag.EXACT_LAYOUT, run=torch.Tensor.repeat)
def _infer_repeat(x: TensorProxy, repeats: Sequence[Size]) -> Any:
    if any(count < 0 for count in repeats):
        raise RuntimeError("a tensor cannot be repeated a negative number of times")
    return x.fresh([math.prod(tile) for tile in _tiles(x, repeats)])


@formula(aten.repeat.default)
def _repeat(x: Term, repeats: Sequence[Size]) -> Any:
    tiles = _tiles(x, repeats)
    x = x.shaped([n for _, size in tiles for n in (1, size)])
    return x.spread([n for tile in tiles for n in tile]).reshape(tuple(map(math.prod, tiles)))


@shape_rule(aten.tril.default, aten.triu.default, tags=Tag.CHEAP)
def _infer_triangle(x: TensorProxy, diagonal: Size = 0) -> Any:
    if x.ndim < 2:
        raise RuntimeError("a triangle needs two dimensions")
    return x.fresh()


def _diagonals(x: Term) -> Any:
    return positions(x, x.ndim - 1) - positions(x, x.ndim - 2)


formula(aten.tril.default)(lambda x, diagonal=0: (_diagonals(x) <= diagonal).where(x.wide(), 0))
formula(aten.triu.default)(lambda x, diagonal=0: (_diagonals(x) >= diagonal).where(x.wide(), 0))


def _placed(x: Term, dim: int, size: Size, start: Size, step: int) -> Any:
    """Zeros, `size` long, with `x` as the slice that begins at `start`."""
    if step != 1:
        shape, length = x.shape, x.shape[dim]
        x = x.shaped(_with_new_dim(shape, dim + 1)).pad(dim + 1, 0, step - 1, 0)
        x = x.shaped(replaced(shape, dim, length * step)).slice(dim, 0, (length - 1) * step + 1, 1)
    return x.pad(dim, start, size - start - x.shape[dim], 0)


def _scatter_rule(symbol: Any, view: Any) -> None:
    def run(x: torch.Tensor, source: torch.Tensor, *rest: Any) -> torch.Tensor:
        """Torch's kernel copies all of the storage that `x` is a part of."""
        result = x.clone()
        view.function(result, *rest).copy_(source)
        return result

    @shape_rule(symbol, tags=Tag.EXACT_LAYOUT, run=run)
    def infer(x: TensorProxy, source: TensorProxy, *rest: Any) -> Any:
        if view.infer(x, *rest).shape != source.shape:
            raise RuntimeError(f"{source} does not fit into its place in {x}")
        return new_like(x)


_scatter_rule(aten.slice_scatter.default, aten.slice.Tensor)
_scatter_rule(aten.select_scatter.default, aten.select.int)
_scatter_rule(aten.diagonal_scatter.default, aten.diagonal.default)


@formula(aten.slice_scatter.default)
def _slice_scatter(
    x: Term, source: Term, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> Any:
    dim, source = wrap_dim(dim, x.ndim), source.to(x.dtype)
    size = x.shape[dim]
    first, length = slice_extent(size, start, end, step)
    if source.device != x.device or same(length, 0):
        return NotImplemented
    if step == 1:
        after = x.slice(dim, first + length, size - first - length, 1)
        return concatenate([x.slice(dim, 0, first, 1), source, after], dim)
    marks = _placed(
        call(prims.full, (length,), True, torch.bool, x.device), 0, size, first, int(step)
    )
    return marks.along(dim, x.ndim).where(
        _placed(source.wide(), dim, size, first, int(step)), x.wide()
    )


@formula(aten.select_scatter.default)
def _select_scatter(x: Term, source: Term, dim: int, index: Size) -> Any:
    dim = wrap_dim(dim, x.ndim)
    index = wrap_index(index, x.shape[dim])
    return _slice_scatter(x, source.shaped(replaced(x.shape, dim, 1)), dim, index, index + 1)


def _spread_rule(symbol: Any, view: Any) -> None:
    @shape_rule(symbol, tags=Tag.CHEAP | Tag.EXACT_LAYOUT)
    def infer(grad: TensorProxy, shape: Sequence[Size], *rest: Any) -> Any:
        result = new_tensor(shape, dtype=grad.dtype, device=grad.device)
        if view.infer(result, *rest).shape != grad.shape:
            raise RuntimeError(f"{grad} is not the gradient of a part of {result}")
        return result


_spread_rule(aten.slice_backward.default, aten.slice.Tensor)
_spread_rule(aten.select_backward.default, aten.select.int)
_spread_rule(aten.diagonal_backward.default, aten.diagonal.default)


@formula(aten.slice_backward.default)
def _slice_backward(grad: Term, shape: Shape, dim: int, start: Size, end: Size, step: Size) -> Any:
    dim = wrap_dim(dim, len(shape))
    first, _ = slice_extent(shape[dim], start, end, step)
    return _placed(grad, dim, shape[dim], first, int(step))


@formula(aten.select_backward.default)
def _select_backward(grad: Term, shape: Shape, dim: int, index: Size) -> Any:
    dim = wrap_dim(dim, len(shape))
    row = grad.shaped(replaced(shape, dim, 1))
    return _placed(row, dim, shape[dim], wrap_index(index, shape[dim]), 1)
