"""Frames, which are plain objects so that they can be suspended, copied and rebuilt."""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.interpreter.instructions import UNBOUND, Code


class Deferred:
    """A variable or stack entry that is looked at only when an instruction computes with it."""

    __slots__ = ("_load", "_value", "origin")

    def __init__(self, origin: Any, load: Callable[[], Any]) -> None:
        self.origin = origin
        self._load: Callable[[], Any] | None = load

    def get(self) -> Any:
        if self._load is not None:
            self._value = self._load()
            self._load = None
        return self._value


class Frame:
    __slots__ = ("code", "generator", "globals", "handled", "position", "stack", "variables")

    def __init__(
        self,
        code: Code,
        globals: dict[str, Any],
        variables: list[Any],
        stack: list[Any],
        position: int = 0,
        handled: Any = None,
        generator: Any = None,
    ) -> None:
        self.code, self.globals, self.variables, self.stack = code, globals, variables, stack
        self.position = position  # of the next instruction
        self.handled = handled  # the exception of the `except` or `finally` block that it is in
        self.generator = generator  # set only while one runs this frame

    @property
    def line(self) -> int:
        """That of the instruction that ran last, or is still running."""
        return self.code.instructions[max(self.position - 1, 0)].line

    def __repr__(self) -> str:
        return f"<frame of {self.code.original.co_qualname}, line {self.line}>"


def bind(
    code: Code,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    closure: Sequence[Any],
    defaults: Callable[[], Sequence[Any]],
    keyword_default: Callable[[str], Sequence[Any]],
) -> list[Any] | None:
    """A new frame's variables, or None if the arguments do not fit.

    Defaults are asked for only if they are needed. A keyword has one default or none.
    """
    original: types.CodeType = code.original
    positional = original.co_argcount
    named = positional + original.co_kwonlyargcount
    variables: list[Any] = [UNBOUND] * (len(code.names) - len(closure)) + list(closure)
    given = min(len(args), positional)
    missing = list(range(given, named))
    variables[:given] = args[:given]
    slot = named
    if original.co_flags & inspect.CO_VARARGS:
        variables[slot] = tuple(args[positional:])
        slot += 1
    elif len(args) > positional:
        return None
    others: dict[str, Any] | None = None
    if original.co_flags & inspect.CO_VARKEYWORDS:
        others = variables[slot] = {}
    keywords = code.names[original.co_posonlyargcount : named]
    for name, value in kwargs.items():
        if name in keywords:
            index = original.co_posonlyargcount + keywords.index(name)
            if index not in missing:
                return None
            missing.remove(index)
            variables[index] = value
        elif others is None:
            return None
        else:
            others[name] = value
    values = defaults() if missing and missing[0] < positional else ()
    for index in missing:
        if index >= positional and (found := keyword_default(code.names[index])):
            variables[index] = found[0]
        elif 0 < positional - index <= len(values):
            variables[index] = values[index - positional]
        else:
            return None
    return variables
