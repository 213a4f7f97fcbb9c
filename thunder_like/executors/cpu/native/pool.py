"""Memory for large tensors that stays mapped from one step to the next.

The C allocator hands large blocks back to the system, and faulting them in again costs several
times more than filling them. Pooled tensors are ordinary ones whose storage has a deleter of ours,
so a block returns only when torch itself frees it, and on whichever thread that happens.
"""

import bisect
import contextlib
import ctypes
import functools
import math
import mmap
import os
import threading
import time
from collections.abc import Sequence

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native import compiler
from thunder_like.executors.cpu.native.emitter import Function, module_text
from thunder_like.executors.cpu.native.target import host_target

SMALLEST_POOLED_BYTES = 256 << 10

# A block is a header and then the data. The header's words:
_NEXT_FREED, _LIST, _SIZE = range(3)
_HEADER_BYTES = 64
# Arrays that start a whole number of pages apart would compete for the same cache sets.
_STAGGER_BYTES = 5 * 64
_IDLE_SECONDS = 10.0  # memory that is not needed for this long goes back to the system

_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def empty_strided(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Like `torch.empty_strided` on the CPU, for strides that leave no gaps or overlaps."""
    size = math.prod(shape) * dtype.itemsize
    if size >= SMALLEST_POOLED_BYTES and (arena := _arena()):
        reach = 1 + sum([(length - 1) * step for length, step in zip(shape, strides, strict=True)])
        size = reach * dtype.itemsize
        with _lock:
            address = arena.allocate(size)
        if address:
            return torch_internals.tensor_owning(
                address, size, arena.deleter, shape, strides, dtype
            )
    return torch_internals.empty_strided_cpu(shape, strides, dtype)


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    strides = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * max(shape[dim + 1], 1)
    return empty_strided(tuple(shape), tuple(strides), dtype)


def release_memory() -> None:
    """Give the system back all pooled memory that no tensor is using."""
    if _arena.cache_info().currsize and (arena := _arena()):
        with _lock:
            arena.release(0)


class _Arena:
    """Best-fit allocation from one reserved range of addresses. Offsets count from its start."""

    def __init__(self, size: int) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._words = memoryview(self._memory).cast("q")
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._freed = ctypes.c_int64(0)  # the head of the list that the deleter adds blocks to
        code = module_text(_deleter(), _take_list())
        self.deleter, take = compiler.load(code, ["deleter", "take"], host_target())
        self._take = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(take)
        self._list = ctypes.addressof(self._freed)
        self._by_size: list[tuple[int, int]] = []  # the gaps, as (size, start)
        self._ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end
        self._add_gap(0, size)
        self._recent_top, self._next_review = 0, time.monotonic() + _IDLE_SECONDS
        compiler.keep_forever(self)

    def allocate(self, size: int) -> int:
        """The address of `size` bytes, or 0 if there is no room."""
        self._collect()
        size += -size % 4096 + _STAGGER_BYTES
        position = bisect.bisect_left(self._by_size, (size, 0))
        if position == len(self._by_size):
            return 0
        start = self._by_size[position][1]
        end = self._remove_gap(start)
        if start + size < end:
            self._add_gap(start + size, end)
        self._words[start // 8 + _LIST], self._words[start // 8 + _SIZE] = self._list, size
        self._recent_top = max(self._recent_top, start + size)
        if (now := time.monotonic()) > self._next_review:
            self.release(self._recent_top)
            self._recent_top, self._next_review = 0, now + _IDLE_SECONDS
        return self._base + start + _HEADER_BYTES

    def release(self, lowest: int) -> None:
        """Drop the pages of the gaps, from `lowest` up."""
        self._collect()
        for start, end in self._ends.items():
            start = max(start, lowest)
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if start < end:
                self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)

    def _collect(self) -> None:
        block = self._freed.value and self._take(self._list)
        while block:
            start = block - self._base
            block = self._words[start // 8 + _NEXT_FREED]
            end = start + self._words[start // 8 + _SIZE]
            if end in self._ends:
                end = self._remove_gap(end)
            if start in self._starts:
                start = self._starts[start]
                self._remove_gap(start)
            self._add_gap(start, end)

    def _add_gap(self, start: int, end: int) -> None:
        self._ends[start], self._starts[end] = end, start
        bisect.insort(self._by_size, (end - start, start))

    def _remove_gap(self, start: int) -> int:
        end = self._ends.pop(start)
        del (
            self._starts[end],
            self._by_size[bisect.bisect_left(self._by_size, (end - start, start))],
        )
        return end


@functools.cache
def _arena() -> _Arena | None:
    if os.name != "posix" or not torch_internals.can_own_memory():
        return None
    try:
        return _Arena(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE)
    except OSError:  # the address space is limited
        return None


def _deleter() -> Function:
    """Adds a block to the list of freed ones. It needs neither a lock nor Python."""
    f = Function("deleter", "void", ["ptr"])
    header = (f.parameters[0] + -_HEADER_BYTES).pointing_to("ptr")
    head = f.load(header + _LIST)
    with f.repeat() as leave_if:
        first = f.instruction(f"load atomic ptr, {head} monotonic, align 8", "ptr")
        f.store(header + _NEXT_FREED, first)
        pair = f.instruction(f"cmpxchg {head}, {first}, {header} release monotonic", "{ptr, i1}")
        leave_if(f.instruction(f"extractvalue {pair}, 1", "i1"))
    return f


def _take_list() -> Function:
    f = Function("take", "i64", ["ptr"])
    f.finish(f.instruction(f"atomicrmw xchg {f.parameters[0]}, i64 0 acquire", "i64"))
    return f
