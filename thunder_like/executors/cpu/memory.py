"""Where plans get memory on a CPU."""

import functools
import threading
from collections.abc import Callable

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native import pool
from thunder_like.launch.memory import Allocator, Memory
from thunder_like.launch.plan import Buffer

_LARGEST_KEPT_WORDS = 4 << 20


class _Kept(threading.local):
    words = -1
    tensor: torch.Tensor


_kept = _Kept()


class _CpuMemory(Memory):
    def pool_for(self, buffer: Buffer) -> Allocator | None:
        is_static = all(isinstance(size, int) for size in buffer.shape)
        if is_static and buffer.elements_hint * buffer.dtype.itemsize < pool.SMALLEST_POOLED_BYTES:
            return None
        return pool.empty_strided

    def working_memory(self, words: int, thread_words: int) -> torch.Tensor:
        """A thread keeps getting the same, so that it stays in the caches."""
        if thread_words:  # the user may have asked for more threads since the plan was made
            words += thread_words * torch.get_num_threads()
        if words > _kept.words:
            if words > _LARGEST_KEPT_WORDS:
                return pool.empty((words,), torch.float32)
            _kept.tensor, _kept.words = pool.empty((words,), torch.float32), words
        return _kept.tensor


MEMORY = _CpuMemory(torch_internals.empty_strided_cpu)


def allocator_for(x: Buffer) -> Callable[[], torch.Tensor]:
    """For static sizes."""
    allocate = MEMORY.pool_for(x) or MEMORY.empty_strided
    return functools.partial(allocate, x.shape, x.strides, x.dtype)
