"""Which lines a value needs, and which values follow from it."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from thunder_like.ir.proxies import Proxy, TensorProxy, proxies_in
from thunder_like.ir.symbols import BoundSymbol, Tag


def cone(
    lines: Sequence[BoundSymbol],
    wanted: Iterable[Proxy],
    given: Collection[Proxy] = (),
    always: Tag = Tag.NONE,
) -> list[BoundSymbol]:
    """The lines, in order, that `wanted` and the lines tagged `always` need beyond `given`."""
    needed = {proxy for proxy in wanted if proxy not in given}
    found, mask = [], always.value
    for line in reversed(lines):
        if not needed.isdisjoint(line.defines) or (mask and line.symbol.tags._value_ & mask):
            found.append(line)
            needed.update([x for x in line.uses if x not in given] if given else line.uses)
    return found[::-1]


def live_lines(lines: Sequence[BoundSymbol], output: Any) -> list[BoundSymbol]:
    """A draw whose result is unused still advances the generator."""
    return cone(lines, proxies_in(output), always=Tag.EFFECT | Tag.WRITES | Tag.RANDOM)


def descendants(lines: Iterable[BoundSymbol], roots: Iterable[TensorProxy]) -> set[TensorProxy]:
    """`roots`, and every tensor that depends on one of them."""
    found = set(roots)
    for line in lines:
        if not found.isdisjoint(line.inputs):
            found.update(line.outputs)
    return found


def free_proxies(lines: Iterable[BoundSymbol], output: Any) -> list[Proxy]:
    """What the lines and the output use and do not define: tensors, then numbers."""
    defined: set[Proxy] = set()
    free: dict[Proxy, None] = {}
    for line in lines:
        for proxy in line.uses:
            if proxy not in defined:
                free[proxy] = None
        defined.update(line.defines)
    free.update((proxy, None) for proxy in proxies_in(output) if proxy not in defined)
    return sorted(free, key=lambda proxy: type(proxy) is not TensorProxy)
