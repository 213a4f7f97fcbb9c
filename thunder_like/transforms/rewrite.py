"""The driver of passes that replace lines one at a time, and walks that many passes need."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from thunder_like.ir import BoundSymbol, Proxy, Tag, TensorProxy, Trace, building
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import leaves, proxies_in
from thunder_like.ir.symbols import substitute
from thunder_like.ops import structure

Producers = Mapping[TensorProxy, BoundSymbol]
Rule = Callable[[BoundSymbol, Producers], Any]


def rewrite(trace: Trace, stage: str, rule: Rule) -> Trace:
    """Offer each line to `rule`, with the line that produces each tensor of the new trace so far.

    The rule returns None to keep the line. Otherwise it calls symbols and returns what stands
    for the line's output, which is copied if its strides differ. Dead lines are dropped.
    """
    values: dict[TensorProxy, TensorProxy] = {}
    producers: dict[TensorProxy, BoundSymbol] = {}
    with building(trace.names) as built:
        for original in trace.lines:
            line = original.substitute(values)
            start = len(built.lines)
            built.follow(line)
            result = rule(line, producers)
            if result is None:
                built.lines.append(line)
            else:
                for old, new in zip(leaves(line.output), leaves(result), strict=True):
                    if old is not None and new is not old:
                        values[old] = _standing_for(new, old, line)
            for added in built.lines[start:]:
                producers.update(dict.fromkeys(added.outputs, added))
    output = substitute(trace.output, values)
    return trace.derive(stage, live_lines(built.lines, output), output=output)


def _standing_for(new: TensorProxy, old: TensorProxy, line: BoundSymbol) -> TensorProxy:
    if new.dtype != old.dtype or new.device != old.device or not same(new.shape, old.shape):
        raise ValueError(f"{new} cannot replace {old}, the result of {line.symbol}")
    return structure.with_layout(new, old.strides)


def cone(
    lines: Sequence[BoundSymbol],
    wanted: Iterable[Proxy],
    given: Container[Proxy] = (),
    always: Tag = Tag.NONE,
) -> list[BoundSymbol]:
    """The lines, in order, that `wanted` and the lines tagged `always` need beyond `given`."""
    needed = {proxy for proxy in wanted if proxy not in given}
    found = []
    for line in reversed(lines):
        if not needed.isdisjoint(line.defines) or line.has(always):
            found.append(line)
            needed.update(proxy for proxy in line.uses if proxy not in given)
    return found[::-1]


def live_lines(lines: Sequence[BoundSymbol], output: Any) -> list[BoundSymbol]:
    return cone(lines, proxies_in(output), always=Tag.EFFECT | Tag.WRITES)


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
        free.update((proxy, None) for proxy in line.uses if proxy not in defined)
        defined.update(line.defines)
    free.update((proxy, None) for proxy in proxies_in(output) if proxy not in defined)
    return sorted(free, key=lambda proxy: type(proxy) is not TensorProxy)
