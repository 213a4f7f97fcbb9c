"""The backend for `torch.compile(model, backend="thunder_like")`.

An FX graph is Python that makes torch calls, so it is simply jitted. What the tracer cannot follow
in it runs natively, as it would in any other function.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from thunder_like import torch_internals
from thunder_like.jitting import compiler_of, jit


def compile_graph(
    graph: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """The entry point. `options` are `jit`'s, and the result's `jitted` can be explained."""
    if mode is not None:
        raise ValueError(f"thunder_like has no mode {mode!r}; `options` takes the options of `jit`")
    # Dynamo still uses its graph, whose values cannot be copied.
    module = fx.GraphModule(graph, copy.deepcopy(graph.graph))
    inputs = module.graph.find_nodes(op="placeholder")
    _read_sizes_from_tensors(module.graph, inputs)
    floats = [position for position, node in enumerate(inputs) if _unbox(node)]
    _call_checkpoints(module.graph)
    module.recompile()
    jitted = jit(module.forward, **(options or {}))
    history = compiler_of(jitted).entry.history
    names = inspect.signature(module.forward).parameters
    for position, (name, node) in enumerate(zip(names, inputs, strict=False)):
        value = _example(node)
        if position in floats or isinstance(value, torch.SymInt):
            history.expect_change(name)
        for dim in _symbolic_dimensions(value):
            history.expect_change(f"{name}.size({dim}) of {value.ndim}")

    def run(*args: Any) -> Any:
        values = list(args)
        for position in floats:
            values[position] = args[position].item()
        return jitted(*values)

    run.jitted = jitted  # type: ignore[attr-defined]
    return run


class DynamoBackend:
    """A backend for `torch.compile` that keeps its jitted `graphs`, for `explain` and the like."""

    def __init__(self) -> None:
        self.graphs: list[Callable[..., Any]] = []

    def __call__(self, graph: fx.GraphModule, example_inputs: Any, **settings: Any) -> Any:
        compiled: Any = compile_graph(graph, example_inputs, **settings)
        self.graphs.append(compiled.jitted)
        return compiled


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _symbolic_dimensions(value: Any) -> list[int]:
    if not isinstance(value, torch.Tensor) or value.is_nested:
        return []
    # A size that Dynamo has since specialised is still a SymInt, but prints as its number.
    return [dim for dim, size in enumerate(value.shape) if not str(size).isdigit()]


def _read_sizes_from_tensors(graph: fx.Graph, inputs: Sequence[fx.Node]) -> None:
    """Dynamo also passes each size as a number, which the tracer would take to be unrelated."""
    owners = {
        str(_example(node).size(dim)): (node, dim)
        for node in inputs
        for dim in _symbolic_dimensions(_example(node))
    }
    for node in inputs:
        value = _example(node)
        if isinstance(value, torch.SymInt) and str(value) in owners and node.users:
            with graph.inserting_after(inputs[-1]):
                node.replace_all_uses_with(graph.call_method("size", owners[str(value)]))


def _unbox(node: fx.Node) -> bool:
    """Dynamo passes a changing float as a tensor. Reading that in the graph would be a break."""
    readers = list(node.users)
    is_only_read = all((x.op, x.target) == ("call_method", "item") for x in readers)
    if not (torch_internals.is_boxed_number(node) and is_only_read):
        return False
    for reader in readers:
        reader.replace_all_uses_with(node)
        node.graph.erase_node(reader)
    node.type = None
    return True


def _call_checkpoints(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and str(node.target) == "tag_activation_checkpoint":
            node.target = torch.utils.checkpoint.checkpoint
            node.update_kwarg("use_reentrant", False)  # as it is under any other backend
