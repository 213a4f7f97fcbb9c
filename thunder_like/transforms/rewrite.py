"""The driver of passes that replace lines one at a time."""

from collections.abc import Callable, Mapping
from typing import Any

from thunder_like.ir import BoundSymbol, TensorProxy, Trace, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import leaves, substitute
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
        lines, unchanged = built.lines, values.keys().isdisjoint
        for original in trace.lines:
            line = original if unchanged(original.inputs) else original.substitute(values)
            start = len(lines)
            built.follow(line)
            result = rule(line, producers)
            if result is None:
                lines.append(line)
            else:
                for old, new in zip(leaves(line.output), leaves(result), strict=True):
                    if old is not None and new is not old:
                        values[old] = _standing_for(new, old, line)
            for added in lines[start:]:
                for x in added.outputs:
                    producers[x] = added
    output = substitute(trace.output, values)
    return trace.derive(stage, live_lines(built.lines, output), output=output)


def _standing_for(new: TensorProxy, old: TensorProxy, line: BoundSymbol) -> TensorProxy:
    if new.dtype != old.dtype or new.device != old.device or not same(new.shape, old.shape):
        raise ValueError(f"{new} cannot replace {old}, the result of {line.symbol}")
    return structure.with_layout(new, old.strides)
