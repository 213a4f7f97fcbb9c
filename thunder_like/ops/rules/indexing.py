"""Operators that read or write where a tensor of indices says."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import Obstacle, Shape, Size, Tag, TensorProxy, Unsupported
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.strides import broadcast_shapes, broadcast_strides, contiguous_strides
from thunder_like.ops import structure
from thunder_like.ops.dtypes import INDICES
from thunder_like.ops.inference import infer_for_hints
from thunder_like.ops.layouts import is_empty, pointwise_strides
from thunder_like.ops.registry import (
    OPENED,
    SUBSTITUTES,
    aten,
    bind,
    expansion,
    gradient,
    shape_rule,
)
from thunder_like.ops.rules.factories import new_like
from thunder_like.ops.terms import Term, formula
from thunder_like.ops.views import replaced, wrap_dim

_MASKS = (torch.bool, torch.uint8)


def _check_index(x: TensorProxy, index: TensorProxy) -> None:
    if index.dtype not in INDICES or index.device != x.device:
        raise RuntimeError(f"{index} cannot index {x}")


def take(x: Term, dim: int, index: Term) -> Any:
    """Replaces one dimension of `x` with those of `index`."""
    if x.device != index.device or same(index.proxy.numel, 0):
        return NotImplemented
    rows = index.to(torch.int64).shaped((index.proxy.numel,)).along(dim, x.ndim)
    taken = x.gather(dim, rows.spread(replaced(x.shape, dim, index.proxy.numel)))
    return taken.shaped(replaced(x.shape, dim, *index.shape))


@shape_rule(aten.embedding.default, tags=Tag.MAY_RAISE | Tag.EXACT_LAYOUT, run=torch.embedding)
def _infer_embedding(
    weight: TensorProxy, index: TensorProxy, padding: Size = -1, by_frequency: bool = False,
    sparse: bool = False,
) -> Any:  # fmt: skip
    if sparse:
        raise Unsupported("an embedding with sparse gradients")
    _check_index(weight, index)
    _, width = weight.shape
    return weight.fresh((*index.shape, width))


formula(aten.embedding.default)(lambda weight, index, *options: take(weight, 0, index))


@shape_rule(aten.embedding_dense_backward.default, tags=Tag.MAY_RAISE | Tag.EXACT_LAYOUT)
def _infer_embedding_backward(grad: TensorProxy, index: TensorProxy, rows: Size, *rest: Any) -> Any:
    return grad.fresh((rows, grad.shape[-1]))


def _embedding_bag(
    weight: torch.Tensor, indices: torch.Tensor, offsets: torch.Tensor, *options: Any, **named: Any
) -> Any:
    """Torch's own asks for plain sizes, which it needs only to give `padding_idx` its sign."""
    if named or len(options) != 6 or weight.ndim != 2:
        return torch.embedding_bag(weight, indices, offsets, *options, **named)
    rows, padding = weight.shape[0], options[-1]
    if padding is not None and not -rows <= padding < rows:
        raise RuntimeError("padding_idx must be within the number of embeddings")
    padding = -1 if padding is None else padding + rows if padding < 0 else padding
    is_trained = weight.requires_grad or getattr(options[3], "requires_grad", False)
    operator = aten._embedding_bag if is_trained else aten._embedding_bag_forward_only
    operands = weight, indices.contiguous(), offsets.contiguous()
    return operator.default.operator(*operands, *options[:-1], padding)


SUBSTITUTES[torch.embedding_bag] = _embedding_bag
OPENED.add(torch.nn.functional.embedding_bag)


def _infer_bags(
    operator: Any, weight: TensorProxy, indices: TensorProxy, offsets: TensorProxy, *options: Any
) -> Any:
    """Which of its extra results a CPU's kernel fills in depends on its path, so it is asked."""
    given = dict(bind(operator, (weight, indices, offsets, *options), {}))
    if given["sparse"] and operator is aten._embedding_bag.default.operator:
        raise Unsupported("an embedding with sparse gradients")
    if weight.device.type != "cpu" or (weight.ndim, indices.ndim, offsets.ndim) != (2, 1, 1):
        return NotImplemented
    examples = infer_for_hints(operator, weight, indices, offsets, *options)
    bags = offsets.numel - given["include_last_offset"]
    if bags < 0 or (given["per_sample_weights"] or indices).shape != indices.shape:
        raise RuntimeError("the offsets or the weights do not suit the indices")
    counts = bags, offsets.numel, 0
    results = []
    for x, lengths in zip(examples, [(bags,), (indices.numel, 0), counts, counts], strict=True):
        length = next((n for n in lengths if hint(n) == x.shape[0]), None)
        if length is None:
            return NotImplemented
        results.append(x.fresh((length, *weight.shape[1 : x.ndim])))
    return tuple(results)


for _symbol in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default):
    shape_rule(_symbol, tags=Tag.MAY_RAISE)(functools.partial(_infer_bags, _symbol.operator))


@shape_rule(aten._embedding_bag_backward.default, tags=Tag.MAY_RAISE)
def _infer_bags_backward(grad: TensorProxy, *rest: Any) -> Any:
    return grad.fresh((rest[5], grad.shape[1]))


@shape_rule(aten._embedding_bag_per_sample_weights_backward.default, tags=Tag.MAY_RAISE)
def _infer_bag_weights_backward(
    grad: TensorProxy, weight: Any, indices: TensorProxy, *rest: Any
) -> Any:
    return grad.fresh(indices.shape)


@shape_rule(aten.index_select.default, tags=Tag.MAY_RAISE, run=torch.index_select)
def _infer_index_select(x: TensorProxy, dim: int, index: TensorProxy) -> Any:
    _check_index(x, index)
    if index.ndim > 1:
        raise IndexError("the index must be a vector")
    if not x.ndim:
        return NotImplemented
    return x.fresh(replaced(x.shape, wrap_dim(dim, x.ndim), index.numel))


@formula(aten.index_select.default)
def _index_select(x: Term, dim: int, index: Term) -> Any:
    vector = index.shaped((index.proxy.numel,))
    return take(x, wrap_dim(dim, x.ndim), vector) if x.ndim else NotImplemented


@shape_rule(aten.gather.default, tags=Tag.MAY_RAISE, run=torch.gather)
def _infer_gather(
    x: TensorProxy, dim: int, index: TensorProxy, *, sparse_grad: bool = False
) -> Any:
    if sparse_grad:
        raise Unsupported("a gather with sparse gradients")
    dim = wrap_dim(dim, x.ndim)
    if x.ndim != index.ndim or is_empty(index):
        return NotImplemented
    _check_index(x, index)
    if any(index.shape[d] > x.shape[d] for d in range(x.ndim) if d != dim):
        raise RuntimeError(f"{index} is larger than {x}")
    return x.fresh(index.shape)


@formula(aten.gather.default)
def _gather(x: Term, dim: int, index: Term, *, sparse_grad: bool = False) -> Any:
    if x.ndim != index.ndim or not x.ndim or same(index.proxy.numel, 0):
        return NotImplemented
    dim = wrap_dim(dim, x.ndim)
    for other, size in enumerate(index.shape):
        if other != dim and not same(size, x.shape[other]):
            x = x.slice(other, 0, size, 1)
    return x.gather(dim, index.to(torch.int64))


def _arrangement(ndim: int, indices: Sequence[Any]) -> tuple[list[int], list[int], list[int]]:
    """The dimensions that come before the indexed ones in the result, those, and the rest."""
    indexed = [dim for dim, index in enumerate(indices) if index is not None]
    adjacent = indexed[-1] - indexed[0] + 1 == len(indexed)
    before = list(range(indexed[0] if adjacent else 0))
    return before, indexed, [dim for dim in range(len(before), ndim) if dim not in indexed]


@shape_rule(aten.index.Tensor, tags=Tag.MAY_RAISE)
def _infer_index(x: TensorProxy, indices: Sequence[TensorProxy | None]) -> Any:
    given = [index for index in indices if index is not None]
    if any(index.dtype in _MASKS for index in given):
        raise Unsupported(
            "the size of a tensor indexed with a mask depends on the mask's values", Obstacle.SHAPE
        )
    if len(indices) > x.ndim or any(index.dtype not in INDICES for index in given):
        raise IndexError(f"{indices} cannot index {x}")
    before, _, after = _arrangement(x.ndim, indices)
    middle = broadcast_shapes(*(index.shape for index in given))

    def arranged(outer: Shape, inner: Shape) -> Shape:
        return (*(outer[dim] for dim in before), *inner, *(outer[dim] for dim in after))

    # Eager iterates over these views of the operands, and lays the result out after them.
    shape, ones, zeros = arranged(x.shape, middle), (1,) * x.ndim, (0,) * x.ndim
    operands = [x.viewed(shape, arranged(x.strides, (0,) * len(middle)))]
    for index in given:
        strides = broadcast_strides(index.shape, index.strides, middle)
        operands.append(x.viewed(arranged(ones, middle), arranged(zeros, strides)))
    return x.fresh(shape, strides=pointwise_strides(shape, operands))


@formula(aten.index.Tensor)
def _index(x: Term, indices: Sequence[Any]) -> Any:
    before, indexed, after = _arrangement(x.ndim, indices)
    if any(indices[dim].device != x.device for dim in indexed):
        return NotImplemented
    flat: Any = None
    for dim in indexed:
        index, size = indices[dim].to(torch.int64), x.shape[dim]
        index = (index < 0).where(index + size, index)
        if len(indexed) > 1:  # an index that is out of range must not land in the next row
            inside = (index >= 0) & (index < size)
            if flat is not None:
                inside, index = inside & (flat >= 0), flat * size + index
            index = inside.where(index, -1)
        flat = index
    sizes = [[x.shape[dim] for dim in dims] for dims in (before, indexed, after)]
    x = x.permute([*before, *indexed, *after]).shaped((*sizes[0], math.prod(sizes[1]), *sizes[2]))
    return take(x, len(before), flat)


@gradient(aten.index.Tensor)
def _index_gradient(
    needs: Any, cotangent: TensorProxy, output: Any, x: TensorProxy, indices: Sequence[Any]
) -> Any:
    """On a CPU, `index_add` is several times faster than the `index_put` of torch's formula."""
    _, indexed, _ = _arrangement(x.ndim, indices)
    first, end = indexed[0], indexed[-1] + 1
    if x.device.type != "cpu" or end - first != len(indexed) or same(cotangent.numel, 0):
        return NotImplemented
    flat: Any = None
    for dim in indexed:
        index, size = structure.converted(indices[dim], torch.int64), x.shape[dim]
        index = aten.where.self(aten.lt.Scalar(index, 0), aten.add.Tensor(index, size), index)
        flat = index if flat is None else aten.add.Tensor(aten.mul.Tensor(flat, size), index)
    before, after = x.shape[:first], x.shape[end:]
    shape = (*before, math.prod(x.shape[first:end]), *after)
    total = aten.index_add.default(
        structure.filled(shape, contiguous_strides(shape), 0, x.dtype, x.device),
        first,
        structure.reshaped(flat, [flat.numel]),
        structure.reshaped(cotangent, (*before, flat.numel, *after)),
    )
    return (structure.reshaped(total, x.shape),)


# Writes are left to torch's kernels, which check their own arguments when they run.
@shape_rule(aten.index_put.default, aten._index_put_impl.default, tags=Tag.MAY_RAISE)
def _infer_index_put(x: TensorProxy, *rest: Any, **options: Any) -> Any:
    return new_like(x)


@formula(aten.index_put.default)
def _index_put(x: Term, indices: Sequence[Any], value: Term, accumulate: bool = False) -> Any:
    """`x[mask] = number` needs no list of the mask's positions."""
    *skipped, mask = indices
    if any(index is not None for index in skipped) or mask is None or mask.dtype != torch.bool:
        return NotImplemented
    fits = same(mask.shape, x.shape[len(skipped) : len(skipped) + mask.ndim])
    if accumulate or value.ndim or value.dtype != x.dtype or mask.device != x.device or not fits:
        return NotImplemented
    mask = mask.shaped((*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
    return mask.where(value.wide(), x.wide())


@shape_rule(
    aten.index_copy.default, aten.index_add.default, aten.scatter.src, aten.scatter.value,
    aten.scatter_add.default, aten.scatter_reduce.two, tags=Tag.MAY_RAISE,
)  # fmt: skip
def _infer_scatter(x: TensorProxy, *rest: Any, **options: Any) -> Any:
    return x.fresh()


@expansion(aten.index.Tensor)
def _index_by_masks(x: torch.Tensor, indices: Sequence[Any]) -> Any:
    if not any(index is not None and index.dtype in _MASKS for index in indices):
        return NotImplemented
    positions: list[Any] = []
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            positions.append(index)
            continue
        covered = x.shape[len(positions) : len(positions) + index.ndim]
        if index.dtype != torch.bool or not index.ndim or covered != index.shape:
            return NotImplemented
        positions += index.nonzero().unbind(1)
    return aten.index.Tensor.operator(x, positions)


@expansion(aten.masked_select.default)
def _masked_select(x: torch.Tensor, mask: torch.Tensor) -> Any:
    if mask.dtype != torch.bool or mask.device != x.device:
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    return _index_by_masks(x.reshape(-1), [mask.reshape(-1)])
