"""What a jitted object has compiled and run."""

from typing import Any

from thunder_like.ir import Trace
from thunder_like.ir.printing import Listing
from thunder_like.jitting import compiler_of


def last_traces(jitted: Any) -> list[Trace]:
    """Every stage of the latest call's forward: `[0]` as captured, `[-1]` as it ran.

    If the call had breaks, the stages of its segments follow one another.
    """
    segments = list(dict.fromkeys(compiler_of(jitted).latest))
    compiled = [segment for segment in segments if segment.program] or segments[:1]
    return [stage for segment in compiled for stage in segment.compilation.stages]


def last_backward_traces(jitted: Any) -> list[Trace]:
    """The same for its backward. Several autograd nodes come in the order in which they run."""
    programs = [segment.program for segment in dict.fromkeys(compiler_of(jitted).latest)]
    backwards = [backward for program in programs if program for backward in program.backwards]
    return [stage for backward in reversed(backwards) for stage in backward.stages()]


def last_prologue_traces(jitted: Any) -> list[Listing]:
    """The guards of each segment of the latest call, as Python."""
    return [segment.guards for segment in dict.fromkeys(compiler_of(jitted).latest)]


def cache_hits(jitted: Any) -> int:
    """The number of calls that compiled nothing."""
    compiler = compiler_of(jitted)
    return compiler.calls - compiler.misses


def cache_misses(jitted: Any) -> int:
    """The number of calls that compiled something."""
    return compiler_of(jitted).misses
