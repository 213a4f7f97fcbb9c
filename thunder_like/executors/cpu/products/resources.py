"""What a kernel may count on: threads, caches and scratch memory."""

from __future__ import annotations

import array
import functools
import threading
from collections.abc import Iterable
from pathlib import Path

import torch

from thunder_like.executors.cpu.native import empty

_WORK_PER_THREAD = 150_000  # in multiplications: less is not worth waking a thread for
_LARGEST_KEPT_WORDS = 4 << 20


def workers_for(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD))


@functools.cache
def cache_bytes() -> int:
    """The size of a core's second-level cache, within the range that blocking can use."""
    try:
        text = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return min(max(int(text.strip().removesuffix("K")) << 10, 256 << 10), 1 << 20)
    except (OSError, ValueError):
        return 512 << 10


class _Kept(threading.local):
    words = 0
    tensor: torch.Tensor | None = None


_kept = _Kept()


def scratch(words: int) -> torch.Tensor | None:
    """Memory for one launch. A thread keeps getting the same, so that it stays in the caches."""
    if words > _kept.words:
        if words > _LARGEST_KEPT_WORDS:
            return empty((words,), torch.float32)
        _kept.tensor, _kept.words = empty((words,), torch.float32), words
    return _kept.tensor


class Table(int):
    """The address of some integers, which it keeps alive. One argument is quicker than thirty."""

    entries: array.array[int]

    def __new__(cls, entries: Iterable[int]) -> Table:
        stored = array.array("q", entries)
        table = super().__new__(cls, stored.buffer_info()[0])
        table.entries = stored
        return table


def parts(total: int, size: int) -> int:
    return -(-total // size)


def round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
