"""Keeps a NumPy array from being used once a traced tensor shares its memory."""

from typing import Any

from thunder_like.capture.stops import Unbuildable


class Arrays:
    """NumPy arrays that the segment has made from constants."""

    def __init__(self) -> None:
        self._shared: list[Any] = []

    def share(self, array: Any) -> None:
        """A tensor has been made of it, and from now on they could change each other."""
        self._shared.append(array)

    def use(self, array: Any) -> Any:
        if self.is_shared(array):
            raise Unbuildable(array, "a NumPy array is used after a tensor was made of it")
        return array

    def is_shared(self, array: Any) -> bool:
        return any(_owner(array) is _owner(other) for other in self._shared)


def _owner(array: Any) -> Any:
    return array if getattr(array, "base", None) is None else array.base
