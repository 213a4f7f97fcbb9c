"""Operators that make tensors from nothing, and copies."""

import functools
import math
from collections.abc import Container, Sequence
from typing import Any

import torch

from thunder_like.ir import NumberProxy, Shape, Size, Symbol, Tag, TensorProxy, Unsupported
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ir.strides import broadcast_shapes, channels_last_strides, contiguous_strides
from thunder_like.ops import prims, structure
from thunder_like.ops.dtypes import is_ordinary, promoted_dtype
from thunder_like.ops.inference import CPU
from thunder_like.ops.layouts import preserved_strides
from thunder_like.ops.recording.passing import passes
from thunder_like.ops.registry import SUBSTITUTES, aten, decomposition, gradient, shape_rule
from thunder_like.ops.symbolic import from_torch
from thunder_like.ops.terms import Term, as_term, call, formula

_FRESH = Tag.CHEAP | Tag.EXACT_LAYOUT
_CHANNELS_LAST_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}
_GIVEN, _UNSET = object(), object()


def _formatted_strides(shape: Sequence[Size], memory_format: Any) -> Shape:
    if memory_format in (None, torch.contiguous_format):
        return contiguous_strides(shape)
    if _CHANNELS_LAST_RANKS.get(memory_format) != len(shape):
        raise RuntimeError(f"{memory_format} does not suit a tensor of rank {len(shape)}")
    return channels_last_strides(shape)


def _placed(device: Any, default: torch.device) -> torch.device:
    """The device that a tensor reports when it is made on `device`."""
    device = default if device is None else torch.device(device)
    if device.type == "cpu":
        return CPU
    if device.index is not None or device.type == "meta":
        return device
    available = torch.accelerator.is_available()
    return torch.device(device.type, torch.accelerator.current_device_index() if available else 0)


def new_tensor(
    shape: Sequence[Size],
    strides: Sequence[Size] | None = None,
    *,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    pin_memory: bool | None = None,
    memory_format: Any = None,
) -> TensorProxy:
    if layout not in (None, torch.strided) or pin_memory:
        raise Unsupported("a sparse or pinned tensor")
    strides = _formatted_strides(shape, memory_format) if strides is None else strides
    if len(strides) != len(shape) or any(size < 0 for size in (*shape, *strides)):
        raise RuntimeError(f"{shape} with strides {strides} is not a valid layout")
    return TensorProxy(shape, dtype or torch.get_default_dtype(), _placed(device, CPU), strides)


def _new_from(x: TensorProxy, *layout: Any, dtype: Any = None, **options: Any) -> TensorProxy:
    options["device"] = _placed(options.get("device"), x.device)
    return new_tensor(*layout, dtype=dtype or x.dtype, **options)


def new_like(x: TensorProxy, *, memory_format: Any = None, **options: Any) -> TensorProxy:
    if memory_format in (None, torch.preserve_format):
        return _new_from(x, x.shape, preserved_strides(x), **options)
    return _new_from(x, x.shape, memory_format=memory_format, **options)


def _new_full(shape: Sequence[Size], value: Any, *, dtype: Any = None, **options: Any) -> Any:
    if dtype is None and isinstance(value, complex):
        return NotImplemented
    return new_tensor(shape, dtype=dtype or promoted_dtype([value]), **options)


def check_fill(x: TensorProxy, value: Any) -> None:
    """Raises if the value overflows. Eager is more lenient with a single element."""
    count = 1 if same(x.numel, 1) else 2
    torch.empty(count, dtype=x.dtype, device=CPU).fill_(hint(value))


def _factory(symbol: Symbol, make: Any, value: Any = _GIVEN) -> None:
    """`make` gives the result's proxy. The value to fill it with is fixed, or the last argument."""

    @shape_rule(symbol, tags=_FRESH)
    def infer(*args: Any, **options: Any) -> Any:
        result = make(*args, **options)
        if value is _GIVEN and result is not NotImplemented:
            check_fill(result, args[-1])
        return result

    @decomposition(symbol)
    def decompose(*args: Any, **options: Any) -> Any:
        number = args[-1] if value is _GIVEN else value
        if value is not _UNSET and not is_ordinary(number):
            return NotImplemented
        result = make(*args, **options)
        if not is_ordinary(result):
            return NotImplemented
        number = unset_value(result.dtype) if value is _UNSET else number
        return prims.full(result.shape, number, result.dtype, result.device)


def unset_value(dtype: torch.dtype) -> Any:
    """What `empty` is filled with. Deterministic mode promises a value that stands out."""
    if not torch.are_deterministic_algorithms_enabled():
        return 0
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


def _ignoring_value(make: Any) -> Any:
    return lambda *args, **options: make(*args[:-1], **options)


for _name, _value in (("zeros", 0), ("ones", 1), ("empty", _UNSET)):
    _overload = "memory_format" if _name == "empty" else "default"
    _factory(getattr(getattr(aten, _name), _overload), new_tensor, _value)
    _factory(getattr(aten, f"new_{_name}").default, _new_from, _value)
    _factory(getattr(aten, f"{_name}_like").default, new_like, _value)
_factory(aten.full.default, _new_full)
_factory(aten.new_full.default, _ignoring_value(_new_from))
_factory(aten.full_like.default, _ignoring_value(new_like))
_factory(aten.scalar_tensor.default, _ignoring_value(functools.partial(new_tensor, ())))
_factory(aten.fill.Scalar, _ignoring_value(new_like))
_factory(aten.zero.default, new_like, 0)
shape_rule(aten.empty_strided.default, tags=_FRESH)(new_tensor)
shape_rule(aten.new_empty_strided.default, tags=_FRESH)(_new_from)


def _range_of(bounds: Sequence[Any]) -> tuple[Any, Any, Any]:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return start, end, step


@shape_rule(aten.arange.default, aten.arange.start, aten.arange.start_step, tags=_FRESH)
def _infer_arange(*bounds: Any, dtype: Any = None, **options: Any) -> Any:
    start, end, step = _range_of(bounds)
    kinds = {type(hint(bound)) for bound in bounds}
    dtype = dtype or (torch.int64 if kinds == {int} else torch.get_default_dtype())
    if not is_ordinary(dtype) or dtype == torch.bool or not kinds <= {int, float}:
        return NotImplemented
    if float in kinds and not dtype.is_floating_point:
        return NotImplemented
    if step == 0 or (end < start if step > 0 else end > start):
        raise RuntimeError("the step does not lead from the start to the end")
    if float in kinds:
        length = math.ceil((float(end) - float(start)) / float(step))
    else:
        length = (end - start + step + (-1 if step > 0 else 1)) // step
    return new_tensor((length,), dtype=dtype, **options)


@decomposition(aten.arange.default, aten.arange.start, aten.arange.start_step)
def _arange(*bounds: Any, **options: Any) -> Any:
    start, _, step = _range_of(bounds)
    result = _infer_arange(*bounds, **options)
    if result is NotImplemented or result.dtype.itemsize < 4:
        return NotImplemented  # eager's narrow kernels round or check their bounds on the way
    steps = call(prims.iota, result.shape[0], result.device)
    if any(type(hint(bound)) is float for bound in bounds):
        steps = steps.to(torch.float64)
    steps = steps if same(step, 1) else steps * step
    return (steps if same(start, 0) else steps + start).proxy


@shape_rule(aten.linspace.default, aten.logspace.default, tags=Tag.MAY_RAISE)
def _infer_spaced(start: Any, end: Any, steps: Size, *base: Any, **options: Any) -> Any:
    is_real = not isinstance(start, complex) and not isinstance(end, complex)
    return new_tensor((steps,), **options) if is_real else NotImplemented


passes(torch.linspace, aten.linspace.default, "steps")
passes(torch.logspace, aten.logspace.default, "steps", "base")


def _from_numbers(build: Any, /, data: Any, *args: Any, **options: Any) -> Any:
    """`torch.tensor([position])` would turn a symbolic number into a constant."""
    if type(data).__module__ == "numpy":
        data = data.__array__()  # of a scalar, some releases make a tensor that no mode is shown
    numbers = leaves(data)
    if args or not any(isinstance(x, torch.SymInt | torch.SymFloat) for x in numbers):
        return build(data, *args, **options)
    if not all(isinstance(x, int | float | torch.SymInt | torch.SymFloat) for x in numbers):
        return build(data, **options)
    like = build(map_leaves(lambda x: hint(from_torch(x)), data), **options)
    if like.requires_grad:
        return build(data, **options)
    parts = [like.new_full((1,), number) for number in numbers]
    return torch.ops.aten._unsafe_view.default(torch.cat(parts), like.shape)


for _build in (torch.tensor, torch.as_tensor):
    SUBSTITUTES[_build] = functools.partial(_from_numbers, _build)


shape_rule(aten.clone.default, tags=Tag.POINTWISE | Tag.EXACT_LAYOUT, run=torch.clone)(new_like)
formula(aten.clone.default)(lambda x, memory_format=None: x.convert(x.dtype))


@shape_rule(aten._to_copy.default, tags=Tag.POINTWISE)
def _infer_to_copy(x: TensorProxy, *, non_blocking: bool = False, **options: Any) -> Any:
    return new_like(x, **options)


@formula(aten._to_copy.default)
def _to_copy(x: Term, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    return x.convert(dtype or x.dtype) if _placed(device, x.device) == x.device else NotImplemented


def _run_copy(x: torch.Tensor, source: Any, non_blocking: bool = False) -> torch.Tensor:
    """Torch's functional form first copies all of the storage that `x` is a part of."""
    return torch.empty_like(x).copy_(source, non_blocking)


@shape_rule(aten.copy.default, tags=Tag.POINTWISE | Tag.EXACT_LAYOUT, run=_run_copy)
def _infer_copy(x: TensorProxy, source: Any, non_blocking: bool = False) -> Any:
    if broadcast_shapes(x.shape, getattr(source, "shape", ())) != x.shape:
        raise RuntimeError(f"{source} cannot be copied into {x}")
    return new_like(x)


@shape_rule(aten.fill.Tensor, tags=Tag.POINTWISE | Tag.EXACT_LAYOUT)
def _infer_fill(x: TensorProxy, value: TensorProxy) -> Any:
    if value.ndim:
        raise RuntimeError("the value must have no dimensions")
    return new_like(x)


@formula(aten.copy.default, aten.fill.Tensor)
def _copy(x: Term, source: Any, non_blocking: bool = False) -> Any:
    source = as_term(source, x)
    return source.convert(x.dtype) if source.device == x.device else NotImplemented


@gradient(aten.copy.default)
def _copy_gradient(
    needs: Container[TensorProxy], cotangent: TensorProxy, output: Any, x: TensorProxy, *rest: Any
) -> Any:
    is_number = isinstance(rest[0], int | float | complex | NumberProxy)
    overwritten = structure.filled_like(output, 0) if x in needs else None
    return overwritten, None if is_number else cotangent
