"""Runs a call as a chain of segments, compiling those that are missing."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from types import CodeType
from typing import Any

from thunder_like import torch_internals
from thunder_like.capture import (
    Break,
    BreakKind,
    Handover,
    History,
    SharedHistory,
    entry_frame,
    frame_key,
    locate,
    slots,
    substitute,
    why_missed,
)
from thunder_like.interpreter import IS_SUPPORTED, Frame, Interpreter
from thunder_like.ir import Tag
from thunder_like.ir.verify import is_strict
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.logs import log
from thunder_like.runtime.segments import GraphBreakError, Options, Place, Segment

MOST_COMPILATIONS = 16  # for one place
MOST_IDLE_SEGMENTS = 500


class Compiler:
    """The cache of one jitted object. It refers to no tensor or module."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._shared = SharedHistory()
        self.entry = self.new_place()
        self.places: dict[Any, Place] = {}
        self.calls = self.misses = 0
        self.latest: Sequence[Segment] = ()  # those that the latest call ran
        self.native: dict[Break, None] = {}  # why calls, or parts of them, were not compiled

    def new_place(self) -> Place:
        return Place(History(self.options.dynamic, self.options.fullgraph, self._shared))

    def stop_tracing(self, code: CodeType) -> None:
        """Later calls run this function natively. Any segment may have stepped into it."""
        if code not in self._shared.native_code:
            self._shared.native_code.add(code)
            self.entry, self.places = self.new_place(), {}

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.calls += 1
        for segment in self.entry.segments:
            found = segment.prologue(function, args, kwargs, None, None)
            if found is None:
                continue
            if segment.stop is not None:
                return _Call(self, function, args, kwargs).run(segment, found)
            self.latest = segment.alone
            try:
                outputs = segment.run(*found[0])
            except Exception as error:
                if not _can_run_again(segment, error):
                    raise
            else:
                return segment.epilogue(outputs, found[1])
            return function(*args, **kwargs)
        return _Call(self, function, args, kwargs).run(None, None)


def _inlined(compiler: Compiler, function: Any, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)


substitute(Compiler.call, _inlined)


def _can_run_again(segment: Segment, error: Exception) -> bool:
    """Running natively gives eager's own error, and just the effects that come before it."""
    line = segment.program.failed_line(error) if segment.program else None
    if line is None:
        return False
    return not is_strict() or any(part.has(Tag.MAY_RAISE) for part in (line, *line.children))


class _Call:
    """One call that is more than a single cached segment."""

    def __init__(self, compiler: Compiler, function: Any, args: Any, kwargs: Any) -> None:
        self._compiler, self._options = compiler, compiler.options
        self._natively = lambda: function(*args, **kwargs)
        self._interpreter = Interpreter(
            [entry_frame(function, args, kwargs)] if IS_SUPPORTED else []
        )
        self._has_compiled = False
        self._idle_segments = self._idle_depth = 0

    def run(self, segment: Segment | None, found: Any) -> Any:
        compiler, interpreter = self._compiler, self._interpreter
        ran: list[Segment] = []
        compiler.latest = ran
        if not IS_SUPPORTED:
            self._give_up("this version of Python is not supported", compiler.entry)
            return self._natively()
        if segment is None:
            segment, found = self._find(compiler.entry)
        while True:
            is_first = interpreter.frames[0].position == 0
            outputs = None
            if segment is not None and segment.epilogue is not None:
                ran.append(segment)
                try:
                    outputs = segment.run(*found[0])
                except Exception as error:
                    if not _can_run_again(segment, error):
                        raise
            if outputs is None and is_first:
                return self._run_natively(segment)
            if segment is None or outputs is None:
                interpreter.run(len(interpreter.frames) - 1)
            elif segment.stop is None:
                return segment.epilogue(outputs, found[1])
            else:
                interpreter.frames = segment.epilogue(outputs, found[1])
                outputs = found = None
                if segment.stop.kind is BreakKind.FRAME:
                    interpreter.run(len(interpreter.frames) - 1)
                else:
                    interpreter.step()
            if interpreter.frames:
                self._watch_for_idling(segment)
            if not interpreter.frames:
                return interpreter.outcome()
            key = tuple([frame_key(frame) for frame in interpreter.frames])
            place = compiler.places.get(key) or compiler.places.setdefault(
                key, compiler.new_place()
            )
            segment, found = self._find(place)

    def _watch_for_idling(self, segment: Segment | None) -> None:
        """A loop of breaks with no tensor work between them is far slower than CPython."""
        frames = self._interpreter.frames
        if segment is None or segment.program is not None:
            self._idle_segments = 0
            return
        self._idle_depth = (
            min(self._idle_depth, len(frames)) if self._idle_segments else len(frames)
        )
        self._idle_segments += 1
        if self._idle_segments % MOST_IDLE_SEGMENTS == 0:
            owners = [frame for frame in frames[: self._idle_depth] if locate([frame])]
            if owners:
                self._note_native(
                    f"{MOST_IDLE_SEGMENTS} breaks in a row have no tensor work between them"
                )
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
        seen = list(place.segments)
        for segment in seen:
            if (found := segment.prologue(*values)) is not None:
                return segment, found
        if mode := torch_internals.unusual_mode():
            self._note_native(f"{mode} is active")
            return None, None
        with compiler_lock.held():
            for segment in place.segments[len(seen) :]:  # another thread's
                if (found := segment.prologue(*values)) is not None:
                    return segment, found
            if len(place.segments) >= MOST_COMPILATIONS and not place.is_native:
                miss = why_missed(place.segments[-1].guards, values)
                reason = (
                    f"it was compiled {MOST_COMPILATIONS} times, and now {miss and miss.reason}"
                )
                self._give_up(reason, place)
            if place.is_native:
                if self._options.fullgraph:
                    raise GraphBreakError(next(reversed(self._compiler.native)))
                return None, None
            return self._compile(place, frames, values)

    def _compile(self, place: Place, frames: list[Frame], values: list[Any]) -> tuple[Any, Any]:
        if not self._has_compiled:
            self._compiler.misses += 1
            place.history.shared.handover = Handover()
        self._has_compiled = True
        try:
            for _ in range(2):  # a module's first import can change what was read before it
                segment = Segment(frames, place.history, self._options)
                if (found := segment.prologue(*values)) is not None:
                    break
            else:
                miss = why_missed(segment.guards, values)
                raise RuntimeError(f"its guards fail at once: {miss and miss.reason}")
        except Exception as error:
            if is_strict() or self._options.fullgraph or self._options.transforms:
                raise
            self._give_up(f"the compiler failed with {type(error).__name__}: {error}", place)
            return None, None
        segment.cause = why_missed(place.segments[-1].guards, values) if place.segments else None
        if segment.stop is None or not self._options.fullgraph:
            place.segments.append(segment)
        log.info("compiled a segment from %s", segment.location or "the start")
        if segment.cause:
            log.info("  again, because %s", segment.cause.reason)
        if segment.stop:
            log.info("  up to %s: %s", segment.stop.location, segment.stop.reason)
        log.debug("%s", segment.guards)
        return segment, found

    def _note_native(self, reason: str) -> Break:
        stop = Break(reason, locate(self._interpreter.frames))
        if stop not in self._compiler.native:
            log.info("running natively from %s: %s", stop.location or "the start", reason)
        self._compiler.native[stop] = None
        if self._options.fullgraph:
            raise GraphBreakError(stop)
        return stop

    def _give_up(self, reason: str, place: Place) -> None:
        if not place.is_native:
            place.is_native = True
            where = self._note_native(reason).location or "a jitted function"
            warnings.warn(f"thunder_like runs {where} natively: {reason}", stacklevel=2)
