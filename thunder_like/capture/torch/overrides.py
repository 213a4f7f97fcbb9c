"""Steps through the `__torch_function__` of tensor subclasses. See Note [Subclasses]."""

from __future__ import annotations

import contextlib
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.subclasses import tagged
from thunder_like.capture.handlers import handles, handles_each
from thunder_like.capture.polyfills import torch_parts
from thunder_like.capture.python.attributes import get_attribute
from thunder_like.capture.recording import tensor_methods
from thunder_like.capture.recording.torch_calls import Arguments, call_torch
from thunder_like.capture.stops import Earlier, Failed, NotPlain
from thunder_like.capture.torch.whole_calls import finish_call
from thunder_like.capture.torch.wrappers import call_on_wrappers
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import SymbolicSize, is_instance, is_tensor, type_of
from thunder_like.interpreter import NULL
from thunder_like.ir import Obstacle, Unsupported

# What `__torch_function__` is given when a property is read or written.
_ACCESSORS = {
    (name, method): getattr(descriptor, method)
    for name, descriptor in vars(torch_internals.TensorBase).items()
    if type(descriptor) is types.GetSetDescriptorType
    for method in ("__get__", "__set__")
}


@contextlib.contextmanager
def _whole_or_native(tracer: Tracer) -> Iterator[None]:
    """Torch calls the subclass from native code, where a segment cannot end."""
    try:
        yield
    except Unsupported as error:
        reason = f"a tensor subclass runs natively, because {error}"
        failed = isinstance(error, Failed) or error.obstacle is Obstacle.RAISES
        obstacle = Obstacle.UNUSUAL_TENSOR if error.obstacle is Obstacle.OTHER else error.obstacle
        raise Earlier(tracer.steps, reason, obstacle, failed) from None


@contextlib.contextmanager
def _without_overrides(tracer: Tracer) -> Iterator[None]:
    subclasses = tracer.tensors.subclasses
    before, subclasses.are_overrides_on = subclasses.are_overrides_on, False
    try:
        yield
    finally:
        subclasses.are_overrides_on = before


def _flattened(tracer: Tracer, values: Any) -> list[Any]:
    if not is_instance(values, list | tuple):
        return [values]
    return [x for value in tracer.sequences.items(values) for x in _flattened(tracer, value)]


@handles(torch_parts.call_on_subclasses)
def _call_on_subclasses(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    subclasses = tracer.tensors.subclasses
    tensors = [x for x in _flattened(tracer, [*args, *kwargs.values()]) if is_tensor(x)]
    overriding = list(filter(subclasses.overrides, tensors))
    if overriding and type(function) is types.FunctionType:
        raise NotPlain(f"{function.__name__} is stepped through, and calls the subclass itself")
    with _whole_or_native(tracer):
        if not overriding:
            return call_on_wrappers(tracer, function, args, kwargs)
        # A getter is the tracer's own question, which the subclass must not hear.
        if type(function) is not operator.attrgetter:
            if len(set(map(type, overriding))) > 1 and len(kwargs) > 1:
                raise Unsupported("keywords leave the order of several subclasses open")
            if (public := _public_function(tracer, function, args, kwargs)) is not None:
                return _call_overrides(tracer, public, overriding, args, kwargs or None)
        with _without_overrides(tracer):
            return call_torch(tracer, function, args, kwargs)


class _Heard(BaseException):
    """Its arguments are what `__torch_function__` was given."""


class _Listener(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise _Heard(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, *call: Any, **options: Any) -> Any:
        raise _Heard(None, (), {})


def _public_function(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What torch passes on for a call, such as `Tensor.mul` for `2 * x`, or None if it does not.

    Only its C++ code knows, so this makes the call on tensors that listen.
    """
    subclasses = tracer.tensors.subclasses

    def listening(tensor: Any) -> Any:
        if subclasses.is_wrapper(tensor):
            like = subclasses.shell(tensor)
        else:
            like = tracer.tensors.wrapper(tensor, tracer.steps)
        if not subclasses.has_override(tensor):
            return like
        shape = (1,) * like.ndim
        return torch_internals.make_wrapper(_Listener, shape, shape, dtype=like.dtype)

    with _without_overrides(tracer):
        args, kwargs = Arguments(tracer, "", listening).convert_call(args, kwargs)
    try:
        function(*args, **kwargs)
    except _Heard as heard:
        public, passed, keywords = heard.args
    except Unsupported:
        raise
    except Exception as error:
        raise Failed(f"it raises {type(error).__name__}") from None
    else:
        return None
    if public is None:
        return None
    if [*map(id, passed), *keywords] != [*map(id, args), *kwargs]:
        raise Unsupported(f"{public.__name__} is called on it by other native code")
    return tracer.outside.trust(public).value


def _call_overrides(
    tracer: Tracer, function: Any, operands: Sequence[Any], args: Any, kwargs: Any
) -> Any:
    ordered = torch_internals.in_dispatch_order(operands, type_of)
    call = [
        function,
        tuple(map(type_of, ordered)),
        tuple(args),
        *([] if kwargs is None else [kwargs]),
    ]
    for operand in ordered:
        result = finish_call(tracer, get_attribute(tracer, operand, "__torch_function__"), call)
        if result is not NotImplemented:
            return result
    raise Failed("no subclass implements the function")


@handles(torch.overrides.handle_torch_function)
def _handle(tracer: Tracer, function: Any, relevant: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike its counterpart in C++, this also asks plain tensors."""
    operands = [
        x
        for x in tracer.sequences.items(relevant)
        if type_of(x) is torch.Tensor or tracer.tensors.subclasses.has_override(x)
    ]
    with _whole_or_native(tracer):
        if not tracer.tensors.subclasses.are_overrides_on:
            raise Unsupported("it is asked for a function while overrides are off")
        return _call_overrides(tracer, function, operands, args, kwargs)


@handles(torch_parts.access_on_subclass)
def _access(tracer: Tracer, tensor: Any, name: str, *value: Any) -> Any:
    accessor = _ACCESSORS.get((name, "__set__" if value else "__get__"))
    if accessor is None or any(x is NULL for x in value):
        raise Unsupported(f"{name} of a tensor subclass is used", Obstacle.UNUSUAL_TENSOR)
    tracer.outside.trust(accessor, name)
    with _whole_or_native(tracer):
        return _call_overrides(tracer, accessor, [tensor], (tensor, *value), None)


@handles_each(*_ACCESSORS.values())
def _use_accessor(tracer: Tracer, accessor: Any, tensor: Any, *value: Any) -> Any:
    name = accessor.__self__.__name__
    if tracer.tensors.subclasses.overrides(tensor):
        return _access(tracer, tensor, name, *value)
    if value:
        return tensor_methods.write_property(tracer, tensor, name, *value)
    return tensor_methods.read_property(tracer, tensor, name)


@handles(torch_internals.no_torch_function)
def _call_plainly(
    tracer: Tracer, function: Any, kinds: Any, args: Any = (), kwargs: Any = None
) -> Any:
    keywords = {} if kwargs is None else dict(tracer.mappings.items(kwargs))
    with _whole_or_native(tracer), _without_overrides(tracer):
        return finish_call(tracer, function, tracer.sequences.items(args), keywords)


@handles(vars(torch.Tensor)["__torch_function__"].__func__)
def _keep_class(
    tracer: Tracer, kind: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    """What a subclass inherits: the results of a call get its class."""
    if not all(issubclass(kind, other) for other in tracer.sequences.items(types)):
        return NotImplemented
    result = _call_plainly(tracer, function, types, args, kwargs)
    if kind is torch.Tensor or function in torch.overrides.get_default_nowrap_functions():
        return result
    with _whole_or_native(tracer), _without_overrides(tracer):
        return _converted(tracer, result, kind)


def _converted(tracer: Tracer, value: Any, kind: type) -> Any:
    if is_tensor(value) and not is_instance(value, kind):
        return _as_subclass(tracer, value, kind)
    if not is_instance(value, list | tuple) or type(value) in (torch.Size, SymbolicSize):
        return value
    return type(value)([_converted(tracer, x, kind) for x in tracer.sequences.items(value)])


def _with_class(tracer: Tracer, kind: Any, view: Any, tensor: Any, make: Any) -> Any:
    if not is_tensor(tensor):
        raise Unsupported(f"a {kind.__name__} is made by native code")
    with _without_overrides(tracer):
        tracer.tensors.wrapper(tensor, tracer.steps)  # which refuses one that wraps others
        plain = call_torch(tracer, view, (tensor,), {})
    return plain if kind is torch.Tensor else tracer.tensors.subclasses.stand_in(kind, plain, make)


@handles(torch.Tensor.as_subclass)
def _as_subclass(tracer: Tracer, tensor: Any, cls: Any) -> Any:
    return _with_class(tracer, cls, torch.ops.aten.alias.default, tensor, tagged)


@handles(torch_internals.make_subclass)
def _make_subclass(tracer: Tracer, kind: Any, data: Any, require_grad: Any = False) -> Any:
    if require_grad is not False:
        raise Unsupported("a new leaf tensor requires a gradient")
    return _with_class(tracer, kind, torch.Tensor.detach, data, torch_internals.make_subclass)


@handles(torch_internals.TensorBase.__new__)
def _allocate(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _without_overrides(tracer):
        return _as_subclass(tracer, call_torch(tracer, torch.Tensor, args, kwargs), kind)


@handles(torch.overrides.has_torch_function_unary, torch.overrides.has_torch_function_variadic)
def _has_override(tracer: Tracer, *values: Any) -> bool:
    """A default device is a mode, but one that the recorder's torch calls obey anyway."""
    return any(map(tracer.tensors.subclasses.overrides, values))


@handles(torch.overrides.has_torch_function)
def _any_has_override(tracer: Tracer, values: Any) -> bool:
    return _has_override(tracer, *tracer.sequences.items(values))


@handles(torch_internals.is_torch_function_enabled)
def _are_overrides_on(tracer: Tracer) -> bool:
    return tracer.tensors.subclasses.are_overrides_on


class _Switch:
    """Stands in for the context managers that turn overrides off."""

    were_on: bool

    def __enter__(self) -> None:
        raise NotImplementedError

    def __exit__(self, *error: Any) -> None:
        raise NotImplementedError


@handles(torch_internals.without_overrides, torch_internals.without_overrides_or_modes)
def _make_switch(tracer: Tracer) -> _Switch:
    if torch_internals.function_modes():
        raise Unsupported("overrides are turned off under a default device")
    switch = _Switch()
    tracer.unbuildable[id(switch)] = "the overrides of tensor subclasses are off"
    tracer.outside.alive.append(switch)
    return switch


@handles(_Switch.__enter__)
def _turn_off(tracer: Tracer, switch: _Switch) -> None:
    subclasses = tracer.tensors.subclasses
    switch.were_on, subclasses.are_overrides_on = subclasses.are_overrides_on, False
    subclasses.switches.append(switch)


@handles(_Switch.__exit__)
def _turn_back(tracer: Tracer, switch: _Switch, *error: Any) -> None:
    tracer.tensors.subclasses.are_overrides_on = switch.were_on
    tracer.tensors.subclasses.switches.remove(switch)
