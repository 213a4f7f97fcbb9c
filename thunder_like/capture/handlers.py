"""The table of functions that the tracer carries out itself, instead of stepping through them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from thunder_like.capture.tracer import Tracer

# A handler takes the tracer and the call's arguments. It returns the result, a frame that will
# give the result, or this, to have the call treated as if there were no handler.
DECLINED = object()
Handler = TypeVar("Handler", bound=Callable[..., Any])

# By identity, since not every callable can be hashed. The entry keeps the function alive.
HANDLERS: dict[int, tuple[Any, Callable[..., Any]]] = {}
# By the type of an object, a handler for the attributes that it keeps in C. It takes their name.
FIELD_READERS: dict[type, Callable[[Tracer, Any, str], Any]] = {}
# The identities of the functions whose handlers depend only on the objects that they touch, and on
# the calls that they make. See Note [Touching].
ON_OBJECTS: set[int] = set()
_WAITING: dict[tuple[str, str], Callable[..., Any]] = {}
_MODULES_ON_OBJECTS = {
    f"{__package__}.{name}"
    for name in (
        "handlers", "python.attributes", "python.calls", "python.containers",
        "python.dictionaries", "python.operators", "python.type_checks", "torch.modules",
    )
}  # fmt: skip


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for function in functions:
            _register(function, handler, handler.__module__)
        return handler

    return register


def handles_each(*functions: Any) -> Callable[[Handler], Handler]:
    """Like `handles`, for a handler whose second parameter is the function that was called."""

    def register(handler: Handler) -> Handler:
        for function in functions:
            _register(function, _given(handler, function), handler.__module__)
        return handler

    return register


def handles_once_imported(module: str, name: str) -> Callable[[Handler], Handler]:
    """Like `handles`, for a function whose module takes too long to import for every program."""

    def register(handler: Handler) -> Handler:
        _WAITING[module, name] = handler
        return handler

    return register


def register_imported() -> None:
    for module, name in [*_WAITING]:
        function = getattr(sys.modules.get(module), name, None)
        if getattr(function, "__globals__", {}).get("__name__") == module:  # it is not a patch
            handles(function)(_WAITING.pop((module, name)))


def precedes(*functions: Any) -> Callable[[Handler], Handler]:
    """Like `handles_each`, but if it declines, the handler that the function had is asked.

    It must touch `UNTRACKED` whenever it does not decline. See Note [Touching].
    """

    def register(handler: Handler) -> Handler:
        for function in functions:
            if id(function) in HANDLERS:
                chained = _chained(handler, function, HANDLERS[id(function)][1])
            else:
                chained = _given(handler, function)
                ON_OBJECTS.add(id(function))
            HANDLERS[id(function)] = function, chained
        return handler

    return register


def _chained(first: Callable[..., Any], function: Any, second: Any) -> Callable[..., Any]:
    def handler(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        result = first(tracer, function, *args, **kwargs)
        return second(tracer, *args, **kwargs) if result is DECLINED else result

    return handler


def _register(function: Any, handler: Callable[..., Any], module: str) -> None:
    HANDLERS[id(function)] = function, handler
    (ON_OBJECTS.add if module in _MODULES_ON_OBJECTS else ON_OBJECTS.discard)(id(function))


def _given(handler: Callable[..., Any], function: Any) -> Callable[..., Any]:
    return lambda tracer, /, *args, **kwargs: handler(tracer, function, *args, **kwargs)


def substitute(function: Any, replacement: Callable[..., Any]) -> None:
    """Trace `replacement` wherever `function` is called."""

    @handles(function)
    def call_replacement(tracer: Tracer, /, *args: Any, **kwargs: Any) -> Any:
        return tracer.call(replacement, args, kwargs)


def methods(kinds: Any, names: str) -> list[Any]:
    """The methods with these names that each of the types itself defines."""
    kinds = kinds if isinstance(kinds, tuple) else (kinds,)
    return [vars(kind)[name] for kind in kinds for name in names.split() if name in vars(kind)]
