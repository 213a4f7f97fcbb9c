"""The grad transform: from a trace to one joint trace of its forward and backward.

Note [Several nodes]
Users see autograd's graph. They can hook, or differentiate with respect to, any tensor that a
call returns, and run the backwards of unrelated results separately. So the differentiable lines
are cut into nodes: one ends wherever a returned tensor also feeds later work, and unconnected
work is kept apart. The forward still runs as one program.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from thunder_like.ir import BoundSymbol, TensorProxy, Trace, builder, building
from thunder_like.ir.dataflow import descendants, live_lines
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten
from thunder_like.ops.derivatives import gradients_of
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.rules.custom_gradient import with_backward
from thunder_like.transforms.autodiff.pullback import reached_from
from thunder_like.transforms.simplify import reads_values


@dataclass(eq=False)
class Node:
    """One node of autograd's graph, in terms of the trace that was differentiated."""

    lines: list[BoundSymbol]
    inputs: list[TensorProxy]
    outputs: list[TensorProxy]
    cotangents: list[TensorProxy]  # inputs of the joint trace, one for each output
    reaches: list[set[int]]  # for each input, the outputs that its gradient comes from

    @functools.cached_property
    def can_drop_cotangents(self) -> bool:
        """Whether all that is computed from absent cotangents is absent, and nothing else is."""
        custom = [line for line in self.lines if line.symbol is with_backward]
        return all(_follows_one_cotangent(line) for line in custom)


def _follows_one_cotangent(custom: BoundSymbol) -> bool:
    """A user's backward need not be linear. It gets zeros for some cotangents, or is not run."""
    backward = custom.args[-1].trace
    following = descendants(filter(reads_values, backward.lines), backward.inputs[:1])
    return len(custom.outputs) == 1 and following.issuperset(tensors_in(backward.output))


def differentiate(
    trace: Trace,
    results: Sequence[TensorProxy],
    visible: Collection[TensorProxy] = (),
    bucket_bytes: int | None = None,
) -> tuple[Trace, list[Node]]:
    """Return a trace of `(trace.output, gradients of each node's inputs)`, and the nodes in order.

    Cotangents arrive for `results`. A node ends at each `visible` tensor, and also after every
    `bucket_bytes` of parameters, so that their gradients are ready early.
    """
    needs = with_gradients(trace)
    results = [x for x in results if x in needs]
    groups = _cut(trace, needs, results, set(visible), bucket_bytes)
    made_outside = set(visible).difference(results)
    home = {
        x: index
        for index, lines in enumerate(groups)
        for line in lines
        for x in line.outputs
        if x not in made_outside
    }
    inputs = [
        list({x: x for line in lines for x in line.inputs if x in needs and home.get(x) != index})
        for index, lines in enumerate(groups)
    ]
    crossing = {*results, *(x for group in inputs for x in group)}
    nodes, gradients = [], []
    with building(trace.names) as built:
        for lines, operands in zip(groups, inputs, strict=True):
            outputs = [x for line in lines for x in line.outputs if x in crossing and x in home]
            node = Node(lines, operands, outputs, [], [])
            gradients.append(_sweep(node, needs))
            nodes.append(node)
    output = (trace.output, tuple(gradients))
    joint = trace.derive(
        "Joint forward and backward" if nodes else trace.stage,
        live_lines(trace.lines + built.lines, output),
        inputs=[*trace.inputs, *(x for node in nodes for x in node.cotangents)],
        output=output,
        differentiable=False,
    )
    return joint, nodes


def with_gradients(trace: Trace) -> set[TensorProxy]:
    """The tensors that a gradient could flow from."""
    return reached_from(trace.lines, [x for x in tensors_in(trace.inputs) if x.requires_grad])


def _cut(
    trace: Trace,
    needs: set[TensorProxy],
    results: Sequence[TensorProxy],
    visible: set[TensorProxy],
    bucket_bytes: int | None,
) -> list[list[BoundSymbol]]:
    """See Note [Several nodes]. A line's depth counts the cuts between it and the end."""
    depths = dict.fromkeys(results, 0)
    made_outside = visible.difference(results)
    placed: dict[BoundSymbol, int] = {}
    floor = gathered = 0
    for line in reversed(trace.lines):
        reached = [depths[x] for x in line.outputs if x in depths]
        if not reached:
            continue
        depth = placed[line] = max(floor, *reached)
        for x in line.inputs:
            if x in made_outside:  # autograd takes its gradient on to the tensor that it views
                x = trace.storage(x)
            if x in needs:
                depths[x] = max(depths.get(x, 0), depth + (x in visible))
                gathered += x.bytes_hint if x not in trace.producers else 0
        if bucket_bytes is not None and gathered >= bucket_bytes:
            floor, gathered = depth + 1, 0

    leader = {line: line for line in placed}

    def find(line: BoundSymbol) -> BoundSymbol:
        while leader[line] is not line:
            leader[line] = leader[leader[line]]
            line = leader[line]
        return line

    for line, depth in placed.items():
        for x in line.inputs:
            producer = trace.producers.get(x)
            if x in needs and x not in visible and producer and placed.get(producer) == depth:
                leader[find(producer)] = find(line)
    groups: dict[BoundSymbol, list[BoundSymbol]] = {}
    for line in reversed(placed):
        groups.setdefault(find(line), []).append(line)
    return sorted(groups.values(), key=lambda lines: -placed[lines[0]])


def _sweep(node: Node, needs: set[TensorProxy]) -> tuple[TensorProxy | None, ...]:
    """Add a node's backward lines, and return the gradients of its inputs."""
    names = builder().names
    gradients: dict[TensorProxy, TensorProxy] = {}
    origins: dict[TensorProxy, set[int]] = {}
    for position, x in enumerate(node.outputs):
        cotangent = gradients[x] = x.fresh(strides=dense_strides(x))
        cotangent.name = names.like(f"grad_{x.name}")
        node.cotangents.append(cotangent)
        origins[x] = {position}
    inputs = set(node.inputs)
    for line in reversed(node.lines):
        arriving = {x: gradients[x] for x in line.outputs if x in gradients and x not in inputs}
        if not arriving:
            continue
        builder().location = line.location
        origin = set().union(*(origins[x] for x in arriving))
        for x, gradient in gradients_of(line, arriving, needs):
            gradients[x] = aten.add.Tensor(gradients[x], gradient) if x in gradients else gradient
            origins[x] = origins.get(x, set()) | origin
    node.reaches = [origins.get(x, set()) for x in node.inputs]
    return tuple(gradients.get(x) for x in node.inputs)
