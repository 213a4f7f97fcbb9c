"""NumPy arrays that the segment has made from constants, and the traced tensors made of them.

In eager the two share memory, and in a trace the tensor is a copy. Wherever that could show, the
array has to be made natively.
"""

import sys
from collections.abc import Sequence
from typing import Any

from thunder_like.capture.stops import Unbuildable
from thunder_like.ops.recording import TracedTensor


class Arrays:
    def __init__(self) -> None:
        self._shared: list[tuple[Any, Any]] = []  # each array, with its tensor's block of memory

    def share(self, array: Any, tensor: TracedTensor) -> None:
        self._shared.append((array, tensor.alias.root))

    def use(self, array: Any) -> Any:
        """By code that may write to it."""
        if any(_overlap(array, other) for other, _ in self._shared):
            raise Unbuildable(array, "a NumPy array is used after a tensor was made of it")
        return array

    def read(self, array: Any) -> Any:
        if any(root.writes and _overlap(array, other) for other, root in self._shared):
            raise Unbuildable(array, "a NumPy array is read after its tensor was written")
        return array

    def check(self, results: Sequence[TracedTensor]) -> None:
        """Of two tensors that share an array, none may be written, and only one may leave."""
        leaving = {x.alias.root for x in results} if self._shared else set()
        for array, root in self._shared:
            rivals = self._shared if root.writes or root in leaving else ()
            if any(
                rival is not root and (root.writes or rival in leaving) and _overlap(array, other)
                for other, rival in rivals
            ):
                raise Unbuildable(array, "two tensors share a NumPy array")


def _overlap(array: Any, other: Any) -> bool:
    return bool(sys.modules["numpy"].shares_memory(array, other))
