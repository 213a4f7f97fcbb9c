"""What CPython's more complex instructions do, as plain functions.

An interpreter may call them, step through them or replace them, like any other function.
"""

import builtins
import sys
import types
from collections.abc import Callable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from thunder_like.interpreter.instructions import NULL, UNBOUND

SEQUENCE_FLAG, MAPPING_FLAG, _MATCHES_SELF_FLAG = 1 << 5, 1 << 6, 1 << 22
_LazyImport: Any = getattr(types, "LazyImportType", None)  # since 3.15


def build_tuple(*items: Any) -> tuple[Any, ...]:
    return items


def build_list(*items: Any) -> list[Any]:
    return list(items)


def build_set(*items: Any) -> set[Any]:
    return set(items)


def build_dict(*items: Any) -> dict[Any, Any]:
    return {items[index]: items[index + 1] for index in range(0, len(items), 2)}


def build_dict_from_keys(*items: Any) -> dict[Any, Any]:
    return {key: items[index] for index, key in enumerate(items[-1])}


def build_string(*parts: str) -> str:
    return "".join(parts)


def update_dict(target: dict[Any, Any], source: Any) -> None:
    if not hasattr(source, "keys"):
        raise TypeError(f"'{type(source).__name__}' object is not a mapping")
    target.update(source)


def merge_keywords(target: dict[Any, Any], source: Any) -> None:
    added: dict[Any, Any] = {}
    update_dict(added, source)
    for key in added:
        if key in target:
            raise TypeError(f"got multiple values for keyword argument '{key}'")
    target.update(added)


def call_unpacked(first: Any, second: Any, args: Any, kwargs: Any = NULL) -> Any:
    function = second if first is NULL else first
    return function(*args) if kwargs is NULL else function(*args, **kwargs)


def unpack(iterable: Any, count: int) -> list[Any]:
    items: list[Any] = []
    for item in iterable:
        if len(items) == count:
            raise ValueError(f"too many values to unpack (expected {count})")
        items.append(item)
    if len(items) < count:
        raise ValueError(f"not enough values to unpack (expected {count}, got {len(items)})")
    return items


def unpack_with_star(iterable: Any, before: int, after: int) -> list[Any]:
    items = list(iterable)
    end = len(items) - after
    if end < before:
        wanted = f"expected at least {before + after}, got {len(items)}"
        raise ValueError(f"not enough values to unpack ({wanted})")
    return [*items[:before], items[before:end], *items[end:]]


def make_cell(value: Any) -> CellType:
    return CellType() if value is UNBOUND else CellType(value)


def read_cell(cell: CellType, name: str, is_free: bool) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    raise unbound(name, is_free)


def write_cell(cell: CellType, value: Any) -> None:
    if value is NULL:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def unbound(name: str, is_free: bool = False) -> NameError:
    problem = f"variable '{name}' where it is not associated with a value"
    if is_free:
        return NameError(f"cannot access free {problem} in enclosing scope")
    return UnboundLocalError(f"cannot access local {problem}")


def builtins_of(namespace: dict[str, Any]) -> dict[str, Any]:
    found = namespace.get("__builtins__", builtins)
    return vars(found) if isinstance(found, ModuleType) else found


def end_laziness(namespace: dict[str, Any], name: str) -> None:
    """`lazy import` leaves a placeholder in a module, which the first read of the name replaces."""
    if _LazyImport and type(dict.get(namespace, name)) is _LazyImport:
        namespace[name] = namespace[name].resolve()


def read_global(namespace: dict[str, Any], name: str) -> Any:
    end_laziness(namespace, name)
    for scope in (namespace, builtins_of(namespace)):
        if name in scope:
            return scope[name]
    raise undefined(name)


def delete_global(namespace: dict[str, Any], name: str) -> None:
    if name not in namespace:
        raise undefined(name)
    del namespace[name]


def undefined(name: str) -> NameError:
    return NameError(f"name '{name}' is not defined", name=name)


def make_function(namespace: dict[str, Any], code: CodeType, **parts: Any) -> FunctionType:
    """`parts` are the closure, and attributes without their underscores."""
    function = FunctionType(code, namespace, closure=parts.pop("closure", None))
    for name, value in parts.items():
        if name == "annotations":
            value = dict(zip(value[::2], value[1::2], strict=True))
        setattr(function, f"__{name}__", value)
    return function


def define_function(*values: Any) -> FunctionType:
    """The values are the parts, the code, the globals, and then the names of the parts."""
    *parts, code, namespace, names = values
    return make_function(namespace, code, **dict(zip(names, parts, strict=True)))


def import_module(level: int, names: Any, namespace: dict[str, Any], name: str) -> Any:
    return builtins_of(namespace)["__import__"](name, namespace, None, names, level)


def import_from(module: Any, name: str) -> Any:
    found = getattr(module, name, NULL)
    if found is NULL:  # a circular import has not bound the submodule yet
        found = sys.modules.get(f"{module.__name__}.{name}", NULL)
    if found is NULL:
        raise ImportError(f"cannot import name '{name}' from '{module.__name__}'")
    return found


def class_attribute(kind: type, name: str) -> Any:
    """Search the classes alone, as CPython does for special methods. `NULL` if it is absent."""
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return NULL


def special_method(value: Any, name: str) -> Any:
    found = class_attribute(type(value), name)
    getter = class_attribute(type(found), "__get__")
    return found if getter is NULL else getter(found, value, type(value))


def context_method(manager: Any, name: str) -> Any:
    method = special_method(manager, name)
    if method is NULL:
        kind = type(manager).__name__
        raise TypeError(f"'{kind}' object does not support the context manager protocol")
    return method


def exit_context(method: Callable[..., Any], error: BaseException) -> Any:
    return method(type(error), error, error.__traceback__)


def super_attribute(function: Any, kind: type, instance: Any, name: str) -> Any:
    return getattr(function(kind, instance), name)


def as_exception(error: Any, cause: Any = NULL) -> BaseException:
    if isinstance(error, type) and issubclass(error, BaseException):
        error = error()
    if not isinstance(error, BaseException):
        raise TypeError("exceptions must derive from BaseException")
    if cause is not NULL:
        error.__cause__ = None if cause is None else as_exception(cause)
    return error


def reraised(handled: BaseException | None) -> BaseException:
    return handled or sys.exception() or RuntimeError("No active exception to reraise")


def exception_matches(error: BaseException, kinds: Any) -> bool:
    matches = False
    for kind in kinds if isinstance(kinds, tuple) else (kinds,):
        if not (isinstance(kind, type) and issubclass(kind, BaseException)):
            raise TypeError(
                "catching classes that do not inherit from BaseException is not allowed"
            )
        matches = matches or type.__subclasscheck__(kind, type(error))
    return matches


class Thrown:
    """What a generator is resumed with when an exception is thrown into it."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


def raise_thrown(message: Thrown) -> None:
    raise message.error


def delegate(iterator: Any, message: Any) -> Any:
    """One step of `yield from`."""
    if type(message) is not Thrown:
        return next(iterator) if message is None else iterator.send(message)
    if isinstance(message.error, GeneratorExit):
        if hasattr(iterator, "close"):
            iterator.close()
    elif hasattr(iterator, "throw"):
        return iterator.throw(message.error)
    raise message.error


def has_flag(subject: Any, flag: int) -> bool:
    return type(subject).__flags__ & flag != 0


def match_keys(subject: Any, keys: tuple[Any, ...]) -> tuple[Any, ...] | None:
    values = []
    for key in keys:
        values.append(subject.get(key, NULL))
        if values[-1] is NULL:
            return None
    return tuple(values)


def match_class(subject: Any, kind: Any, names: tuple[str, ...], count: int) -> Any:
    if not isinstance(kind, type):
        raise TypeError("called match pattern must be a class")
    if not isinstance(subject, kind):
        return None
    values = []
    positional = getattr(kind, "__match_args__", None) if count else ()
    if positional is None and count == 1 and kind.__flags__ & _MATCHES_SELF_FLAG:
        values.append(subject)
    elif positional is None or len(positional) < count:
        raise TypeError(f"{kind.__name__}() accepts fewer positional sub-patterns ({count} given)")
    else:
        names = positional[:count] + names
    if len(set(names)) < len(names):
        raise TypeError(f"{kind.__name__}() got multiple sub-patterns for one attribute")
    for name in names:
        values.append(getattr(subject, name, NULL))
        if values[-1] is NULL:
            return None
    return tuple(values)
