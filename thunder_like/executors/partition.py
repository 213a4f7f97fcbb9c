"""The partitioner that every fuser shares.

It scans the lines once, with one region open. A line that cannot be fused goes before the region
if it does not need it, and otherwise waits behind it. The region closes when a fusible line needs
one that waits, so regions are acyclic by construction. Views and fills cost nothing inside a
kernel, so they *float*: each region, and the trace around them, gets its own copy of those it uses.
So does a sum or a product that is far larger than its operands, if only regions read it.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from thunder_like.ir import BoundSymbol, Proxy, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten

# What runs ahead of a region stays in memory until the region runs, and what a region makes for the
# lines behind it is all in memory at once. A loop that works in pieces must not lose its point.
_MOST_HELD_BYTES = 64 * 2**20
_FEWEST_HELD_TENSORS = 4
_ARITHMETIC = aten.mul.Tensor, aten.add.Tensor, aten.sub.Tensor
_LEAST_EXPANSION = 8
_CACHED_BYTES = 2**18


class Region(NamedTuple):
    lines: list[BoundSymbol]
    inputs: list[Proxy]
    outputs: tuple[TensorProxy, ...]
    dying: list[TensorProxy]  # the inputs whose memory no other input and no later line shows


def partition(trace: Trace, can_fuse: Callable[[BoundSymbol], bool]) -> list[BoundSymbol | Region]:
    """The trace's lines in a valid order, with the fusible ones gathered into regions."""
    fusible = {line for line in trace.lines if can_fuse(line)}
    if not fusible:
        return list(trace.lines)
    floats = set(filter(_floats, fusible)).union(_expansions(trace, fusible))
    floating = {x: line for line in floats for x in line.outputs}
    anchored = [line for line in trace.lines if line not in floats]
    scan = _Scan(trace, fusible, _dependencies(trace, anchored, floating))
    for line in anchored:
        scan.place(line)
    return _with_floating_lines(trace, scan.finish(), floating)


def _floats(line: BoundSymbol) -> bool:
    return line.has(Tag.VIEW) or (
        not line.inputs and line.has(Tag.CHEAP) and not line.has(Tag.RANDOM)
    )


def _expansions(trace: Trace, fusible: set[BoundSymbol]) -> Iterator[BoundSymbol]:
    """The lines that are cheaper to compute in each region than to keep in memory."""
    returned = set(tensors_in(trace.output))

    def stays_inside(x: TensorProxy) -> bool:
        return x not in returned and all(
            line in fusible and (not line.has(Tag.VIEW) or all(map(stays_inside, line.outputs)))
            for line in trace.consumers.get(x, ())
        )

    parts = [part for line in trace.lines for part in line.children or (line,)]
    written = {trace.storage(part.inputs[0]) for part in parts if part.has(Tag.WRITES)}
    for line in trace.lines:
        if line.symbol in _ARITHMETIC and line in fusible:
            least = max(_LEAST_EXPANSION * sum(x.bytes_hint for x in line.inputs), _CACHED_BYTES)
            is_steady = written.isdisjoint(map(trace.storage, (*line.inputs, line.output)))
            if line.output.bytes_hint >= least and is_steady and stays_inside(line.output):
                yield line


def _dependencies(
    trace: Trace, lines: Sequence[BoundSymbol], floating: dict[TensorProxy, BoundSymbol]
) -> dict[BoundSymbol, list[BoundSymbol]]:
    """The lines that each must follow, for their values or for their effects."""
    origins: dict[Proxy, list[BoundSymbol]] = {}

    def origins_of(line: BoundSymbol) -> list[BoundSymbol]:
        return [origin for proxy in line.uses for origin in origins.get(proxy, ())]

    for line in trace.lines:
        floats = line.outputs and line.outputs[0] in floating
        origins.update(
            dict.fromkeys(line.defines, [*dict.fromkeys(origins_of(line))] if floats else [line])
        )
    found: dict[BoundSymbol, list[BoundSymbol]] = {}
    readers: dict[TensorProxy, list[BoundSymbol]] = {}
    fallible: list[BoundSymbol] = []
    ordered: list[BoundSymbol] = []
    for line in lines:
        needs = found[line] = origins_of(line)
        for part in line.children or (line,):
            if part.has(Tag.WRITES):
                needs += readers.pop(trace.storage(part.inputs[0]), []) + fallible
        if line.has(Tag.RANDOM | Tag.EFFECT):
            needs += ordered
            ordered = [line]
        if line.has(Tag.MAY_RAISE | Tag.EFFECT):
            fallible.append(line)
        for x in line.inputs:
            readers.setdefault(trace.storage(x), []).append(line)
    return found


def _hold(held: dict[TensorProxy, int], tensors: Iterable[TensorProxy]) -> None:
    held.update((x, x.bytes_hint) for x in tensors if x.bytes_hint > _MOST_HELD_BYTES / 1000)


def _is_too_much(held: dict[TensorProxy, int]) -> bool:
    """A few large tensors, such as queries, keys and values, are worth fusing unless enormous."""
    limit = _MOST_HELD_BYTES * (1 if len(held) >= _FEWEST_HELD_TENSORS else 16)
    return len(held) > 1 and sum(held.values()) > limit


class _Scan:
    def __init__(
        self,
        trace: Trace,
        fusible: set[BoundSymbol],
        dependencies: dict[BoundSymbol, list[BoundSymbol]],
    ) -> None:
        self.trace, self.fusible, self.dependencies = trace, fusible, dependencies
        self.position = {line: index for index, line in enumerate(trace.lines)}
        self.first_user: dict[BoundSymbol, BoundSymbol] = {}
        for line, needs in reversed(dependencies.items()):
            self.first_user.update(dict.fromkeys(needs, line))
        self.done: list[BoundSymbol | list[BoundSymbol]] = []
        self.region: dict[BoundSymbol, None] = {}
        self.waiting: dict[BoundSymbol, None] = {}
        self.postponed: dict[BoundSymbol, list[BoundSymbol]] = {}
        self.hoisted: dict[TensorProxy, int] = {}  # each with its bytes
        self.awaited: dict[TensorProxy, int] = {}
        self.region_may_raise = False

    def place(self, line: BoundSymbol) -> None:
        needs = self.dependencies[line]
        behind = any(need in self.waiting for need in needs)
        if line in self.fusible and (behind or (line.has(Tag.WRITES) and self.region_may_raise)):
            self.close(may_postpone=True)
        elif line in self.fusible and _is_too_much(self.awaited):
            self.close()
        for need in needs:
            for member in self.postponed.get(need, ()):
                del self.postponed[member]
                self.region[member] = None
        if line in self.fusible:
            if line.has(Tag.WRITES) and self.is_aliased(line):
                self.close()
            self.region[line] = None
            self.region_may_raise |= line.has(Tag.MAY_RAISE)
        elif behind or any(need in self.region for need in needs):
            self.waiting[line] = None
            stored = map(self.trace.storage, line.inputs)
            _hold(self.awaited, (x for x in stored if self.trace.producers.get(x) in self.region))
        else:
            self.hoist(line)

    def is_aliased(self, write: BoundSymbol) -> bool:
        """Whether the region reads its target through another input, which a fuser cannot see."""
        root, storage = self.root(write.inputs[0]), self.trace.storage(write.inputs[0])
        read = [x for line in self.dependencies[write] if line in self.region for x in line.inputs]
        return any(self.trace.storage(x) is storage and self.root(x) is not root for x in read)

    def root(self, x: TensorProxy) -> TensorProxy:
        """What a region that reads `x` is given."""
        while (line := self.trace.producers.get(x)) in self.fusible and line.has(Tag.VIEW):
            x = line.inputs[0]
        return x

    def hoist(self, line: BoundSymbol) -> None:
        if _is_too_much(self.hoisted):
            self.close()
        self.done.append(line)
        if self.region and not line.has(Tag.VIEW | Tag.WRITES):
            _hold(self.hoisted, line.outputs)

    def close(self, may_postpone: bool = False) -> None:
        """Work that only a later fusible line wants is left to join that line's region."""
        for part in self.connected_parts() if may_postpone else ():
            if self.is_better_later(part):
                for line in part:
                    del self.region[line]
                    self.postponed[line] = part
        if self.region:
            self.done.append(sorted(self.region, key=self.position.__getitem__))
        self.done += self.waiting
        self.region, self.waiting, self.hoisted, self.awaited = {}, {}, {}, {}
        self.region_may_raise = False

    def connected_parts(self) -> Iterable[list[BoundSymbol]]:
        parts = {line: [line] for line in self.region}
        sharers: dict[TensorProxy, BoundSymbol] = {}
        for line in self.region:
            reading = [sharers.setdefault(self.trace.storage(x), line) for x in line.inputs]
            for other in (*self.dependencies[line], *reading):
                if other in parts and parts[other] is not parts[line]:
                    small, large = sorted((parts[other], parts[line]), key=len)
                    large += small
                    parts.update(dict.fromkeys(small, large))
        return {id(part): part for part in parts.values()}.values()

    def is_better_later(self, part: list[BoundSymbol]) -> bool:
        members = set(part)
        if any(line.has(Tag.RANDOM | Tag.WRITES | Tag.MAY_RAISE | Tag.EFFECT) for line in part):
            return False
        if any(need in members for line in self.waiting for need in self.dependencies[line]):
            return False
        ends = [line for line in part if self.first_user.get(line) not in members]
        users = [(line, self.first_user.get(line)) for line in ends]
        results = sum(x.bytes_hint for n, user in users if user in self.fusible for x in n.outputs)
        made = {x for line in part for x in line.outputs}
        operands = {x for line in part for x in line.inputs if self.trace.storage(x) not in made}
        # Until then they keep alive all that they are views of.
        bases = {x for x in map(self.trace.storage, operands) if x in self.trace.producers}
        held = sum(x.bytes_hint for x in bases) - sum(x.bytes_hint for x in operands)
        is_light = held <= _MOST_HELD_BYTES / 16
        return results > 0 and is_light and sum(x.bytes_hint for x in operands) <= 3 * results

    def finish(self) -> list[BoundSymbol | list[BoundSymbol]]:
        self.region.update(dict.fromkeys(self.postponed))
        self.close()
        return self.done


def _with_floating_lines(
    trace: Trace,
    steps: list[BoundSymbol | list[BoundSymbol]],
    floating: dict[TensorProxy, BoundSymbol],
) -> list[BoundSymbol | Region]:
    def bring(
        tensors: Iterable[TensorProxy], present: dict[BoundSymbol, None]
    ) -> list[BoundSymbol]:
        brought: list[BoundSymbol] = []
        pending: list[Any] = [*tensors][::-1]
        while pending:
            if isinstance(item := pending.pop(), BoundSymbol):
                brought.append(item)
            elif (line := floating.get(item)) is not None and line not in present:
                present[line] = None
                pending += [line, *line.inputs]
        return brought

    outside: dict[BoundSymbol, None] = {}
    placed: list[BoundSymbol | list[BoundSymbol]] = []
    for step in steps:
        if isinstance(step, list):
            inside: dict[BoundSymbol, None] = {}
            placed.append([n for line in step for n in (*bring(line.inputs, inside), line)])
        else:
            placed += [*bring(step.inputs, outside), step]
    placed += bring(tensors_in(trace.output), outside)

    needed: set[Proxy] = set(tensors_in(trace.output))
    alive = set(map(trace.storage, tensors_in(trace.output)))
    result: list[BoundSymbol | Region] = []
    for step in reversed(placed):
        if isinstance(step, list):
            outputs = tuple(
                x
                for line in step
                for x in line.outputs
                if x not in floating and (x in needed or line.has(Tag.WRITES))
            )
            inputs = free_proxies(step, outputs)
            shown = Counter(map(trace.storage, tensors_in(inputs)))
            dying = [x for x in tensors_in(inputs) if shown[x] == 1 and x not in alive]
            result.append(Region(step, inputs, outputs, dying))
        else:
            result.append(step)
        needed.update(result[-1].inputs)
        alive.update(map(trace.storage, tensors_in(result[-1].inputs)))
    return result[::-1]
