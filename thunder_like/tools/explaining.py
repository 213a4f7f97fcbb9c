"""`explain`: gathers what a jitted object's cache knows into a report."""

import functools
import inspect
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from thunder_like.capture import Break
from thunder_like.inspection import cache_hits, cache_misses
from thunder_like.ir import Tag, Trace
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import tensors_in
from thunder_like.jitting import JittedModule, compiler_of
from thunder_like.runtime.compiler import Compiler, Run, definition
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
    places, options = [compiler.entry, *compiler.places.values()], compiler.options
    segments = _segments(compiler)
    fallbacks = [fault for segment in segments for fault in segment.compilation.fallbacks]
    without_graphs = {x: None for segment in segments for x in segment.compilation.without_graphs}
    # What is checked on entry, such as the shapes of the inputs, belongs to no one line.
    _, top = definition(jitted)

    def stops(found: Iterable[Break]) -> list[Finding]:
        findings = [Finding(x.reason, x.location or top, advice.for_break(x)) for x in found]
        return list(dict.fromkeys(findings))

    return Report(
        getattr(jitted, "__qualname__", type(jitted).__qualname__),
        cache_hits(jitted),
        cache_misses(jitted),
        [_describe(segment, compiler) for segment in segments],
        stops(segment.stop for segment in segments if segment.stop),
        [
            Finding(miss.reason, miss.location or top, advice.for_miss(miss, options.dynamic))
            for place in places
            for miss in place.causes
        ],
        [Finding(*fallback, advice.FOR_FALLBACK) for fallback in dict.fromkeys(fallbacks)],
        stops(compiler.native),
        share,
        _native_share(compiler),
        compiler.is_inlined,
        _native_methods(jitted),
        [Finding(reason, where or top, advice.FOR_NO_GRAPH) for reason, where in without_graphs],
    )


def _segments(compiler: Compiler) -> list[Segment]:
    return [x for place in (compiler.entry, *compiler.places.values()) for x in place.segments]


def _native_share(compiler: Compiler) -> float:
    run = compiler.latest
    if not run:
        return float(compiler.calls > 0)
    if not (isinstance(run, Run) and run.native_seconds):
        return 0.0
    has_work = any(segment.program for segment in run)
    return run.native_seconds / (run.native_seconds + run.compiled_seconds * has_work)


def _native_methods(jitted: Any) -> list[str]:
    """The public methods that a module's author wrote beside `forward`, and that are not jitted."""
    if not isinstance(jitted, JittedModule):
        return []
    order = jitted.__class__.__mro__
    last = next(position for position, kind in enumerate(order) if "forward" in vars(kind))
    names = [
        name
        for kind in order[: last + 1]
        for name, value in vars(kind).items()
        if inspect.isfunction(value) and name[0] != "_" and not hasattr(torch.nn.Module, name)
        if not (kind.__module__.startswith("torch.") or name in vars(jitted))
    ]
    return list(dict.fromkeys(names))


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
