"""Lets each executor in turn claim the lines that earlier ones left."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import torch

from thunder_like.executors.base import Executor
from thunder_like.executors.partition import Region, partition
from thunder_like.executors.probation import OnProbation, can_be_compared
from thunder_like.executors.supervision import Supervised
from thunder_like.ir import BoundSymbol, Location, Symbol, Tag, Trace
from thunder_like.ir.numbers import same
from thunder_like.ir.verify import is_strict
from thunder_like.ops.lowering import region_key

# Told what could not be compiled, and the user's line.
Complain = Callable[[str, Location | None], None]
# Claims a region for other `executors`, when it has failed in the middle of a call.
Reclaim = Callable[..., Trace]
# By the executor's identity and the region's key. None if that executor did not take the region.
Compiled = dict[tuple[int, Any], Callable[..., Any] | None]


def is_fused(executors: Sequence[Executor], line: BoundSymbol) -> bool:
    return any(executor.can_fuse(line) for executor in executors)


def claim(
    trace: Trace,
    executors: Sequence[Executor],
    complain: Complain,
    reclaim: Reclaim,
    compiled: Compiled,
) -> Trace:
    """Return the trace as it will run. It reuses the regions in `compiled`, and adds its own."""
    for position, executor in enumerate(executors):
        pass_on = functools.partial(reclaim, executors=executors[position + 1 :])
        trace = executor.before_claim(trace)
        trace = executor.after_claim(_Claim(executor, complain, pass_on, compiled).run(trace))
    lines = [
        replace(line, check_layout=True) if _may_choose_layout(line) else line
        for line in trace.lines
    ]
    names = ", ".join(executor.name for executor in executors)
    return trace.derive(f"As run, by {names}", lines, frees=True)


def _may_choose_layout(line: BoundSymbol) -> bool:
    return not line.has(Tag.EXACT_LAYOUT | Tag.VIEW) and any(
        not same(x.numel, 1) and (x.ndim > 1 or not line.has(Tag.POINTWISE)) for x in line.outputs
    )


class _Claim:
    def __init__(
        self, executor: Executor, complain: Complain, pass_on: Reclaim, compiled: Compiled
    ) -> None:
        self.executor, self.complain, self.pass_on = executor, complain, pass_on
        self.begun: dict[Any, Future[Any]] = {}
        self.compiled = compiled

    def run(self, trace: Trace) -> Trace:
        trace = trace.derive(trace.stage, [self.implement(line) for line in trace.lines])
        for device in dict.fromkeys(map(_device, trace.lines)):
            trace = self.fuse_on(device, trace)
        return trace

    def fuse_on(self, device: torch.device | None, trace: Trace) -> Trace:
        """A kernel runs on one device."""

        def can_fuse(line: BoundSymbol) -> bool:
            return not line.executor and _device(line) == device and self.executor.can_fuse(line)

        # Every region is begun before any is waited for, so that they can compile side by side.
        steps = [
            self.begin(step, trace) if isinstance(step, Region) else step
            for step in partition(trace, can_fuse)
        ]
        lines = []
        for step in steps:
            lines += [step] if isinstance(step, BoundSymbol) else self.fuse(*step)
        return trace.derive(trace.stage, _first_bindings(lines))

    def implement(self, line: BoundSymbol) -> BoundSymbol:
        symbol = None if line.executor else self.executor.implement(line)
        if symbol is None:
            return line
        # What the line means for ordering and errors stays true, whoever runs it.
        kept = line.symbol.tags & ~(Tag.EXACT_LAYOUT | Tag.PRIM)
        if kept not in symbol.tags:
            symbol = replace(symbol, tags=symbol.tags | kept)
        return replace(line, symbol=symbol, executor=self.executor.name)

    def is_own(self, line: BoundSymbol | None) -> bool:
        """An executor can be sure only of its own results that nobody else holds them."""
        if line is None or line.has(Tag.CONSTANT):
            return False
        return (
            line.executor == self.executor.name if line.executor else self.executor.can_fuse(line)
        )

    def begin(self, region: Region, trace: Trace) -> tuple[Trace, Any]:
        dying = () if self.executor.supervised else region.dying
        spent = frozenset(x for x in dying if self.is_own(trace.producers.get(x)))
        body = Trace(
            "region", region.inputs, region.lines, region.outputs, trace.names, spent=spent
        )
        key = id(self.executor), region_key(body)
        if key not in self.compiled and key not in self.begun:
            self.begun[key] = _as_future(self.executor.compile, body)
        return body, key

    def fuse(self, region: Trace, key: Any) -> list[BoundSymbol]:
        name = self.executor.name
        location = next((line.location for line in region.lines if line.location), None)
        if key not in self.compiled:
            self.compiled[key] = self.finish(self.begun[key], region, location)
        if (function := self.compiled[key]) is None:
            return region.lines
        tags = Tag.EXACT_LAYOUT
        for line in region.lines:
            tags |= line.symbol.tags & (Tag.RANDOM | Tag.MAY_RAISE | Tag.EFFECT)
            tags |= Tag.EFFECT if line.has(Tag.WRITES) else Tag.NONE
        symbol = Symbol(region.names.numbered(f"{name}_fusion"), function, tags=tags)
        arguments, children = tuple(region.inputs), tuple(region.lines)
        return [
            BoundSymbol(symbol, arguments, {}, region.output, children, location, executor=name)
        ]

    def finish(
        self, begun: Future[Any], region: Trace, location: Location | None
    ) -> Callable[..., Any] | None:
        name, complain, pass_on = self.executor.name, self.complain, self.pass_on
        try:
            if (function := begun.result()) is not None:
                self.executor.wait_for(function)
        except Exception as error:
            if is_strict():
                raise
            complain(f"{name} could not compile a region: {_summary(error)}", location)
            return None
        if function is not None and self.executor.is_on_probation and can_be_compared(region):
            return OnProbation(
                function,
                region,
                lambda: pass_on(region, executors=()).function,
                lambda: pass_on(region).function,
                lambda reason: complain(f"{name} compiled a region, but {reason}", location),
            )
        if function is None or not self.executor.supervised:
            return function
        return Supervised(
            function,
            region,
            lambda: pass_on(region).function,
            lambda error: complain(f"{name} could not run a region: {_summary(error)}", location),
        )


def _as_future(compile_region: Callable[[Trace], Any], region: Trace) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        result = compile_region(region)
    except Exception as error:
        future.set_exception(error)
        return future
    future.set_result(result)
    return result if isinstance(result, Future) else future


def _summary(error: Exception) -> str:
    """Compilers put pages of advice after their first line."""
    return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])


def _device(line: BoundSymbol) -> torch.device | None:
    return line.outputs[0].device if line.outputs else None


def _first_bindings(lines: list[BoundSymbol]) -> list[BoundSymbol]:
    """A region that did not compile brings back its copies of the floating lines."""
    return list(dict.fromkeys(lines))
