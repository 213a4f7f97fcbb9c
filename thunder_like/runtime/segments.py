"""A compiled stretch of a call: guards, a program, and what to do with its results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from typing import Any

from thunder_like import torch_internals
from thunder_like.capture import Break, BreakKind, History, capture, locate
from thunder_like.executors.base import Executor
from thunder_like.executors.selection import name_if_built_in, resolve
from thunder_like.interpreter import Frame
from thunder_like.ir import Location
from thunder_like.ir.proxies import tensors_in
from thunder_like.runtime.pipeline import Compilation, Transform
from thunder_like.runtime.program import Program
from thunder_like.transforms.optimize.freeze import Frozen

MOST_COMPILATIONS = 16  # for one place, by default


@dataclass(frozen=True)
class Options:
    """Saved files give these by position, so a new one goes last and has a default."""

    executors: Sequence[Executor] | None = None
    transforms: Sequence[Transform] = ()
    dynamic: bool | None = None
    fullgraph: bool = False
    freeze: bool = False
    exact: bool = False
    cuda_graphs: bool = False
    max_compilations: int = MOST_COMPILATIONS

    def __reduce__(self) -> Any:
        """The built-in executors hold caches, so they are saved by name."""
        chain = None if self.executors is None else list(map(name_if_built_in, self.executors))
        return _restore_options, (chain, *(getattr(self, x.name) for x in fields(self)[1:]))


def _restore_options(chain: Any, *others: Any) -> Options:
    return Options(chain and resolve(chain), *others)


class GraphBreakError(RuntimeError):
    """Under `fullgraph=True`, a call is not one trace."""

    def __init__(self, stop: Break, demand: str = "fullgraph=True") -> None:
        where = (
            f'\n  File "{stop.location.file}", line {stop.location.line}\n    {stop.location}'
            if stop.location
            else ""
        )
        super().__init__(f"{demand}, but the call is not one trace: {stop.reason}{where}")
        self._parts = stop, demand

    def __reduce__(self) -> Any:
        """A pool of processes pickles what a worker raises."""
        return type(self), self._parts


class Segment:
    __slots__ = (
        "alone", "catches", "compilation", "epilogue", "guards", "is_trivial", "location",
        "program", "prologue", "run", "stop", "weights",
    )  # fmt: skip

    def __init__(
        self, frames: Sequence[Frame], history: History, options: Options, freeze: bool
    ) -> None:
        self.location: Location | None = locate(frames)
        self.alone = (self,)
        self.compilation = Compilation(
            options.executors, options.transforms, options.exact, options.cuda_graphs
        )
        self.program: Program | None = None
        self.run: Callable[..., Any] = lambda *inputs: ()
        with (
            self.compilation.timing("capture"),
            capture(frames, history, freeze, options.exact) as captured,
        ):
            self.stop = stop = captured.stop
            self.is_trivial = captured.is_trivial
            self.catches, frozen = captured.catches, Frozen(captured.frozen)
            if stop and options.fullgraph:
                if stop.kind in (BreakKind.STEP, BreakKind.FRAME):
                    raise GraphBreakError(stop)
            elif captured.trace is not None and not captured.trace.lines:
                self.compilation.stages.append(captured.trace)
            elif captured.trace is not None:
                self.compilation.frozen = frozen
                self.compilation.draws_like_eager = captured.draws_like_eager
                self.compilation.bucket_bytes = torch_internals.active_bucket_bytes()
                self.program = Program(captured.trace, self.compilation)
                self.run, self.compilation.frozen = self.program.function, {}
            self.weights = captured.guard_weights(frozen.read)
            self.guards = captured.write_prologue()
            self.prologue = self.guards.function
            is_usable = captured.epilogue is not None and not (stop and options.fullgraph)
            self.epilogue: Any = (
                captured.epilogue.function if captured.epilogue and is_usable else None
            )
        seconds = self.compilation.seconds
        seconds["capture"] -= sum(seconds.values()) - seconds["capture"]

    def miss_early(self, newer: Segment) -> None:
        """Check first a size that `newer` has made symbolic, since shapes are checked last.

        Otherwise each step of decoding would go through all the guards of the first step too.
        """
        if not (self.program and newer.program) or self.prologue is not self.guards.function:
            return
        own, theirs = (tensors_in(x.compilation.stages[0].inputs) for x in (self, newer))
        varying = {x.name for x in theirs if x.variables}
        changed = (x for x in own if x.name in varying and not x.variables)
        starts = (
            self.guards.start(x.name, f"{x.name}.is_nested or {x.name}.shape != {x.shape}")
            for x in changed
        )
        if start := next(starts, None):
            whole = self.prologue
            self.prologue = lambda *values: start(*values) and whole(*values)
