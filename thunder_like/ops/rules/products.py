"""Shape rules for matrix products."""

from typing import Any

import torch

from thunder_like.ir import Shape, Tag, TensorProxy
from thunder_like.ir.strides import broadcast_shapes
from thunder_like.ops.registry import aten, shape_rule


def _result(shape: Shape, *operands: TensorProxy) -> TensorProxy:
    first = operands[0]
    if any(x.dtype != first.dtype or x.device != first.device for x in operands):
        raise RuntimeError("the operands of a product differ in dtype or device")
    if first.dtype == torch.bool:
        raise RuntimeError("there is no product of bool tensors")
    return first.fresh(shape)


def _product(left: TensorProxy, right: TensorProxy, ranks: tuple[int, int]) -> TensorProxy:
    if (left.ndim, right.ndim) != ranks:
        raise RuntimeError(f"expected operands of ranks {ranks}")
    batch = left.shape[:-2]
    if right.shape[: len(batch) + 1] != (*batch, left.shape[-1]):
        raise RuntimeError(f"shapes {left.shape} and {right.shape} cannot be multiplied")
    return _result((*left.shape[:-1], *right.shape[len(batch) + 1 :]), left, right)


def _with_addend(addend: TensorProxy, product: TensorProxy) -> TensorProxy:
    if broadcast_shapes(addend.shape, product.shape) != product.shape:
        raise RuntimeError(f"shape {addend.shape} does not expand to {product.shape}")
    return _result(product.shape, product, addend)


@shape_rule(aten.mm.default, tags=Tag.EXACT_LAYOUT, run=torch.mm)
def _mm(left: TensorProxy, right: TensorProxy) -> TensorProxy:
    return _product(left, right, (2, 2))


@shape_rule(aten.bmm.default, tags=Tag.EXACT_LAYOUT, run=torch.bmm)
def _bmm(left: TensorProxy, right: TensorProxy) -> TensorProxy:
    return _product(left, right, (3, 3))


@shape_rule(aten.mv.default, tags=Tag.EXACT_LAYOUT, run=torch.mv)
def _mv(left: TensorProxy, right: TensorProxy) -> TensorProxy:
    return _product(left, right, (2, 1))


@shape_rule(aten.dot.default, tags=Tag.EXACT_LAYOUT, run=torch.dot)
def _dot(left: TensorProxy, right: TensorProxy) -> TensorProxy:
    return _product(left, right, (1, 1))


@shape_rule(aten.addmm.default, tags=Tag.EXACT_LAYOUT, run=torch.addmm)
def _addmm(addend: TensorProxy, left: TensorProxy, right: TensorProxy, **scales: Any) -> Any:
    return _with_addend(addend, _mm(left, right))


@shape_rule(aten.baddbmm.default, tags=Tag.EXACT_LAYOUT, run=torch.baddbmm)
def _baddbmm(addend: TensorProxy, left: TensorProxy, right: TensorProxy, **scales: Any) -> Any:
    return _with_addend(addend, _bmm(left, right))


@shape_rule(aten.addmv.default, tags=Tag.EXACT_LAYOUT, run=torch.addmv)
def _addmv(addend: TensorProxy, left: TensorProxy, right: TensorProxy, **scales: Any) -> Any:
    return _with_addend(addend, _mv(left, right))
