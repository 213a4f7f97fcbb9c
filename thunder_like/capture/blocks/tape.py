"""Writes down the calls that the interpreter makes during one run of a block."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.blocks.values import TensorState, flattened, has_plain_state
from thunder_like.capture.handlers import HANDLERS, ON_OBJECTS
from thunder_like.capture.recording.torch_calls import trace_torch_call
from thunder_like.capture.tracer import Dispatch, Tracer
from thunder_like.capture.values import is_tensor, numpy_types
from thunder_like.interpreter import Frame, Generator, Raised
from thunder_like.ir import BoundSymbol, Tag
from thunder_like.ops import views
from thunder_like.ops.recording import TracedTensor

_PLACED = (views.restride, views.same_elements)  # they depend on a tensor's place in its storage


@dataclass(slots=True)
class Lines:
    """What a torch call added to the trace, if it would add the same for any operands like its."""

    operands: list[tuple[Any, TensorState]]  # each as the frames hold it
    lines: list[BoundSymbol]
    shown: list[BoundSymbol]  # the line that stands for the whole call, if it has one
    # The results that have memory of their own, each with whether it requires a gradient.
    owners: list[tuple[TracedTensor, TensorState, bool]]
    makes_views: bool


class Call:
    """One call that the interpreter or a handler made."""

    __slots__ = (
        "arguments", "begun", "ended", "frames", "is_opaque", "is_torch", "keywords", "lines",
        "outcome", "parent", "step", "touched",
    )  # fmt: skip

    parent: Call | None
    arguments: tuple[Any, ...]  # the function, then the positional and the keyword arguments
    keywords: tuple[str, ...]
    outcome: list[Any]  # the result or the `Raised`, flattened
    touched: list[Any]  # see Note [Touching], without those of the calls inside it
    begun: int  # its position in the tape
    ended: int  # the position after the last call inside it
    step: int  # counted from the start of the block
    frames: list[tuple[Frame, int]]  # the block's own, each with its position
    is_opaque: bool  # whether it may depend on more than its arguments and what it touched
    is_torch: bool
    lines: Lines | None


class Tape:
    """While it is in place, each of the tracer's calls goes through it."""

    def __init__(self, tracer: Tracer, inputs: Sequence[Any]) -> None:
        self._tracer, self._dispatch = tracer, tracer.dispatch
        self.depth, self._first_step = len(tracer.frames), tracer.steps
        self.inputs = flattened(inputs, tracer.outside)
        self.calls: list[Call] = []
        self.touched: list[Any] = []  # by the interpreter itself
        self.is_usable = True
        self.result: Any = None
        self.steps = 0
        self.writes = -tracer.tensors.recorder.writes
        self._current: Call | None = None
        tracer.dispatch, tracer.dispatch_torch = self._call, self._call_torch
        tracer.outside.touched = self.touched

    def stop(self, result: Any) -> None:
        tracer = self._tracer
        tracer.dispatch, tracer.dispatch_torch, tracer.outside.touched = self._dispatch, None, None
        self.result, self.steps = result, tracer.steps - self._first_step
        self.writes += tracer.tensors.recorder.writes

    def _call(self, tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._current is not None and self._current.is_opaque:
            return self._dispatch(tracer, function, args, kwargs)
        call = self._begin(function, args, kwargs)
        call.is_opaque = id(function) in HANDLERS and id(function) not in ON_OBJECTS
        if call.is_opaque and any(frame.handled is not None for frame, _ in call.frames):
            self.is_usable = False  # it may ask which exception is being handled
        return self._run(call, self._dispatch, function, args, kwargs)

    def _call_torch(self, tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._current is not None and self._current.is_opaque:
            return trace_torch_call(tracer, function, args, kwargs)
        call, built = self._begin(function, args, kwargs), tracer.builder
        call.is_torch = True
        start, shown, specifics = len(built.lines), len(tracer.calls), self._specifics()
        result = self._run(call, trace_torch_call, function, args, kwargs)
        if self._specifics() == specifics:
            call.lines = self._lines(call, built.lines[start:], tracer.calls[shown:])
        return result

    def _specifics(self) -> tuple[int, ...]:
        """Counts of the ways in which a torch call does more than add lines."""
        tracer = self._tracer
        return tracer.tensors.recorder.writes, tracer.builder.evaluations, len(tracer.outside.fixed)

    def _begin(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        tracer, call = self._tracer, Call()
        call.parent = parent = self._current
        call.arguments, call.keywords = (function, *args, *kwargs.values()), tuple(kwargs)
        if parent is None:
            call.step = tracer.program_step() - self._first_step
            call.frames = [(frame, frame.position) for frame in tracer.frames[self.depth :]]
        else:
            call.step, call.frames = parent.step, parent.frames
        call.begun, call.touched = len(self.calls), []
        call.is_opaque = call.is_torch = False
        call.lines = None
        self.calls.append(call)
        return call

    def _run(self, call: Call, dispatch: Dispatch, function: Any, args: Any, kwargs: Any) -> Any:
        tracer, outside = self._tracer, self._tracer.outside
        generators = len(tracer.new_generators)
        self._current, outside.touched = call, call.touched
        try:
            result = dispatch(tracer, function, args, kwargs)
        except Raised as raised:
            call.outcome = flattened([Raised(raised.error)], outside)  # its traceback leads here
            raise
        except BaseException:
            call.outcome, call.is_opaque = [], True
            if call.parent is not None:  # which may catch it, and must then make the call itself
                call.parent.is_opaque = True
            raise
        finally:
            self._current, call.ended = call.parent, len(self.calls)
            if outside.touched is call.touched:  # or this call has stopped the tape
                outside.touched = call.parent.touched if call.parent else self.touched
        call.outcome = outcome_of(tracer, result, generators)
        return result

    def _lines(
        self, call: Call, lines: list[BoundSymbol], shown: list[BoundSymbol]
    ) -> Lines | None:
        tracer = self._tracer
        given = {id(x): x for x in call.touched if is_tensor(x)}
        wrappers = list(map(tracer.tensors.traced, given.values()))
        results = [x for x in call.outcome if type(x) is TracedTensor and id(x) not in given]
        if not all(map(has_plain_state, wrappers + results)) or any(map(_is_special, lines)):
            return None
        if any(issubclass(type(x), numpy_types("ndarray")) for x in call.touched):
            return None
        if torch_internals.is_any_autocast_enabled() and any(map(_may_be_cast_once, wrappers)):
            return None
        states = list(map(TensorState, wrappers))
        operands = {state.proxy for state in states}
        made = {x for line in lines for x in line.outputs}
        read = {x for line in (*lines, *shown) for x in line.inputs}
        if not (made.isdisjoint(operands) and read <= made | operands):
            return None
        if len(operands) < len(states) or any(x.alias.read() not in made for x in results):
            return None
        owners = [(x, TensorState(x), x.requires_grad) for x in results if _owns_memory(x)]
        pairs = list(zip(given.values(), states, strict=True))
        return Lines(pairs, lines, shown, owners, makes_views=len(owners) < len(results))


def outcome_of(tracer: Tracer, result: Any, earlier_generators: int) -> list[Any]:
    """A generator that the call has just made is followed by its frame."""
    is_new = type(result) is Generator and result in tracer.new_generators[earlier_generators:]
    is_unstarted = is_new and result.frame is not None and result.frame.position == 0
    return flattened([result, result.frame] if is_unstarted else [result], tracer.outside)


def _is_special(line: BoundSymbol) -> bool:
    is_plain = not line.has(Tag.RANDOM | Tag.EFFECT | Tag.WRITES | Tag.CONSTANT)
    return not is_plain or line.symbol.is_foreign or line.symbol in _PLACED


def _may_be_cast_once(wrapper: torch.Tensor) -> bool:
    """Autocast keeps the cast of such a tensor for later calls."""
    return wrapper.requires_grad and wrapper.is_leaf


def _owns_memory(wrapper: TracedTensor) -> bool:
    return wrapper.alias.parent is None and not torch_internals.is_view(wrapper)
