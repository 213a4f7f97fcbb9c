"""The loop IR, and the arrangement of a stage as loops.

Note [Ragged ends]
Masked loads are slow or missing for narrow types, so a vector loop does without. Its last step
moves back to end with the axis, and redoes some elements; reductions ignore those lanes. Where
doing an element twice would be wrong, or the axis may be too short, a scalar loop finishes instead.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.executors.cpu import expressions
from thunder_like.executors.cpu.expressions import (
    ROW,
    Buffer,
    Node,
    along,
    at_most,
    count,
    exact_quotient,
    offset,
    walk,
)
from thunder_like.executors.cpu.materialization import MEMORY_COST, cost
from thunder_like.executors.cpu.stages import Stage, Store
from thunder_like.ir import Size
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import contiguous_strides

SCRATCH_ELEMENTS = 8192
_MOST_SCRATCH_BUFFERS = 3
_WORTH_KEEPING = 16  # the cost above which a value is kept for the next pass, not computed again
_BLOCK_ELEMENTS = 2048
_LONGEST_RUN = 64  # additions to a narrow accumulator, which bounds the rounding error
_LEAST_WORK_PER_THREAD = 200_000  # cost times elements
_LIGHT = 64  # the cost up to which a loop takes two vectors at a time
_SHORT_AXIS = 512
_LOOP_OVERHEAD = 0.25  # of the time for one vector


@dataclass
class Loop:
    """Runs its body for each point of its axes, or for the part of them that `part` picks.

    The parts are `block` points long, or else as nearly equal as can be.
    """

    axes: list[Node]
    body: list[Statement] = field(default_factory=list)
    part: Node | None = None
    block: Size | None = None
    is_parallel: bool = False
    lanes: int = 1
    # See Note [Ragged ends].
    steps_back: bool = False
    ends_in_scalars: bool = False


class Reduction(NamedTuple):
    """Defines `results` by running `body`. If it is long, that carries its sums now and then."""

    results: list[Node]
    lanes: int  # how many the body's loop over the reduced axes has
    is_long: bool
    body: list[Statement]


class Accumulate(NamedTuple):
    result: Node


class Carry(NamedTuple):
    """Moves a sum so far into an accumulator of double precision."""

    result: Node


class Reload(NamedTuple):
    """Defines the value of an earlier store again."""

    store: Store


# A node, as a statement, computes its value.
Statement: TypeAlias = Node | Store | Loop | Reduction | Accumulate | Carry | Reload


class Nest(NamedTuple):
    body: list[Statement]
    tasks: Size  # the points of its parallel loop
    grain: int  # the fewest that are worth a thread


def identity(combine: str, dtype: torch.dtype) -> Any:
    if combine == "add":
        return 0
    if dtype.is_floating_point:
        lowest, highest = -math.inf, math.inf
    else:
        lowest, highest = (0, 1) if dtype == torch.bool else _integer_range(dtype)
    return lowest if combine == "maximum" else highest


def _integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def arrange(stage: Stage, vector_lanes: int) -> Nest:
    """`vector_lanes` is how many float32 values a register holds."""
    return _Arrangement(stage, vector_lanes).nest()


def _cost(nodes: Iterable[Node]) -> int:
    free = ("axis", "number")
    return sum(
        MEMORY_COST if n.operation == "load" else cost(n.operation)
        for n in nodes
        if n.operation not in free
    )


def _blocks(name: str, extent: Size, block: int) -> Node | None:
    if at_most(extent, block):
        return None
    return expressions.axis(name, (extent + block - 1) // block)


class _Arrangement:
    def __init__(self, stage: Stage, vector_lanes: int) -> None:
        self.stage = stage
        self.lane = stage.axes[-1] if stage.axes else None
        self.reduced = [member for member in stage.axes if member in stage.reduced]
        self.cost = _cost(stage.nodes) + MEMORY_COST * len(stage.stores)
        self.can_redo = not stage.overwrites and not any(store.combine for store in stage.stores)
        self.lanes = self._choose_lanes(vector_lanes)
        self.bound: set[Any] = set()
        self.done: set[Node] = set()
        self.earlier: dict[Node, list[Statement]] = {}  # the pass that computed each value
        self.kept: dict[Node, Store] = {}
        self.scratch_count = 0

    def _choose_lanes(self, native: int) -> int:
        if self.lane is None:
            return 1
        extent = self.lane.extent
        widest = 2 * native if self.cost <= _LIGHT else native
        if not isinstance(extent, int):
            return widest if hint(extent) >= _SHORT_AXIS else native

        def time(lanes: int) -> float:
            steps, left = divmod(extent, lanes)
            step = max(lanes / native, 1) + _LOOP_OVERHEAD
            return steps * step + (bool(left) * step if self.can_redo else left)

        return min([1 << n for n in range(min(widest, extent).bit_length())][::-1], key=time)

    def nest(self) -> Nest:
        stage, lane = self.stage, self.lane
        inner = {lane, *stage.reduced, *stage.shared}
        outer = [member for member in stage.axes if member not in inner]
        outer = [stage.share, *outer] if stage.share else outer
        has_lane_rows = lane is not None and lane not in stage.reduced
        block, blocks = _BLOCK_ELEMENTS, None
        if lane is not None and has_lane_rows:
            block = max(block // max(hint(count(self.reduced)), 1) // self.lanes, 1) * self.lanes
            blocks = _blocks("block", lane.extent, block)
        tasks = Loop([*outer, blocks] if blocks else outer, is_parallel=True)
        top = [*self._hoisted(), tasks]
        body = self._enter(tasks)
        if combining := [store for store in stage.stores if store.combine]:
            start = self._vector_loop(blocks, block)
            for store in combining:
                value = expressions.number(
                    identity(store.combine, store.value.dtype), store.value.dtype
                )
                start.body += [value, Store(store.buffer, store.index, value)]
            body.append(Loop(self.reduced[:-1], [start]))
            body.append(Loop([a for a in stage.axes if a in stage.shared], part=stage.share))
            body = self._enter(body[-1])
        if has_lane_rows:
            body.append(self._vector_loop(blocks, block))
            body = self._enter(body[-1])
        self._add_row(body)
        total = count(tasks.axes)
        work = self.cost * hint(count(stage.axes)) // max(hint(total), 1)
        return Nest(top, total, -(-_LEAST_WORK_PER_THREAD // max(work, 1)))

    def _enter(self, loop: Any) -> list[Statement]:
        self.bound.update(loop.axes)
        body: list[Statement] = loop.body
        body += self._hoisted()
        return body

    def _hoisted(self, level: int = 0) -> list[Statement]:
        """Every value that can be computed by now, and has not been."""
        ready = [
            member
            for member in self.stage.nodes
            if member not in self.done and member.level <= level and member.axes <= self.bound
        ]
        self.done.update(ready)
        return [member for member in ready if member.operation != "axis"]

    def _vector_loop(self, blocks: Node | None, block: int) -> Loop:
        assert self.lane is not None
        loop = Loop([self.lane], part=blocks, block=block if blocks else None, lanes=self.lanes)
        if exact_quotient(self.lane.extent, self.lanes) is None:
            loop.steps_back = self.can_redo
            loop.ends_in_scalars = not (self.can_redo and at_most(self.lanes, self.lane.extent))
        return loop

    def _add_row(self, body: list[Statement]) -> None:
        """All the passes over the reduced axes, for one point of the others."""
        stage = self.stage
        self.bound.add(ROW)
        inside = [s for s in stage.stores if not stage.reduced.isdisjoint(s.index.terms)]
        reductions = [member for member in stage.nodes if member.operation == "reduce"]
        last = max([0, *(r.level - 1 for r in reductions), *(s.value.level for s in inside)])
        for level in range(last + 1):
            results = [member for member in reductions if member.level == level + 1]
            stores = [
                store
                for store in inside
                if level == (last if store.buffer in stage.overwrites else store.value.level)
            ]
            if results or stores:
                body.append(self._pass(results, stores))
            self.done.update(results)
            body += self._hoisted(level + 1)
        body += [store for store in stage.stores if stage.reduced.isdisjoint(store.index.terms)]

    def _pass(self, results: list[Node], stores: list[Store]) -> Reduction:
        *outer, last = self.reduced
        lanes = self.lanes if last is self.lane else 1
        run = _LONGEST_RUN * lanes
        sums = [r for r in results if r.data == "add" and r.dtype.is_floating_point]
        is_shared = self.stage.shared == self.stage.reduced
        is_long = is_shared or (bool(sums) and not at_most(count(self.reduced), 2 * run))
        blocks = _blocks("run", last.extent, run) if is_long else None
        inner = Loop([last], part=blocks, block=run if blocks else None)
        if last is self.lane:
            inner = self._vector_loop(blocks, run)
        self._add_values(
            [*(r.operands[0] for r in results), *(s.value for s in stores)], inner.body
        )
        inner.body += [*map(Accumulate, results), *stores]
        self.kept.update({store.value: store for store in stores if not store.combine})
        body: list[Statement] = [inner, *map(Carry, sums if is_long else ())]
        part = self.stage.share if is_shared else None
        whole = Loop([*outer, blocks] if blocks else outer, body, part)
        return Reduction(results, lanes, is_long, [whole])

    def _add_values(self, roots: Sequence[Node], body: list[Statement]) -> None:
        reloaded: dict[Node, Store] = {}

        def is_available(member: Node) -> bool:
            if member in self.earlier and (store := self._keep(member)):
                reloaded[member] = store
            return member in self.done or member in reloaded

        for member in walk(roots, is_available):
            if member in reloaded:
                body.append(Reload(reloaded[member]))
            elif member not in self.done and member.operation != "axis":
                body.append(member)
                self.earlier[member] = body

    def _keep(self, value: Node) -> Store | None:
        """The store that leaves a value of an earlier pass in memory, if that is worthwhile."""
        if value.operation in ("load", "checked", "quotient"):
            return None
        if value not in self.kept and self._is_worth_keeping(value, self.done):
            self.scratch_count += 1
            shape = tuple([member.extent for member in self.reduced])
            scratch = Buffer("", value.dtype, shape, contiguous_strides(shape), is_scratch=True)
            index = offset([*map(along, self.reduced)], scratch.strides)
            self.kept[value] = Store(scratch, index, value)
            self.earlier[value].append(self.kept[value])
        return self.kept.get(value)

    def _is_worth_keeping(self, value: Node, done: Collection[Node]) -> bool:
        if self.lane not in self.reduced or self.scratch_count == _MOST_SCRATCH_BUFFERS:
            return False
        parts = [n for n in walk([value], done.__contains__) if n not in done]
        arithmetic = _cost(n for n in parts if n.operation != "load")
        return arithmetic >= _WORTH_KEEPING and at_most(count(self.reduced), SCRATCH_ELEMENTS)
