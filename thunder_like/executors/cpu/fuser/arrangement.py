"""Arranges a stage as loops: what threads divide, what vectors span, and where each value goes."""

from collections.abc import Iterator, Sequence
from typing import Any

from thunder_like.executors.cpu.fuser.loops import (
    SCRATCH_ELEMENTS,
    Accumulate,
    Carry,
    Loop,
    Nest,
    Prefetch,
    Reduction,
    Reload,
    Statement,
    Stream,
    identity,
)
from thunder_like.executors.cpu.machine import Machine
from thunder_like.fusion import expressions
from thunder_like.fusion.expressions import (
    ROW,
    Index,
    Node,
    along,
    at_most,
    combine,
    count,
    exact_quotient,
    offset,
    walk,
)
from thunder_like.fusion.materialization import total_cost
from thunder_like.fusion.stages import Stage, Store
from thunder_like.ir import Size
from thunder_like.ir.numbers import hint, same
from thunder_like.launch.plan import Buffer

_LEAST_WORK_FOR_THREADS = 400_000  # cost times elements
_BLOCK_ELEMENTS = 2048
_TILE_ROWS, _TILE_LANES = 64, 32  # of a transposition
_LONGEST_RUN = 64  # additions to a narrow accumulator, which bounds the rounding error

_LOOP_OVERHEAD = 0.25  # of the time for one vector
_FEWEST_LANES = 4
_LONG_AXIS = 64

_WORTH_KEEPING = 16  # the cost above which a value is kept for the next pass, not computed again
_MOST_SCRATCH_BUFFERS = 3
_PREFETCHED_BYTES = 2 << 20  # a kernel that touches less finds it in the nearer caches
_STREAMED_BYTES = 40 << 20  # one that touches more pushes its own results out of the farthest
_LONGEST_PREFETCHED_ROW = 1 << 15


def arrange(stage: Stage, machine: Machine) -> Nest:
    return _Arrangement(stage, machine).nest()


def _blocks(name: str, extent: Size, block: int) -> Node | None:
    if at_most(extent, block):
        return None
    return expressions.axis(name, (extent + block - 1) // block)


def _lane_axis(stage: Stage) -> Node | None:
    """The innermost in memory, unless that is too short to be worth a vector."""
    long = [member for member in stage.axes if hint(member.extent) >= _LONG_AXIS]
    if long and hint(stage.axes[-1].extent) < _FEWEST_LANES and not stage.share:
        return long[-1]
    return stage.axes[-1] if stage.axes else None


def _accesses(stage: Stage) -> Iterator[tuple[Buffer, Index]]:
    yield from ((store.buffer, store.index) for store in stage.stores)
    yield from ((member.data, member.index) for member in stage.nodes if member.operation == "load")


def _crossing_axis(stage: Stage, lane: Node) -> Node | None:
    """Along which memory runs, for an access that the lanes would take from many cache lines."""
    if stage.reduced:
        return None
    for _, index in _accesses(stage):
        steps = {a: abs(hint(step)) for a, step in index.terms.items() if a.operation == "axis"}
        if lane in steps and (finest := min(steps, key=steps.__getitem__)) is not lane:
            return finest
    return None


def _footprint(stage: Stage) -> int:
    """About how many bytes it touches."""
    total = 0
    for buffer, index in set(_accesses(stage)):
        points = hint(count(member for member in stage.axes if member in index.terms))
        total += points * buffer.dtype.itemsize
    return total


class _Arrangement:
    def __init__(self, stage: Stage, machine: Machine) -> None:
        self.stage, self.machine = stage, machine
        self.lane = _lane_axis(stage)
        self.axes = sorted(stage.axes, key=lambda member: member is self.lane)
        self.reduced = [member for member in self.axes if member in stage.reduced]
        self.footprint = _footprint(stage)
        self.can_redo = not stage.overwrites and not any(store.combine for store in stage.stores)
        self.lanes = 1 if self.lane is None else self._choose_lanes(self.lane.extent)
        self.bound: set[Any] = set()
        self.done: set[Node] = set()
        self.earlier: dict[Node, list[Statement]] = {}  # the pass that computed each value
        self.kept: dict[Node, Store] = {}
        self.scratch_count = 0

    def _choose_lanes(self, extent: Size) -> int:
        native = self.machine.target.lanes()
        widest = 2 * native  # two vectors at a time, so that their latencies overlap
        if not isinstance(extent, int):
            return widest if hint(extent) >= 4 * widest else native

        def time(lanes: int) -> float:
            steps, left = divmod(extent, lanes)
            step = max(lanes / native, 1) + _LOOP_OVERHEAD
            return steps * step + (bool(left) * step if self.can_redo else left)

        return min([1 << n for n in range(min(widest, extent).bit_length())][::-1], key=time)

    def nest(self) -> Nest:
        tasks, *inner = self._loops_around_rows()
        top = [*self._hoisted(), tasks]
        body = self._enter(tasks)
        for loop in inner:
            if self.stage.share and loop.part is self.stage.share:
                body.append(self._start_of_share(inner[-1]))
            body.append(loop)
            body = self._enter(loop)
        self._add_row(body)
        return Nest(
            top, count(tasks.axes), count(self.axes), _LEAST_WORK_FOR_THREADS // self.stage.cost
        )

    def _loops_around_rows(self) -> list[Loop]:
        """From the parallel one inward. See Note [Two kinds of reduction]."""
        stage, lane = self.stage, self.lane
        # In the order of memory, so that a thread meets the same data as in the kernel before.
        places = dict.fromkeys(stage.share if a in stage.shared else a for a in self.axes)
        outer = [a for a in places if a and a is not lane and a not in stage.reduced]
        inner = []
        if stage.shared - stage.reduced:
            inner.append(Loop([a for a in self.axes if a in stage.shared], part=stage.share))
        if lane is None or lane in stage.reduced:
            return [Loop(outer, is_parallel=True), *inner]
        block = _BLOCK_ELEMENTS // max(hint(count(self.reduced)), 1)
        if crossing := _crossing_axis(stage, lane):
            is_short = hint(crossing.extent) < _FEWEST_LANES
            block = _BLOCK_ELEMENTS // _FEWEST_LANES if is_short else _TILE_LANES
        if crossing and not stage.share:  # a share's rows are a band already
            bands = _blocks("band", crossing.extent, _TILE_ROWS)
            outer = [member for member in [*outer, bands] if member not in (crossing, None)]
            inner.append(Loop([crossing], part=bands, block=_TILE_ROWS))
        block = max(block // self.lanes, 1) * self.lanes
        blocks = _blocks("block", lane.extent, block)
        tasks = Loop([*outer, blocks] if blocks else outer, is_parallel=True)
        return [tasks, *inner, self._vector_loop(blocks, block)]

    def _start_of_share(self, innermost: Loop) -> Loop:
        """Fills what the share's rows will be combined into."""
        loop = self._vector_loop(innermost.part if innermost.block else None, innermost.block)
        for store in self.stage.stores:
            if store.combine:
                dtype = store.value.dtype
                neutral = expressions.number(identity(store.combine, dtype), dtype)
                loop.body += [neutral, Store(store.buffer, store.index, neutral)]
        return Loop(self.reduced[:-1], [loop])

    def _enter(self, loop: Loop) -> list[Statement]:
        self.bound.update(loop.axes)
        loop.body += self._hoisted()
        return loop.body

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
        loop = Loop([self.lane], part=blocks, block=block, lanes=self.lanes)
        if exact_quotient(self.lane.extent, self.lanes) is None:
            loop.steps_back = self.can_redo
            loop.ends_in_scalars = not (self.can_redo and at_most(self.lanes, self.lane.extent))
        return loop

    # The passes over the reduced axes, for one point of the others

    def _add_row(self, body: list[Statement]) -> None:
        stage = self.stage
        self.bound.add(ROW)
        inside = [s for s in stage.stores if not stage.reduced.isdisjoint(s.index.terms)]
        reductions = [member for member in stage.nodes if member.operation == "reduce"]
        last = max([0, *(r.level - 1 for r in reductions), *(s.value.level for s in inside)])
        passes = []
        for level in range(last + 1):
            results = [member for member in reductions if member.level == level + 1]
            stores = [
                store
                for store in inside
                if level == (last if store.buffer in stage.overwrites else store.value.level)
            ]
            if results or stores:
                reduction, innermost = self._pass(results, stores)
                body.append(reduction)
                passes.append(innermost)
            self.done.update(results)
            body += self._hoisted(level + 1)
        body += [self._store(s) for s in stage.stores if stage.reduced.isdisjoint(s.index.terms)]
        if len(passes) > 1:
            self._prefetch_next_row(passes)

    def _pass(self, results: list[Node], stores: list[Store]) -> tuple[Reduction, Loop]:
        *outer, last = self.reduced
        lanes = self.lanes if last is self.lane else 1
        run = _LONGEST_RUN * lanes
        sums = [r for r in results if r.data == "add" and r.dtype.is_floating_point]
        is_shared = self.stage.shared == self.stage.reduced
        is_long = is_shared or (bool(sums) and not at_most(count(self.reduced), 2 * run))
        blocks = _blocks("run", last.extent, run) if is_long else None
        inner = Loop([last], part=blocks, block=run)
        if last is self.lane:
            inner = self._vector_loop(blocks, run)
        self._add_values(
            [*(r.operands[0] for r in results), *(s.value for s in stores)], inner.body
        )
        written = [*map(self._store, stores)]
        inner.body += [*map(Accumulate, results), *written]
        self.kept.update({s.value: s for s in written if isinstance(s, Store) and not s.combine})
        body: list[Statement] = [inner, *map(Carry, sums if is_long else ())]
        part = self.stage.share if is_shared else None
        whole = Loop([*outer, blocks] if blocks else outer, body, part)
        return Reduction(results, lanes, is_long, [whole]), inner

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
        if value not in self.kept and self._is_worth_keeping(value):
            self.scratch_count += 1
            shape = tuple([member.extent for member in self.reduced])
            scratch = Buffer.contiguous(shape, value.dtype, is_scratch=True)
            index = offset([*map(along, self.reduced)], scratch.strides)
            self.kept[value] = Store(scratch, index, value)
            self.earlier[value].append(self.kept[value])
        return self.kept.get(value)

    def _is_worth_keeping(self, value: Node) -> bool:
        if self.lane not in self.reduced or self.scratch_count == _MOST_SCRATCH_BUFFERS:
            return False
        parts = [n for n in walk([value], self.done.__contains__) if n not in self.done]
        arithmetic = total_cost(n for n in parts if n.operation != "load")
        return arithmetic >= _WORTH_KEEPING and at_most(count(self.reduced), SCRATCH_ELEMENTS)

    # Traffic to memory

    def _prefetch_next_row(self, passes: Sequence[Loop]) -> None:
        """Otherwise memory would stand idle during the passes that find their row in the cache."""
        rows = [member for member in self.axes if member not in self.stage.reduced]
        if not rows or self.reduced != [self.lane] or self.footprint < _PREFETCHED_BYTES:
            return
        if hint(count(self.reduced)) > _LONGEST_PREFETCHED_ROW:
            return
        busiest = max(passes, key=lambda n: total_cost(s for s in n.body if isinstance(s, Node)))
        if busiest is passes[0]:
            return
        for member in self.stage.nodes:
            steps = member.index.terms if member.operation == "load" else {}
            if (
                rows[-1] in steps
                and same(steps.get(self.axes[-1], 0), 1)
                and set(steps) <= set(self.axes)
            ):
                following = combine([(member.index, 1)], steps[rows[-1]])
                busiest.body.append(Prefetch(member.data, following))

    def _store(self, store: Store) -> Store | Stream:
        buffer, index, combining = store.buffer, store.index, store.combine
        if (
            self.footprint < _STREAMED_BYTES
            or not self.machine.streams_quickly
            or self.lane is None
        ):
            return store
        if (
            combining
            or buffer in self.stage.overwrites
            or not same(index.terms.get(self.lane, 0), 1)
        ):
            return store
        others = [step for member, step in index.terms.items() if member is not self.lane]
        sizes = (self.lane.extent, index.constant, *others)
        is_aligned = all(exact_quotient(size, self.lanes) is not None for size in sizes)
        return Stream(store) if is_aligned and self.lanes * buffer.dtype.itemsize >= 32 else store
