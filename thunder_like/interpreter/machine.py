"""Runs decoded instructions on a stack of frames."""

from __future__ import annotations

import collections.abc
import operator
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.interpreter import native, semantics
from thunder_like.interpreter.frames import Deferred, Frame
from thunder_like.interpreter.instructions import NULL, UNBOUND, Instruction, Operation
from thunder_like.interpreter.semantics import Thrown, as_exception

# Looking up a member of an enumeration is slow.
_LOAD, _CONSTANT, _STORE = Operation.LOAD, Operation.CONSTANT, Operation.STORE
_APPLY, _COPY, _JUMP_IF = Operation.APPLY, Operation.COPY, Operation.JUMP_IF
_POP, _RECEIVE = Operation.POP, Operation.RECEIVE


class Raised(Exception):
    """Carries an exception of the interpreted program, as opposed to one of the interpreter."""

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Interpreter:
    """By itself it runs every call natively. A subclass changes that by overriding `call`.

    An instruction changes nothing until its call has returned. So if `call` raises anything but
    `Raised`, moving the frame back by one leaves the instruction for another interpreter.
    """

    def __init__(self, frames: list[Frame]) -> None:
        self.frames = frames
        self.result: Any = None  # what the outermost frame returned or yielded
        self.error: BaseException | None = None  # or what it raised

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result, or a `Frame` that will give it. Failures are `Raised`."""
        try:
            return native.call_from(self.frames, function, args, kwargs, self.handled())
        except BaseException as error:
            native.drop_own_frames(error)
            raise Raised(error) from None

    def elements(self, sequence: Any) -> Sequence[Any]:
        return sequence

    def namespace(self, frame: Frame) -> dict[str, Any]:
        return frame.globals

    def raising(self, error: BaseException) -> None:
        """An instruction is about to raise this, which changes it."""

    def dropping(self, value: Any) -> None:
        """An instruction is about to discard this, which may finalize it."""

    def passing(self, error: BaseException, frame: Frame) -> None:
        """An exception has arisen in a frame, or come up to it."""
        native.add_to_traceback(error, frame)

    def run(self, depth: int = 0) -> None:
        """Go on until only so many frames are left."""
        while len(self.frames) > depth:
            self.step()

    def outcome(self) -> Any:
        if self.error is None:
            return self.result
        context = self.error.__context__
        try:
            raise self.error
        finally:
            if context is not None:  # raising has replaced it with what the caller is handling
                self.error.__context__ = context
            self.error = None

    def step(self) -> None:
        frame = self.frames[-1]
        instruction = frame.code.instructions[frame.position]
        frame.position += 1
        try:
            _STEPS[instruction.operation](self, frame, instruction)
            return
        except Raised as raised:
            error = raised.error
        if error.__context__ is None:
            self._chain(error)
        self._unwind(error)
        del error  # its traceback may lead back to this very frame

    def move_values(self, most: float) -> int:
        """Run the next instructions for as long as they only move values. Return their number.

        These are most instructions, and none of them can call, raise, loop or leave the frame.
        """
        frame = self.frames[-1]
        instructions, stack, variables = frame.code.instructions, frame.stack, frame.variables
        position, count = frame.position, 0
        while count < most:
            instruction = instructions[position]
            operation, argument = instruction.operation, instruction.argument
            if operation is _LOAD and (value := variables[argument]) is not UNBOUND:
                stack.append(value)
            elif operation is _CONSTANT:
                stack.append(argument)
            elif operation is _STORE:
                variables[argument] = stack.pop()
            elif operation is _COPY:
                stack.append(stack[-argument])
            elif not stack or not ((value := stack[-1]) is None or type(value) is bool):
                break
            elif operation is _POP:
                stack.pop()
            elif operation is _JUMP_IF and (target := instruction.target or 0) > position:
                position = target - 1 if stack.pop() is argument else position
            elif operation is _APPLY and argument[0] is operator.truth:
                stack[-1] = value is True
            elif operation is not _RECEIVE:
                break
            position, count = position + 1, count + 1
        frame.position = position
        return count

    def handled(self) -> Any:
        for frame in reversed(self.frames):
            if (error := _forced(frame.handled)) is not None:
                return error
        return None

    @staticmethod
    def resumed(generator: Generator, message: Any) -> Frame:
        """The frame of a generator, ready to be pushed."""
        frame = generator.frame
        if frame is None:
            raise Raised(message.error if type(message) is Thrown else StopIteration())
        if frame.generator is not None:
            raise Raised(ValueError("generator already executing"))
        if frame.position == 0 and message is not None and type(message) is not Thrown:
            raise Raised(TypeError("can't send non-None value to a just-started generator"))
        frame.generator = generator
        frame.stack.append(message)
        return frame

    def _chain(self, error: BaseException) -> None:
        handled = self.handled()
        if handled is not None and handled is not error:
            link = handled
            while link.__context__ is not None and link.__context__ is not error:
                link = link.__context__
            link.__context__ = None
            error.__context__ = handled

    def _unwind(self, error: BaseException, is_noted: bool = False) -> None:
        while self.frames:
            frame = self.frames[-1]
            instruction = frame.code.instructions[frame.position - 1]
            if instruction.exhaustion and isinstance(error, StopIteration):
                assert instruction.target is not None
                del frame.stack[len(frame.stack) - instruction.exhaustion.drops :]
                frame.stack += [error.value] * instruction.exhaustion.pushes_value
                frame.position = instruction.target
                return
            if not is_noted:
                self.passing(error, frame)
            is_noted = False
            if handler := instruction.handler:
                frame.stack[handler.depth :] = [0, error] if handler.pushes_position else [error]
                frame.position = handler.target
                return
            if self._leave(frame) and isinstance(error, StopIteration):
                cause, error = error, RuntimeError("generator raised StopIteration")
                error.__cause__ = error.__context__ = cause
        self.error = error

    def _leave(self, frame: Frame) -> bool:
        """Pop a finished frame, and say whether it was a generator's."""
        self.frames.pop()
        if frame.generator is None:
            return False
        frame.generator.frame = frame.generator = None
        return True

    def _deliver(self, value: Any) -> None:
        if self.frames:
            self.frames[-1].stack.append(value)
        else:
            self.result = value

    def _invoke(
        self, stack: list[Any], size: int, function: Any, args: Any, kwargs: dict[str, Any]
    ) -> None:
        try:
            result = self.call(function, args, kwargs)
        except Raised:
            del stack[len(stack) - size :]
            raise
        del stack[len(stack) - size :]
        (self.frames if type(result) is Frame else stack).append(result)

    def _constant(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.append(instruction.argument)

    def _globals(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.append(self.namespace(frame))

    def _load(self, frame: Frame, instruction: Instruction) -> None:
        value = frame.variables[instruction.argument]
        if value is UNBOUND:
            raise Raised(semantics.unbound(frame.code.names[instruction.argument]))
        frame.stack.append(value)

    def _store(self, frame: Frame, instruction: Instruction) -> None:
        frame.variables[instruction.argument] = frame.stack.pop()

    def _take(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.append(frame.variables[instruction.argument])
        frame.variables[instruction.argument] = UNBOUND

    def _pop(self, frame: Frame, instruction: Instruction) -> None:
        self.dropping(frame.stack[-1])
        frame.stack.pop()

    def _copy(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.append(frame.stack[-instruction.argument])

    def _swap(self, frame: Frame, instruction: Instruction) -> None:
        stack, depth = frame.stack, instruction.argument
        stack[-1], stack[-depth] = stack[-depth], stack[-1]

    def _spread(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack[-1:] = reversed(self.elements(_forced(frame.stack[-1])))

    def _apply(self, frame: Frame, instruction: Instruction) -> None:
        function, size, constants, order = instruction.argument
        args = _top(frame.stack, size)
        args += constants
        self._invoke(frame.stack, size, function, [args[i] for i in order] if order else args, {})

    def _call(self, frame: Frame, instruction: Instruction) -> None:
        count, names = instruction.argument
        first, second, *args = _top(frame.stack, count + 2)
        kwargs = {}
        if names:
            kwargs = dict(zip(names, args[-len(names) :], strict=True))
            del args[-len(names) :]
        if first is not NULL and second is not NULL:
            args.insert(0, second)
        self._invoke(frame.stack, count + 2, second if first is NULL else first, args, kwargs)

    def _jump(self, frame: Frame, instruction: Instruction) -> None:
        assert instruction.target is not None
        frame.position = instruction.target

    def _jump_if(self, frame: Frame, instruction: Instruction) -> None:
        if _forced(frame.stack.pop()) is instruction.argument:
            self._jump(frame, instruction)

    def _return(self, frame: Frame, instruction: Instruction) -> None:
        value = frame.stack.pop()
        if not self._leave(frame):
            self._deliver(value)
        else:
            value = _forced(value)
            self._unwind(StopIteration() if value is None else StopIteration(value))

    def _yield(self, frame: Frame, instruction: Instruction) -> None:
        self.frames.pop()
        frame.generator = None
        self._deliver(frame.stack.pop())

    def _receive(self, frame: Frame, instruction: Instruction) -> None:
        if type(message := _forced(frame.stack[-1])) is Thrown:
            self._invoke(frame.stack, 1, semantics.raise_thrown, [message], {})

    def _raise(self, frame: Frame, instruction: Instruction) -> None:
        self.raising(_forced(frame.stack[-1]))
        error = _forced(frame.stack.pop())
        if instruction.argument:
            self._chain(error)
        self._unwind(error, is_noted=not instruction.argument)

    def _begin_handler(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.insert(-1, frame.handled)
        frame.handled = frame.stack[-1]

    def _end_handler(self, frame: Frame, instruction: Instruction) -> None:
        frame.handled = frame.stack.pop()

    def _handled(self, frame: Frame, instruction: Instruction) -> None:
        frame.stack.append(self.handled())


_STEPS: list[Callable[[Interpreter, Frame, Instruction], None]] = [
    getattr(Interpreter, f"_{operation.name.lower()}") for operation in Operation
]


def _forced(value: Any) -> Any:
    return value.get() if type(value) is Deferred else value


def _top(stack: list[Any], size: int) -> list[Any]:
    values = stack[len(stack) - size :]
    for value in values:
        if type(value) is Deferred:
            return list(map(_forced, values))
    return values


def resume(generator: Generator, message: Any) -> Any:
    interpreter = Interpreter([])
    try:
        interpreter.frames.append(interpreter.resumed(generator, message))
    except Raised as raised:
        interpreter.error = raised.error
    interpreter.run()
    return interpreter.outcome()


class Generator:
    """A generator whose frame is one of ours."""

    __slots__ = ("__weakref__", "frame")

    def __init__(self, frame: Frame | None) -> None:
        self.frame = frame

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return types.GeneratorType

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Any:
        return resume(self, None)

    def send(self, value: Any) -> Any:
        return resume(self, value)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if value is not None:
            error = value if isinstance(value, BaseException) else error(value)
        return resume(self, Thrown(as_exception(error)))

    def close(self) -> Any:
        try:
            resume(self, Thrown(GeneratorExit()))
        except GeneratorExit:
            return None
        except StopIteration as stop:
            return stop.value if sys.version_info >= (3, 13) else None
        raise RuntimeError("generator ignored GeneratorExit")

    @property
    def needs_closing(self) -> bool:
        """Whether dropping it would run any of its code."""
        frame = self.frame
        if frame is None or frame.position == 0:
            return False
        return frame.code.instructions[frame.position - 1].handler is not None

    def __del__(self) -> None:
        if self.needs_closing:
            self.close()


collections.abc.Generator.register(Generator)
