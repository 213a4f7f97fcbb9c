"""Moves small chores, such as the casts of weights and their gradients, next to one another.

Each would be a launch of its own between two library calls. In one region they share a launch.
"""

from collections.abc import Callable, Iterable, Iterator

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace
from thunder_like.ops import prims

# What is made early, or read late, stays in memory for longer.
_MOST_BYTES = 48 * 2**20

Chore = list[BoundSymbol]


def gather_chores(trace: Trace, is_fused: Callable[[BoundSymbol], bool]) -> Trace:
    """Those that read only inputs move up to the first of a group, and others down to the last."""
    position = {line: index for index, line in enumerate(trace.lines)}
    inputs = set(trace.inputs)
    writers = {trace.storage(n.inputs[0]): n for n in trace.lines if n.has(Tag.WRITES)}
    written = [trace.storage(n.inputs[0]) for n in trace.lines if n.has(Tag.WRITES)]
    early, late = [], []
    for chore in _chores(trace, is_fused):
        made = {x for line in chore for x in line.outputs}
        operands = {x for line in chore for x in line.inputs} - made
        if operands <= inputs and not any(line.has(Tag.WRITES) for line in chore):
            early.append(chore)
        elif all(user in chore for x in made for user in trace.consumers.get(x, ())) and all(
            x not in writers or (writers[x] in chore and written.count(x) == 1)
            for x in map(trace.storage, operands)
        ):
            late.append(chore)
    late.sort(key=lambda chore: position[chore[-1]])
    places: dict[BoundSymbol, float] = {}
    for group in _groups(early):
        places |= dict.fromkeys(group, min(map(position.__getitem__, group)) - 0.25)
    for group in _groups(late):
        places |= dict.fromkeys(group, max(map(position.__getitem__, group)) + 0.25)
    lines = sorted(trace.lines, key=lambda line: places.get(line, position[line]))
    return trace.derive(trace.stage, lines) if places else trace


def _chores(trace: Trace, is_fused: Callable[[BoundSymbol], bool]) -> list[Chore]:
    """Pointwise work that would fuse with nothing else, in the order of its first lines."""
    parts: dict[BoundSymbol, Chore] = {}
    for line in trace.lines:
        if line.executor or not is_fused(line):
            continue
        sources = [trace.producers.get(x) for x in line.inputs]
        joined = {id(parts[n]): parts[n] for n in sources if n in parts}
        if joined or not line.has(Tag.VIEW):
            part, *others = sorted(joined.values(), key=len, reverse=True) or [[]]
            for member in (*(n for other in others for n in other), line):
                part.append(member)
                parts[member] = part
    chores: dict[int, Chore] = {}
    for line, part in parts.items():
        chores.setdefault(id(part), []).append(line)
    return [chore for chore in chores.values() if _is_chore(chore)]


def _is_chore(lines: Chore) -> bool:
    def is_plain(line: BoundSymbol) -> bool:
        is_pointwise = line.has(Tag.POINTWISE | Tag.VIEW) or line.symbol is prims.write
        return is_pointwise and not line.has(Tag.RANDOM | Tag.MAY_RAISE | Tag.EFFECT)

    return all(map(is_plain, lines)) and 2 * _bytes(lines) <= _MOST_BYTES


def _bytes(chore: Chore) -> int:
    """Of what passes between it and the library calls, which is the smaller side of a cast."""
    tensors: list[TensorProxy] = [*chore[0].inputs, *chore[-1].outputs]
    largest = max(x.bytes_hint // x.dtype.itemsize for line in chore for x in line.outputs)
    return largest * min(x.dtype.itemsize for x in tensors)


def _groups(chores: Iterable[Chore]) -> Iterator[list[BoundSymbol]]:
    group: list[BoundSymbol] = []
    total = 0
    for chore in chores:
        if total + _bytes(chore) > _MOST_BYTES:
            yield group
            group, total = [], 0
        group += chore
        total += _bytes(chore)
    if group:
        yield group
