"""Traces one call of NumPy's. See Note [NumPy decides]."""

from __future__ import annotations

import functools
import inspect
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from thunder_like import torch_internals
from thunder_like.capture.numpy import probing
from thunder_like.capture.numpy.data import adopt, constant_tensor, data_of
from thunder_like.capture.numpy.probing import Probe, owner, refusal
from thunder_like.capture.numpy.rules import RULES, WRITING
from thunder_like.capture.pure import call_pure, plain
from thunder_like.capture.recording.torch_calls import trace_torch_call
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import SymbolicSize, TracedArray, Varying, is_instance, is_tensor
from thunder_like.ir import NumberProxy
from thunder_like.ir.numbers import hint
from thunder_like.ir.proxies import leaves

SEQUENCES = (list, tuple, SymbolicSize)
_signature = functools.cache(inspect.signature)


def errors_only_warn() -> bool:
    """Whether a division by zero, an overflow and the like leave the program to go on."""
    for action, _, category, _, _ in warnings.filters:
        if action == "error" and issubclass(RuntimeWarning, category):
            return False
    return {"ignore", "warn"}.issuperset(np.geterr().values())


def require_usual_modes(tracer: Tracer) -> None:
    is_usual = errors_only_warn()
    check = f"{tracer.guards.constant(errors_only_warn)}() is not {is_usual}"
    tracer.guards.forbid(check, "NumPy now treats floating-point errors otherwise")
    if not is_usual:
        raise refusal("NumPy is to raise or report floating-point errors")
    if mode := torch_internals.unusual_mode():
        raise refusal(f"NumPy is used under {mode}")


class _Array(NamedTuple):
    given: Any  # as the frames hold it
    probed: Any
    tensor: Any
    is_constant: bool


class _Operands:
    """The arguments of a call twice over: for the probe, and for the rule."""

    def __init__(self, tracer: Tracer, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self._tracer = tracer
        self.arrays: list[_Array] = []
        probed, self.args = self._convert(tuple(args))
        probed_options, options = self._convert(tuple(kwargs.values()))
        self.probed = probed, dict(zip(kwargs, probed_options, strict=True))
        self.kwargs = dict(zip(kwargs, options, strict=True))

    def _convert(self, value: Any) -> tuple[Any, Any]:
        tracer, kind = self._tracer, type(value)
        if kind is TracedArray or kind is np.ndarray:
            self.arrays.append(array := self._array(value))
            return array.probed, array.tensor
        if kind in SEQUENCES:
            pairs = [self._convert(item) for item in tracer.sequences.items(value)]
            kind = list if kind is list else tuple
            return kind(x for x, _ in pairs), kind(x for _, x in pairs)
        if kind is slice:
            probed, parts = self._convert((value.start, value.stop, value.step))
            return slice(*probed), slice(*parts)
        if isinstance(value, NumberProxy):
            return hint(value), value
        if is_instance(value, np.generic):
            probed = value.hint if kind is Varying else plain(tracer, value)
            probing.torch_dtype(probed.dtype)
            return probed, call_pure(tracer, np.generic.item, (value,), {})
        if is_tensor(value):
            raise refusal("a tensor is given to NumPy")
        value = plain(tracer, value)
        return value, list(value) if kind is range else value

    def _array(self, value: Any) -> _Array:
        tracer = self._tracer
        if data := data_of(tracer, value):
            wrapper = tracer.tensors.wrapper(data.tensor, tracer.steps)
            zeros = probing.zeros_for(wrapper)
            return _Array(value, zeros if data.kind is np.ndarray else zeros[()], wrapper, False)
        if known := tracer.outside.find(value):
            raise refusal(f"no tensor can have the dtype, strides or flags of {known.path}")
        protected = value.view()
        protected.flags.writeable = False
        return _Array(value, protected, constant_tensor(tracer, value), True)

    def source_of(self, result: Any) -> _Array | None:
        """The operand whose memory a result of the probe shares."""
        arrays = self.arrays if type(result) is np.ndarray else ()
        return next((x for x in arrays if owner(x.probed) is owner(result)), None)


def ask(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Probe:
    """For what does not depend on the values."""
    return Probe(function, *_Operands(tracer, args, kwargs).probed)


def trace(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    require_usual_modes(tracer)
    rule, name = RULES[function], function.__name__
    try:
        _signature(rule).bind(None, *args, **kwargs)
    except TypeError:
        raise refusal(f"{name} is not traced with these arguments") from None
    if function in WRITING:
        if not is_instance(args[0], np.ndarray):
            raise refusal(f"{name} is given no array to write")
        adopt(tracer, args[0])
    operands = _Operands(tracer, args, kwargs)
    probe = Probe(function, *operands.probed)
    likes = [] if function in WRITING else probe.results or [None]
    if not all(type(x) is np.ndarray or isinstance(x, np.generic) for x in likes):
        raise refusal(f"{name} gives no array")
    sources = [operands.source_of(like) for like in likes]
    if any(source.is_constant for source in sources if source):
        raise refusal(f"{name} gives a view of a constant")

    _note_size(tracer, function, probe)

    def record(*args: Any, **kwargs: Any) -> list[Any]:
        with torch_internals.without_autocast():
            result = rule(probe, *args, **kwargs)
        roots = {x.tensor.alias.root for x in operands.arrays}
        tensors: list[Any] = []
        for tensor, like, source in zip(
            leaves(result) if likes else (), likes, sources, strict=True
        ):
            probing.require_alike(tensor, like)
            is_shared = tensor.alias.root in roots
            tensors.append(tensor if source else probing.laid_out(tensor, like, is_shared))
            roots.add(tensors[-1].alias.root)
        return tensors

    record.__name__ = f"NumPy's {name}"
    tensors = trace_torch_call(tracer, record, operands.args, operands.kwargs)
    results = [_result(tracer, *parts) for parts in zip(tensors, likes, sources, strict=True)]
    if type(probe.result) in (list, tuple):
        return type(probe.result)(results)
    return results[0] if results else None


def _note_size(tracer: Tracer, function: Any, probe: Probe) -> None:
    if function.__name__.strip("_") in ("getitem", "setitem"):
        if type(probe.args[0][probe.args[1]]) is not np.ndarray:
            tracer.arrays.element_steps.append(tracer.steps)
    elif any(type(x) is np.ndarray for x in leaves(probe.args)):
        tracer.arrays.has_array_work = True


def _result(tracer: Tracer, tensor: Any, like: Any, source: _Array | None) -> Any:
    array = TracedArray(tensor, type(like))
    if source is None:
        return array
    if like is source.probed:
        if tracer.arrays.is_imitation(source.tensor):
            raise refusal("whether NumPy copies depends on strides that a tensor cannot have")
        return source.given
    view = tracer.tensors.wrapper(tensor, tracer.steps)
    is_view = view.alias.root is source.tensor.alias.root and probing.has_strides_of(view, like)
    if not (is_view and like.flags.writeable):
        tracer.arrays.imitate(view, source.tensor, tracer.program_step())
    return array


def trace_into(
    tracer: Tracer, target: Any, function: Any, args: Sequence[Any], kwargs: dict[str, Any],
    whole_call: tuple[Any, Sequence[Any], dict[str, Any]],
) -> Any:  # fmt: skip
    """`a += b`, or a call with `out=`. NumPy computes all of the result before it writes any."""
    adopt(tracer, target)
    written = ask(tracer, *whole_call)
    result = trace(tracer, function, args, kwargs)
    if type(result) is not TracedArray:
        raise refusal(f"out= of {function.__name__} is not traced")
    if result.tensor.dtype != written.dtype and function.__name__ not in _CASTING_LAST:
        raise refusal(f"{function.__name__} would compute in the dtype of its out=")
    trace(tracer, operator.setitem, (target, ..., result), {})
    return target


_CASTING_LAST = {x.__name__ for x in RULES if type(x) is np.ufunc or x in vars(operator).values()}


def tensor_of(tracer: Tracer, array: TracedArray) -> Any:
    """A new tensor object on the same memory, with a version counter of its own."""
    if tracer.arrays.is_imitation(tracer.tensors.wrapper(array.tensor, tracer.steps)):
        raise refusal("a tensor is made of an array that is reversed or read-only")
    return trace_torch_call(tracer, _same_memory, (array.tensor,), {})


def array_of(tracer: Tracer, tensor: Any, force: bool) -> TracedArray:
    require_usual_modes(tracer)
    wrapper = tracer.tensors.wrapper(tensor, tracer.steps)
    if wrapper.dtype not in probing.NUMPY_TYPES:
        raise refusal(f"an array of {wrapper.dtype} is not traced")
    if not force and (wrapper.requires_grad or wrapper.device.type != "cpu"):
        raise refusal("an array is made of a tensor that needs a gradient or is on a GPU")
    return TracedArray(trace_torch_call(tracer, _same_memory, (tensor,), {}), np.ndarray)


def _same_memory(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data.cpu()
