"""`copy.deepcopy`, for plain data that models copy as they run, such as their configurations."""

from __future__ import annotations

import copy
import types
from collections import OrderedDict
from typing import Any

from thunder_like.capture.handlers import handles
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    SymbolicSize,
    is_constant,
    is_singleton,
    is_symbolic,
    type_of,
)
from thunder_like.interpreter import NULL
from thunder_like.ir import Unsupported

_CUSTOMIZATIONS = (
    "__deepcopy__", "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__slots__",
    "__getnewargs__", "__getnewargs_ex__", "__new__", "__del__",
)  # fmt: skip


@handles(copy.deepcopy)
def _deep_copy(tracer: Tracer, value: Any, memo: Any = None) -> Any:
    if memo is not None:
        raise Unsupported("deepcopy is given a memo")
    return _copy(tracer, value, {})


def _copy(tracer: Tracer, value: Any, copies: dict[int, Any]) -> Any:
    kind = type(value)
    is_immutable = kind in (SymbolicSize, types.FunctionType) or is_symbolic(value)
    if is_immutable or is_constant(value) or (is_singleton(value) and kind is not types.ModuleType):
        return value
    if id(value) in copies:
        return copies[id(value)]
    if known := tracer.outside.find(value):
        known.is_compared = True
    if kind in (tuple, set):
        items = [_copy(tracer, item, copies) for item in tracer.sequences.items(value)]
        return copies.setdefault(id(value), kind(items))
    twin: Any
    if kind is list:
        twin = copies[id(value)] = []
        twin += [_copy(tracer, item, copies) for item in tracer.sequences.items(value)]
        return twin
    if kind in (dict, OrderedDict):
        twin = contents = copies[id(value)] = kind()
    elif all(tracer.classes.lookup(kind, x) is vars(object).get(x, NULL) for x in _CUSTOMIZATIONS):
        twin = copies[id(value)] = object.__new__(kind)
        value, contents = tracer.outside.dict_of(value), tracer.outside.dict_of(twin)
    else:
        raise Unsupported(f"deepcopy of a {type_of(value).__name__} runs natively")
    for key, item in tracer.mappings.items(value):
        contents[_copy(tracer, key, copies)] = _copy(tracer, item, copies)
    return twin
