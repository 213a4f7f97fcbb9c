"""Reads the graph that autograd builds on traced tensors. It is the one that eager would have."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import Obstacle, Unsupported


class HiddenHistory(Unsupported):
    """A traced tensor was given a history that does not say what it was computed from."""


def node_of(tensor: torch.Tensor) -> Any:
    """Where its gradient arrives. A leaf is its own node."""
    return tensor.grad_fn or tensor


def is_stand_in(node: Any) -> bool:
    """Whether `computed` made it, so that autograd cannot run it."""
    return hasattr(node, "parents")


def parents_of(node: Any) -> list[Any]:
    if isinstance(node, torch.Tensor):
        return []
    if not is_stand_in(node):
        return [getattr(x, "variable", x) for x, _ in node.next_functions if x is not None]
    if node.parents is None:
        raise HiddenHistory("the graph has a part that cannot be seen into", Obstacle.BACKWARD)
    return [*node.parents]


def upstream(tensors: Iterable[torch.Tensor]) -> dict[int, Any]:
    """The nodes that a backward from the tensors could reach, by identity, parents first."""
    found: dict[int, Any] = {}
    pending = [(node_of(x), False) for x in tensors if x.requires_grad]
    while pending:
        node, is_expanded = pending.pop()
        if is_expanded:
            found[id(node)] = node
        elif id(node) not in found:
            pending += [(node, True), *((parent, False) for parent in parents_of(node))]
    return found


def run_for(nodes: dict[int, Any], targets: Iterable[Any]) -> list[Any]:
    """Those of `upstream`'s nodes that autograd runs to get the gradients of the target nodes."""
    leading, run = set(map(id, targets)), []
    for node in nodes.values():
        if any(id(parent) in leading for parent in parents_of(node)):
            leading.add(id(node))
            run.append(node)
    return run


def has_saved_tensors(node: Any) -> bool:
    """It raises, as running the node would, if one of them has since been overwritten."""
    if is_stand_in(node):
        return True
    saved = [getattr(node, name) for name in _saved_names(type(node))]
    return any(torch.is_tensor(x) or bool(x) for x in saved)


_saved_names: Any = functools.cache(torch_internals.saved_tensor_names)
