"""Python's protocols for calls, attributes, operators and copying."""

import copyreg
from typing import Any

from thunder_like.capture.polyfills.iterators import reduce
from thunder_like.interpreter import NULL
from thunder_like.interpreter.semantics import class_attribute, special_method


def enter(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The outermost frame of every jitted call."""
    return function(*args, **kwargs)


def forward_call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


def special_method_or(value: Any, name: str, default: Any) -> Any:
    found = special_method(value, name)
    return default if found is NULL else found


def construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    instance = kind.__new__(kind, *args, **kwargs)
    if type.__subclasscheck__(kind, type(instance)):
        initializer = class_attribute(type(instance), "__init__")
        if initializer is not object.__init__:
            result = special_method(instance, "__init__")(*args, **kwargs)
            if result is not None:
                raise TypeError(f"__init__() should return None, not '{type(result).__name__}'")
        elif (args or kwargs) and kind.__new__ is object.__new__:
            raise TypeError(f"{kind.__name__}() takes no arguments")
    return instance


def collecting(function: Any, position: int, args: tuple[Any, ...]) -> Any:
    """Call a function with one of its arguments, an iterable, as a list.

    This is right only for a function that does nothing until it has all the items.
    """
    items = []
    for item in args[position]:
        items.append(item)
    return function(*args[:position], items, *args[position + 1 :])


def call_with_copies(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*tuple(args), **dict(kwargs))


def unless_absent(function: Any, args: Any, otherwise: Any, other_args: Any) -> Any:
    try:
        return function(*args)
    except AttributeError:
        pass
    return otherwise(*other_args)


def identity(value: Any) -> Any:
    return value


def has_attribute(value: Any, name: str) -> bool:
    return getattr(value, name, NULL) is not NULL


def then(after: Any, function: Any, *args: Any) -> Any:
    return after(function(*args))


def require_bool(answer: Any) -> bool:
    if type(answer) is not bool:
        raise TypeError(f"__bool__ should return bool, returned {type(answer).__name__}")
    return answer


def discarding(function: Any, *args: Any) -> None:
    function(*args)


def first_implemented(attempts: Any, left: Any, right: Any, symbol: str) -> Any:
    """A binary operator. Each attempt is an operand, a method's name and the other operand."""
    for operand, name, other in attempts:
        result = special_method(operand, name)(other)
        if result is not NotImplemented:
            return result
    if symbol in ("==", "!="):
        return (left is right) == (symbol == "==")
    kinds = f"'{type(left).__name__}' and '{type(right).__name__}'"
    if symbol in ("<", "<=", ">", ">="):
        raise TypeError(f"'{symbol}' not supported between instances of {kinds}")
    raise TypeError(f"unsupported operand type(s) for {symbol}: {kinds}")


def not_equal(left: Any, right: Any) -> Any:
    equal = special_method(left, "__eq__")(right)
    return equal if equal is NotImplemented else not equal


def contains(container: Any, item: Any) -> bool:
    return bool(special_method(container, "__contains__")(item))


def holds_for_any(check: Any, value: Any, kinds: Any) -> bool:
    return any(check(value, kind) for kind in kinds)


def is_or_pretends_to_be(value: Any, kind: type) -> bool:
    """`isinstance`, for an object that has a `__class__` of its own."""
    if issubclass(type(value), kind):
        return True
    pretended = getattr(value, "__class__", None)
    return isinstance(pretended, type) and issubclass(pretended, kind)


def get_attributes(paths: tuple[str, ...], value: Any) -> Any:
    found = tuple([reduce(getattr, path.split("."), value) for path in paths])
    return found[0] if len(found) == 1 else found


def get_items(keys: tuple[Any, ...], value: Any) -> Any:
    return value[keys[0]] if len(keys) == 1 else tuple([value[key] for key in keys])


def reduce_object(value: Any) -> tuple[Any, ...]:
    """`object.__reduce_ex__`, which `copy.copy` calls."""
    args = value.__getnewargs__() if hasattr(type(value), "__getnewargs__") else ()
    items = iter(value) if isinstance(value, list) else None
    pairs = iter(value.items()) if isinstance(value, dict) else None
    return vars(copyreg)["__newobj__"], (type(value), *args), value.__getstate__(), items, pairs


def state_of(value: Any) -> Any:
    return dict(getattr(value, "__dict__", {})) or None


def read_cached(descriptor: Any, instance: Any, owner: Any = None) -> Any:
    """`cached_property`, without the lock that it has in Python 3.11."""
    if instance is None:
        return descriptor
    if descriptor.attrname not in instance.__dict__:
        instance.__dict__[descriptor.attrname] = descriptor.func(instance)
    return instance.__dict__[descriptor.attrname]
