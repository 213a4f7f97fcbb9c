"""Carries out a script for one more layer. See Note [Replaying a block]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from thunder_like.capture.blocks.script import Copy, Expected, Repeat, Script
from thunder_like.capture.blocks.tape import outcome_of
from thunder_like.capture.blocks.values import (
    TensorState,
    description,
    flattened,
    has_plain_state,
    is_same_value,
)
from thunder_like.capture.recording.torch_calls import trace_torch_call
from thunder_like.capture.stops import Earlier
from thunder_like.capture.tracer import Tracer
from thunder_like.interpreter import Raised
from thunder_like.ir import TensorProxy, Unsupported
from thunder_like.ops.recording import computed, wrap


class Diverged(Exception):
    """A layer does not follow the script. It may have had effects, so tracing must start again."""


class Replay:
    def __init__(self, tracer: Tracer, script: Script) -> None:
        self._tracer, self._script = tracer, script
        self._registers = script.registers.copy()
        self._own: set[int] = set()  # the identities of this layer's objects
        self._proxies: dict[TensorProxy, TensorProxy] = {}  # this layer's, for the tape's

    def accepts(self, inputs: Sequence[Any]) -> bool:
        """Nothing has happened yet if it does not."""
        values = flattened(inputs, self._tracer.outside)
        return self._is_current() and self._matches(self._script.inputs, values)

    def run(self) -> Any:
        tracer, script = self._tracer, self._script
        frames, depth, first_step = tracer.frames, len(tracer.frames), tracer.steps
        writes = tracer.tensors.recorder.writes + script.writes
        try:
            for action in script.actions:
                frames[depth:], tracer.steps = action.frames, first_step + action.step
                if type(action) is Repeat:
                    self._repeat(action)
                elif type(action) is Copy:
                    self._copy(action)
        except (Unsupported, Earlier, TypeError):  # the interpreter will find the step to blame
            raise Diverged from None
        is_alike = tracer.tensors.recorder.writes == writes and not tracer.outside.fixed_restless
        if not (is_alike and self._is_current()):
            raise Diverged
        del frames[depth:]
        tracer.steps = first_step + script.steps
        return self._registers[script.result]

    def _is_current(self) -> bool:
        """Whether the calls that the script leaves out would still read the same."""
        is_changed = any(known.is_changed for known in self._script.unchanged)
        return not (is_changed or self._tracer.classes.writes)

    def _repeat(self, action: Repeat) -> None:
        tracer, registers, kwargs = self._tracer, self._registers, {}
        function, *args = [registers[index] for index in action.arguments]
        if keywords := action.keywords:
            kwargs = dict(zip(keywords, args[-len(keywords) :], strict=True))
            del args[-len(keywords) :]
        generators = len(tracer.new_generators)
        try:
            if action.is_torch:
                result = trace_torch_call(tracer, function, args, kwargs)
            else:
                result = tracer.call(function, args, kwargs)
        except Raised as raised:
            result = Raised(raised.error)  # without the traceback, which leads to this frame
        if not self._matches(action.expected, outcome_of(tracer, result, generators)):
            raise Diverged

    def _matches(self, expected: Expected, values: list[Any]) -> bool:
        registers, outside = self._registers, self._tracer.outside
        if [description(value, outside) for value in values] != expected.descriptions:
            return False
        for position, register in expected.new_objects:
            value = registers[register] = values[position]
            # A call that is left out may have compared two objects, and found them different.
            if id(value) in self._own or id(value) in self._script.shared:
                return False
            self._own.add(id(value))
        for position, register in expected.new_values:
            registers[register] = values[position]
        for position, register in expected.same_objects:
            if values[position] is not registers[register]:
                return False
        for position, register in expected.same_values:
            if not is_same_value(values[position], registers[register]):
                return False
        return True

    def _copy(self, action: Copy) -> None:
        tracer, registers, proxies = self._tracer, self._registers, self._proxies
        for register, recorded in action.operands:
            wrapper = tracer.tensors.wrapper(registers[register], tracer.steps)
            if not (has_plain_state(wrapper) and (state := TensorState(wrapper)).matches(recorded)):
                raise Diverged
            proxies[recorded.proxy] = state.proxy
        lines, names = tracer.builder.lines, tracer.builder.names
        start = len(lines)
        for line in action.lines.lines:
            for x in line.outputs:
                proxies[x] = x.renamed(names.numbered("t"))
            lines.append(line.with_tensors(proxies))
        for line in action.lines.shown:
            tracer.calls.append(line.with_tensors(proxies, tuple(lines[start:])))
        for register, x, requires_grad in action.results:
            result = registers[register] = (computed if requires_grad else wrap)(proxies[x])
            self._own.add(id(result))
