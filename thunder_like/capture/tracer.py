"""The interpreter that traces: it runs on guarded values, and changes nothing outside."""

from __future__ import annotations

import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.capture.effects.arrays import Arrays
from thunder_like.capture.effects.classes import Classes
from thunder_like.capture.effects.histories import Histories
from thunder_like.capture.effects.mappings import Mappings
from thunder_like.capture.effects.modes import Modes
from thunder_like.capture.effects.reaching import Snapshot
from thunder_like.capture.effects.sequences import Sequences
from thunder_like.capture.effects.tensors import Tensors
from thunder_like.capture.guards.history import History
from thunder_like.capture.guards.naming import Paths
from thunder_like.capture.guards.outside import Known, Outside
from thunder_like.capture.guards.prologue import Guards, Source, Stability
from thunder_like.capture.locations import Site, is_own, locate, site_of
from thunder_like.capture.polyfills import OWN_NAMESPACES
from thunder_like.capture.values import is_constant
from thunder_like.interpreter import UNBOUND, Frame, Generator, Interpreter, semantics
from thunder_like.ir import BoundSymbol, Location, Unsupported
from thunder_like.ir.symbols import Builder

_truth = operator.truth
_COUNTING = frozenset(map(id, (operator.lt, operator.ne, operator.iadd)))  # as loops do
_MATCHING = (
    semantics.exception_matches, semantics.read_global, semantics.build_tuple, getattr,
    operator.truth,
)  # fmt: skip


def slots(frame: Frame) -> list[Any]:
    """All the values that a frame holds."""
    return [*frame.variables, *frame.stack, frame.handled, frame.generator]


def frame_key(frame: Frame | None) -> Any:
    """All about a frame but its values."""
    if frame is None:
        return None
    unbound = tuple([value is UNBOUND for value in (*frame.variables, *frame.stack)])
    return frame.code, id(frame.globals), frame.position, frame.generator is None, unbound


# Carries out a call, and returns its result or a frame that will give the result.
Dispatch = Callable[["Tracer", Any, Sequence[Any], dict[str, Any]], Any]


class Tracer(Interpreter):
    def __init__(self, builder: Builder, history: History, dispatch: Dispatch) -> None:
        super().__init__([])
        self.builder = builder
        # A tape puts itself in place of these two while a block is written down.
        self.dispatch = dispatch
        self.dispatch_torch: Dispatch | None = None
        # Given a module, its `forward` and the arguments. See Note [Replaying a block].
        self.call_block: Callable[[Any, Any, Sequence[Any], dict[str, Any]], Any]
        self.is_nested = False  # whether a handler is running frames to their end
        self.has_replayed = False
        self.steps = 0
        self.guards = Guards(builder.names, self.site)
        self.outside = Outside(self.guards, history)
        self.outside.environment.locate = self.site
        self._paths = Paths()
        self.classes = Classes(self.outside)
        self.sequences = Sequences(self.outside)
        self.mappings = Mappings(self.outside, self.classes, self.sequences)
        self.tensors = Tensors(self.outside, self.classes, self.note_assumption)
        self.histories = Histories()
        self.modes = Modes(self.guards)
        self.arrays = Arrays()
        self.calls: list[BoundSymbol] = []  # the torch calls, each with its lines
        self.cached_calls: dict[Known, dict[str, int]] = {}  # each function's, numbered
        self.entered: set[Known] = set()  # the functions whose code is guarded
        self.cell_writes: dict[Known, Any] = {}
        self.field_writes: dict[tuple[Known, Any], Any] = {}
        self.generator_shadows: dict[Known, Generator] = {}
        self.new_generators: list[Generator] = []
        # See Note [Assumptions about a custom function]. Each has its step and a reason.
        self.contexts: list[tuple[Snapshot, tuple[int, str]]] = []
        self.births: dict[int, tuple[int, Any]] = {}  # the step that made each fresh value
        self.observer: Callable[[Tracer, Any, Sequence[Any], Any], None] | None = None
        # What our own helpers make is blamed on the step of the program that called them.
        self._helpers: dict[Frame, int] = {}
        self.raised_at: dict[int, Location | None] = {}
        self.warnings: list[tuple[Any, ...]] = []  # calls for the epilogue to make
        self.catches = False  # whether the program would catch what some operator raises
        self.unbuildable: dict[int, str] = {}  # stand-ins that cannot leave the trace, and why

    def begin(self, frames: Sequence[Frame]) -> list[str]:
        """Take up real frames. Returns the prologue's parameters, one for each of their slots."""
        parameters = []
        for real in frames:
            paths = self._paths.of_slots(real)
            names = [self.guards.names.like(path) for path in paths]
            sources = list(map(Source, names, paths))
            frame = self._shadow_frame(real, sources)
            if real.generator is not None:
                known = self.outside.find(self.outside.load(real.generator, sources[-1]))
                assert known is not None
                frame.generator = self.generator_shadows[known] = Generator(frame)
            self.frames.append(frame)
            parameters += names
        return parameters

    def _shadow_frame(self, real: Frame, sources: list[Source]) -> Frame:
        *values, handled, _ = map(self.outside.defer, slots(real), sources)
        count = len(real.variables)
        return Frame(
            real.code, real.globals, values[:count], values[count:], real.position, handled
        )

    def generator(self, generator: Generator) -> Generator:
        """One that can be advanced without changing anything outside."""
        known = self.outside.find(generator)
        if known is None:
            return generator
        if known not in self.generator_shadows:
            real, guards = generator.frame, self.guards
            key = f"{guards.constant(frame_key)}({known.name}.frame)"
            guards.forbid(
                f"{key} != {guards.constant(frame_key(real), 'place')}",
                f"{known.path} has moved on",
            )
            frame = None
            if real is not None:
                if real.generator is not None:
                    raise Unsupported("a generator is resumed while it runs")
                guards.constant(real.globals)  # the key holds only its identity
                name = guards.variable(
                    known.reaching(f"{guards.constant(slots)}({known.name}.frame)", ".slots")
                )
                paths = self._paths.of_slots(real, known.path)
                sources = [
                    Source(f"{name}[{i}]", path, Stability.FREE) for i, path in enumerate(paths)
                ]
                frame = self._shadow_frame(real, sources)
            known.is_changed = True
            self.generator_shadows[known] = Generator(frame)
        return self.generator_shadows[known]

    def new_generator(self, frame: Frame) -> Generator:
        self.new_generators.append(Generator(frame))
        return self.new_generators[-1]

    def closes_quietly(self, generator: Generator) -> bool:
        """Whether closing it only passes `except` clauses by, so that the time does not matter."""

        def forbid_work(tracer: Tracer, function: Any, args: Any, result: Any) -> None:
            is_helper = id(tracer.frames[-1].globals) in OWN_NAMESPACES
            if not is_helper and function not in _MATCHING:
                raise Unsupported("it has work left to do")

        before = self.frames, self.result, self.observer
        self.frames, self.observer = [], forbid_work
        try:
            self.frames.append(self.call(Generator.close, (generator,), {}))
            self.run()
            return self.error is None
        except Unsupported:
            return False
        finally:
            self.frames, self.result, self.observer = before
            self.error = None

    def location(self) -> Location | None:
        return locate(self.frames)

    def site(self) -> Site | None:
        return site_of(self.frames)

    def note_assumption(self) -> None:
        """The running step adds a check. If that keeps failing, the step must run natively."""
        if site := self.site():
            self.outside.history.shared.assuming.setdefault(site.location, set()).add(site.step)

    def stop_locating(self) -> None:
        """Guards that are added from now on belong to no line."""
        self.guards.locate = self.outside.environment.locate = lambda: None

    def is_in_try(self) -> bool:
        for frame in self.frames:
            code = frame.code
            has_try = code.except_clauses and frame.position and not is_own(code)
            if has_try and code.is_in_try(frame.position - 1):
                return True
        return False

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is _truth and len(args) == 1 and type(args[0]) is bool:  # as in most branches
            return args[0]
        is_counting = len(args) == 2 and type(args[0]) is int and type(args[1]) is int
        if (
            is_counting
            and id(function) in _COUNTING
            and not (kwargs or self.dispatch_torch or self.observer)
        ):
            return function(*args)
        result = self.dispatch(self, function, args, kwargs)
        if self.observer is not None and type(result) is not Frame:
            self.observer(self, function, (*args, *kwargs.values()), result)
        if type(result) is Frame:
            if id(result.globals) in OWN_NAMESPACES:
                self._helpers[result] = self.program_step()
        elif id(result) not in self.births and not is_constant(result):
            self.births[id(result)] = self.program_step(), result
        return result

    def program_step(self) -> int:
        """This step, or inside one of our helpers the step of the program that called it."""
        return self._helpers.get(self.frames[-1], self.steps) if self.frames else self.steps

    def elements(self, sequence: Any) -> Sequence[Any]:
        items: Sequence[Any] = self.dispatch(self, tuple, (sequence,), {})
        return items

    def run(self, depth: int = 0) -> None:
        outer, self.is_nested = self.is_nested, True
        try:
            super().run(depth)
        finally:
            self.is_nested = outer

    def raising(self, error: BaseException) -> None:
        if self.outside.find(error):
            raise Unsupported("an exception that the traced code did not make is raised")

    def dropping(self, value: Any) -> None:
        if type(value) is Generator and (known := self.outside.find(value)):
            is_unfinished = self.generator_shadows.get(known, value).needs_closing
        else:
            is_unfinished = type(value) is types.GeneratorType and value.gi_suspended
        if is_unfinished:
            raise Unsupported("a generator is dropped before it has finished")

    def passing(self, error: BaseException, frame: Frame) -> None:
        super().passing(error, frame)
        self.births.setdefault(id(error), (self.steps, error))
        self.raised_at.setdefault(id(error), self.location())

    def namespace(self, frame: Frame) -> dict[str, Any]:
        if id(frame.globals) not in OWN_NAMESPACES:
            self.outside.namespace(frame.globals)
        return frame.globals

    def close(self) -> None:
        """Let go of the program's objects now, and not at the next garbage collection."""
        self.modes.restore()
        for generator in (*self.new_generators, *self.generator_shadows.values()):
            generator.frame = None  # or its finalizer would run traced code natively
        self.stop_locating()
        self.outside.environment.before_fixing = lambda value: None
        for part in (self.outside, self.tensors, self.guards, self):
            vars(part).clear()
