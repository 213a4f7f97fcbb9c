"""Lets each executor in turn claim the lines that earlier ones left."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from thunder_like.executors.base import Executor
from thunder_like.executors.partition import Region, partition
from thunder_like.ir import BoundSymbol, Location, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import structure_key
from thunder_like.ir.verify import is_strict

# Told what could not be compiled, and the user's line.
Complain = Callable[[str, Location | None], None]


def is_fused(executors: Sequence[Executor], line: BoundSymbol) -> bool:
    return any(executor.can_fuse(line) for executor in executors)


def claim(trace: Trace, executors: Sequence[Executor], complain: Complain) -> Trace:
    """Return the trace as it will run."""
    for executor in executors:
        trace = executor.after_claim(_Claim(executor, complain).run(trace))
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
    def __init__(self, executor: Executor, complain: Complain) -> None:
        self.executor, self.complain = executor, complain
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def run(self, trace: Trace) -> Trace:
        trace = trace.derive(trace.stage, [self.implement(line) for line in trace.lines])
        lines = []
        for step in partition(trace, lambda n: not n.executor and self.executor.can_fuse(n)):
            lines += self.fuse(step, trace) if isinstance(step, Region) else [step]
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
        return line.executor == self.executor.name if line.executor else self.executor.can_fuse(line)

    def fuse(self, region: Region, trace: Trace) -> list[BoundSymbol]:
        name = self.executor.name
        location = next((line.location for line in region.lines if line.location), None)
        spent = frozenset(x for x in region.dying if self.is_own(trace.producers.get(x)))
        body = Trace("region", region.inputs, region.lines, region.outputs, trace.names, spent=spent)
        key = _structure(body)
        if key not in self.compiled:
            try:
                self.compiled[key] = self.executor.compile(body)
            except Exception as error:
                if is_strict():
                    raise
                self.complain(f"{name} could not compile a region: {error!r}", location)
                return region.lines
        tags = Tag.EXACT_LAYOUT
        for line in region.lines:
            tags |= line.symbol.tags & (Tag.RANDOM | Tag.MAY_RAISE | Tag.EFFECT)
            tags |= Tag.EFFECT if line.has(Tag.WRITES) else Tag.NONE
        symbol = Symbol(trace.names.numbered(f"{name}_fusion"), self.compiled[key], tags=tags)
        arguments, children = tuple(region.inputs), tuple(region.lines)
        return [
            BoundSymbol(symbol, arguments, {}, region.outputs, children, location, executor=name)
        ]


def _structure(region: Trace) -> Any:
    """Equal for regions that differ only in their names, such as those of repeated layers."""
    numbers: dict[TensorProxy, int] = {}

    def describe(x: TensorProxy) -> Any:
        return numbers.setdefault(x, len(numbers)), x.signature, x in region.spent

    lines = [(line.symbol, line.args, line.kwargs, line.output) for line in region.lines]
    key = structure_key((region.inputs, lines, region.output), describe)
    try:
        hash(key)
    except TypeError:
        return region
    return key


def _first_bindings(lines: list[BoundSymbol]) -> list[BoundSymbol]:
    """A region that did not compile brings back its copies of the floating lines."""
    return list(dict.fromkeys(lines))
