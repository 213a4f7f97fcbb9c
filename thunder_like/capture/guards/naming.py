"""What to call the values in a frame, in the words of the program's own source.

Note [Paths]
A path names a value for people. It is also the value's key in a `History`, so two values must not
share one, although two frames may well have a variable each that is called `x`. Marks that are
never shown keep such paths apart.
"""

from __future__ import annotations

import functools
import linecache
from collections import Counter
from collections.abc import Iterator

from thunder_like.capture.locations import is_own
from thunder_like.interpreter import Code, Frame, Instruction, Operation
from thunder_like.ir.symbols import printable

_MARK = "\0"
_LONGEST_EXPRESSION = 60
_UNNAMED = "an intermediate value"
# The variables of the generators that stand in for Python's iterators.
_ITERATOR_PARTS = {
    **dict.fromkeys(("position", "current"), "the position in {}"),
    **dict.fromkeys(("sequence", "mapping", "iterable", "iterator", "iterators"), "{}"),
    "stop": "the end of {}",
    "keys": "list({})",
}
_POPPING = (Operation.STORE, Operation.POP, Operation.JUMP_IF, Operation.END_HANDLER)
_Stack = tuple[str, ...]


def shown(text: str) -> str:
    """See Note [Paths]."""
    return text.replace(_MARK, "")


class Paths:
    """Hands out the paths of one compilation."""

    def __init__(self) -> None:
        self._uses: Counter[str] = Counter()

    def of_slots(self, frame: Frame, generator: str = "") -> list[str]:
        """One for each of `slots(frame)`. `generator` is the path of the frame's generator."""
        names = frame.code.names
        stack = _stacks(frame.code).get(frame.position, ())[: len(frame.stack)]
        labels = [*names, *stack, *[_UNNAMED] * (len(frame.stack) - len(stack))]
        if generator and is_own(frame.code):
            labels = [_ITERATOR_PARTS.get(x, "a part of {}").format(generator) for x in labels]
        return [self._distinct(label) for label in (*labels, "handled", "generator")]

    def _distinct(self, label: str) -> str:
        self._uses[label] += 1
        return label + _MARK * (self._uses[label] - 1)


@functools.lru_cache(maxsize=256)
def _stacks(code: Code) -> dict[int, _Stack]:
    """The expressions whose values are on the stack before each instruction."""
    stacks: dict[int, _Stack] = {}
    pending: list[tuple[int, _Stack]] = [(0, (_UNNAMED,) * code.is_generator)]
    while pending:
        position, stack = pending.pop()
        if position not in stacks and position < len(code.instructions):
            stacks[position] = stack
            pending += _successors(code, position, stack)
    return stacks


def _successors(code: Code, position: int, stack: _Stack) -> Iterator[tuple[int, _Stack]]:
    instruction = code.instructions[position]
    after = _stepped(code, instruction, stack)
    if handler := instruction.handler:
        yield handler.target, stack[: handler.depth] + (_UNNAMED,) * (1 + handler.pushes_position)
    if instruction.target is not None:
        if exhaustion := instruction.exhaustion:
            rest = after[: len(after) - 1 - exhaustion.drops]
            yield instruction.target, rest + (_UNNAMED,) * exhaustion.pushes_value
        else:
            yield instruction.target, after
    if instruction.operation not in (Operation.JUMP, Operation.RETURN, Operation.RAISE):
        yield position + 1, after


def _stepped(code: Code, instruction: Instruction, stack: _Stack) -> _Stack:
    operation, argument = instruction.operation, instruction.argument
    match operation:
        case Operation.LOAD | Operation.TAKE:
            return *stack, code.names[argument]
        case Operation.CONSTANT | Operation.GLOBALS | Operation.HANDLED:
            return *stack, _UNNAMED
        case Operation.COPY:
            return *stack, stack[-argument]
        case Operation.SWAP:
            items = list(stack)
            items[-1], items[-argument] = items[-argument], items[-1]
            return tuple(items)
        case Operation.SPREAD:
            return stack[:-1] + (_UNNAMED,) * argument
        case Operation.BEGIN_HANDLER:
            return *stack[:-1], _UNNAMED, stack[-1]
        case Operation.APPLY if argument.function is iter:
            return stack
        case Operation.APPLY if argument.function is next:
            return *stack[:-1], f"the next item of {stack[-1]}"
        case Operation.APPLY | Operation.CALL:
            size = argument.size if operation is Operation.APPLY else argument[0] + 2
            return *stack[: len(stack) - size], _expression(code, instruction)
    return stack[:-1] if operation in _POPPING else stack


def _expression(code: Code, instruction: Instruction) -> str:
    if instruction.columns is None or is_own(code):
        return _UNNAMED
    line = linecache.getline(code.original.co_filename, instruction.line)
    text = line.encode()[slice(*instruction.columns)].decode(errors="replace")
    return printable(text) if 0 < len(text) <= _LONGEST_EXPRESSION else _UNNAMED
