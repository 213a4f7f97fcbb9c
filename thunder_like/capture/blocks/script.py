"""Works out, from the tapes of two layers, which calls a third layer has to make.

Note [Replaying a block]
The interpreter only moves values between calls, and branches on truth values that calls return. So
a layer takes the path of an earlier one if its calls have the same outcomes, and most calls are
sure to. A *script* holds the others, which the replay *repeats* through the usual handlers, so that
they add their own guards and effects. A call is repeated if it

- touches an object that is the layer's own, that the segment changes, or that outlives the layer;
- is given a number or string that differs between layers, such as the layer's index;
- is opaque: its handler may depend on more than the objects that it touches; or
- makes an object that another repeated call is given.

A torch call that is not repeated has its lines copied. The replay checks each outcome, and each
operand of a copy, against the tape. At the first difference the segment is traced again, and that
layer is interpreted.

The later tape is the reference. The earlier one only shows what differs between layers: a number
that is 1 on one tape and 2 on the other must come from an outcome that is 1 and 2 as well.
"""

from __future__ import annotations

import types
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thunder_like.capture.blocks.tape import Call, Lines, Tape
from thunder_like.capture.blocks.values import (
    FIXED,
    IMMUTABLE,
    VALUE,
    TensorState,
    description,
    holds_another_value,
    is_same_value,
    is_value,
)
from thunder_like.capture.guards.outside import UNTRACKED, Known, Outside
from thunder_like.capture.handlers import HANDLERS
from thunder_like.capture.polyfills import OWN_NAMESPACES
from thunder_like.capture.values import is_constant, is_tensor
from thunder_like.interpreter import Deferred, Frame, Generator
from thunder_like.ir import TensorProxy
from thunder_like.ops.recording import TracedTensor


class Unrepeatable(Exception):
    """The two runs differ by more than a script can express."""


@dataclass(slots=True)
class Expected:
    """What a block's inputs, or the outcome of a call, must be like."""

    descriptions: list[tuple[Any, ...]]
    # Each of these pairs a position among the flattened values with a register.
    new_objects: list[tuple[int, int]] = field(default_factory=list)
    new_values: list[tuple[int, int]] = field(default_factory=list)
    same_objects: list[tuple[int, int]] = field(default_factory=list)
    same_values: list[tuple[int, int]] = field(default_factory=list)


@dataclass(slots=True)
class Repeat:
    step: int
    frames: list[Frame]
    is_torch: bool
    arguments: list[int]  # registers, in the order of `Call.arguments`
    keywords: tuple[str, ...]
    expected: Expected


@dataclass(slots=True)
class Copy:
    step: int
    frames: list[Frame]
    lines: Lines
    operands: list[tuple[int, TensorState]]  # those that are in registers
    results: list[tuple[int, TensorProxy, bool]]  # those needed there, and `requires_grad`


@dataclass
class Script:
    registers: list[Any]  # at first they hold the values that all layers share
    inputs: Expected
    actions: list[Repeat | Copy]
    result: int
    shared: set[int]  # the identities of the objects that are the same in every layer
    unchanged: list[Known]  # those of them whose contents a call that is left out would read
    steps: int
    writes: int
    tape: Tape  # it keeps all those objects alive


def write_script(earlier: Tape, later: Tape, outside: Outside) -> Script:
    choice = _Choice(earlier, later, outside)
    return _Writer(choice, outside).script(earlier, later)


class _Choice:
    """Chooses the calls to repeat. Objects are named by their identities on the later tape."""

    def __init__(self, earlier: Tape, later: Tape, outside: Outside) -> None:
        if (earlier.steps, len(earlier.calls)) != (later.steps, len(later.calls)):
            raise Unrepeatable("the layers take different paths")
        self._outside, self._calls, self._writes = outside, later.calls, later.writes
        self._twins = earlier.calls
        self.is_repeated = [False] * len(later.calls)  # the calls inside a repeated one are too
        self.shared: set[int] = set()
        self.unchanged: dict[Known, None] = {}
        self.wanted: set[int] = set()  # the results of copies that must become traced tensors
        self._real: set[int] = set()  # the fresh objects that exist in a replay
        self._touchers: dict[int, list[Call]] = {}
        self._makers: dict[int, Call | None] = dict.fromkeys(map(id, later.inputs))
        self._pending: list[Call] = []
        for call in sorted(later.calls, key=lambda call: (call.ended, -call.begun)):
            for value in call.outcome:
                self._makers.setdefault(id(value), call)
        for before, call in zip(earlier.calls, later.calls, strict=True):
            self._compare(before, call)
        for value in later.inputs:
            self._make_real(value)
        if earlier.result is not later.result:
            self._need(later.result, None)
        while self._pending:
            self._repeat(self._pending.pop())
        if not all(issubclass(type(x), BaseException | Generator) for x in later.touched):
            raise Unrepeatable("an object is read outside any call")

    def twin(self, call: Call) -> Call:
        return self._twins[call.begun]

    def _compare(self, before: Call, call: Call) -> None:
        if (
            before.step != call.step
            or before.ended != call.ended
            or before.keywords != call.keywords
            or len(before.arguments) != len(call.arguments)
        ):
            raise Unrepeatable("the layers make different calls")
        must_repeat = call.is_opaque or (call.is_torch and not self._can_copy(before, call))
        for old, new in zip(before.arguments, call.arguments, strict=True):
            if old is new:
                self.shared.add(id(new))
            elif not must_repeat:
                must_repeat = holds_another_value(old, new)
        if self._note_touches(before, call) or must_repeat:
            self._pending.append(call)
        # A handler may compute with what a call of its own returns.
        results = zip(before.outcome[:1], call.outcome[:1], strict=False)
        if call.parent is not None and any(holds_another_value(*pair) for pair in results):
            self._pending.append(call.parent)

    def _can_copy(self, before: Call, call: Call) -> bool:
        if before.lines is None or call.lines is None:
            return False
        if self._writes and call.lines.makes_views:  # a copy of a view would not follow the write
            return False
        old, new = before.lines.operands, call.lines.operands
        return len(old) == len(new) and all(
            a.has_symbols_of(b) and a.matches(b) for (_, a), (_, b) in zip(old, new, strict=True)
        )

    def _note_touches(self, before: Call, call: Call) -> bool:
        """Return whether the call has to be repeated because of them."""
        if not call.touched:
            return False
        must_repeat, earlier = False, set(map(id, before.touched))
        operands = {id(x) for x, _ in call.lines.operands} if call.lines else ()
        for identity, value in {id(x): x for x in call.touched}.items():
            is_shared, known = identity in earlier, self._outside.known(value)
            if is_shared:
                self.shared.add(identity)
            if identity in operands or type(value) is TracedTensor:
                continue  # only torch calls and opaque ones look at a traced tensor
            if known is not None:
                if is_shared and not known.is_changed and not is_tensor(value):
                    self.unchanged[known] = None
                else:
                    must_repeat = True
            elif not (
                type(value) in IMMUTABLE or is_value(value) or (is_shared and _is_ours(value))
            ):
                must_repeat |= is_shared or value is UNTRACKED
                self._touchers.setdefault(identity, []).append(call)
        return must_repeat

    def _repeat(self, call: Call) -> None:
        if self.is_repeated[call.begun]:
            return
        self.is_repeated[call.begun : call.ended] = [True] * (call.ended - call.begun)
        for old, new in zip(self.twin(call).arguments, call.arguments, strict=True):
            if old is not new:
                self._need(new, call)
        for inner in self._calls[call.begun : call.ended]:
            for value in inner.touched:
                self._make_real(value)
        for value in call.outcome:
            self._make_real(value)

    def _make_real(self, value: Any) -> None:
        """Every call that reads or changes it must then be repeated."""
        if id(value) not in self._real and type(value) is not Generator:
            self._real.add(id(value))
            self._pending += self._touchers.get(id(value), ())

    def _need(self, value: Any, user: Call | None) -> None:
        if is_value(value):
            return  # if it differs between layers, the call that gave it is repeated anyway
        if issubclass(type(value), BaseException | Generator):
            raise Unrepeatable("the interpreter itself changes exceptions and generators")
        self._make_real(value)
        maker = self._makers.get(id(value), user)
        if maker is None and id(value) in self._makers:
            return  # an input
        if maker is None or (user is not None and maker.ended > user.begun):
            if user is None or user.parent is None:
                raise Unrepeatable("no call gives a value that is needed")
            self._pending.append(user.parent)  # the handler made it for this call
        elif maker.lines and any(value is x for x, _, _ in maker.lines.owners):
            self.wanted.add(id(value))
        else:
            self._pending.append(maker)


class _Writer:
    """Gives a register to each value that the replay handles."""

    def __init__(self, choice: _Choice, outside: Outside) -> None:
        self._choice, self._outside = choice, outside
        self._registers: list[Any] = []
        self._variables: dict[Any, int] = {}
        self._counterparts: dict[int, int] = {}  # on the earlier tape, of each variable object
        self._copied: set[int] = set()  # the tensors that copies give
        self._frames: dict[int, list[Frame]] = {}

    def script(self, earlier: Tape, later: Tape) -> Script:
        choice = self._choice
        inputs = self._expect(earlier.inputs, later.inputs)
        actions: list[Repeat | Copy] = []
        for call in later.calls:
            if not choice.is_repeated[call.begun]:
                if call.lines is not None:
                    actions.append(self._copy(choice.twin(call), call))
            elif call.parent is None or not choice.is_repeated[call.parent.begun]:
                actions.append(self._repeat(choice.twin(call), call))
        result = self._read(earlier.result, later.result)
        if not choice.shared.isdisjoint(self._counterparts):
            raise Unrepeatable("an object is a layer's own in one place, and shared in another")
        return Script(
            self._registers, inputs, actions, result, choice.shared, list(choice.unchanged),
            later.steps, later.writes, later,
        )  # fmt: skip

    def _repeat(self, before: Call, call: Call) -> Repeat:
        arguments = list(map(self._read, before.arguments, call.arguments))
        expected = self._expect(before.outcome, call.outcome)
        frames = self._frames_of(call)
        return Repeat(call.step, frames, call.is_torch, arguments, call.keywords, expected)

    def _copy(self, before: Call, call: Call) -> Copy:
        assert before.lines is not None and call.lines is not None
        pairs = zip(before.lines.operands, call.lines.operands, strict=True)
        operands = [
            (self._read(old, new), state)
            for (old, _), (new, state) in pairs
            if id(new) in self._variables or id(new) not in self._copied
        ]
        self._copied.update(id(x) for x in call.outcome if type(x) is TracedTensor)
        results = [
            (self._variable(id(x)), state.proxy, requires_grad)
            for x, state, requires_grad in call.lines.owners
            if id(x) in self._choice.wanted
        ]
        return Copy(call.step, self._frames_of(call), call.lines, operands, results)

    def _frames_of(self, call: Call) -> list[Frame]:
        """Handlers look at frames only to see where the program is."""
        if id(call.frames) not in self._frames:
            self._frames[id(call.frames)] = [
                Frame(frame.code, frame.globals, [], [], position)
                for frame, position in call.frames
            ]
        return self._frames[id(call.frames)]

    def _read(self, old: Any, new: Any) -> int:
        if type(new) is Deferred:
            raise Unrepeatable("a variable is returned without having been read")
        if old is new or (is_value(new) and is_same_value(old, new)):
            return self._constant(new)
        if (register := self._variables.get(_key(old, new))) is None:
            raise Unrepeatable("no repeated call gives a value that is needed")
        return register

    def _expect(self, before: Sequence[Any], after: Sequence[Any]) -> Expected:
        expected = Expected([description(value, self._outside) for value in after])
        if [description(value, self._outside) for value in before] != expected.descriptions:
            raise Unrepeatable("a call has another kind of outcome")
        for position, (old, new) in enumerate(zip(before, after, strict=True)):
            role = expected.descriptions[position][0]
            if type(new) is Generator and not (position == 0 and len(after) > 1):
                raise Unrepeatable("a generator may outlive the layer")
            if role == FIXED:
                continue
            same = expected.same_values if role == VALUE else expected.same_objects
            if is_same_value(old, new) if role == VALUE else old is new:
                self._choice.shared.add(id(new))
                same.append((position, self._constant(new)))
                continue
            if role != VALUE and self._counterparts.setdefault(id(new), id(old)) != id(old):
                raise Unrepeatable("two objects of one layer are the same in another")
            if (key := _key(old, new)) in self._variables:
                same.append((position, self._variables[key]))
            else:
                fresh = expected.new_values if role == VALUE else expected.new_objects
                fresh.append((position, self._variable(key)))
        return expected

    def _constant(self, value: Any) -> int:
        self._registers.append(value)
        return len(self._registers) - 1

    def _variable(self, key: Any) -> int:
        register = self._variables[key] = self._constant(None)
        return register


def _is_ours(value: Any) -> bool:
    """The tracer's own functions are neither outside nor fresh."""
    is_function = type(value) is types.FunctionType
    return is_function and (id(value) in HANDLERS or id(value.__globals__) in OWN_NAMESPACES)


def _key(old: Any, new: Any) -> Any:
    """An object is known by its identity, and a constant by what it is on the two tapes."""
    if not is_value(new):
        return id(new)
    return tuple([(type(x), repr(x)) if is_constant(x) else id(x) for x in (old, new)])
