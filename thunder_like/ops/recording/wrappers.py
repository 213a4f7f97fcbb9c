"""The tensors without data that carry proxies through torch."""

from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import TensorProxy, Unsupported
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops.recording.aliasing import Alias
from thunder_like.ops.registry import aten
from thunder_like.ops.symbolic import from_torch, to_torch


class TracedTensor(torch.Tensor):
    """What the program holds instead of a tensor while it is traced."""

    alias: Alias
    __torch_function__ = torch_internals.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, *rest: Any, **options: Any) -> Any:  # type: ignore[override]
        raise Unsupported(f"{operator} was called on a traced tensor outside its trace")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced tensor {tuple(self.shape)}>"


def wrap(like: TensorProxy, alias: Alias | None = None, requires_grad: bool = False) -> Any:
    layout: Any = (like.shape, like.strides, like.offset)
    shape, strides, offset = map_leaves(to_torch, layout) if like.variables else layout
    wrapper = torch_internals.make_wrapper(
        TracedTensor, shape, strides, storage_offset=offset, dtype=like.dtype, device=like.device,
        requires_grad=requires_grad,
    )  # fmt: skip
    wrapper.alias = alias or Alias(like)
    if like.dtype.is_complex and wrapper.alias.is_conjugated():
        torch_internals.set_conjugate_bit(wrapper, True)
    return wrapper


def unwrap(leaf: Any) -> Any:
    if type(leaf) is TracedTensor:
        if leaf.alias.origin is not None and leaf.grad_fn is not None:
            leaf.alias.origin.tracked = True
        if leaf.alias.is_detached and leaf.grad_fn is not None:
            leaf.alias = leaf.alias.attached()  # autograd gives a saved result its history back
        return leaf.alias.read()
    if isinstance(leaf, torch.Tensor):
        raise Unsupported("a library function used a tensor that it was not given")
    return from_torch(leaf)


def resolve(leaf: Any) -> Any:
    """Like `unwrap`, but a lazy conjugation is carried out, so that only views ever see one."""
    if type(leaf) is TracedTensor and leaf.is_conj():
        return aten._conj_physical.default(aten._conj.default(leaf.alias.read()))
    return unwrap(leaf)


def computed(proxy: TensorProxy) -> Any:
    """A wrapper that requires a gradient but is not a leaf, and so may be written."""
    with torch.inference_mode(False), torch.enable_grad(), torch_internals.without_transforms():
        return _Computed.apply(wrap(proxy, requires_grad=True), proxy)


class _Computed(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: TracedTensor, proxy: TensorProxy) -> Any:
        context.parents = None  # the nodes that its gradient goes to, if someone says
        return wrap(proxy)


def transformed_base(tensor: Any) -> list[TracedTensor]:
    """The traced tensor inside one that a transform of `torch.func` has wrapped, if any."""
    if type(tensor) is not torch.Tensor or not torch_internals.is_transformed(tensor):
        return []
    while torch_internals.is_transformed(tensor):
        tensor = torch_internals.one_level_down(tensor)
    if type(tensor) is not TracedTensor:
        raise Unsupported("a transform holds a tensor from outside the trace")
    return [tensor]


def placement(wrapper: TracedTensor) -> TensorProxy:
    """A wrapper's own metadata, which says where in its root's memory it lies."""
    layout = map_leaves(from_torch, (wrapper.shape, wrapper.stride(), wrapper.storage_offset()))
    return TensorProxy(layout[0], wrapper.dtype, wrapper.device, *layout[1:])
