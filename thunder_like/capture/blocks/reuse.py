"""Decides which calls of modules are taped, and which are replayed."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from thunder_like.capture.blocks.replay import Diverged, Replay
from thunder_like.capture.blocks.script import Script, Unrepeatable, write_script
from thunder_like.capture.blocks.tape import Tape
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import instance_dict
from thunder_like.interpreter import Frame, Generator, Operation
from thunder_like.ops.recording import TracedTensor

_MOST_TAPES = 5  # of one family of layers
_CALLS_OF_A_LOOP = 2  # until then a family may be one module that is called once
_MOST_DIVERGENCES = 3  # in one segment. Each has it traced again
_MOST_TAPED_CALLS = 50_000


@dataclass
class _Family:
    """Modules that look alike, and are called from one place with arguments that look alike."""

    calls: int = 0
    tapes: list[Tape] = field(default_factory=list)
    script: Script | None = None


class Blocks:
    def __init__(self, tracer: Tracer, diverged: list[int], last_step: int | None) -> None:
        """`diverged` has the steps at which earlier attempts began a replay that failed.

        No replay goes as far as `last_step`.
        """
        self._tracer, self._diverged, self._last_step = tracer, diverged, last_step
        self._families: dict[Any, _Family] = {}
        self._is_replaying = False
        self.tape: Tape | None = None
        self._family = _Family()  # that of the module on the tape
        self._frame: Frame | None = None  # and that of its `forward`
        tracer.call_block = self.call

    def call(self, module: Any, forward: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        if not self._may_be_a_layer(module):
            return tracer.call(forward, args, kwargs)
        inputs = [forward, *args, *kwargs.values()]
        place = tuple([(frame.code, frame.position, id(frame.handled)) for frame in tracer.frames])
        modes = tuple(tracer.modes.changes())
        key = place, modes, tuple(kwargs), tuple(map(_look, inputs)), _outline(module)
        family = self._families.setdefault(key, _Family())
        family.calls += 1
        if self.tape is not None:
            if family.calls < _CALLS_OF_A_LOOP:
                return tracer.call(forward, args, kwargs)
            self.stop()  # the module on the tape is unproven, and this one is sure to repeat
        if (script := family.script) is not None and tracer.steps not in self._diverged:
            if self._last_step is not None and tracer.steps + script.steps >= self._last_step:
                return tracer.call(forward, args, kwargs)
            if (replay := Replay(tracer, script)).accepts(inputs):
                return self._replay(replay)
        if len(family.tapes) >= _MOST_TAPES:
            return tracer.call(forward, args, kwargs)
        self.tape, self._family = Tape(tracer, inputs), family
        self._frame = frame = tracer.call(forward, args, kwargs)
        return frame

    def after_step(self, frame: Frame, operation: Operation) -> None:
        """Called while there is a tape, with the instruction that has just run."""
        tracer, tape = self._tracer, self.tape
        assert tape is not None
        if len(tracer.frames) > tape.depth and len(tape.calls) < _MOST_TAPED_CALLS:
            return
        has_returned = frame is self._frame and operation is Operation.RETURN
        tape.is_usable &= has_returned
        self.stop(tracer.frames[-1].stack[-1] if has_returned else None)
        self._learn(self._family, tape)

    def stop(self, result: Any = None) -> None:
        if self.tape is not None:
            self.tape.stop(result)
        self.tape = self._frame = None

    def _may_be_a_layer(self, module: Any) -> bool:
        tracer = self._tracer
        if self._is_replaying or tracer.is_nested or not instance_dict(module).get("_modules"):
            return False
        if self.tape is not None and self._family.calls >= _CALLS_OF_A_LOOP:
            return False
        if len(self._diverged) >= _MOST_DIVERGENCES and tracer.steps >= self._diverged[-1]:
            return False
        return any(type(x) is Generator for frame in tracer.frames for x in frame.stack)  # a loop

    def _replay(self, replay: Replay) -> Any:
        step, self._is_replaying = self._tracer.steps, True
        self._tracer.has_replayed = True
        try:
            return replay.run()
        except Diverged:
            self._diverged.append(step)
            raise
        finally:
            self._is_replaying = False

    def _learn(self, family: _Family, tape: Tape) -> None:
        family.tapes.append(tape)
        if len(family.tapes) > 1 and tape.is_usable and family.tapes[-2].is_usable:
            with contextlib.suppress(Unrepeatable):  # an older script may still fit later layers
                family.script = write_script(family.tapes[-2], tape, self._tracer.outside)


def _outline(module: Any) -> tuple[Any, ...]:
    """Modules that differ in this are unlikely to share a script. Only speed depends on it."""
    outline: list[Any] = []
    modules, seen = [module], {id(module)}
    for member in modules:
        attributes = instance_dict(member)
        flags = [value for value in attributes.values() if value is True or value is False]
        outline += [type(member), *map(type, attributes.values()), *flags]
        outline += map(_look, _table(attributes, "_parameters"))
        for child in _table(attributes, "_modules"):
            if issubclass(type(child), torch.nn.Module) and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return tuple(outline)


def _table(attributes: dict[str, Any], name: str) -> Any:
    table: Any = attributes.get(name)
    return dict.values(table) if issubclass(type(table), dict) else ()


def _look(value: Any) -> Any:
    if type(value) is TracedTensor:
        x = value.alias.last_value  # as text, since comparing symbolic sizes would add guards
        return value.dtype, value.requires_grad, x and repr((x.shape, x.strides))
    if type(value) is torch.nn.Parameter or type(value) is torch.Tensor:
        return value.dtype, value.requires_grad, value.is_nested or value.shape
    return value if value is True or value is False else type(value)
