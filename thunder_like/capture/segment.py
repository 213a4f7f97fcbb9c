"""Traces from live frames as far as possible.

Note [Breaking earlier]
Usually a segment ends just before the instruction that cannot be traced. But that instruction may
have been half recorded, or the frames may hold something that cannot be rebuilt. Tracing is
deterministic and changes nothing, so the remedy is always the same: trace again, and stop at the
earlier step that caused the trouble.
"""

from __future__ import annotations

import contextlib
import enum
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.history import History
from thunder_like.capture.outside import Outside
from thunder_like.capture.polyfills import protocols
from thunder_like.capture.rebuilding import Epilogue
from thunder_like.capture.stops import Earlier, Failed, Unbuildable, Unreadable
from thunder_like.capture.torch_calls import grouped_by_call
from thunder_like.capture.tracer import Tracer, slots
from thunder_like.capture.values import is_symbolic
from thunder_like.interpreter import Frame, Operation, decode
from thunder_like.ir import Location, Names, Tag, TensorProxy, Trace, Unsupported, building
from thunder_like.ir.numbers import variables_in
from thunder_like.ir.printing import Listing
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.verify import is_strict

MOST_OPERATORS = 50_000
MOST_STEPS_WITHOUT_OPERATORS = 300_000


class BreakKind(enum.Enum):
    STEP = "one instruction runs natively"
    FAILURE = "so does one that may well raise"
    FRAME = "the rest of the innermost function runs natively"
    ERROR = "the call raises, so all of it runs natively"


class Break(NamedTuple):
    """Why a segment ends before its call does."""

    reason: str
    location: Location | None
    kind: BreakKind = BreakKind.STEP


@dataclass
class Capture:
    trace: Trace | None  # None if the segment is to run natively
    frozen: dict[TensorProxy, torch.Tensor]
    epilogue: Listing | None
    stop: Break | None
    # Passes can still add guards, so the prologue is written after them.
    write_prologue: Callable[[], Listing]


def entry_frame(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
    return Frame(decode(protocols.enter.__code__), vars(protocols), [function, args, kwargs], [])


@contextlib.contextmanager
def capture(frames: Sequence[Frame], history: History, freeze: bool) -> Iterator[Capture]:
    """The frames are left as they are."""
    history.begin()
    limit: tuple[int, str, BreakKind] | None = None
    while True:
        with building(Names()) as built, torch_internals.without_saved_tensor_hooks():
            tracer = Tracer(built, history)
            try:
                captured = _capture(tracer, frames, limit, freeze)
            except Earlier as earlier:  # see Note [Breaking earlier]
                step = min(earlier.step, limit[0] - 1) if limit else earlier.step
                kind = BreakKind.FAILURE if earlier.failed else BreakKind.STEP
                limit = max(step, 0), str(earlier), kind
                tracer.close()
                continue
            except BaseException:
                tracer.close()
                raise
        try:
            yield captured
        finally:
            tracer.close()
        return


def _capture(tracer: Tracer, frames: Sequence[Frame], limit: Any, freeze: bool) -> Capture:
    parameters = tracer.begin(frames)
    if frames[0].position == 0:
        tracer.sequences.argument_names = _parameter_names(frames[0].variables[0])
    stop = _run(tracer, limit)
    modes = tracer.modes.restore()
    trace, epilogue, kept = None, None, []
    if stop is None or stop.kind is not BreakKind.ERROR:
        if (step := tracer.tensors.first_conflict()) is not None:
            raise Earlier(step, "a tensor that is written shares memory with another input")
        rebuilt = Epilogue(tracer)
        try:
            epilogue = rebuilt.listing([*modes, *tracer.warnings])
            tracer.arrays.check(rebuilt.tensors)
        except Unbuildable as error:
            reason = f"{stop.reason} at {stop.location}, and {error}" if stop else str(error)
            raise Earlier(tracer.births.get(error.identity, (0,))[0], reason) from None
        except RecursionError:
            raise Earlier(0, "a value is nested too deeply") from None
        for snapshot, undoing in tracer.contexts:
            if snapshot.has_changed() or any(map(rebuilt.makes, snapshot.mutable)):
                raise Earlier(*undoing)
        trace, kept = _trace(tracer, rebuilt), list(rebuilt.kept)
    if stop is not None and tracer.outside.history.shared.handover.numbers:
        _hand_over(tracer)
    tracer.outside.guard_distinctness()
    frozen = tracer.tensors.add_guards(freeze)

    def write_prologue() -> Listing:
        tracer.outside.guard_numbers()
        inputs = [proxy.name for proxy in trace.inputs] if trace else []
        return tracer.guards.listing(parameters, inputs, kept)

    return Capture(trace, frozen, epilogue, stop, write_prologue)


def _run(tracer: Tracer, limit: tuple[int, str, BreakKind] | None) -> Break | None:
    lines, recorder, outside = tracer.builder.lines, tracer.tensors.recorder, tracer.outside
    entered: list[int] = []  # the step that pushed each frame
    productive = 0
    # Where a break would be an error, it is worth waiting longer.
    patience = MOST_STEPS_WITHOUT_OPERATORS * (4 if outside.history.fullgraph else 1)
    while tracer.frames:
        frame = tracer.frames[-1]
        entered[len(tracer.frames) :] = []
        entered += [tracer.steps - 1] * (len(tracer.frames) - len(entered))
        count, writes, position = len(lines), recorder.writes, frame.position
        fixed = len(outside.fixed)
        stop = None
        if limit is not None and tracer.steps >= limit[0]:
            stop = limit[1:]
        elif (
            count > MOST_OPERATORS and frame.code.instructions[position].operation is Operation.JUMP
        ):
            stop = f"the trace has reached {MOST_OPERATORS:,} operators", BreakKind.STEP
        elif tracer.steps - productive > patience:
            stop = _busy_loop(entered, (tracer.steps + productive) // 2)
        else:
            try:
                tracer.step()
            except Unbuildable as error:
                raise Earlier(tracer.births.get(error.identity, (0,))[0], str(error)) from None
            except Unreadable as error:
                raise Earlier(tracer.program_step(), str(error)) from None
            except Unsupported as error:
                failed = isinstance(error, Failed)
                effects = Tag.RANDOM | Tag.EFFECT | Tag.MAY_RAISE
                if recorder.writes != writes or any(line.has(effects) for line in lines[count:]):
                    raise Earlier(tracer.steps, str(error), failed) from None
                if len(outside.fixed) > fixed:  # a native step needs no guard on its numbers
                    raise Earlier(tracer.steps, str(error), failed) from None
                stop = str(error), BreakKind.FAILURE if failed else BreakKind.STEP
            except TypeError as error:  # most likely a call that does not fit its handler
                if is_strict():
                    raise
                raise Earlier(tracer.steps, f"the tracer failed: {error}", failed=True) from None
        if stop is not None:
            frame.position = position + 1
            location = tracer.location()
            frame.position = position
            return Break(stop[0], location, stop[1])
        if outside.fixed_restless and not outside.history.fullgraph:
            outside.history.shared.handover.numbers |= outside.history.restless_values()
            raise Earlier(tracer.steps, _why_restless(outside))  # see Note [Restless numbers]
        tracer.steps += 1
        if len(lines) > count:
            productive = tracer.steps
    if (raised := tracer.error) is not None:
        message = "".join(f": {text}" for text in raised.args[:1] if type(text) is str)
        reason = f"{type(raised).__name__} is raised{message}"
        return Break(reason, tracer.raised_at.get(id(raised)), BreakKind.ERROR)
    return None


def _why_restless(outside: Outside) -> str:
    variables = [
        x for x in variables_in(outside.fixed_restless) if x in outside.environment.restless
    ]
    subject = outside.numbers[variables[0]] if variables else "a value"
    return f"{subject} keeps changing, and this step takes it only as a constant"


def _hand_over(tracer: Tracer) -> None:
    """Tell the places after a break what is restless, and which sizes are not."""
    outside, handover = tracer.outside, tracer.outside.history.shared.handover
    held = [value for frame in tracer.frames for value in slots(frame)]
    symbols = [x for x in held if is_symbolic(x) and outside.is_restless(x)]
    handover.numbers |= {
        (type(x.hint), x.hint) for x in symbols
    } | outside.history.restless_values()
    tensors = [*tracer.tensors.by_proxy, *(x for n in tracer.builder.lines for x in n.outputs)]
    sizes = (size for x in tensors for size in x.shape)
    handover.steady_sizes.update(size for size in sizes if type(size) is int)


def _busy_loop(entered: list[int], halfway: int) -> tuple[str, BreakKind]:
    """Leave to CPython the innermost function that has been running for most of the time."""
    reason = "a long stretch of Python uses no tensors"
    step = max(step for step in entered if step <= halfway)
    if step >= 0:
        raise Earlier(step, reason)
    return reason, BreakKind.FRAME


def _trace(tracer: Tracer, epilogue: Epilogue) -> Trace:
    built, tensors = tracer.builder, tracer.tensors
    built.location = None
    output = tuple(tensors.recorder.finish(epilogue.tensors))
    used = {*(x for line in built.lines for x in line.inputs), *tensors_in(output)}
    inputs = [entry.proxy for entry in tensors.inputs.values() if entry.proxy in used]
    numbers = list(tracer.outside.numbers) if built.lines else []
    trace = Trace(
        "computation", [*inputs, *numbers], built.lines, output, built.names, "As captured"
    )
    trace.differentiable = any(proxy.requires_grad for proxy in inputs)
    return grouped_by_call(trace, tracer.calls)


def _parameter_names(function: Any) -> tuple[str, ...]:
    """Only to give a call's arguments their names in traces."""
    skipped = 0
    if issubclass(type(function), torch.nn.Module):
        function, skipped = type(function).forward, 1
    elif type(function) is types.MethodType:
        function, skipped = function.__func__, 1
    while type(function) is types.FunctionType and "__wrapped__" in vars(function):
        function = vars(function)["__wrapped__"]
    if type(function) is not types.FunctionType:
        return ()
    return function.__code__.co_varnames[skipped : function.__code__.co_argcount]
