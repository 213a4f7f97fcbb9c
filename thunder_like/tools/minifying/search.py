"""Finds the segment that goes wrong, then the executor, and then drops all that is not needed."""

from __future__ import annotations

import numbers
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from thunder_like.executors.base import Executor
from thunder_like.executors.selection import default_chain, resolve
from thunder_like.ir import Trace
from thunder_like.jitting import JittedFunction, JittedModule, compiler_of
from thunder_like.runtime.logs import log
from thunder_like.runtime.segments import Options
from thunder_like.tools.minifying.checking import EagerError, check
from thunder_like.tools.minifying.excerpts import Excerpt, can_be_written
from thunder_like.tools.minifying.recording import record_call

Item = TypeVar("Item")


@dataclass(frozen=True, repr=False)
class Fault:
    executor: str  # `torch` if it takes none of the others, and several if it takes them together
    problem: str
    trace: Trace  # no line of it can be dropped
    path: Path  # of the script
    is_confirmed: bool  # whether the script showed the fault in a process of its own

    def __repr__(self) -> str:
        shows = "shows it" if self.is_confirmed else "did not show it in a process of its own"
        return f"With {self.executor}: {self.problem}\n\n{self.trace}\n{self.path} {shows}."


class _Symptom(NamedTuple):
    kind: str  # the name of an exception, or the exit status of a crash
    message: str


def minify(
    f: Callable[..., Any],
    /,
    *args: Any,
    executors: Iterable[str | Executor] | None = None,
    path: str | os.PathLike[str] = "reproducer.py",
    tolerance: float | None = None,
    isolated: bool = False,
    **kwargs: Any,
) -> Fault | None:
    """Find why `jit(f)(*args, **kwargs)` is wrong or raises, and write a script that shows it.

    It calls `f` once. If every trace of that call agrees with eager, forward and backward, it
    writes nothing and returns None. A jitted `f` brings its `executors`, `dynamic` and `freeze`.

    Args:
        tolerance: The relative error that is not a fault. By default it depends on the dtype.
        isolated: Run each attempt in a process of its own, for faults that kill the process.
    """
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise ValueError(f"`tolerance` is a number from 0 up, not {tolerance!r}")
    options = Options()
    if isinstance(f, JittedFunction | JittedModule):
        f, options = f._jit_original, compiler_of(f).options
    chain = options.executors if executors is None else resolve(executors)
    target = Path(path)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"`path` must name a file in a folder that exists, not {str(target)!r}")
    given = {"tolerance": tolerance, "dynamic": options.dynamic, "freeze": options.freeze or None}
    settings = {name: value for name, value in given.items() if value is not None}
    for recording in record_call(f, args, kwargs):
        excerpt = Excerpt(recording, tuple(filter(can_be_written, recording.trace.lines)))
        search = _Search(excerpt, chain or default_chain(recording.trace), settings, isolated)
        if search.symptom:
            search.narrow()
            return search.conclude(target)
    return None


class _Search:
    """Its excerpt and chain always show the symptom that the whole segment showed."""

    def __init__(
        self, excerpt: Excerpt, chain: Sequence[Executor], settings: dict[str, Any], isolated: bool
    ) -> None:
        self.excerpt, self.chain = excerpt, list(chain[:-1])
        self._settings, self._isolated = settings, isolated
        self.symptom: Any = self._attempt(excerpt, self.chain)

    def narrow(self) -> None:
        _shrink(self.chain, lambda kept: self._adopt(self.excerpt, kept))
        self._try(detached=set(self.excerpt.recording.values))
        count = len(self.excerpt.lines) + 1
        while len(self.excerpt.lines) < count:  # a line may have been needed only by a later one
            count = len(self.excerpt.lines)
            _shrink(self.excerpt.lines, lambda kept: self._try(lines=tuple(kept)))
        self._spare("dropped", self.excerpt.trace.output)
        self._spare("detached", [x for x in self.excerpt.proxies if x in self.excerpt.trained])
        self._spare("invented", [x for x in self.excerpt.proxies if x.dtype.is_floating_point])

    def conclude(self, path: Path) -> Fault:
        names = " and ".join(executor.name for executor in self.chain) or "torch"
        problem = f"{self.symptom.kind}: {self.symptom.message}"
        heading = f"With {names}, on torch {torch.__version__}:\n{problem}"
        self.excerpt.write(path, heading, self._options(self.excerpt, self.chain))
        again = _run_script(path)
        is_confirmed = again is not None and again.kind == self.symptom.kind
        return Fault(names, problem, self.excerpt.trace, path, is_confirmed)

    def _spare(self, field: str, proxies: Sequence[Any]) -> None:
        """Put as many of the proxies as the fault allows in a field of the excerpt."""
        everything = {*getattr(self.excerpt, field), *proxies}
        _shrink(proxies, lambda kept: self._try(**{field: everything.difference(kept)}))

    def _try(self, **changes: Any) -> bool:
        return self._adopt(replace(self.excerpt, **changes), self.chain)

    def _adopt(self, excerpt: Excerpt, chain: list[Executor]) -> bool:
        symptom = self._attempt(excerpt, chain)
        if symptom is None or symptom.kind != self.symptom.kind:
            return False
        self.excerpt, self.chain, self.symptom = excerpt, chain, symptom
        log.info("minify: the fault shows in %d lines", len(excerpt.lines))
        return True

    def _options(self, excerpt: Excerpt, chain: list[Executor]) -> dict[str, Any]:
        return {"tolerance": excerpt.tolerance, "executors": chain, **self._settings}

    def _attempt(self, excerpt: Excerpt, chain: list[Executor]) -> _Symptom | None:
        options = self._options(excerpt, chain)
        if not excerpt.lines:
            return None
        if self._isolated:
            with tempfile.TemporaryDirectory() as folder:
                excerpt.write(Path(folder, "attempt.py"), "", options)
                return _run_script(Path(folder, "attempt.py"))
        program, inputs = excerpt.trace.function, excerpt.inputs()
        try:
            check(program, inputs, **options)
        except EagerError:
            return None
        except Exception as error:
            return _Symptom(type(error).__name__, str(error).partition("\n")[0])
        return None


def _shrink(items: Sequence[Item], still_fails: Callable[[list[Item]], bool]) -> None:
    """Try to do without all the items, then each half, and so on down to single ones."""
    kept, width = list(items), len(items)
    while kept:
        start = 0
        while start < len(kept):
            rest = kept[:start] + kept[start + width :]
            if still_fails(rest):
                kept = rest
            else:
                start += width
        if width == 1:
            return
        width = (min(width, len(kept)) + 1) // 2 or 1


def _run_script(path: Path) -> _Symptom | None:
    command = [sys.executable, str(path.absolute())]
    plain = {**os.environ, "PYTHON_COLORS": "0"}  # a notebook asks for tracebacks in colour
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=plain)
    if done.returncode == 0:
        return None
    raised = re.findall(r"^  File .*\n(?: .*\n)*(?:[\w<>]+\.)*(\w+):? ?(.*)", done.stderr, re.M)
    if done.returncode != 1 or not raised:
        return _Symptom(f"exit status {done.returncode}", "the process was killed")
    return None if raised[-1][0] == EagerError.__name__ else _Symptom(*raised[-1])
