"""Shapes, dtypes and strides of results, for operators that have no shape rule of their own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import NumberProxy, Obstacle, TensorProxy, Unsupported
from thunder_like.ir.numbers import SealedError, hint, specialize
from thunder_like.ir.proxies import leaves, map_leaves, proxies_in, structure_key, tensors_in
from thunder_like.ir.strides import (
    broadcast_shapes,
    dimension_order,
    is_dense,
    strides_in_order,
)
from thunder_like.ops.dtypes import promoted_dtype
from thunder_like.ops.layouts import pointwise_strides, preserved_strides
from thunder_like.ops.symbolic import from_torch, to_torch

CPU = torch.device("cpu")
# Operators with sizes among their results. In a trace those are None.
RETURNING_SIZES: set[Any] = set()
_MOST_REMEMBERED = 20_000
_remembered: dict[Any, Any] = {}


def _remember(key: Any, compute: Callable[[], Any]) -> Any:
    try:
        return _remembered[key]
    except TypeError:  # an argument cannot be hashed
        return compute()
    except KeyError:
        if len(_remembered) > _MOST_REMEMBERED:
            _remembered.clear()
        return _remembered.setdefault(key, compute())


def common_device(tensors: Sequence[TensorProxy]) -> torch.device:
    """A CPU tensor with no dimensions may join tensors of any device."""
    devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.device != CPU}
    if len(devices) > 1:
        raise RuntimeError(f"expected all tensors to be on the same device, not {devices}")
    return devices.pop() if devices else CPU


def probe_dtypes(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operator on tensors of one element, for the dtypes it gives or the error it raises."""

    def example(leaf: Any) -> Any:
        if type(leaf) is TensorProxy:
            return torch.ones((1,) * leaf.ndim, dtype=leaf.dtype, device=CPU)
        return leaf

    def run() -> Any:
        example_args, example_kwargs = map_leaves(example, plain)
        return map_leaves(lambda result: result.dtype, operator(*example_args, **example_kwargs))

    plain = map_leaves(hint, (args, kwargs))
    key = structure_key(plain, lambda tensor: (tensor.dtype, tensor.ndim))
    return _remember((operator, key, torch.get_default_dtype(), "dtypes"), run)


def infer_pointwise(operator: Any, /, *args: Any, reverse: bool = False, **kwargs: Any) -> Any:
    """With `reverse`, the last tensor has the first say in the layout."""
    dtypes = probe_dtypes(operator, args, kwargs)
    tensors = tensors_in((args, kwargs))[:: -1 if reverse else 1]
    shape, device = broadcast_shapes(*(tensor.shape for tensor in tensors)), common_device(tensors)
    numbers = len(args) > 1 and isinstance(args[1], int | float | NumberProxy)
    numbers = numbers and torch_internals.schema(operator).arguments[1].name == "other"
    dtype = leaves(dtypes)[0]
    if len(shape) > 1 and device == CPU and any(x.dtype != dtype for x in tensors):
        tensors = _as_promoted(operator, tensors, dtype)
    strides = pointwise_strides(shape, tensors, numbers)
    return map_leaves(lambda dtype: TensorProxy(shape, dtype, device, strides), dtypes)


def _as_promoted(operator: Any, tensors: list[TensorProxy], dtype: Any) -> list[TensorProxy]:
    """A CPU kernel first copies the operands that need converting, which makes them dense."""
    kept = [promoted_dtype(tensors) if dtype == torch.bool else dtype]
    kept += [torch.bool] if operator is torch.ops.aten.where.self else []
    return [x if x.dtype in kept else x.fresh(strides=preserved_strides(x)) for x in tensors]


def is_data_dependent(operator: Any) -> bool:
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    return not tags.isdisjoint(operator.tags)


def infer_with_meta_kernel(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Ask torch. Symbolic sizes that its kernel cannot handle become constants."""
    if is_data_dependent(operator) and not _is_told_its_shape(operator, kwargs):
        raise Unsupported(
            f"the result of {operator} depends on the values in a tensor", Obstacle.SHAPE
        )
    arguments = (args, kwargs)
    if any(isinstance(proxy, NumberProxy) for proxy in proxies_in(arguments)):
        try:
            with torch_internals.python_dispatcher():
                results = _run_on(operator, arguments, "meta")
            examples = leaves(infer_for_hints(operator, *args, **kwargs))
            return map_leaves(lambda x: _laid_out_like(x, examples.pop(0), operator), results)
        except SealedError:
            raise
        except Exception:
            arguments = _with_numbers(specialize, arguments)
    return _remembered_static(operator, arguments)


def infer_for_hints(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The results of this very call, with plain sizes."""
    return _remembered_static(operator, _with_numbers(hint, (args, kwargs)))


def _laid_out_like(x: TensorProxy | None, example: Any, operator: Any) -> TensorProxy | None:
    """Meta kernels do not always give the strides of real ones."""
    if x is None or example is None:
        return None
    if tuple(map(hint, x.shape)) != example.shape or x.dtype != example.dtype:
        raise RuntimeError(f"the meta kernel of {operator} disagrees with the real one")
    if operator.is_view or example.has_layout([*map(hint, x.strides)]):
        return x
    if not is_dense(example.shape, example.strides):
        raise RuntimeError(f"the strides of {operator} cannot be generalised")
    return x.fresh(strides=strides_in_order(x.shape, dimension_order(example.strides)))


def _remembered_static(operator: Any, arguments: Any) -> Any:
    key = structure_key(arguments, lambda tensor: (tensor.signature, tensor.offset))
    modes = torch.get_default_dtype(), torch.is_grad_enabled()
    result = _remember((operator, key, modes), functools.partial(_static, operator, arguments))
    return map_leaves(lambda x: x.aliased() if x is not None else x, result)


def _is_told_its_shape(operator: Any, kwargs: dict[str, Any]) -> bool:
    return operator is torch.ops.aten._ctc_loss.default or kwargs.get("output_size") is not None


def _with_numbers(plain: Callable[[Any], Any], arguments: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if type(leaf) is not TensorProxy:
            return plain(leaf)
        shape, strides, offset = map_leaves(plain, (leaf.shape, leaf.strides, leaf.offset))
        return TensorProxy(shape, leaf.dtype, leaf.device, strides, offset)

    return map_leaves(convert, arguments)


def _static(operator: Any, arguments: Any) -> Any:
    """The real kernel is tried first: its strides are eager's, and it does not import Dynamo."""
    tensors = tensors_in(arguments)
    if _result_device(arguments) == CPU and _is_safe_to_try(operator, tensors):
        try:
            return _run_on(operator, arguments, "cpu")
        except (RuntimeError, IndexError) as error:
            if not (isinstance(error, torch.linalg.LinAlgError) or any(map(_is_discrete, tensors))):
                raise  # otherwise the made-up values may be at fault
    return _run_on(operator, arguments, "meta")


def _is_discrete(x: TensorProxy) -> bool:
    """Whether it holds integers, which may be indices."""
    return not (x.dtype.is_floating_point or x.dtype.is_complex or x.numel == 0)


def _is_safe_to_try(operator: Any, tensors: list[TensorProxy]) -> bool:
    """Whether running on made-up values has no effects, and gives the shapes of any other run."""
    parameters = {a.name: a for a in torch_internals.schema(operator).arguments}
    if operator.namespace != "aten" or any(x.device != CPU for x in tensors):
        return False
    if torch.Tag.nondeterministic_seeded in operator.tags:
        return "generator" in parameters and parameters["generator"].kwarg_only
    if not any(map(_is_discrete, tensors)):
        return True
    # Integers are made up as 0, which is a valid index unless a tensor is empty, but no pivot.
    unsafe = any(x.numel == 0 for x in tensors) or any("pivots" in name for name in parameters)
    return not unsafe and torch_internals.has_kernel(operator, "Meta")


def _result_device(arguments: Any) -> torch.device:
    devices = [leaf for leaf in leaves(arguments) if isinstance(leaf, torch.device)]
    devices += [x.device for x in tensors_in(arguments) if x.device != CPU]
    return devices[0] if devices else CPU


def _run_on(operator: Any, arguments: Any, place: str) -> Any:
    def example(leaf: Any) -> Any:
        if type(leaf) is not TensorProxy:
            return torch.device(place) if isinstance(leaf, torch.device) else to_torch(leaf)
        shape, strides = map_leaves(to_torch, (leaf.shape, leaf.strides))
        tensor = torch.empty_strided(shape, strides, dtype=leaf.dtype, device=place)
        return tensor if place == "meta" else tensor.fill_(0.5)

    def proxy(result: Any) -> TensorProxy | None:
        if result is None or (operator in RETURNING_SIZES and not torch.is_tensor(result)):
            return None
        if not isinstance(result, torch.Tensor):
            raise Unsupported(f"{operator} returns a Python value", Obstacle.VALUE)
        if result.layout != torch.strided or result.is_conj() or result.is_neg():
            raise Unsupported(f"{operator} returns a sparse or lazily conjugated tensor")
        layout = (result.shape, result.stride(), result.storage_offset() if operator.is_view else 0)
        shape, strides, offset = map_leaves(from_torch, layout)
        if operator.is_view:
            offset += arguments[0][0].offset * arguments[0][0].dtype.itemsize // result.itemsize
        on_host = place == "meta" and result.device == CPU
        return TensorProxy(shape, result.dtype, CPU if on_host else device, strides, offset)

    device = _result_device(arguments)
    args, kwargs = map_leaves(example, arguments)
    keywords = {a.name for a in torch_internals.schema(operator).arguments if a.kwarg_only}
    if "device" in keywords:
        kwargs["device"] = torch.device(place)
    if "generator" in keywords:
        kwargs["generator"] = torch.Generator() if place == "cpu" else None
    return map_leaves(proxy, operator(*args, **kwargs))
