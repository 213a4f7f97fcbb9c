"""Shows fused regions by name in `torch.profiler`, at no cost while it is off."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from thunder_like import torch_internals
from thunder_like.ir import Trace

_functions: weakref.WeakKeyDictionary[Trace, Callable[..., Any]] = weakref.WeakKeyDictionary()


def with_named_regions(trace: Trace) -> Callable[..., Any]:
    if trace not in _functions:
        lines = []
        for line in trace.lines:
            symbol = line.symbol
            if line.executor != "torch":
                function = functools.partial(_in_range, symbol.name, symbol.function)
                symbol = replace(symbol, function=function)
            lines.append(replace(line, symbol=symbol))
        _functions[trace] = trace.derive(trace.stage, lines).function
    return _functions[trace]


def _in_range(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch_internals.ProfilerRange(name):
        return function(*args, **kwargs)
