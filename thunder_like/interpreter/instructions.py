"""The small instruction set that every CPython version is decoded into."""

from __future__ import annotations

import enum
import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Marker(enum.Enum):
    NULL = "no value: the slot beside a function that is not a method, or a failed lookup"
    UNBOUND = "a variable that has not been assigned"


NULL, UNBOUND = Marker.NULL, Marker.UNBOUND


class Undecodable(Exception):
    """A function that only CPython can run. The message says why."""


class Operation(enum.IntEnum):
    """Only APPLY and CALL compute anything, and both do it by calling a function."""

    CONSTANT = 0
    GLOBALS = enum.auto()  # push the frame's globals
    LOAD = enum.auto()
    STORE = enum.auto()
    TAKE = enum.auto()  # move a variable to the stack, even an unbound one
    POP = enum.auto()
    COPY = enum.auto()
    SWAP = enum.auto()
    SPREAD = enum.auto()  # replace a list by its items, the first on top; the argument counts them
    APPLY = enum.auto()  # call a fixed function: see `Application`
    CALL = enum.auto()  # (number of arguments, names of the last ones)
    JUMP = enum.auto()
    JUMP_IF = enum.auto()  # pop a bool, and jump if it is the argument
    RETURN = enum.auto()
    YIELD = enum.auto()
    RECEIVE = enum.auto()  # raise what was thrown into a generator, if anything
    RAISE = enum.auto()  # the argument says whether the exception is a new one
    BEGIN_HANDLER = enum.auto()
    END_HANDLER = enum.auto()
    HANDLED = enum.auto()  # push the exception that is being handled, or None


class Application(NamedTuple):
    """Pop `size` values, add `constants`, rearrange them all by `order`, and push the result."""

    function: Callable[..., Any]
    size: int
    constants: tuple[Any, ...] = ()
    order: tuple[int, ...] | None = None


class Handler(NamedTuple):
    target: int
    depth: int
    pushes_position: bool


class Exhaustion(NamedTuple):
    """What an instruction that advances an iterator does, besides jumping, on StopIteration."""

    drops: int
    pushes_value: bool


@dataclass(slots=True)
class Instruction:
    operation: Operation
    argument: Any
    line: int
    handler: Handler | None
    target: int | None = None
    exhaustion: Exhaustion | None = None
    columns: tuple[int, int] | None = None  # of its expression, in bytes, if that is on one line


_ENDS_FLOW = (Operation.JUMP, Operation.RETURN, Operation.RAISE)


class Code:
    """A decoded code object."""

    def __init__(
        self, original: types.CodeType, instructions: list[Instruction], except_clauses: set[int]
    ) -> None:
        self.original, self.instructions = original, instructions
        self.except_clauses = except_clauses  # the targets of the handlers that are such clauses
        self.names = variable_names(original)
        self.is_generator = bool(original.co_flags & inspect.CO_GENERATOR)

    def is_live(self, variable: int, position: int, waiting: bool) -> bool:
        """Whether a variable may still be read. A `waiting` frame's last instruction may fail."""
        live = self._live[position]
        if waiting and position:
            live |= self._live_on_error(self.instructions[position - 1], self._live)
        return bool(live >> variable & 1)

    def is_in_try(self, position: int) -> bool:
        """Whether an `except` clause waits for what an instruction raises."""
        handler = self.instructions[position].handler
        while handler is not None and handler.target not in self.except_clauses:
            handler = self.instructions[handler.target].handler
        return handler is not None

    @staticmethod
    def _live_on_error(instruction: Instruction, live: list[int]) -> int:
        found = live[instruction.handler.target] if instruction.handler else 0
        return found | (0 if instruction.target is None else live[instruction.target])

    @functools.cached_property
    def _live(self) -> list[int]:
        live = [0] * (len(self.instructions) + 1)
        before = None
        while live != before:
            before = live.copy()
            for position, instruction in reversed(list(enumerate(self.instructions))):
                operation = instruction.operation
                mask = 0 if operation in _ENDS_FLOW else live[position + 1]
                if operation is Operation.STORE:
                    mask &= ~(1 << instruction.argument)
                elif operation in (Operation.LOAD, Operation.TAKE):
                    mask |= 1 << instruction.argument
                live[position] = mask | self._live_on_error(instruction, live)
        return live

    def __repr__(self) -> str:
        return f"<code of {self.original.co_qualname}>"


def variable_names(code: types.CodeType) -> tuple[str, ...]:
    cells = tuple(name for name in code.co_cellvars if name not in code.co_varnames)
    return code.co_varnames + cells + code.co_freevars
