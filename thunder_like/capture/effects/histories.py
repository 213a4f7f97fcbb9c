"""What the segment has done to autograd's graph, and how much of that outlives it.

A backward inside the segment frees the graph that it runs through. A result that came through that
part is *spent*: as in eager it still requires a gradient, and another backward from it raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.stops import Earlier
from thunder_like.ir import Obstacle
from thunder_like.ops.recording import TracedTensor, graphs


class Request(NamedTuple):
    """A hook on a traced tensor, or its `retain_grad`."""

    tensor: TracedTensor
    call: tuple[Any, ...]  # the method, and its arguments after the tensor
    step: int
    writes: int  # to the tensor's memory, until then
    is_in_place: Callable[[], bool]


class Histories:
    def __init__(self) -> None:
        self.new_leaves: dict[int, tuple[TracedTensor, int]] = {}  # each with its step
        self.requests: list[Request] = []
        self.freed: dict[int, Any] = {}  # nodes, by identity
        self.first_backward = 0  # its step

    def add_leaf(self, tensor: TracedTensor, step: int) -> None:
        self.new_leaves.setdefault(id(tensor), (tensor, step))

    def free(self, nodes: Iterable[Any], step: int) -> None:
        self.first_backward = self.first_backward if self.freed else step
        self.freed.update((id(node), node) for node in nodes)

    def is_spent(self, tensor: TracedTensor) -> bool:
        """For a tensor that leaves the segment. It ends earlier if the history cannot leave too."""
        if not (tensor.requires_grad and (self.freed or self.new_leaves or self.requests)):
            return False
        if id(tensor) in self.new_leaves:
            reason = "a new tensor that requires a gradient outlives the trace"
            raise Earlier(self.new_leaves[id(tensor)][1], reason, Obstacle.REAL_TENSOR)
        if tensor.retains_grad and tensor.grad is not None:
            step = next(x.step for x in self.requests if x.tensor is tensor)
            raise Earlier(step, "a retained gradient outlives the trace", Obstacle.REAL_TENSOR)
        if not (self.freed or self.new_leaves):
            return False
        steps = [step for _, step in self.new_leaves.values()]
        try:
            nodes = graphs.upstream([tensor])
        except graphs.HiddenHistory as error:
            raise Earlier(min(steps, default=self.first_backward), str(error)) from None
        if not self.freed.keys().isdisjoint(nodes):
            return True
        ends = [key for key, node in nodes.items() if not graphs.parents_of(node)]
        if all(key in self.new_leaves for key in ends):
            reason = "a result requires a gradient only because of a tensor that the trace made"
            raise Earlier(self.new_leaves[ends[0]][1], reason, Obstacle.REAL_TENSOR)
        return False

    def lasting_requests(self) -> list[Request]:
        """Those that a backward after the segment could still meet."""
        lasting = []
        for request in self.requests:
            tensor = request.tensor
            if not request.is_in_place() or self._was_freed_through(tensor):
                continue
            if tensor.alias.root.writes != request.writes:
                reason = "a tensor is written after a hook was put on it"
                raise Earlier(request.step, reason, Obstacle.REAL_TENSOR)
            lasting.append(request)
        return lasting

    def _was_freed_through(self, tensor: TracedTensor) -> bool:
        try:
            return bool(self.freed) and not self.freed.keys().isdisjoint(graphs.upstream([tensor]))
        except graphs.HiddenHistory:
            return False


class _Spent(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: torch.Tensor, held: list[torch.Tensor]) -> torch.Tensor:
        return held[0]

    @staticmethod
    def backward(context: Any, cotangent: torch.Tensor) -> None:
        raise RuntimeError(
            "Trying to backward through the graph a second time. The backward inside the jitted "
            "call has freed it; give that one retain_graph=True."
        )


_attach_spent = torch_internals.direct_apply(_Spent)


@functools.cache
def _anchor() -> torch.Tensor:
    with torch_internals.compiler_context(), torch_internals.without_transforms():
        return torch.zeros((), device="cpu", requires_grad=True)


def as_spent(tensor: torch.Tensor) -> Any:
    with torch.enable_grad():
        return _attach_spent(_anchor(), [tensor])
