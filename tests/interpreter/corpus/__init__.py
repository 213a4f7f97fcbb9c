"""Small programs that between them use the whole language. Each takes a positive integer."""

import collections
import importlib
import pkgutil
import types

PROGRAMS = {}


def program(function):
    """Registers a program that the compiler captures as one trace."""
    function.is_one_trace = True
    PROGRAMS[function.__name__] = function
    return function


def program_with_breaks(function):
    program(function).is_one_trace = False
    return function


def attempt(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def snapshot(value, seen=None):
    """A text that shows a value's types, its order, and which of its parts are shared."""
    seen = {} if seen is None else seen
    kind = type(value)
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        parts = [value.__qualname__]
    elif kind in (set, frozenset):
        parts = sorted(map(repr, value))
    elif isinstance(value, tuple):
        parts = [snapshot(item, seen) for item in value]
    elif not isinstance(value, list | dict | collections.deque) and not hasattr(value, "__dict__"):
        return repr(value) if kind in (int, float, str, bool) else f"{kind.__name__} {value!r}"
    elif id(value) in seen:
        return f"object {seen[id(value)][0]}"
    else:
        seen[id(value)] = len(seen), value
        parts = [snapshot(part, seen) for part in _parts(value)]
    return f"{kind.__name__}({', '.join(parts)})"


def _parts(value):
    if hasattr(type(value), "tolist"):
        return [str(value.dtype), value.tolist()]
    parts = [item for item in getattr(value, "__dict__", {}).items() if item[0][:2] != "__"]
    if isinstance(value, BaseException):
        parts += [value.args, value.__cause__, value.__context__, value.__suppress_context__]
    elif isinstance(value, list | dict | collections.deque):
        parts += value.items() if isinstance(value, dict) else value
    return parts


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
