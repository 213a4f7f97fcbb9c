"""`explain`: gathers what a jitted object's cache knows into a report."""

import functools
import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from thunder_like.inspection import cache_hits, cache_misses
from thunder_like.ir import Location, Tag, Trace
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import tensors_in
from thunder_like.jitting import compiler_of
from thunder_like.runtime.compiler import Compiler
from thunder_like.runtime.segments import Segment
from thunder_like.tools import advice
from thunder_like.tools.regions import claimed_lines, regions
from thunder_like.tools.report import Finding, Report, SegmentReport, Work


def explain(jitted: Any, /, *args: Any, **kwargs: Any) -> Report:
    """Report what has been compiled for a jitted object, what has not, and why.

    Given arguments, it first makes that call, and measures how much of it is spent in compiled
    code. If that call has to compile, it is made twice.
    """
    compiler = compiler_of(jitted)
    call = functools.partial(jitted, *args, **kwargs)
    share = _compiled_time_share(compiler, call) if args or kwargs else None
    segments = _segments(compiler)
    fallbacks = [fault for segment in segments for fault in segment.compilation.fallbacks]
    # What is checked on entry, such as the shapes of the inputs, belongs to no one line.
    top = _definition(jitted)
    causes = [(x.cause.reason, x.cause.location or x.location or top) for x in segments if x.cause]
    native = dict.fromkeys((stop.reason, stop.location or top) for stop in compiler.native)
    return Report(
        getattr(jitted, "__qualname__", type(jitted).__qualname__),
        cache_hits(jitted),
        cache_misses(jitted),
        [_describe(segment, compiler) for segment in segments],
        _findings(advice.BREAKS, dict.fromkeys(x.stop[:2] for x in segments if x.stop)),
        _findings(advice.RECOMPILATIONS, causes),
        _findings(advice.FALLBACKS, dict.fromkeys(fallbacks)),
        _findings(advice.NATIVE_RUNS, native),
        share,
    )


def _definition(jitted: Any) -> Location | None:
    code = getattr(inspect.unwrap(getattr(jitted, "forward", jitted)), "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)


def _segments(compiler: Compiler) -> list[Segment]:
    return [x for place in (compiler.entry, *compiler.places.values()) for x in place.segments]


def _findings(ways: dict[str, str], found: Iterable[tuple[str, Location | None]]) -> list[Finding]:
    return [Finding(reason, location, advice.way_out(ways, reason)) for reason, location in found]


def _describe(segment: Segment, compiler: Compiler) -> SegmentReport:
    program = segment.program
    traces = [program.forward] if program else []
    traces += [x.latest for x in program.backwards if x.latest] if program else []
    return SegmentReport(
        None if segment in compiler.entry.segments else segment.location,
        segment.stop.location if segment.stop else None,
        segment in compiler.latest,
        _work(traces),
        [name for trace in traces for name in regions(trace)],
        dict(segment.compilation.seconds),
        _saved_bytes(program.forward) if program and program.backwards else 0,
    )


def _work(traces: list[Trace]) -> dict[str, Work]:
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for line in claimed_lines(line for trace in traces for line in trace.lines):
        for part in line.children or (line,):
            if (
                part.outputs
                and not part.has(Tag.VIEW | Tag.CONSTANT)
                and part.symbol.function is not with_strides
            ):
                counts[line.executor] += 1
                sizes[line.executor] += sum(x.bytes_hint for x in (*part.inputs, *part.outputs))
    return {name: Work(counts[name], size) for name, size in sizes.most_common()}


def _saved_bytes(forward: Trace) -> int:
    kept = {forward.storage(x) for x in tensors_in(forward.output[1:])}
    return sum(x.bytes_hint for x in kept.difference(forward.inputs))


def _compiled_time_share(compiler: Compiler, call: Callable[[], Any]) -> float:
    misses = compiler.misses
    share = _timed(_segments(compiler), call)
    return share if compiler.misses == misses else _timed(_segments(compiler), call)


def _timed(segments: list[Segment], call: Callable[[], Any]) -> float:
    spans = []

    def timing(function: Callable[..., Any], *inputs: Any) -> Any:
        start = time.perf_counter()
        result = function(*inputs)
        spans.append(time.perf_counter() - start)
        return result

    originals = {segment: segment.run for segment in segments if segment.program}
    try:
        for segment, run in originals.items():
            segment.run = functools.partial(timing, run)
        timing(call)
    finally:
        for segment, run in originals.items():
            segment.run = run
    return sum(spans[:-1]) / spans[-1]
