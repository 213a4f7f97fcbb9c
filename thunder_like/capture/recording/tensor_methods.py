"""The properties and methods of tensors that are not simply torch calls."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import DECLINED, handles, handles_each, substitute
from thunder_like.capture.polyfills import iterators
from thunder_like.capture.recording import branches
from thunder_like.capture.recording.assigning import assign_data
from thunder_like.capture.recording.torch_calls import call_torch, require_no_offset
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_tensor
from thunder_like.interpreter import NULL
from thunder_like.ir import Obstacle, Unsupported
from thunder_like.ops.recording import TracedTensor, constants, unwrap

_TRACED_PROPERTIES = {
    "shape", "ndim", "dtype", "device", "layout", "requires_grad", "itemsize", "nbytes", "data",
    "T", "mT", "H", "mH", "real", "imag",
}  # fmt: skip
_LEGACY_TYPES = ("Float", "Double", "Half", "Long", "Int", "Short", "Char", "Byte", "Bool")
_getter = functools.cache(operator.attrgetter)  # so that two layers make the same call


def read_property(tracer: Tracer, tensor: Any, name: str) -> Any:
    known = tracer.outside.find(tensor)
    if name == "grad" and known in tracer.tensors.gradients:
        return tracer.tensors.gradients[known]
    if known and name in ("grad", "is_leaf"):
        _require_unchanged_history(tracer, tensor)
        is_leaf = tracer.tensors.read(known, "is_leaf")
        if name == "is_leaf":
            return is_leaf
        if is_leaf:
            return tracer.tensors.read(known, "grad")
    elif name == "grad" and _has_own_gradient(tracer, tensor):
        return tensor.grad
    elif name in _TRACED_PROPERTIES or name.startswith("is_"):
        return call_torch(tracer, _getter(name), (tensor,), {})
    elif name in ("grad", "grad_fn") and not read_property(tracer, tensor, "requires_grad"):
        return None
    raise Unsupported(f"{name} of a tensor is read", Obstacle.REAL_TENSOR)


def _has_own_gradient(tracer: Tracer, tensor: Any) -> bool:
    """Whether it is a traced tensor that keeps its gradient."""
    is_leaf = id(tensor) in tracer.histories.new_leaves
    return is_leaf or (type(tensor) is TracedTensor and tensor.retains_grad)


def _require_unchanged_history(tracer: Tracer, tensor: Any) -> None:
    entry = tracer.tensors.inputs.get(id(tensor))
    if entry and entry.wrapper.alias.has_new_history:
        raise Unsupported("a tensor's place in autograd's graph is read after a write to it")


def write_property(tracer: Tracer, tensor: Any, name: str, value: Any) -> None:
    known = tracer.outside.find(tensor)
    if name == "requires_grad":
        _require_gradient(tracer, tensor, value)
    elif name == "data" and is_tensor(value):
        assign_data(tracer, tensor, value)
    elif (
        name == "grad"
        and known
        and (value is None or value is NULL or _fits(tracer, tensor, value))
    ):
        known.is_changed = True
        tracer.tensors.gradients[known] = None if value is NULL else value
    elif (
        name == "grad"
        and id(tensor) in tracer.histories.new_leaves
        and (value is None or (type(value) is TracedTensor and _fits(tracer, tensor, value)))
    ):
        tensor.grad = value
    else:
        raise Unsupported(f"{name} of a tensor is written", Obstacle.REAL_TENSOR)


def _fits(tracer: Tracer, tensor: Any, gradient: Any) -> bool:
    return is_tensor(gradient) and gradient is not tensor and all(
        read_property(tracer, tensor, name) == read_property(tracer, gradient, name)
        for name in ("shape", "dtype", "device")
    )  # fmt: skip


@handles(torch.Tensor.requires_grad_)
def _require_gradient(tracer: Tracer, tensor: Any, requires_grad: Any = True) -> Any:
    if read_property(tracer, tensor, "requires_grad") is requires_grad:
        return tensor
    is_float = type(tensor) is TracedTensor and (tensor.is_floating_point() or tensor.is_complex())
    is_possible = is_float and tensor.is_leaf and not tensor.is_inference()
    if (
        not is_possible
        or type(requires_grad) is not bool
        or torch_internals.are_transforms_active()
    ):
        raise Unsupported("requires_grad of a tensor is changed", Obstacle.REAL_TENSOR)
    tensor.requires_grad = requires_grad
    tracer.histories.add_leaf(tensor, tracer.steps)
    return tensor


@handles(torch.Tensor.storage_offset)
def _storage_offset(tracer: Tracer, tensor: Any) -> Any:
    require_no_offset(tracer, tracer.tensors.wrapper(tensor, tracer.steps))
    return DECLINED


@handles(torch.Tensor.__len__)
def _length(tracer: Tracer, tensor: Any) -> Any:
    shape = read_property(tracer, tensor, "shape")
    return shape[0] if shape else DECLINED


@handles(torch.Tensor.__iter__)
def _iterate(tracer: Tracer, tensor: Any) -> Any:
    if not read_property(tracer, tensor, "ndim"):
        return DECLINED
    with tracer.outside.unrolling():
        rows = call_torch(tracer, torch.Tensor.unbind, (tensor,), {})
    return tracer.call(iterators.iterate_sequence, (rows, tuple), {})


@handles(torch.Tensor.tolist)
def _to_list(tracer: Tracer, tensor: Any) -> Any:
    wrapper = tracer.tensors.wrapper(tensor, tracer.steps)
    values = None if wrapper.is_conj() else constants.evaluate([unwrap(wrapper)])
    if values is not None:
        return values[0].tolist()
    x, tracer.builder.location = unwrap(wrapper), tracer.location()
    try:
        nested: list[Any] = tracer.tensors.finder.values(x)
    except Unsupported:
        raise Unsupported("tolist() needs a tensor's values", Obstacle.VALUE) from None
    for dim in reversed(range(x.ndim)):
        size, count = int(x.shape[dim]), int(math.prod(x.shape[:dim]))
        nested = [nested[row * size : (row + 1) * size] for row in range(count)]
    return nested[0]


@handles(torch.Tensor.item)
def _item(tracer: Tracer, tensor: Any) -> Any:
    is_flag = read_property(tracer, tensor, "dtype") is torch.bool
    truth = branches.truth_of(tracer, tensor) if is_flag else None
    return DECLINED if truth is None else truth


@handles_each(torch.Tensor, *(getattr(torch, f"{name}Tensor") for name in _LEGACY_TYPES))
def _construct(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return call_torch(tracer, kind, args, kwargs)


@handles(type(torch.FloatTensor).__instancecheck__)
def _has_legacy_type(tracer: Tracer, kind: Any, value: Any) -> Any:
    name = f"{kind.__module__}.{kind.__name__}"
    return is_tensor(value) and call_torch(tracer, torch.Tensor.type, (value,), {}) == name


# Torch's own versions expect their own symbolic types, and import sympy.
def _check(condition: Any, message: Any = None) -> None:
    if not condition:
        raise RuntimeError(message() if message else "Expected cond to be True, but got False.")


substitute(torch_internals.check, _check)
substitute(torch.sym_int, int)
substitute(torch.sym_float, float)
substitute(torch.sym_not, operator.not_)
