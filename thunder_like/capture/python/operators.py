"""Operators, and the built-in functions that ask a value's type what to do."""

from __future__ import annotations

import enum
import functools
import math
import operator
import types
from typing import Any

import torch

from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.handlers import DECLINED, handles, handles_each, methods
from thunder_like.capture.polyfills import iterators, protocols
from thunder_like.capture.pure import call_pure, computed, plain
from thunder_like.capture.python.attributes import call_special
from thunder_like.capture.python.containers import ready_items
from thunder_like.capture.recording import branches
from thunder_like.capture.recording.torch_calls import call_torch, is_operand
from thunder_like.capture.stops import NotPlain, natively
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import (
    DESCRIPTOR_TYPES,
    TracedArray,
    Varying,
    has_plain_class,
    is_constant,
    is_instance,
    is_singleton,
    is_tensor,
    numpy_types,
    type_of,
)
from thunder_like.interpreter import NULL, Frame, Generator, semantics
from thunder_like.ir import FloatProxy, IntegerProxy, NumberProxy, Unsupported, numbers

_ARITHMETIC = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "matmul": "@", "and": "&", "or": "|", "xor": "^", "lshift": "<<", "rshift": ">>",
}  # fmt: skip
_COMPARISONS = {
    "eq": ("==", "eq"), "ne": ("!=", "ne"), "lt": ("<", "gt"),
    "le": ("<=", "ge"), "gt": (">", "lt"), "ge": (">=", "le"),
}  # fmt: skip
_UNARY = {
    operator.neg: "__neg__", operator.pos: "__pos__", operator.invert: "__invert__",
    abs: "__abs__", operator.abs: "__abs__", operator.index: "__index__", int: "__int__",
    float: "__float__", complex: "__complex__", round: "__round__", math.floor: "__floor__",
    math.ceil: "__ceil__", math.trunc: "__trunc__",
}  # fmt: skip
_SYMBOLIC = {function: name for name, function in numbers.FUNCTIONS.items()}
_EXCEPTIONS = (BaseException, AttributeError, ImportError, KeyError, NameError, OSError)
_NUMBER_TYPES = (int, float, bool, IntegerProxy, FloatProxy)


def _operators(*names: str) -> list[Any]:
    return [getattr(operator, f"__{name}__") for name in names]


def _on_numbers(tracer: Tracer, function: Any, *operands: Any) -> Any:
    """Keeps proxies symbolic where that is possible."""
    if any(isinstance(operand, NumberProxy) for operand in operands):
        name = _SYMBOLIC.get(function, "")
        try:
            if name.isalpha() or name.startswith("math.") or name in ("&", "|", "^", "<<", ">>"):
                return numbers.apply(name, *operands) if name != "neg" else -operands[0]
            return function(*operands)
        except (ArithmeticError, ValueError, TypeError):
            operands = plain(tracer, operands)  # the error holds only for these very values
    return natively(function, *operands)


def _is_array_like(value: Any) -> bool:
    return is_instance(value, numpy_types("ndarray", "generic"))


@handles_each(*_operators(*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC)))
def _arithmetic(tracer: Tracer, function: Any, left: Any, right: Any) -> Any:
    name = function.__name__.rstrip("_")
    in_place, name = name not in _ARITHMETIC, name if name in _ARITHMETIC else name[1:]
    if type(left) in _NUMBER_TYPES and type(right) in _NUMBER_TYPES:
        return _on_numbers(tracer, _operators(name)[0], left, right)
    if _is_tensor_operation(left, right):
        return call_torch(tracer, function, (left, right), {})
    if is_instance(left, str) and type_of(left) is str and name in ("add", "mod"):
        return call_pure(tracer, getattr(str, f"__{name}__"), (left, right), {})
    is_numpy = _is_array_like(left) or _is_array_like(right)
    if (is_constant(left) and is_constant(right)) or (is_numpy and not is_instance(left, list)):
        return call_pure(tracer, function, (left, right), {})
    if name == "or" and (is_instance(left, type) or is_instance(right, type)):
        return natively(function, left, right)
    attempts = _attempts(tracer, left, f"__{name}__", right, f"__r{name}__")
    if in_place and tracer.classes.lookup(type_of(left), f"__i{name}__") is not NULL:
        attempts.insert(0, (left, f"__i{name}__", right))
    if is_instance(left, list | tuple) and not is_instance(right, (list, tuple, int)):
        attempts.sort(key=lambda attempt: attempt[0] is left)  # concatenation comes last
    elif name == "mul" and type_of(left) is int and is_instance(right, list | tuple):
        attempts = attempts[-1:]
    return _attempt(tracer, attempts, left, right, _ARITHMETIC[name])


@handles_each(*_operators(*_COMPARISONS))
def _compare(tracer: Tracer, function: Any, left: Any, right: Any) -> Any:
    if type(left) in _NUMBER_TYPES and type(right) in _NUMBER_TYPES:
        return branches.compare(tracer, function, left, right)
    if _is_tensor_operation(left, right):
        return call_torch(tracer, function, (left, right), {})
    is_numpy = _is_array_like(left) or _is_array_like(right)
    is_varying = is_numpy or Varying in (type(left), type(right))
    if is_varying and (answer := computed(tracer, function, (left, right), {})) is not NULL:
        return answer
    try:
        return natively(function, *plain(tracer, (left, right), comparing=not is_numpy))
    except NotPlain:
        symbol, reflection = _COMPARISONS[function.__name__]
    attempts = _attempts(tracer, left, f"__{function.__name__}__", right, f"__{reflection}__")
    return _attempt(tracer, attempts, left, right, symbol)


def _is_tensor_operation(left: Any, right: Any) -> bool:
    """A subclass may have operators of its own."""
    if has_plain_class(left):
        return has_plain_class(right) or (is_operand(right) and not is_tensor(right))
    return has_plain_class(right) and is_operand(left) and not is_tensor(left)


def _attempts(tracer: Tracer, left: Any, name: str, right: Any, reflection: str) -> list[Any]:
    first, second, lookup = type_of(left), type_of(right), tracer.classes.lookup
    is_comparison = name.strip("_") in _COMPARISONS
    attempts = [(left, name, right)]
    if first is not second or is_comparison:
        overrides = is_comparison or lookup(second, reflection) is not lookup(first, reflection)
        has_priority = first is not second and first in second.__mro__ and overrides
        attempts.insert(0 if has_priority else 1, (right, reflection, left))
    return [
        (operand, method, other)
        for operand, method, other in attempts
        if (found := lookup(type_of(operand), method)) is not NULL
        # The methods of numbers and strings decline all that has come this far.
        and not (getattr(found, "__objclass__", None) in (int, float, str, types.NoneType)
                 and not is_instance(other, (int, float, str)))
    ]  # fmt: skip


def _attempt(tracer: Tracer, attempts: list[Any], left: Any, right: Any, symbol: str) -> Any:
    while attempts:
        operand, name, other = attempts[0]
        if type(tracer.classes.lookup(type_of(operand), name)) is not types.WrapperDescriptorType:
            break
        if name == "__ne__":
            break
        result = call_special(tracer, operand, name, other)
        if result is not NotImplemented:
            return result
        del attempts[0]
    return tracer.call(protocols.first_implemented, (attempts, left, right, symbol), {})


@handles(object.__eq__)
def _objects_equal(tracer: Tracer, left: Any, right: Any) -> Any:
    return _is(tracer, left, right) or NotImplemented


@handles(object.__ne__)
def _objects_unequal(tracer: Tracer, left: Any, right: Any) -> Any:
    return tracer.call(protocols.not_equal, (left, right), {})


@handles(*methods(object, "__lt__ __le__ __gt__ __ge__"))
def _unordered(tracer: Tracer, left: Any, right: Any) -> Any:
    return NotImplemented


@handles(operator.is_)
def _is(tracer: Tracer, left: Any, right: Any) -> bool:
    if left is right or type_of(left) is not type_of(right):
        return left is right
    if TracedArray in (type(left), type(right)) and is_instance(left, numpy_types("ndarray")):
        return False
    if type(left) is not type_of(left) and not is_tensor(left):
        left = plain(tracer, left)
    if type(right) is not type_of(right) and not is_tensor(right):
        right = plain(tracer, right)
    first, second = tracer.outside.find(left), tracer.outside.find(right)
    if first and second and not (first.is_pinned and second.is_pinned):
        message = f"{first.path} and {second.path} are now the same object"
        tracer.guards.forbid(f"{first.name} is {second.name}", message)
    return left is right


@handles(operator.is_not)
def _is_not(tracer: Tracer, left: Any, right: Any) -> bool:
    return not _is(tracer, left, right)


@handles(operator.truth, bool)
def _truth(tracer: Tracer, value: Any = False) -> Any:
    if type(value) in _NUMBER_TYPES or value is None:
        return value is not None and branches.compare(tracer, operator.ne, value, 0)
    if type_of(value) is torch.Tensor and (truth := branches.truth_of(tracer, value)) is not None:
        return truth
    if type(value) is Varying:
        return call_pure(tracer, bool, (value,), {})
    method = tracer.classes.lookup(type_of(value), "__bool__")
    if type(method) is types.FunctionType and not is_tensor(value):
        return tracer.call(protocols.then, (protocols.require_bool, method, value), {})
    if method is not NULL:
        return call_special(tracer, value, "__bool__")
    method = tracer.classes.lookup(type_of(value), "__len__")
    if type(method) is types.WrapperDescriptorType:
        return bool(call_special(tracer, value, "__len__"))
    return method is NULL or tracer.call(protocols.then, (bool, len, value), {})


@handles(operator.not_)
def _not(tracer: Tracer, value: Any) -> Any:
    return tracer.call(protocols.then, (functools.partial(operator.is_, False), bool, value), {})


@handles_each(*_UNARY)
def _unary(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and type(args[0]) in _NUMBER_TYPES:
        if function is operator.index and type(args[0]) is IntegerProxy:
            return args[0]
        return _on_numbers(tracer, function, *args)
    if not args or is_instance(args[0], (int, float, str, bytes)) or _is_array_like(args[0]):
        return call_pure(tracer, function, args, kwargs)
    if has_plain_class(args[0]):
        return call_torch(tracer, function, args, kwargs)
    if tracer.classes.lookup(type_of(args[0]), _UNARY[function]) is NULL:
        return call_pure(tracer, function, args, kwargs)
    return call_special(tracer, args[0], _UNARY[function], *args[1:], **kwargs)


@handles_each(*(f for f, name in _SYMBOLIC.items() if name.startswith("math.") and f not in _UNARY))
def _mathematics(tracer: Tracer, function: Any, *args: Any) -> Any:
    if all(type(argument) in _NUMBER_TYPES for argument in args):
        return _on_numbers(tracer, function, *args)
    return DECLINED


@handles(pow)
def _power(tracer: Tracer, base: Any, exp: Any, mod: Any = None) -> Any:
    if mod is None:
        return _arithmetic(tracer, operator.pow, base, exp)
    return call_pure(tracer, pow, (base, exp, mod), {})


@handles(divmod)
def _divmod(tracer: Tracer, left: Any, right: Any) -> Any:
    if type(left) in _NUMBER_TYPES and type(right) in _NUMBER_TYPES:
        return tuple(_on_numbers(tracer, f, left, right) for f in (operator.floordiv, operator.mod))
    return call_pure(tracer, divmod, (left, right), {})


@handles_each(min, max, torch.sym_min, torch.sym_max)
def _extreme(tracer: Tracer, function: Any, *args: Any, **options: Any) -> Any:
    smallest = function in (min, torch.sym_min)
    if len(args) > 1 and not options and all(type(x) in _NUMBER_TYPES for x in args):
        if all(type_of(x) is int for x in args):
            return functools.reduce(numbers.minimum if smallest else numbers.maximum, args)
        return functools.reduce(
            functools.partial(numbers.apply, "min" if smallest else "max"), args
        )
    iterable = (ready_items(tracer, args[0]) or args[0]) if len(args) == 1 else args
    return tracer.call(
        iterators.extreme, (operator.lt if smallest else operator.gt, iterable), options
    )


@handles_each(str, repr, ascii, format)
def _as_text(tracer: Tracer, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and type_of(args[0]) is str and function in (str, format):
        return args[0]
    try:
        # An enumeration's members are plain, but may have methods of the program's.
        if function is ascii or not (args and is_instance(args[0], enum.Enum)):
            return call_pure(tracer, function, args, kwargs)
    except NotPlain:
        if function is ascii or kwargs or is_tensor(args[0]):
            raise
    if function is format:
        return call_special(tracer, args[0], "__format__", *(args[1:] or ("",)))
    return call_special(tracer, args[0], f"__{function.__name__}__")


@handles(object.__format__)
def _format_object(tracer: Tracer, value: Any, specification: Any) -> Any:
    return _as_text(tracer, str, value) if specification == "" else DECLINED


@handles(object.__str__)
def _object_as_string(tracer: Tracer, value: Any) -> Any:
    return call_special(tracer, value, "__repr__")


@handles_each(*methods(_EXCEPTIONS, "__str__ __repr__"))
def _exception_as_text(tracer: Tracer, method: Any, error: Any) -> Any:
    is_simple = tracer.outside.find(error) is None and is_constant(error.args)
    if is_simple:
        return method(error)
    is_message = method is BaseException.__str__ and tracer.outside.find(error) is None
    return _as_text(tracer, str, *error.args) if is_message and len(error.args) == 1 else DECLINED


@handles(semantics.build_string)
def _build_string(tracer: Tracer, *parts: Any) -> Any:
    return call_pure(tracer, str.join, ("", parts), {})


@handles(hash)
def _hash(tracer: Tracer, value: Any) -> Any:
    if type(tracer.classes.lookup(type_of(value), "__hash__")) is types.FunctionType:
        return call_special(tracer, value, "__hash__")
    return call_pure(tracer, hash, (value,), {})


@handles(id, torch.Tensor.__hash__)
def _identity(tracer: Tracer, value: Any) -> Any:
    known = tracer.outside.find(value)
    if known is None:
        raise Unsupported("id() of an object that the traced code has made")
    return tracer.outside.load(id(value), Source(f"id({known.name})", f"id({known.path})"))


@handles(len)
def _length(tracer: Tracer, value: Any) -> Any:
    method = tracer.classes.lookup(type_of(value), "__len__")
    if type(method) is types.FunctionType and not is_tensor(value):
        return tracer.call(protocols.then, (operator.index, method, value), {})
    return call_special(tracer, value, "__len__")


@handles(operator.getitem)
def _get_item(tracer: Tracer, container: Any, key: Any) -> Any:
    is_generic = is_instance(container, type) and not hasattr(type(container), "__getitem__")
    if is_generic or (is_singleton(container) and type(container).__module__ == "typing"):
        return call_pure(tracer, operator.getitem, (container, key), {})
    return call_special(tracer, container, "__getitem__", key)


@handles_each(operator.setitem, operator.delitem)
def _change_item(tracer: Tracer, function: Any, container: Any, *args: Any) -> Any:
    return call_special(tracer, container, f"__{function.__name__}__", *args)


@handles(operator.contains)
def _contains(tracer: Tracer, container: Any, item: Any) -> Any:
    method = tracer.classes.lookup(type_of(container), "__contains__")
    if method is NULL:
        return tracer.call(iterators.contains, (container, item), {})
    if type(method) in DESCRIPTOR_TYPES and method.__name__ == "__contains__":
        return tracer.call(method, (container, item), {})
    return tracer.call(protocols.contains, (container, item), {})


@handles(iterators.sorting_order)
def _sorting_order(tracer: Tracer, *args: Any) -> Any:
    return natively(iterators.sorting_order, *plain(tracer, args, comparing=True))


@handles(semantics.reraised)
def _reraised(tracer: Tracer, error: Any) -> Any:
    if error is None:
        raise Unsupported("`raise` is used outside an `except` block")
    return error


@handles(iter)
def _iterate(tracer: Tracer, iterable: Any, *sentinel: Any) -> Frame | Any:
    lookup, kind = tracer.classes.lookup, type_of(iterable)
    if sentinel:
        return tracer.call(iterators.iterate_calls, (iterable, *sentinel), {})
    if kind is Generator:
        return iterable
    is_fresh_array = type(iterable) in numpy_types("ndarray") and not tracer.outside.find(iterable)
    is_indexed = lookup(kind, "__iter__") is NULL and lookup(kind, "__getitem__") is not NULL
    if is_fresh_array and iterable.ndim:  # the loop may write to the array
        return tracer.call(iterators.iterate_sequence, (iterable, kind), {})
    if is_indexed:
        return tracer.call(iterators.iterate_by_index, (iterable,), {})
    return call_special(tracer, iterable, "__iter__")


@handles(next)
def _next(tracer: Tracer, iterator: Any, *default: Any) -> Any:
    if default:
        return tracer.call(iterators.next_or, (iterator, *default), {})
    if type(iterator) is Generator:
        return tracer.resumed(tracer.generator(iterator), None)
    return call_special(tracer, iterator, "__next__")


@handles(reversed)
def _reversed(tracer: Tracer, sequence: Any) -> Any:
    if tracer.classes.lookup(type_of(sequence), "__reversed__") is not NULL:
        return call_special(tracer, sequence, "__reversed__")
    if tracer.classes.lookup(type_of(sequence), "__getitem__") is NULL:
        return DECLINED
    backwards = functools.partial(iterators.iterate_backwards, sequence)
    return tracer.call(protocols.then, (backwards, len, sequence), {})
