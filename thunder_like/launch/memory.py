"""Where a plan's buffers live."""

import bisect
from collections.abc import Callable, Iterable, Sequence

import torch

from thunder_like.launch.plan import Buffer

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]
_LINE_BYTES = 64


class Memory:
    """How a target allocates."""

    def __init__(self, empty_strided: Allocator) -> None:
        self.empty_strided = empty_strided

    def pool_for(self, buffer: Buffer) -> Allocator | None:
        """An allocator of our own, where that is quicker than torch's."""
        return None

    def working_memory(self, words: int, thread_words: int) -> torch.Tensor:
        """So many words, followed by so many for each thread. It lasts until the next call."""
        raise NotImplementedError("this target's plans have no working memory")


def lay_out(steps: Sequence[Iterable[Buffer]], floor: int = 0) -> tuple[dict[Buffer, int], int]:
    """Give each buffer the lowest offset in one block that is free for all the steps that use it.

    Also returns where the block ends. Offsets are in bytes, and start at `floor`.
    """
    last_use = {x: number for number, step in enumerate(steps) for x in step}
    floor = size = whole_lines(floor)
    offsets: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []  # the start, the end and the last use
    for number, step in enumerate(steps):
        taken = [block for block in taken if block[2] >= number]
        for x in step:
            if x in offsets:
                continue
            start, length = floor, whole_lines(x.bytes) + _LINE_BYTES
            for low, high, _ in taken:
                if start + length <= low:
                    break
                start = high
            bisect.insort(taken, (start, start + length, last_use[x]))
            offsets[x], size = start, max(size, start + length)
    return offsets, size


def whole_lines(size: int) -> int:
    return size + -size % _LINE_BYTES
