"""Splits a joint trace into a forward, and one backward for each autograd node."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from thunder_like.ir import BoundSymbol, Proxy, Tag, TensorProxy, Trace, building
from thunder_like.ir.dataflow import cone, descendants, free_proxies, live_lines
from thunder_like.ir.proxies import proxies_in, substitute, tensors_in
from thunder_like.ops import structure
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.rules import attention
from thunder_like.transforms.autodiff.grad import Node
from thunder_like.transforms.autodiff.saving import choose_saved
from thunder_like.transforms.memory.edges import own_memory


def forward_lines(joint: Trace, nodes: Sequence[Node]) -> list[BoundSymbol]:
    later = descendants(joint.lines, [x for node in nodes for x in node.cotangents])
    lines = [line for line in joint.lines if later.isdisjoint(line.inputs)]
    return live_lines(lines, joint.output[0])


def read_by_backward(joint: Trace, nodes: Sequence[Node]) -> set[TensorProxy]:
    """The memory that the backward reads if it recomputes nothing, which is what eager saves."""
    forward = set(forward_lines(joint, nodes))
    later = [line for line in joint.lines if line not in forward]
    # Attention that was spelt out saves its weights in eager, not its mask and its result.
    later = [line for line in later if line.symbol is not attention.general_backward]
    return {joint.storage(x) for line in later for x in line.inputs}


def are_separable(joint: Trace, nodes: Sequence[Node]) -> bool:
    """Whether the forward needs no cotangent, and each backward needs only its own."""
    owners = {x: {index} for index, node in enumerate(nodes) for x in node.cotangents}
    for line in joint.lines:
        if found := set().union(*(owners[x] for x in line.inputs if x in owners)):
            owners.update(dict.fromkeys(line.outputs, found))
    outputs, gradients = joint.output
    return not any(x in owners for x in tensors_in(outputs)) and all(
        owners.get(x, {index}) == {index}
        for index, group in enumerate(gradients)
        for x in tensors_in(group)
    )


def split(
    joint: Trace,
    nodes: Sequence[Node],
    fragile: Collection[TensorProxy],
    is_fused: Callable[[BoundSymbol], bool],
) -> tuple[Trace, list[Trace]]:
    """The forward returns its outputs and then, for each node, `(saved tensors, saved numbers)`.

    What is saved is the backward's free proxies, so the two signatures cannot disagree.
    """
    outputs, gradients = joint.output
    cotangents = {x for node in nodes for x in node.cotangents}
    forward = forward_lines(joint, nodes)
    saved = choose_saved(joint, forward, cotangents, fragile, is_fused) if nodes else set()
    early = {*forward, *cone(joint.lines, saved)}
    with building(joint.names) as built:
        copies = {x: structure.exact_copy(x) for x in _in_order(joint, saved, fragile)}
    backwards = [
        _backward(joint, node, group, saved, copies)
        for node, group in zip(nodes, gradients, strict=True)
    ]
    groups = [(tuple(b.groups["saved"]), tuple(b.groups["numbers"])) for b in backwards]
    lines = [line for line in joint.lines if line in early]
    forward_trace = joint.derive(
        "Forward" if nodes else joint.stage,
        live_lines(_each_after_its_operand(lines, built.lines), (outputs, groups)),
        name="forward",
        inputs=[proxy for proxy in joint.inputs if proxy not in cotangents],
        output=(outputs, *groups),
    )
    return forward_trace, backwards


def _in_order(
    joint: Trace, saved: Collection[TensorProxy], fragile: Collection[TensorProxy]
) -> list[TensorProxy]:
    return [x for x in tensors_in([*joint.inputs, *joint.producers]) if x in saved and x in fragile]


def _each_after_its_operand(
    lines: Sequence[BoundSymbol], copies: Sequence[BoundSymbol]
) -> list[BoundSymbol]:
    """A copy next to the line that makes or first reads its operand is fused with that line."""
    waiting: dict[TensorProxy, list[BoundSymbol]] = {}
    for copy in copies:
        waiting.setdefault(copy.inputs[0], []).append(copy)
    merged = []
    for line in lines:
        merged.append(line)
        merged += [copy for x in (*line.inputs, *line.outputs) for copy in waiting.pop(x, ())]
    return merged + [copy for rest in waiting.values() for copy in rest]


def _backward(
    joint: Trace,
    node: Node,
    gradients: tuple[TensorProxy | None, ...],
    saved: set[TensorProxy],
    copies: dict[TensorProxy, TensorProxy],
) -> Trace:
    lines = joint.cone(proxies_in(gradients), {*saved, *joint.found_numbers})
    given = {*node.cotangents}
    lines = _recomputed_late(lines, descendants(lines, given), saved, joint)
    lines = [line.substitute(copies) for line in lines]
    gradients = substitute(gradients, copies)
    inputs = [*free_proxies(lines, gradients), *given]
    trace = joint.derive("", lines, inputs=inputs)
    with building(joint.names) as built:
        layouts = [dense_strides(x) for x in node.inputs]
        output = tuple(own_memory(trace, gradients, layouts, shared=given))
    lines = _each_after_its_operand(lines, built.lines)
    arriving = [*node.cotangents, *tensors_in(free_proxies(lines, output))]
    free = free_proxies(lines, (output, [x.variables for x in arriving]))
    groups: dict[str, list[Proxy]] = {
        "saved": [x for x in free if type(x) is TensorProxy and x not in given],
        "numbers": [x for x in free if type(x) is not TensorProxy],
        "cotangents": list(node.cotangents),
    }
    inputs = [proxy for group in groups.values() for proxy in group]
    return Trace("backward", inputs, lines, output, joint.names, "Backward", groups)


def _recomputed_late(
    lines: Sequence[BoundSymbol],
    later: set[TensorProxy],
    saved: set[TensorProxy],
    joint: Trace,
) -> list[BoundSymbol]:
    """Move each line that needs no cotangent to just before its first use, to keep memory low."""
    position = {line: index for index, line in enumerate(lines)}
    waiting = {
        x: n for n in lines if later.isdisjoint(n.inputs) for x in n.outputs if x not in saved
    }
    ordered: dict[BoundSymbol, None] = {}
    for line in [*(n for n in lines if not later.isdisjoint(n.inputs)), *lines]:
        found, stack = set(), [line]
        while stack:
            if (wanted := stack.pop()) not in ordered and wanted not in found:
                found.add(wanted)
                stack += [waiting[x] for x in wanted.inputs if x in waiting]
        ordered.update(dict.fromkeys(sorted(found, key=position.__getitem__)))
    return [_without_saved_results(line, saved, joint) for line in ordered]


def _without_saved_results(line: BoundSymbol, saved: set[TensorProxy], joint: Trace) -> BoundSymbol:
    """A line that is recomputed for one result must not bind again another that was saved."""
    if saved.isdisjoint(line.outputs):
        return line
    unused = {x: x.fresh(strides=x.strides) for x in line.outputs if x in saved}
    for x in unused.values():
        x.name = joint.names.numbered("t")
    return replace(line, output=substitute(line.output, unused))


def without_cotangents(backward: Trace, node: Node, absent: Collection[int]) -> Trace:
    """Specialise a backward. Zeros in their place could turn into NaN, and would not be None."""
    missing = {node.cotangents[position] for position in absent}
    later = descendants(backward.lines, node.cotangents)
    zeros: dict[TensorProxy, TensorProxy] = {}

    def zero(x: TensorProxy) -> TensorProxy:
        if x not in zeros:
            zeros[x] = structure.filled_like(x, 0)
        return zeros[x]

    with building(backward.names) as built:
        for line in backward.lines:
            linear = [x for x in line.inputs if x in later]
            if linear and missing.issuperset(linear) and not line.has(Tag.EFFECT):
                missing.update(line.outputs)
                continue
            built.follow(line)
            built.lines.append(line.substitute({x: zero(x) for x in linear if x in missing}))
        output = tuple(
            None if reach.issubset(absent) else structure.filled_like(x, 0) if x in missing else x
            for x, reach in zip(backward.output, node.reaches, strict=True)
        )
    stage = "Backward, without the absent cotangents"
    return backward.derive(stage, live_lines(built.lines, output), output=output)
