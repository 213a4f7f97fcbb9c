"""Turns the new values of overwritten inputs back into in-place writes, as early as is safe.

Note [Writing early]
If a line raises, the whole segment runs again natively, to raise eager's error after eager's
effects. So a write may come before a line that can raise only if doing it twice is harmless.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.symbols import substitute
from thunder_like.ops import aten, prims, structure, views
from thunder_like.transforms.edges import Write

_VIEW_OF = {scatter: view for view, scatter in views.SCATTERS.items()}
# Copying less than this, or than so many parts, is quicker than leaving a fused kernel.
_SMALLEST_FILLED_BYTES, _SMALL_PART = 32 << 10, 8


def _in_place(name: str, function: Any, tags: Tag = Tag.NONE) -> Symbol:
    return Symbol(name, function, tags=tags | Tag.WRITES | Tag.EXACT_LAYOUT)


def _run_write_part(x: torch.Tensor, value: torch.Tensor, *path: Any) -> torch.Tensor:
    part = x
    for view, *arguments in path:
        part = getattr(torch.ops.aten, view)(part, *arguments)
    part.copy_(value)
    return x


_write_part = _in_place("prims.write_part", _run_write_part)
_INDEXED = {
    aten.index_copy.default: _in_place("aten.index_copy_", torch.Tensor.index_copy_, Tag.MAY_RAISE),
    aten.index_put.default: _in_place("aten.index_put_", torch.ops.aten.index_put_, Tag.MAY_RAISE),
}


def add_writes(trace: Trace, writes: Sequence[Write], values: Sequence[TensorProxy]) -> Trace:
    """`trace.output` does not hold `values`, and shares no memory with the targets."""
    if not writes:
        return trace
    with building(trace.names) as built:
        uncounted = {w.target: structure.data(w.target) for w in writes if not w.counted}
    lines = built.lines + [line.substitute(uncounted) for line in trace.lines]
    targets = [uncounted.get(write.target, write.target) for write in writes]
    plan = _Plan(trace.derive("", lines), set(targets), substitute(list(values), uncounted))
    for target, value in zip(targets, plan.values, strict=True):
        if not plan.scatter_in_place(target, value):
            plan.write_whole(target, value)
    return trace.derive("With writes in place", live_lines(plan.lines(), trace.output))


def fill_in_place(trace: Trace) -> Trace:
    """A loop that fills a new tensor part by part would otherwise copy all of it for each part."""
    scatters = [line for line in trace.lines if line.symbol in _VIEW_OF or line.symbol in _INDEXED]
    filled = {line.output for line in scatters}
    last_reader = {trace.storage(x): line for line in trace.lines for x in line.inputs}
    escaping = set(map(trace.storage, tensors_in(trace.output)))
    overwritten = {trace.storage(n.args[0]) for n in trace.lines if n.has(Tag.WRITES)}
    steps = {}
    for line in scatters:
        base = line.args[0]
        if base in filled and last_reader[base] is line and base not in escaping:
            step = _as_write(trace, line)
            others = step.inputs[1:]
            is_apart = base not in map(trace.storage, others) and base.can_replace(line.output)
            if step.args[1] is not line.args[1]:  # it reads later than the inner scatter did
                is_apart &= overwritten.isdisjoint(map(trace.storage, others))
            cost = max(_SMALLEST_FILLED_BYTES, _SMALL_PART * sum(x.bytes_hint for x in others))
            if is_apart and base.bytes_hint >= cost and base.device.type == "cpu":
                steps[line] = step
    if not steps:
        return trace
    lines = live_lines([steps.get(line, line) for line in trace.lines], trace.output)
    return trace.derive(trace.stage, lines)


def _as_write(trace: Trace, line: BoundSymbol) -> BoundSymbol:
    """A scatter that overwrites its operand, and the scatters inside it, as one line."""
    if line.symbol in _INDEXED:
        return replace(line, symbol=_INDEXED[line.symbol])
    base, path = line.args[0], []
    inner: BoundSymbol | None = line
    while inner is not None:
        outer, view = inner, _VIEW_OF[inner.symbol]
        path.append((view.name.split(".")[1], *outer.args[2:]))
        inner = trace.producers.get(outer.args[1])
        part = trace.producers.get(inner.args[0]) if inner and inner.symbol in _VIEW_OF else None
        if part is None or part.symbol is not view or part.args[0] is not outer.args[0]:
            break
        if not views.is_same_part(part.args[1:], outer.args[2:]):
            break
    return replace(line, symbol=_write_part, args=(base, outer.args[1], *path))


class _Plan:
    def __init__(self, trace: Trace, targets: set[TensorProxy], values: list[TensorProxy]) -> None:
        self.trace, self.values = trace, values
        self.overwritten = set(map(trace.storage, targets))
        self.position = {line: index for index, line in enumerate(trace.lines)}
        self.replaced: dict[BoundSymbol, BoundSymbol] = {}
        self.added: dict[int, list[BoundSymbol]] = {}
        self.last_reader: dict[TensorProxy, int] = {}
        self.last_fallible = -1
        for index, line in enumerate(trace.lines):
            self.last_reader.update((trace.storage(x), index) for x in line.inputs)
            if line.has(Tag.MAY_RAISE | Tag.EFFECT):
                self.last_fallible = index
        self.escaping = set(map(trace.storage, tensors_in(trace.output)))
        self.sources = [trace.storage(value) for value in values]
        self.copies: list[BoundSymbol] = []

    def lines(self) -> list[BoundSymbol]:
        lines = []
        for index, line in enumerate(self.trace.lines):
            lines += [self.replaced.get(line, line), *self.added.pop(index, ())]
        return lines + self.copies + [line for rest in self.added.values() for line in rest]

    def write_whole(self, target: TensorProxy, value: TensorProxy) -> None:
        if value is target:
            return
        storage, source = self.trace.storage(target), self.trace.storage(value)
        end = len(self.trace.lines)
        with building(self.trace.names) as built:
            if source in self.overwritten:  # as in a swap: read it before anything is written
                value = prims.relayout(value, target.strides)
                self.copies.append(built.lines.pop())
            prims.write(target, value)
        producer = self.trace.producers.get(value)
        ready = end if producer is None or storage in self.sources else self.position[producer]
        index = max(ready, self.last_reader.get(storage, -1), self.last_fallible)
        self.added.setdefault(index, []).extend(built.lines)

    def scatter_in_place(self, target: TensorProxy, value: TensorProxy) -> bool:
        """If the value is the target with some parts replaced, write only those parts."""
        trace, storage = self.trace, self.trace.storage(target)
        steps: list[tuple[BoundSymbol, BoundSymbol]] = []
        while value is not target:
            line = trace.producers.get(value)
            if line is None or line.symbol not in {*_VIEW_OF, *_INDEXED}:
                return False
            base = line.args[0]
            shared = self.sources.count(value) > (not steps) or value in self.escaping
            if shared or not base.can_replace(value) or storage in self.sources:
                return False
            step = _as_write(trace, line)
            others = {trace.storage(x) for x in step.inputs[1:]}
            if self.last_reader[trace.storage(base)] > self.position[line]:
                return False
            if trace.storage(base) in others or not self.overwritten.isdisjoint(others):
                return False
            steps.append((line, step))
            value = base
        if steps and self.last_fallible > self.position[steps[-1][0]]:
            line = steps[0][0]
            accumulates = line.symbol is aten.index_put.default and any(line.args[3:])
            if len(steps) > 1 or accumulates or not self._is_write_only(target, line):
                return False
        self.replaced.update(steps)
        return True

    def _is_write_only(self, target: TensorProxy, scatter: BoundSymbol) -> bool:
        """See Note [Writing early]: nothing may have read the values that it destroys."""
        readers = self.trace.consumers[target]
        depth = len(_as_write(self.trace, scatter).args) - 2 if scatter.symbol in _VIEW_OF else 1
        while depth > 1:  # the parts on the way down are read only to be scattered into
            inner = self.trace.producers[scatter.args[1]]
            if len(readers) != 2 or len(self.trace.consumers[inner.output]) != 1:
                return False
            readers, scatter, depth = self.trace.consumers[inner.args[0]], inner, depth - 1
        return len(readers) == 1
