"""Where NumPy's functions, methods, operators and attributes enter the tracer."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from thunder_like.capture.guards.outside import UNTRACKED
from thunder_like.capture.handlers import DECLINED, FIELD_READERS, methods, precedes, substitute
from thunder_like.capture.numpy import calls
from thunder_like.capture.numpy.data import data_of
from thunder_like.capture.numpy.probing import NUMPY_TYPES
from thunder_like.capture.numpy.rules import CONSTRUCTORS, RULES
from thunder_like.capture.polyfills import iterators
from thunder_like.capture.recording.tensor_methods import read_property
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import TracedArray, is_symbolic, is_tensor, type_of
from thunder_like.ir import Unsupported

_ARRAYS = frozenset([TracedArray, np.ndarray])
_IN_PLACE = {
    getattr(operator, f"__i{name}__"): getattr(operator, f"__{name}__")
    for name in "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
}
_ITEM_OPERATORS = (operator.getitem, operator.setitem)
_OPERATORS = [x for x in RULES if getattr(x, "__module__", None) in ("_operator", "builtins")]


def _leaves(tracer: Tracer, values: Iterable[Any]) -> Iterable[Any]:
    for value in values:
        if type(value) in calls.SEQUENCES:
            yield from _leaves(tracer, tracer.sequences.items(value))
        else:
            yield value


def _keep_symbolic(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """An array from numbers that change is traced too, in a segment that has data to join it."""
    if tracer.arrays.has_data:
        tracer.outside.touch(UNTRACKED)
        with contextlib.suppress(Unsupported):
            return calls.trace(tracer, function, args, kwargs)
    return DECLINED


@precedes(*(x for x in RULES if x not in _OPERATORS))
def _call(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = list(_leaves(tracer, (*args, *kwargs.values())))
    if not any(data_of(tracer, x) for x in operands):
        is_made = function in CONSTRUCTORS and any(map(is_symbolic, operands))
        return _keep_symbolic(tracer, function, args, kwargs) if is_made else DECLINED
    if type(function) is np.ufunc and len(args) == function.nin + 1 and "out" not in kwargs:
        args, kwargs = args[:-1], {**kwargs, "out": args[-1]}
    options = dict(kwargs)
    if (target := options.pop("out", None)) is None:
        return calls.trace(tracer, function, args, options)
    if type(target) not in _ARRAYS:
        return DECLINED
    return calls.trace_into(tracer, target, function, args, options, (function, args, kwargs))


@precedes(*_OPERATORS, *_IN_PLACE)
def _operate(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if function in _ITEM_OPERATORS and args and type(args[0]) not in _ARRAYS:
        return _index_tensor(tracer, function, *args) if is_tensor(args[0]) else DECLINED
    if _ARRAYS.isdisjoint(map(type, args)) or kwargs:
        return DECLINED
    if any(map(is_tensor, args)):
        return _scale_tensor(tracer, function, *args) if len(args) == 2 else DECLINED
    if type(args[0]) is list and function in _IN_PLACE:  # which may extend it
        return DECLINED
    if not any(data_of(tracer, x) for x in _leaves(tracer, args)):
        is_made = function not in (*_IN_PLACE, *_ITEM_OPERATORS) and any(map(is_symbolic, args))
        return _keep_symbolic(tracer, function, args, {}) if is_made else DECLINED
    if function in _IN_PLACE and type_of(args[0]) is np.ndarray:
        whole_call: Any = function, args, {}
        return calls.trace_into(tracer, args[0], _IN_PLACE[function], args, {}, whole_call)
    return calls.trace(tracer, _IN_PLACE.get(function, function), args, {})


def _read_attribute(tracer: Tracer, value: Any, name: str) -> Any:
    if name not in _ATTRIBUTES or not (data := data_of(tracer, value)):
        return DECLINED
    if name in _VIEWS:
        return calls.trace(tracer, _VIEWS[name], (value,), {})
    wrapper = tracer.tensors.wrapper(data.tensor, tracer.steps)
    shape = tuple(read_property(tracer, data.tensor, "shape"))
    return _FACTS[name](shape, np.dtype(NUMPY_TYPES[wrapper.dtype]))


_VIEWS = {"T": np.transpose, "mT": np.matrix_transpose, "real": np.real}
_FACTS: dict[str, Any] = {
    "shape": lambda shape, dtype: shape,
    "ndim": lambda shape, dtype: len(shape),
    "size": lambda shape, dtype: math.prod(shape),
    "dtype": lambda shape, dtype: dtype,
    "itemsize": lambda shape, dtype: dtype.itemsize,
    "nbytes": lambda shape, dtype: math.prod(shape) * dtype.itemsize,
}
_ATTRIBUTES = {*_VIEWS, *_FACTS}
FIELD_READERS.update(dict.fromkeys(_ARRAYS, _read_attribute))


@precedes(np.shape, np.ndim, np.size)
def _ask_about_shape(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_simple = len(args) == 1 and not kwargs
    return _read_attribute(tracer, args[0], function.__name__) if is_simple else DECLINED


@precedes(np.ndarray.__len__, np.ndarray.__iter__)
def _along_rows(tracer: Tracer, method: Any, array: Any) -> Any:
    shape = _read_attribute(tracer, array, "shape")
    if shape is DECLINED or not shape:
        return DECLINED
    if method is np.ndarray.__len__:
        return shape[0]
    return tracer.call(iterators.iterate_sequence, (array, np.ndarray), {})


_TO_PYTHON = {
    **{kind: kind for kind in (bool, int, float)},
    operator.truth: bool,
    **dict.fromkeys(methods((np.ndarray, np.generic), "item"), torch.Tensor.item),
    **dict.fromkeys(methods((np.ndarray, np.generic), "tolist"), torch.Tensor.tolist),
}


@precedes(*_TO_PYTHON)
def _to_python(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or kwargs or type(args[0]) is not TracedArray:
        return DECLINED
    tracer.outside.touch(UNTRACKED)
    calls.ask(tracer, function, args, {})  # for its errors
    return tracer.call(_TO_PYTHON[function], (args[0].tensor,), {})


@precedes(np.result_type, np.isscalar, np.iscomplexobj, np.isrealobj)
def _ask_about_types(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    has_data = any(data_of(tracer, x) for x in args)
    return calls.ask(tracer, function, args, kwargs).result if has_data else DECLINED


substitute(np.empty, np.zeros)
substitute(np.empty_like, np.zeros_like)


@precedes(np.errstate)
def _make_error_state(tracer: Tracer, kind: Any, /, *args: Any, **settings: Any) -> Any:
    """Compiled code never warns, so such a block changes nothing unless a break falls inside it."""
    is_quiet = all(type(x) is str and x in ("ignore", "warn") for x in settings.values())
    if args or not (is_quiet and settings.keys() <= {"all", *np.geterr()}):
        return DECLINED
    calls.require_usual_modes(tracer)
    tracer.outside.touch(UNTRACKED)
    state = np.errstate(**settings)
    tracer.unbuildable[id(state)] = "it is inside np.errstate"
    return state


@precedes(np.errstate.__enter__, np.errstate.__exit__)
def _pass_error_state(tracer: Tracer, method: Any, state: Any, *error: Any) -> Any:
    return None if id(state) in tracer.unbuildable else DECLINED


# Between arrays and tensors


def _is_plain_tensor(value: Any) -> bool:
    return type_of(value) in (torch.Tensor, torch.nn.Parameter)


@precedes(torch.Tensor.numpy)
def _to_array(tracer: Tracer, method: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    force = kwargs.pop("force", False)
    if args or kwargs or type(force) is not bool or not _is_plain_tensor(tensor):
        return DECLINED
    tracer.outside.touch(UNTRACKED)
    return calls.array_of(tracer, tensor, force)


@precedes(np.asarray, np.array, np.ascontiguousarray)
def _convert_tensor(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (args and _is_plain_tensor(args[0])):
        return DECLINED
    return _call(tracer, function, calls.array_of(tracer, args[0], False), *args[1:], **kwargs)


@precedes(torch.from_numpy, torch.as_tensor, torch.asarray, torch.tensor)
def _to_tensor(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 1 or not (data := data_of(tracer, args[0])):
        return DECLINED
    if function is torch.from_numpy:
        return DECLINED if kwargs or data.kind is not np.ndarray else calls.tensor_of(tracer, data)
    if not kwargs.keys() <= {"dtype", "device"}:
        return DECLINED
    tensor = calls.tensor_of(tracer, data)
    if function is torch.tensor or data.kind is not np.ndarray:
        tensor = tracer.call(torch.clone, (tensor,), {})
    return tracer.call(torch.as_tensor, (tensor,), kwargs)


@precedes(torch.Tensor, torch.FloatTensor)
def _to_floats(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    data = data_of(tracer, args[0]) if len(args) == 1 and not kwargs else None
    if data is None or data.kind is not np.ndarray or not data.tensor.ndim:
        return DECLINED
    dtype = torch.get_default_dtype() if kind is torch.Tensor else torch.float32
    return tracer.call(torch.Tensor.to, (calls.tensor_of(tracer, data), dtype), {})


def _index_tensor(tracer: Tracer, function: Any, tensor: Any, key: Any = None, *value: Any) -> Any:
    if _ARRAYS.isdisjoint(map(type, key if type(key) is tuple else (key,))):
        return DECLINED
    parts = tracer.sequences.items(key) if type(key) is tuple else [key]
    data = [data_of(tracer, part) for part in parts]
    if not any(data) or any(x.kind is not np.ndarray for x in data if x):
        return DECLINED
    key = tuple([calls.tensor_of(tracer, x) if x else y for x, y in zip(data, parts, strict=True)])
    return tracer.call(function, (tensor, key, *value), {})


def _scale_tensor(tracer: Tracer, function: Any, left: Any, right: Any) -> Any:
    """Beside floats that have dimensions, torch treats a scalar and a tensor of one alike."""
    tensor, scalar = (left, right) if is_tensor(left) else (right, left)
    is_arithmetic = function.__name__.lstrip("i") in ("add", "sub", "mul", "truediv")
    if not (is_arithmetic and _is_plain_tensor(tensor) and issubclass(type_of(scalar), np.number)):
        return DECLINED
    wrapper = tracer.tensors.wrapper(tensor, tracer.steps)
    if not wrapper.ndim or wrapper.dtype not in (torch.float32, torch.float64):
        return DECLINED
    tracer.outside.touch(UNTRACKED)
    if tensor is left:
        return tracer.call(function, (tensor, scalar.tensor), {})
    return tracer.call(_IN_PLACE.get(function, function), (scalar.tensor, tensor), {})
