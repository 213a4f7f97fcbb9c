"""Separates a trace's values from how they are handed over, and joins the two again.

Note [The edge of a trace]
Passes work on the *core*: a trace without writes, whose outputs are plain values. The edge says
which outputs are views of others and which inputs are overwritten. Those views, and writes that
autograd must see, are made on the real tensors afterwards, so they behave exactly as in eager.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from thunder_like.ir import BoundSymbol, Shape, Tag, TensorProxy, Trace, building
from thunder_like.ir.dataflow import cone, live_lines
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import substitute, tensors_in
from thunder_like.ir.strides import is_dense
from thunder_like.ops import aten, prims, structure
from thunder_like.ops.views import same_elements


class Write(NamedTuple):
    target: TensorProxy
    counted: bool  # whether it advances the version counter


@dataclass
class Edge:
    """The core returns values for `owners`, then for `writes`, then for `views`."""

    owners: list[TensorProxy]  # results with memory of their own
    differentiable: list[bool]  # for each of those
    writes: list[Write]  # those that autograd does not see
    views: list[TensorProxy]  # results that are views of an owner or an input
    tail: list[BoundSymbol]  # makes the views and the writes that autograd sees
    output: tuple[TensorProxy, ...]  # the trace's own, in terms of all of these
    overwritten: set[TensorProxy]


def flatten(trace: Trace) -> Trace:
    """Replace each torch call by its operators, and protect unused ones that can raise."""
    lines = [child for line in trace.lines for child in line.children or (line,)]
    used = live_lines(lines, trace.output)
    live = set(used)
    with building(trace.names) as built:
        for line in lines:
            built.lines.append(line)
            if line not in live and line.has(Tag.MAY_RAISE) and line.inputs:
                built.follow(line)
                structure.keep(*line.outputs)
    if len(built.lines) > len(lines):
        used = live_lines(built.lines, trace.output)
    return trace.derive("As ATen operators", used)


def peel(trace: Trace) -> tuple[Trace, Edge]:
    """See Note [The edge of a trace]. The trace's output is a tuple of tensors."""
    all_writes = [line for line in trace.lines if line.symbol is prims.write]
    hidden = [line for line in all_writes if not line.tracked]
    seen = [line for line in all_writes if line.tracked]
    targets = {line.output: trace.storage(line.output) for line in hidden}
    output = substitute(trace.output, targets)
    inputs = set(trace.inputs)

    handed = [*output, *(line.args[1] for line in seen)]
    owners = list(dict.fromkeys(x for x in map(trace.storage, handed) if x not in inputs))
    glue = [line.substitute(targets) for line in trace.lines if line.has(Tag.VIEW) or line in seen]
    after_writes = {x for line in all_writes for x in (line.output, trace.storage(line.output))}
    views = [
        x
        for x in dict.fromkeys(output)
        if trace.storage(x) is not x and trace.storage(x) not in after_writes
    ]
    values = {line.args[1] for line in seen}
    edge = Edge(
        owners,
        [x.requires_grad or x in values for x in owners],
        [Write(targets[line.output], line.args[0] in inputs) for line in hidden],
        views,
        cone(glue, output, always=Tag.WRITES),
        output,
        {trace.storage(line.output) for line in all_writes},
    )
    results = (*owners, *(line.args[1] for line in hidden), *views)
    lines = live_lines([line for line in trace.lines if line.symbol is not prims.write], results)
    return trace.derive("Functional core", lines, output=results), edge


def own_memory(
    trace: Trace,
    values: Sequence[TensorProxy | None],
    layouts: Sequence[Shape],
    shared: Collection[TensorProxy] | None = None,
) -> list[TensorProxy | None]:
    """Add the lines that give each value the strides asked for, and memory that no other has.

    With `shared`, the values are gradients: they may be views, or be those inputs. A view of one
    is copied, since autograd would keep it as a `.grad` and add to it in place.
    """
    claimed: set[TensorProxy] = set(tensors_in(trace.inputs)).difference(shared or ())
    owned: list[TensorProxy | None] = []
    for value, strides in zip(values, layouts, strict=True):
        if value is None:
            owned.append(None)
            continue
        base = trace.storage(value)
        is_constant = base in trace.producers and trace.producers[base].has(Tag.CONSTANT)
        fills_base = value is base or (
            base not in (shared or ())
            and is_dense(value.shape, value.strides)
            and same(value.numel, base.numel)
        )
        if base in claimed or is_constant or not fills_base or not value.has_layout(strides):
            owned.append(prims.relayout(value, strides))
            continue
        if shared is None or base not in shared:
            claimed.add(base)
        if shared is None and not same(value.strides, strides):
            # They differ for dimensions of size 1, from which torch guesses a memory format.
            value = same_elements(value, strides)
        owned.append(value if value is base or shared is not None else aten.detach.default(value))
    return owned
