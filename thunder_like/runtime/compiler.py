"""Runs a call as a chain of segments, compiling those that are missing."""

from __future__ import annotations

import inspect
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from types import CodeType
from typing import Any

import torch

from thunder_like import private_names, torch_internals
from thunder_like.capture import (
    Break,
    BreakKind,
    Change,
    Handover,
    History,
    Miss,
    SharedHistory,
    entry_frame,
    frame_key,
    handles,
    locate,
    site_of,
    slots,
    why_missed,
)
from thunder_like.interpreter import IS_SUPPORTED, Frame, Interpreter
from thunder_like.ir import Location, Obstacle, Tag
from thunder_like.ir.verify import is_strict
from thunder_like.ops.finding import CheckFailed
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.logs import log
from thunder_like.runtime.places import Place
from thunder_like.runtime.segments import GraphBreakError, Options, Segment

MOST_IDLE_SEGMENTS = 500
MOST_NATIVE_STEPS = 8  # that are set aside because what they read keeps changing
MOST_SURPRISES, RARELY = 1, 20  # a check may fail once, and then in one call of so many
# Every break compares with these, and looking up a member of an enumeration is slow.
_FRAME, _BACKWARD, _FAULT = BreakKind.FRAME, Obstacle.BACKWARD, Obstacle.FAULT


class Run(list[Segment]):
    """The segments of a call that is more than one, and how long its parts took."""

    compiled_seconds = native_seconds = 0.0

    def natively(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            self.native_seconds += time.perf_counter() - start


class Compiler:
    """The cache of one jitted object. It refers to no tensor or module."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.reset()

    def reset(self) -> None:
        self.shared = SharedHistory()
        self.entry = self.new_place()
        self.places: dict[Any, Place] = {}
        self.calls = self.misses = 0
        self.surprises: Counter[Location | None] = Counter()  # how often each check has failed
        self.is_inlined = False  # whether another jitted object has traced a call of this one
        self.latest: Sequence[Segment] = ()  # those that the latest call ran
        self.native: dict[Break, None] = {}  # why calls, or parts of them, were not compiled

    def new_place(self) -> Place:
        options = self.options
        return Place(History(options.dynamic, options.fullgraph, self.shared), options.freeze)

    def stop_tracing(self, code: CodeType) -> None:
        """Later calls run this function natively. Any segment may have stepped into it."""
        if code not in self.shared.native_code:
            self.shared.native_code.add(code)
            self.entry, self.places = self.new_place(), {}

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        has_missed = False
        for segment in self.entry.order:
            found = segment.prologue(function, args, kwargs, None, None)
            if found is None:
                has_missed = True
                continue
            if has_missed and segment in self.latest:  # twice in a row, as in decoding
                self.entry.promote(segment)
            if segment.stop is not None:
                return _Call(self, function, args, kwargs).run(segment, found)
            self.latest = segment.alone
            try:
                outputs = segment.run(*found[0])
            except Exception as error:
                if (failure := _failure(segment, error)) is None:
                    raise
            else:
                return segment.epilogue(outputs, found[1])
            self.latest = run = Run(segment.alone)
            result = run.natively(function, *args, **kwargs)
            self.note_failure(failure)
            return result
        segment = None  # type: ignore[assignment]  # so that compiling can free it
        return _Call(self, function, args, kwargs).run(None, None)

    def call_natively(self, reason: str, function: Any, args: Any, kwargs: Any) -> Any:
        self.calls += 1
        self.latest = ()
        self.note(Break(reason, None, obstacle=Obstacle.SWITCHED_OFF))
        return function(*args, **kwargs)

    def note_failure(self, failure: Break) -> None:
        """A segment has failed, and then run natively without an error."""
        if failure.obstacle is not Obstacle.UNEXPECTED:
            self.note(failure, warns=failure.obstacle is Obstacle.FAULT)
            return
        self.note(failure, warns=self.options.fullgraph)
        self.surprises[failure.location] += 1
        is_common = self.surprises[failure.location] > MOST_SURPRISES + self.calls // RARELY
        steps = self.shared.assuming.get(failure.location) if failure.location else None
        if is_common and steps and not self.options.fullgraph:
            self.shared.native_steps |= dict.fromkeys(steps, "what it finds keeps changing")
            self.entry, self.places = self.new_place(), {}

    def note(self, stop: Break, warns: bool = False, what: str = "") -> None:
        """Record why something was not compiled. Each reason is told once."""
        # The messages of these may quote values that keep changing.
        if stop.obstacle in (Obstacle.FAULT, Obstacle.UNEXPECTED):
            same = (
                x for x in self.native if (x.location, x.obstacle) == (stop.location, stop.obstacle)
            )
            stop = next(same, stop)
        if stop not in self.native:
            self.native[stop] = None
            log.info("running natively from %s: %s", stop.location or "the start", stop.reason)
            if warns:
                where = f" at {stop.location}" if stop.location else ""
                message = f"thunder_like runs {what or 'a call'} natively{where}\n{stop.reason}"
                warnings.warn(message, stacklevel=1)


@handles(Compiler.call)
def _inline(tracer: Any, compiler: Compiler, function: Any, args: Any, kwargs: Any) -> Any:
    compiler.is_inlined = True
    return tracer.call(_inlined, (function, args, kwargs), {})


def _inlined(function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


def definition(function: Any) -> tuple[str, Location | None]:
    """The name and first line of the Python that calling something runs."""
    inner = function.forward if isinstance(function, torch.nn.Module) else function
    code = getattr(inspect.unwrap(inner), "__code__", None)
    if type(code) is not CodeType:
        return getattr(function, "__qualname__", type(function).__qualname__), None
    return code.co_qualname, Location(code.co_filename, code.co_firstlineno)


def _failure(segment: Segment, error: Exception) -> Break | None:
    """What to note if the call does not raise natively. None if it cannot safely be run again.

    Running natively gives eager's own error, and just the effects that come before it.
    """
    line = segment.program.failed_line(error) if segment.program else None
    if line is None:
        return None
    if isinstance(error, CheckFailed):
        return Break(str(error), line.location, obstacle=Obstacle.UNEXPECTED)
    may_raise = any(part.has(Tag.MAY_RAISE) for part in (line, *line.children))
    if is_strict() and not may_raise:
        return None
    reason = f"compiled code raised {type(error).__name__}"
    if may_raise and segment.catches:
        return Break(f"{reason} inside a `try`", line.location, obstacle=Obstacle.RAISES)
    message = "".join(f": {text}" for text in str(error).strip().splitlines()[:1])
    return Break(f"{reason}, and eager did not{message}", line.location, obstacle=Obstacle.FAULT)


class _Call:
    """One call that is more than a single cached segment."""

    def __init__(self, compiler: Compiler, function: Any, args: Any, kwargs: Any) -> None:
        self._compiler, self._options, self._function = compiler, compiler.options, function
        self._ran = ran = Run()
        self._natively = lambda: ran.natively(function, *args, **kwargs)
        self._interpreter = Interpreter(
            [entry_frame(function, args, kwargs)] if IS_SUPPORTED else []
        )
        self._has_compiled = False
        self._idle_segments = self._idle_depth = 0
        self._failures: list[Break] = []  # ours, unless the call ends in an error natively too

    def run(self, segment: Segment | None, found: Any) -> Any:
        compiler, interpreter, clock = self._compiler, self._interpreter, time.perf_counter
        ran = compiler.latest = self._ran
        if not IS_SUPPORTED:
            stop = Break(
                "this version of Python is not supported", None, obstacle=Obstacle.PYTHON_VERSION
            )
            if self._options.fullgraph:
                raise GraphBreakError(stop)
            compiler.note(stop, warns=True)
            return self._natively()
        if segment is None:
            if reason := private_names.why_without(private_names.COMPILING):
                return self._run_without_compiling(reason)
            segment, found = self._find(compiler.entry)
        while True:
            is_first = interpreter.frames[0].position == 0
            start = clock()
            outputs = None if segment is None else self._outputs(segment, found)
            if outputs is None and is_first:
                return self._finished(self._run_natively(segment))
            if segment is None or outputs is None:
                ran.natively(interpreter.run, len(interpreter.frames) - 1)
            else:
                ran.compiled_seconds += clock() - start
                if segment.stop is None:
                    return self._finished(segment.epilogue(outputs, found[1]))
                interpreter.frames = segment.epilogue(outputs, found[1])
                outputs = found = None
                start = clock()
                if segment.stop.kind is _FRAME:
                    interpreter.run(len(interpreter.frames) - 1)
                else:
                    interpreter.step()
                if segment.stop.obstacle is not _BACKWARD:  # which runs compiled code
                    ran.native_seconds += clock() - start
            if interpreter.frames:
                self._watch_for_idling(segment)
            if not interpreter.frames:
                return self._finished(interpreter.outcome())
            key = tuple([frame_key(frame) for frame in interpreter.frames])
            place = compiler.places.get(key) or compiler.places.setdefault(
                key, compiler.new_place()
            )
            segment, found = self._find(place)

    def _run_without_compiling(self, reason: str) -> Any:
        stop = Break(reason, None, obstacle=Obstacle.TORCH_VERSION)
        if self._options.fullgraph:
            raise GraphBreakError(stop)
        private_names.warn_of_missing()
        self._compiler.note(stop)
        return self._natively()

    def _outputs(self, segment: Segment, found: Any) -> Any:
        """None if the segment has to run natively."""
        stop = segment.stop
        if stop is not None and stop.obstacle is _FAULT:
            self._failures.append(stop)
        if segment.epilogue is None:
            if stop is not None and stop.kind is BreakKind.ERROR and not self._options.fullgraph:
                reason = f"only while tracing, {stop.reason}"
                self._failures.append(Break(reason, stop.location, obstacle=Obstacle.FAULT))
            return None
        self._ran.append(segment)
        try:
            return segment.run(*found[0])
        except Exception as error:
            if (failure := _failure(segment, error)) is None:
                raise
            self._failures.append(failure)
            return None

    def _finished(self, result: Any) -> Any:
        for failure in self._failures:
            self._compiler.note_failure(failure)
        return result

    def _watch_for_idling(self, segment: Segment | None) -> None:
        """A loop of breaks with no tensor work between them is far slower than CPython."""
        frames = self._interpreter.frames
        if segment is None or (segment.program is not None and not segment.is_trivial):
            self._idle_segments = 0
            return
        self._idle_depth = (
            min(self._idle_depth, len(frames)) if self._idle_segments else len(frames)
        )
        self._idle_segments += 1
        if self._idle_segments % MOST_IDLE_SEGMENTS == 0:
            owners = [frame for frame in frames[: self._idle_depth] if locate([frame])]
            if owners:
                reason = f"{MOST_IDLE_SEGMENTS} breaks in a row have no tensor work between them"
                self._note_native(reason, Obstacle.BUSY_PYTHON)
                self._compiler.stop_tracing(owners[-1].code.original)
                self._interpreter.run(frames.index(owners[-1]))

    def _run_natively(self, segment: Segment | None) -> Any:
        self._interpreter.frames.clear()
        result = self._natively()
        stop = segment and segment.stop
        if stop and self._options.fullgraph:
            raise GraphBreakError(stop)
        if stop and stop.kind is BreakKind.ERROR and is_strict():
            raise RuntimeError(f"only while tracing, {stop.reason}, at {stop.location}")
        return result

    def _find(self, place: Place) -> tuple[Segment | None, Any]:
        frames = self._interpreter.frames
        values = [value for frame in frames for value in slots(frame)]
        count = place.additions
        if (hit := place.find(values)) is not None:
            return hit
        if mode := torch_internals.unusual_mode():
            self._note_native(f"{mode} is active", Obstacle.MODE)
            return None, None
        with compiler_lock.held():
            if place.additions != count and (hit := place.find(values)):  # another thread's
                return hit
            miss = None if place.is_native else place.why_missed(values)
            if miss is not None:
                self._keep_to_the_limit(place, miss)
            if place.is_native:
                if self._options.fullgraph:
                    raise GraphBreakError(next(reversed(self._compiler.native)))
                return None, None
            return self._compile(place, frames, values, miss)

    def _keep_to_the_limit(self, place: Place, miss: Miss) -> None:
        """Past it, give up as little as will stop the compiling: freezing, one step, or all."""
        native = self._compiler.shared.native_steps
        is_spent = place.compilations >= self._options.max_compilations
        if not (is_spent or (native and place.repeats(miss))):
            return
        miss, _ = place.commonest(miss)
        times = "once" if place.compilations == 1 else f"{place.compilations} times"
        reason = f"it was compiled {times}, and now {miss.reason}"
        site = miss.site
        if is_spent and miss.change is Change.WEIGHT:
            place.stop_freezing()
            name, top = definition(self._function)
            message = f"thunder_like no longer freezes the weights of {name}, at {top}\n{reason}"
            warnings.warn(message, stacklevel=1)
        elif (
            site is not None
            and place.can_avoid(site)
            and (site.step in native or len(native) < MOST_NATIVE_STEPS)
            and not self._options.fullgraph
        ):
            place.begin_round(site)
            warns = is_spent and all(site.location != x.location for x in self._compiler.native)
            native.setdefault(site.step, reason)
            stop = Break(native[site.step], site.location, obstacle=Obstacle.KEEPS_CHANGING)
            self._compiler.note(stop, warns, f"one step of {site.function}")
        elif is_spent:
            place.is_native = True
            self._note_native(reason, Obstacle.KEEPS_CHANGING, warns=True, at=miss.location)

    def _compile(
        self, place: Place, frames: list[Frame], values: list[Any], cause: Miss | None
    ) -> tuple[Any, Any]:
        if not self._has_compiled:
            self._compiler.misses += 1
            place.history.shared.handover = Handover()
        self._has_compiled = True
        try:
            for _ in range(2):  # a module's first import can change what was read before it
                segment = Segment(frames, place.history, self._options, place.freezes)
                if (found := segment.prologue(*values)) is not None:
                    break
            else:
                miss = why_missed([segment.guards], values)
                raise RuntimeError(f"its guards fail at once: {miss and miss.reason}")
        except Exception as error:
            if is_strict() or self._options.fullgraph or self._options.transforms:
                raise
            place.is_native = True
            reason = f"the compiler failed with {type(error).__name__}: {error}"
            self._note_native(reason, Obstacle.FAULT, warns=True)
            return None, None
        if segment.stop is None or not self._options.fullgraph:
            place.add(segment, cause, values)
        log.info("compiled a segment from %s", segment.location or "the start")
        if cause:
            log.info("  again, because %s", cause.reason)
        if segment.stop:
            log.info("  up to %s: %s", segment.stop.location, segment.stop.reason)
        log.debug("%s", segment.guards)
        return segment, found

    def _note_native(
        self, reason: str, obstacle: Obstacle, warns: bool = False, at: Location | None = None
    ) -> None:
        """The rest of the innermost function runs natively."""
        site = site_of(self._interpreter.frames)
        name, top = definition(self._function) if warns and not site else ("", None)
        stop = Break(reason, at or (site.location if site else top), obstacle=obstacle)
        what = f"the rest of {site.function}" if site else name
        self._compiler.note(stop, warns and not self._options.fullgraph, what)
        if self._options.fullgraph:
            raise GraphBreakError(stop)
