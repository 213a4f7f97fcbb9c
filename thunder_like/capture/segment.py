"""Traces from live frames as far as possible.

Note [Breaking earlier]
Usually a segment ends just before the instruction that cannot be traced. But that instruction may
have been half recorded, or the frames may hold something that cannot be rebuilt. Tracing is
deterministic and changes nothing, so the remedy is always the same: trace again, and stop at the
earlier step that caused the trouble.

Note [Drawing twice]
A checkpoint restores the generator and calls a function again, and needs the same random numbers.
One of the two calls may be compiled and the other native. So wherever a call may be one of such a
pair, it draws from eager's own stream.
"""

from __future__ import annotations

import contextlib
import enum
import math
import types
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.blocks.replay import Diverged
from thunder_like.capture.blocks.reuse import Blocks
from thunder_like.capture.epilogue import Epilogue
from thunder_like.capture.guards.checks import Prologue
from thunder_like.capture.guards.frozen import WeightCheck
from thunder_like.capture.guards.history import History
from thunder_like.capture.guards.misses import Change, Miss
from thunder_like.capture.guards.naming import shown
from thunder_like.capture.guards.outside import Outside
from thunder_like.capture.handlers import register_imported
from thunder_like.capture.polyfills import protocols
from thunder_like.capture.python.calls import dispatch
from thunder_like.capture.recording.torch_calls import grouped_by_call
from thunder_like.capture.stops import Earlier, Failed, Unbuildable, Unreadable, WithoutReplay
from thunder_like.capture.tracer import Tracer, slots
from thunder_like.capture.values import is_symbolic
from thunder_like.interpreter import Frame, Operation, decode
from thunder_like.ir import (
    Location,
    Names,
    Obstacle,
    Tag,
    TensorProxy,
    Trace,
    Unsupported,
    building,
)
from thunder_like.ir.numbers import variables_in
from thunder_like.ir.printing import Listing
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.verify import is_strict

MOST_OPERATORS = 50_000
MOST_STEPS_WITHOUT_OPERATORS = 300_000
MOST_ARRAY_ELEMENTS = 256  # that are read or written one by one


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
    obstacle: Obstacle = Obstacle.OTHER


@dataclass
class Capture:
    trace: Trace | None  # None if the segment is to run natively
    frozen: dict[TensorProxy, torch.Tensor]
    guard_weights: Callable[[Container[TensorProxy]], WeightCheck | None]  # given some of those
    epilogue: Listing | None
    stop: Break | None
    catches: bool  # whether the program would catch what some operator raises
    draws_like_eager: bool
    is_trivial: bool  # whether it works only on single elements of NumPy arrays
    # Passes can still add guards, so the prologue is written after them.
    write_prologue: Callable[[], Prologue]


def entry_frame(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Frame:
    return Frame(decode(protocols.enter.__code__), vars(protocols), [function, args, kwargs], [])


@contextlib.contextmanager
def capture(
    frames: Sequence[Frame], history: History, freeze: bool, exact: bool
) -> Iterator[Capture]:
    """The frames are left as they are."""
    history.begin()
    register_imported()
    limit: tuple[int, Break] | None = None
    is_repeated = torch_internals.may_be_recomputed()  # see Note [Drawing twice]
    diverged: list[int] = []
    may_replay = True
    while True:
        with building(Names()) as built, torch_internals.without_saved_tensor_hooks():
            built.draws_like_eager = exact or is_repeated
            tracer = Tracer(built, history, dispatch)
            blocks = Blocks(tracer, diverged, (limit[0] if limit else None) if may_replay else 0)
            try:
                captured = _capture(tracer, blocks, frames, limit, freeze)
                if not exact:
                    _guard_the_stream(tracer, is_repeated)
            except Earlier as earlier:  # see Note [Breaking earlier]
                step = min(earlier.step, limit[0] - 1) if limit else earlier.step
                kind = BreakKind.FAILURE if earlier.failed else BreakKind.STEP
                limit = max(step, 0), Break(str(earlier), None, kind, earlier.obstacle)
                tracer.close()
                continue
            except Diverged:  # see Note [Replaying a block]
                tracer.close()
                continue
            except WithoutReplay:
                may_replay = False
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


def _guard_the_stream(tracer: Tracer, is_repeated: bool) -> None:
    if any(line.has(Tag.RANDOM) and not line.symbol.is_foreign for line in tracer.builder.lines):
        getter = tracer.guards.constant(torch_internals.may_be_recomputed)
        where = "outside" if is_repeated else "inside"
        reason = f"random numbers are now drawn {where} a checkpoint or a backward"
        tracer.guards.forbid(f"{getter}() is not {is_repeated}", Miss(reason, Change.MODE))


def _capture(
    tracer: Tracer, blocks: Blocks, frames: Sequence[Frame], limit: Any, freeze: bool
) -> Capture:
    parameters = tracer.begin(frames)
    if frames[0].position == 0:
        tracer.sequences.argument_names = _parameter_names(frames[0].variables[0])
    stop = _run(tracer, blocks, limit)
    blocks.stop()
    tracer.stop_locating()
    modes = tracer.modes.restore()
    trace, epilogue, kept = None, None, []
    if stop is None or stop.kind is not BreakKind.ERROR:
        if (step := tracer.tensors.first_conflict()) is not None:
            raise Earlier(
                step,
                "a tensor that is written shares memory with another input",
                Obstacle.SHARED_MEMORY,
            )
        rebuilt = Epilogue(tracer)
        try:
            epilogue = rebuilt.listing([*modes, *tracer.warnings])
            tracer.arrays.check(rebuilt.tensors)
        except Unbuildable as error:
            reason = f"{stop.reason} at {stop.location}, and {error}" if stop else str(error)
            obstacle = stop.obstacle if stop else error.obstacle
            raise Earlier(tracer.births.get(error.identity, (0,))[0], reason, obstacle) from None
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

    def write_prologue() -> Prologue:
        tracer.outside.guard_numbers()
        inputs = [proxy.name for proxy in trace.inputs] if trace else []
        return tracer.guards.listing(parameters, inputs, kept)

    return Capture(
        trace,
        frozen,
        tracer.tensors.guard_weights,
        epilogue,
        stop,
        tracer.catches,
        tracer.builder.draws_like_eager,
        bool(tracer.arrays.element_steps) and not (tracer.arrays.has_array_work or tracer.calls),
        write_prologue,
    )


def _run(tracer: Tracer, blocks: Blocks, limit: tuple[int, Break] | None) -> Break | None:
    lines, recorder, outside = tracer.builder.lines, tracer.tensors.recorder, tracer.outside
    entered: list[int] = []  # the step that pushed each frame
    productive, native_steps = 0, outside.history.shared.native_steps
    elements = tracer.arrays.element_steps
    # Where a break would be an error, it is worth waiting longer.
    patience = MOST_STEPS_WITHOUT_OPERATORS * (4 if outside.history.fullgraph else 1)
    frames, last_step = tracer.frames, limit[0] if limit else math.inf
    while frames:
        frame = frames[-1]
        if len(entered) != len(frames):
            entered[len(frames) :] = []
            entered += [tracer.steps - 1] * (len(frames) - len(entered))
        if not native_steps:
            tracer.steps += tracer.move_values(last_step - tracer.steps)
        count, writes, position = len(lines), recorder.writes, frame.position
        fixed = len(outside.fixed)
        stop = None
        if limit is not None and tracer.steps >= limit[0]:
            stop = limit[1]
        elif native_steps and (reason := native_steps.get((frame.code.original, position))):
            stop = Break(reason, None, BreakKind.STEP, Obstacle.KEEPS_CHANGING)
        elif (
            count > MOST_OPERATORS and frame.code.instructions[position].operation is Operation.JUMP
        ):
            reason = f"the trace has reached {MOST_OPERATORS:,} operators"
            stop = Break(reason, None, BreakKind.STEP, Obstacle.LONG_TRACE)
        elif tracer.steps - productive > patience:
            stop = _busy_loop(entered, (tracer.steps + productive) // 2)
        elif len(elements) > MOST_ARRAY_ELEMENTS and not outside.history.fullgraph:
            stop = _busy_loop(entered, elements[len(elements) // 2])
        else:
            try:
                tracer.step()
            except Unbuildable as error:
                raise Earlier(tracer.births.get(error.identity, (0,))[0], str(error)) from None
            except Unreadable as error:
                raise Earlier(tracer.program_step(), str(error), error.obstacle) from None
            except Unsupported as error:
                failed = isinstance(error, Failed)
                effects = Tag.RANDOM | Tag.EFFECT | Tag.MAY_RAISE
                is_half_done = recorder.writes != writes or any(
                    line.has(effects) for line in lines[count:]
                )
                # Tracing again also drops the guards on numbers, which a native step does not need.
                if is_half_done or len(outside.fixed) > fixed:
                    raise Earlier(tracer.steps, str(error), error.obstacle, failed) from None
                kind = BreakKind.FAILURE if failed else BreakKind.STEP
                stop = Break(str(error), None, kind, error.obstacle)
            except TypeError as error:  # most likely a call that does not fit its handler
                if is_strict():
                    raise
                obstacle = Obstacle.RAISES if tracer.is_in_try() else Obstacle.FAULT
                raise Earlier(tracer.steps, f"the tracer failed: {error}", obstacle, True) from None
        if stop is not None:
            frame.position = position + 1
            location = tracer.location()
            frame.position = position
            return stop._replace(reason=shown(stop.reason), location=location)
        if outside.fixed_restless and not outside.history.fullgraph:
            outside.history.shared.handover.numbers |= outside.history.restless_values()
            # See Note [Restless numbers].
            raise Earlier(tracer.steps, _why_restless(outside), Obstacle.RESTLESS)
        if blocks.tape is not None:
            blocks.after_step(frame, frame.code.instructions[position].operation)
        tracer.steps += 1
        if len(lines) > count:
            productive = tracer.steps
            tracer.catches = tracer.catches or tracer.is_in_try()
    if (raised := tracer.error) is not None:
        message = "".join(f": {text}" for text in raised.args[:1] if type(text) is str)
        reason = f"{type(raised).__name__} is raised{message}"
        return Break(reason, tracer.raised_at.get(id(raised)), BreakKind.ERROR, Obstacle.RAISES)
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
    handover.numbers |= {(type(x.hint), x.hint) for x in symbols}
    handover.numbers |= outside.history.restless_values()
    tensors = [*tracer.tensors.by_proxy, *(x for n in tracer.builder.lines for x in n.outputs)]
    sizes = (size for x in tensors for size in x.shape)
    handover.steady_sizes.update(size for size in sizes if type(size) is int)


def _busy_loop(entered: list[int], halfway: int) -> Break:
    """Leave to CPython the innermost function that has been running for most of the time."""
    reason = "a long stretch of Python uses no tensors"
    step = max(step for step in entered if step <= halfway)
    if step >= 0:
        raise Earlier(step, reason, Obstacle.BUSY_PYTHON)
    return Break(reason, None, BreakKind.FRAME, Obstacle.BUSY_PYTHON)


def _trace(tracer: Tracer, epilogue: Epilogue) -> Trace:
    built, tensors = tracer.builder, tracer.tensors
    built.location = None
    output = tuple(tensors.recorder.finish(epilogue.tensors, epilogue.spent))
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
