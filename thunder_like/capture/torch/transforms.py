"""`torch.func`'s transforms.

Torch's own code runs them, natively, on traced tensors. What reaches the recorder is then the
ordinary operators that they come down to. Where that code calls the program's function, the tracer
takes over again, and its frames hold torch's batched or differentiated tensors.
"""

from __future__ import annotations

import collections
import types
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import handles
from thunder_like.capture.python.attributes import field
from thunder_like.capture.python.libraries import run_transform
from thunder_like.capture.stops import Earlier
from thunder_like.capture.torch.whole_calls import as_a_whole, finish_call
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import SymbolicSize, is_constant, is_symbolic, is_tensor
from thunder_like.interpreter import semantics
from thunder_like.ir import Unsupported
from thunder_like.ops.recording import TracedTensor, transformed_base


@handles(run_transform)
def _transform(tracer: Tracer, function: Any, args: Any, kwargs: Any) -> Any:
    with as_a_whole(tracer, "a torch.func transform"):
        crossing = _Crossing(tracer)
        function, args, kwargs = map(crossing.outward, (function, tuple(args), dict(kwargs)))
        tracer.builder.location = tracer.location()
        tracer.modes.remember()
        try:
            with torch.autograd.set_multithreading_enabled(False), tracer.tensors.recorder:
                result = function(*args, **kwargs)
        except (Unsupported, Earlier):
            raise
        except Exception as error:
            raise Unsupported(f"it raised {type(error).__name__}: {error}") from None
        return crossing.inward(result)


class _Crossing:
    """Converts values between what frames hold and what torch's code may see."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._originals: dict[int, tuple[Any, Any]] = {}  # of the copies that torch was given

    def outward(self, value: Any) -> Any:
        converted = self._converted(value)
        if converted is not value:
            self._originals[id(converted)] = converted, value
        return converted

    def _converted(self, value: Any) -> Any:
        tracer, kind = self._tracer, type(value)
        if is_constant(value) or is_symbolic(value) or kind is SymbolicSize:
            return value
        if is_tensor(value):
            return value if transformed_base(value) else tracer.tensors.wrapper(value, tracer.steps)
        if kind in (tuple, list) or _is_named_tuple(kind):
            return _rebuilt(kind, [*map(self.outward, tracer.sequences.items(value))])
        if kind in (dict, collections.OrderedDict):
            return kind((key, self.outward(item)) for key, item in tracer.mappings.items(value))
        if torch_internals.is_tree_node(kind):
            raise Unsupported(f"it would look inside a {kind.__name__}")
        if kind is types.FunctionType and torch_internals.is_transform(value):
            return self._copy_of(value)
        return _Callback(self, tracer, value) if callable(value) else value

    def _copy_of(self, function: types.FunctionType) -> Any:
        """What `vmap` and the like return has the program's function in its closure."""
        tracer, code = self._tracer, function.__code__
        if known := tracer.outside.find(function):
            source = known.reaching(f"{known.name}.__code__", ".__code__")
            tracer.guards.require_identical(source, code, tracer.guards.constant(code, "code"))
        if "<locals>" not in code.co_qualname:
            return function
        cells = tracer.sequences.items(field(tracer, function, "__closure__"))
        contents = [
            tracer.call(semantics.read_cell, (cell, name, True), {})
            for cell, name in zip(cells, code.co_freevars, strict=True)
        ]
        closure = tuple([types.CellType(self.outward(item)) for item in contents])
        defaults = function.__defaults__
        return types.FunctionType(code, function.__globals__, None, defaults, closure)

    def inward(self, value: Any) -> Any:
        tracer, kind = self._tracer, type(value)
        if id(value) in self._originals:
            return self._originals[id(value)][1]
        if kind is TracedTensor:
            return tracer.tensors.visible(value)
        if is_constant(value):
            return value
        if kind in (tuple, list) or _is_named_tuple(kind):
            return _rebuilt(kind, [*map(self.inward, value)])
        if kind in (dict, collections.OrderedDict):
            return kind((key, self.inward(item)) for key, item in value.items())
        is_transform = kind is types.FunctionType and torch_internals.is_transform(value)
        if is_transform and tracer.outside.find(value) is None:  # it holds traced tensors
            tracer.unbuildable[id(value)] = "the function that `vjp` returns outlives the trace"
            tracer.births.setdefault(id(value), (tracer.program_step(), value))
        return value


class _Callback:
    """Stands for a function of the program's, which is traced when torch calls this."""

    def __init__(self, crossing: _Crossing, tracer: Tracer, function: Any) -> None:
        self._crossing, self._tracer, self._function = crossing, tracer, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        crossing, location = self._crossing, self._tracer.builder.location
        with torch_internals.without_current_modes():
            args, kwargs = crossing.inward(args), crossing.inward(kwargs)
            result = crossing.outward(finish_call(self._tracer, self._function, args, kwargs))
        self._tracer.builder.location = location
        return result


def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or hasattr(kind, "n_fields"))


def _rebuilt(kind: Any, items: list[Any]) -> Any:
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
