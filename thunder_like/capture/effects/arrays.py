"""NumPy arrays and tensors that share memory in eager, but not in the trace.

A tensor that is made of a constant array is a copy. So is an array with negative strides, which
torch lacks. Wherever that could show, the array has to be made natively.
"""

import sys
from collections.abc import Sequence
from typing import Any

from thunder_like.capture.stops import Earlier, NotPlain, Unbuildable
from thunder_like.capture.values import TracedArray
from thunder_like.ir import Obstacle
from thunder_like.ops.recording import TracedTensor


class Arrays:
    def __init__(self) -> None:
        self._shared: list[tuple[Any, Any]] = []  # each array, with its tensor's block of memory
        # By identity, the constants that data has been written to. Their own elements are stale.
        self.adopted: dict[int, tuple[Any, TracedArray]] = {}
        self.has_data = False  # whether the segment has met an array that is no constant
        # The steps that read or wrote a single element. CPython runs a loop of those far sooner.
        self.element_steps: list[int] = []
        self.has_array_work = False  # whether any call did more than that
        # Each has its step, its block of memory, and the counts of writes that must stay.
        self._imitations: list[tuple[int, Any, dict[Any, int]]] = []

    def share(self, array: Any, tensor: TracedTensor) -> None:
        self._shared.append((array, tensor.alias.root))

    def use(self, array: Any) -> Any:
        """By code that may write to it."""
        if any(_overlap(array, other) for other, _ in self._shared):
            raise Unbuildable(array, "a NumPy array is used after a tensor was made of it")
        return self.read(array)

    def read(self, array: Any) -> Any:
        if any(_overlap(array, other) for other, _ in self.adopted.values()):
            raise NotPlain("an array that holds data is given to native code", Obstacle.NUMPY)
        if any(root.writes and _overlap(array, other) for other, root in self._shared):
            raise Unbuildable(array, "a NumPy array is read after its tensor was written")
        return array

    def imitate(self, view: TracedTensor, source: TracedTensor, step: int) -> None:
        """For a view that is reversed or read-only. It may only be read, and only in the trace."""
        writes = {x.alias.root: x.alias.root.writes for x in (view, source)}
        self._imitations.append((step, view.alias.root, writes))

    def is_imitation(self, tensor: TracedTensor) -> bool:
        return any(root is tensor.alias.root for _, root, _ in self._imitations)

    def check(self, results: Sequence[TracedTensor]) -> None:
        """Of two tensors that share an array, none may be written, and only one may leave."""
        leaving = {x.alias.root for x in results}
        for step, root, writes in self._imitations:
            if root in leaving or any(x.writes != count for x, count in writes.items()):
                reason = "a view that no tensor can stand for is written, or outlives the trace"
                raise Earlier(step, reason, Obstacle.NUMPY)
        for array, root in self._shared:
            rivals = self._shared if root.writes or root in leaving else ()
            if any(
                rival is not root and (root.writes or rival in leaving) and _overlap(array, other)
                for other, rival in rivals
            ):
                raise Unbuildable(array, "two tensors share a NumPy array")


def _overlap(array: Any, other: Any) -> bool:
    return bool(sys.modules["numpy"].shares_memory(array, other))
