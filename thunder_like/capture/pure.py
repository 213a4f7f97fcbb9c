"""Functions whose result depends on nothing but their arguments, and so can be called at once."""

from __future__ import annotations

import bisect
import collections
import enum
import functools
import re
import types
from typing import Any

import torch

from thunder_like.capture.effects import sequences
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.stops import NotPlain, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    DESCRIPTOR_TYPES,
    SymbolicSize,
    Varying,
    View,
    is_constant,
    is_scalar,
    is_singleton,
    is_symbolic,
    numpy_types,
    type_of,
)
from thunder_like.interpreter import NULL
from thunder_like.ir import NumberProxy, Obstacle
from thunder_like.ir.numbers import current, hint, is_found, specialize
from thunder_like.ir.printing import tuple_text

_TYPES = (
    int, float, complex, bool, str, bytes, range, slice, tuple, frozenset, list, dict, set,
    types.NoneType, torch.Size, torch.dtype, torch.device, torch.finfo, torch.iinfo,
    re.Pattern, re.Match,
)  # fmt: skip
_MODULES = {"math", "math.integer", "cmath", "unicodedata", "re", "fnmatch", "keyword", "textwrap"}
_FUNCTIONS = (
    chr, ord, bin, oct, hex, torch.promote_types, torch.can_cast, str.maketrans,
    bisect.bisect_left, bisect.bisect_right,
)  # fmt: skip
_CHANGING = re.compile("append|extend|insert|pop|remove|clear|sort|reverse|add$|discard|update|__i")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_LONGEST_EXPRESSION = 400  # Python cannot parse very deep ones
_NUMPY_IMPURE = re.compile(r"^_|save|load|file|text|txt|buffer|dump|empty|print|seterr|ctypes|show")
_NUMPY_MODULES = ("numpy", "numpy.linalg", "numpy.fft", "numpy._core._multiarray_umath")


def is_pure(function: Any) -> bool:
    """Whether it is pure *on plain values*. Methods that change them have handlers."""
    kind, name = type(function), getattr(function, "__name__", "")
    if kind in DESCRIPTOR_TYPES:
        owner = function.__objclass__
        if owner in (list, dict, set):
            return not _CHANGING.search(name)
        return name not in ("__enter__", "__exit__") and (owner in _TYPES or is_numpy(function))
    if issubclass(kind, type) and (function in _TYPES or issubclass(function, enum.Enum)):
        return True
    module = getattr(function, "__module__", None)
    if kind is types.FunctionType:  # `functools.wraps` copies the module's name
        home = str(function.__globals__.get("__name__"))
        if home.partition(".")[0] != str(module).partition(".")[0]:
            return False
    return module in _MODULES or any(function is pure for pure in _FUNCTIONS) or is_numpy(function)


def is_numpy(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if type(function) in DESCRIPTOR_TYPES:
        is_own = function.__objclass__.__module__ == "numpy"
        return is_own and (name.endswith("__") or not _NUMPY_IMPURE.search(name))
    if issubclass(type(function), numpy_types("ufunc")):
        return True
    if issubclass(type(function), type):
        return issubclass(function, numpy_types("generic", "dtype", "finfo", "iinfo"))
    module = getattr(function, "__module__", None)
    return module in _NUMPY_MODULES and not _NUMPY_IMPURE.search(name)


def plain(tracer: Tracer, value: Any, comparing: bool = False) -> Any:
    """The value as native code may see it, with every stand-in guarded and replaced.

    A comparison needs less: number proxies guard its answer, and identity is comparison enough.
    """
    kind = type(value)
    if is_constant(value):
        return value
    if issubclass(kind, NumberProxy):
        return value if comparing else specialize(value)
    if kind is Varying:
        return tracer.outside.specialize(value)
    if kind in sequences.BASES or kind is SymbolicSize:
        items = [plain(tracer, item, comparing) for item in tracer.sequences.items(value)]
        if kind is collections.deque:
            return kind(items, tracer.sequences.contents(value).maxlen)
        return (tuple if comparing else torch.Size)(items) if kind is SymbolicSize else kind(items)
    if kind is slice:
        return slice(*plain(tracer, (value.start, value.stop, value.step), comparing))
    if kind is dict or kind is collections.OrderedDict:
        return kind(plain(tracer, tracer.mappings.items(value), comparing))
    if kind is View:
        pairs = tracer.mappings.items(value.mapping) if value.part != "keys" else None
        keys = dict.fromkeys(plain(tracer, tracer.mappings.keys(value.mapping), comparing))
        return getattr(
            keys if pairs is None else dict(plain(tracer, pairs, comparing)), value.part
        )()
    if is_singleton(value) and not (kind is types.BuiltinFunctionType and not is_pure(value)):
        return value
    known = tracer.outside.find(value)
    if known is None and issubclass(kind, numpy_types("ndarray", "finfo", "iinfo")):
        return tracer.arrays.use(value)
    lookup = functools.partial(tracer.classes.lookup, type_of(value))
    if comparing and all(lookup(name) is vars(object)[name] for name in _COMPARISONS):
        return tracer.mappings.key(value)
    obstacle = Obstacle.NUMPY if type_of(value).__module__ == "numpy" else Obstacle.OTHER
    raise NotPlain(f"a {type_of(value).__name__} is given to native code", obstacle)


def call_pure(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (result := computed(tracer, function, args, kwargs)) is not NULL:
        return result
    if type(function) in DESCRIPTOR_TYPES:
        args = [_as_base(tracer, argument, function.__objclass__) for argument in args]
    args, kwargs = plain(tracer, tuple(args)), plain(tracer, dict(kwargs))
    result = natively(function, *args, **kwargs)
    if issubclass(type(result), numpy_types("ndarray")) and result.dtype.hasobject:
        raise NotPlain("an array would hold copies of the program's objects")
    if hasattr(type(result), "__next__"):
        return tracer.call(iter, [natively(list, result)], {})
    return result


def _as_base(tracer: Tracer, value: Any, base: Any) -> Any:
    """A built-in type's own methods see only the built-in part of an instance of a subclass."""
    if type_of(value) is base or is_constant(value) or not issubclass(type(value), base):
        return value
    if base in sequences.BASES:
        return base(tracer.sequences.items(value))
    if base in (int, float, str) and (known := tracer.outside.find(value)):
        getter = tracer.guards.constant(base.__getnewargs__)
        source = known.reaching(f"{getter}({known.name})[0]", "")
        return tracer.outside.load(base.__getnewargs__(value)[0], source)
    return value


def computed(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Leave a pure call on symbolic values to the prologue, if it gives a scalar. Else `NULL`.

    So `f"{size}"` and `math.isnan(loss)` do not make constants of their arguments.
    """
    symbols: list[Any] = []
    try:
        texts, hints = spelled(tracer, [*args, *kwargs.values()], symbols)
    except NotPlain:
        return NULL
    if not symbols:
        return NULL
    count = len(args)
    try:
        result = function(*hints[:count], **dict(zip(kwargs, hints[count:], strict=True)))
    except Exception:
        return NULL  # the error holds only for these very values
    texts[count:] = [f"**{{{k!r}: {text}}}" for k, text in zip(kwargs, texts[count:], strict=True)]
    expression = f"{tracer.guards.constant(function)}({', '.join(texts)})"
    is_restless = any(map(tracer.outside.is_restless, symbols))
    makes_text = getattr(function, "__objclass__", None) is str or function in (str, repr, format)
    if makes_text and type(result) is str and len(expression) < _LONGEST_EXPRESSION:
        # A message is often never shown, and then costs nothing.
        return Varying(expression, result, is_restless)
    source = Source(expression, f"{getattr(function, '__name__', 'call')}(...)")
    if is_scalar(result):
        return tracer.outside.vary(result, source, is_restless)
    if result is None or issubclass(type(result), (bool, *numpy_types("bool_"))):
        return tracer.outside.load(result, source)
    return NULL


def spelled(tracer: Tracer, values: Any, symbols: list[Any]) -> tuple[list[str], list[Any]]:
    """An expression and a hint for each value."""
    expressions, hints = [], []
    for value in values:
        value = current(value) if issubclass(type(value), NumberProxy) else value
        kind = type(value)
        if is_constant(value):
            expression = tracer.guards.literal(value)
        elif is_found(value):
            raise NotPlain("the prologue cannot compute with a tensor's values")
        elif is_symbolic(value):
            symbols.append(value)
            expression, value = (
                (value.expression, value.hint) if kind is Varying else (value.text, hint(value))
            )
        elif kind in (tuple, list, SymbolicSize):
            parts, items = spelled(tracer, tracer.sequences.items(value), symbols)
            expression = f"{tracer.guards.constant(type_of(value))}({tuple_text(parts)})"
            value = type_of(value)(items)
        else:
            raise NotPlain(f"a {type_of(value).__name__} is not made of scalars")
        expressions.append(expression)
        hints.append(value)
    return expressions, hints
