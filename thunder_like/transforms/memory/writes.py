"""Turns the new values of overwritten inputs back into in-place writes, as early as is safe.

Note [Writing early]
If a line raises, the whole segment runs again natively, to raise eager's error after eager's
effects. So a write may come before a line that can raise, or be one, only if doing it twice is
harmless or if it can be taken back. A small write saves the elements that it destroys, and they are
put back on an error. A large one is made on a copy, which is written when nothing can raise.
"""

from collections.abc import Sequence
from dataclasses import replace

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.proxies import substitute, tensors_in
from thunder_like.ir.strides import is_dense
from thunder_like.ops import prims, structure
from thunder_like.transforms.memory.edges import Write
from thunder_like.transforms.memory.in_place import (
    SCATTERS,
    UNDOABLE,
    as_write,
    is_idempotent,
    rearranged,
)

# Copying less than this, or than so many parts, is quicker than leaving a fused kernel.
_SMALLEST_FILLED_BYTES, _SMALL_PART = 32 << 10, 8


def add_writes(trace: Trace, writes: Sequence[Write], values: Sequence[TensorProxy]) -> Trace:
    """`trace.output` does not hold `values`, and shares no memory with the targets."""
    if not writes:
        return trace
    with building(trace.names) as built:
        uncounted = {w.target: structure.data(w.target) for w in writes if not w.counted}
    lines = built.lines + [line.substitute(uncounted) for line in trace.lines]
    targets = [uncounted.get(write.target, write.target) for write in writes]
    values = substitute(list(values), uncounted)
    functional = _with_parts_copied(trace.derive("", lines), targets, values)
    schedule = _Schedule(functional, set(targets), values)
    for target, value in zip(targets, schedule.values, strict=True):
        if not schedule.scatter_in_place(target, value):
            schedule.write_whole(target, value)
    return trace.derive("With writes in place", live_lines(schedule.lines(), trace.output))


def fill_in_place(trace: Trace) -> Trace:
    """A loop that fills a new tensor part by part would otherwise copy all of it for each part."""
    scatters = [line for line in trace.lines if line.symbol in SCATTERS]
    filled = {line.output for line in scatters}
    last_reader = {trace.storage(x): line for line in trace.lines for x in line.inputs}
    escaping = set(map(trace.storage, tensors_in(trace.output)))
    overwritten = {trace.storage(n.args[0]) for n in trace.lines if n.has(Tag.WRITES)}
    steps = {}
    for line in scatters:
        base = line.args[0]
        if base in filled and last_reader[base] is line and base not in escaping:
            step, parts = as_write(trace, line)
            others = step.inputs[1:]
            is_apart = base not in map(trace.storage, others) and base.can_replace(line.output)
            if len(parts) > 1:  # it reads later than the inner scatter did
                is_apart &= overwritten.isdisjoint(map(trace.storage, others))
                is_apart &= not any(trace.storage(x) in filled for x in others)
            if is_apart and _are_small(others, base) and base.device.type == "cpu":
                steps[line] = step
    if not steps:
        return trace
    lines = live_lines([steps.get(line, line) for line in trace.lines], trace.output)
    return trace.derive(trace.stage, lines)


def _are_small(parts: Sequence[TensorProxy], whole: TensorProxy) -> bool:
    cost = max(_SMALLEST_FILLED_BYTES, _SMALL_PART * sum(x.bytes_hint for x in parts))
    return whole.bytes_hint >= cost


def _scatters(trace: Trace, target: TensorProxy, value: TensorProxy) -> list[BoundSymbol] | None:
    """The lines, last first, that make a value by replacing parts of the target, if any do."""
    found: list[BoundSymbol] = []
    if not value.can_replace(target):
        return None
    while (value := rearranged(trace, value)[0]) is not target:
        line = trace.producers.get(value)
        if line is None or line.symbol not in SCATTERS or not line.args[0].can_replace(value):
            return None
        found.append(line)
        value = line.args[0]
    return found


def _with_parts_copied(
    trace: Trace, targets: Sequence[TensorProxy], values: Sequence[TensorProxy]
) -> Trace:
    """Copy each small view that is still read once a scatter has overwritten its memory."""
    last_reader = {x: index for index, line in enumerate(trace.lines) for x in line.inputs}
    scatters: dict[TensorProxy, tuple[int, list[BoundSymbol]]] = {}
    position = trace.positions
    for target, value in zip(targets, values, strict=True):
        for line in _scatters(trace, target, value) or ():
            step, parts = as_write(trace, line)
            scatters[trace.storage(line.args[0])] = position[line], parts
            last_reader.update((x, max(last_reader[x], position[line])) for x in step.inputs)
    copies: dict[TensorProxy, TensorProxy] = {}
    with building(trace.names) as built:
        for original in trace.lines:
            built.lines.append(line := original.substitute(copies))
            x = line.output
            if not line.is_plain_view or line is not original:  # or it is a view of a copy
                continue
            index, parts = scatters.get(trace.storage(x), (len(trace.lines), []))
            is_late = last_reader.get(x, -1) >= index and line not in parts
            if is_late and _are_small([x], trace.storage(x)) and is_dense(x.shape, x.strides):
                built.follow(line)
                copies[x] = prims.relayout(x, x.strides)
    return trace.derive(trace.stage, built.lines) if copies else trace


class _Schedule:
    """Where in the trace each write goes."""

    def __init__(
        self, trace: Trace, targets: set[TensorProxy], values: Sequence[TensorProxy]
    ) -> None:
        self.trace, self.values = trace, values
        self.overwritten = set(map(trace.storage, targets))
        self.replaced: dict[BoundSymbol, BoundSymbol] = {}
        self.added: dict[int, list[BoundSymbol]] = {}
        self.last_reader: dict[TensorProxy, int] = {}
        self.last_fallible = -1
        for index, line in enumerate(trace.lines):
            # In place, a scatter does the work of those inside it.
            step = as_write(trace, line)[0] if line.symbol in SCATTERS else line
            self.last_reader.update((trace.storage(x), index) for x in (*line.inputs, *step.inputs))
            if step.has(Tag.MAY_RAISE | Tag.EFFECT):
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
        ready = (
            end if producer is None or storage in self.sources else self.trace.positions[producer]
        )
        index = max(ready, self.last_reader.get(storage, -1), self.last_fallible)
        self.added.setdefault(index, []).extend(built.lines)

    def scatter_in_place(self, target: TensorProxy, value: TensorProxy) -> bool:
        """If the value is the target with some parts replaced, write only those parts."""
        trace = self.trace
        scatters = _scatters(trace, target, value)
        if not scatters or trace.storage(target) in self.sources:
            return False
        steps = {}
        for line in scatters:
            base, (step, parts) = trace.storage(line.args[0]), as_write(trace, line)
            is_shared = self.sources.count(line.output) > (line is scatters[0])
            if is_shared or line.output in self.escaping:
                return False
            others = step.inputs[1:]
            if self.last_reader[base] > trace.positions[line] or base in map(trace.storage, others):
                return False
            is_early = self.last_fallible >= trace.positions[line]
            if is_early and not (len(scatters) == 1 and self._is_harmless(target, step, parts)):
                if not _are_small(others, target):
                    return False
                step = replace(step, symbol=UNDOABLE[step.symbol])
            steps[line] = step
        self.replaced.update(steps)
        return True

    def _is_harmless(
        self, target: TensorProxy, step: BoundSymbol, parts: Sequence[BoundSymbol]
    ) -> bool:
        """See Note [Writing early]: nothing else may have read the values that it destroys."""
        own = {*parts, *rearranged(self.trace, step.args[0])[1]}
        read = [target, *(line.output for line in own if line is not parts[0])]
        return is_idempotent(step) and all(own.issuperset(self.trace.consumers[x]) for x in read)
