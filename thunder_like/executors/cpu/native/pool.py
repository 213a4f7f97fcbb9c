"""Memory for large tensors that stays mapped from one step to the next.

The C allocator hands large blocks back to the system, and faulting them in again costs several
times more than filling them. Pooled tensors are ordinary ones whose storage has a deleter of ours,
so a block returns only when torch itself frees it, and on whichever thread that happens.

The bookkeeping is generated code: it runs between kernels, when Python is out of the caches.
"""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native import compiler
from thunder_like.executors.cpu.native.emitter import Function, Value
from thunder_like.executors.cpu.native.launch import Kernel, compile_kernel
from thunder_like.executors.cpu.native.target import host_target, using_target
from thunder_like.ir.strides import contiguous_strides, last_offset

SMALLEST_POOLED_BYTES = 256 << 10

# The arena starts with these words. The gaps follow, in no order, each as its start and its end.
_FREED, _TOP, _GAP_COUNT, _GAPS = range(4)
# A block is a header and then the data. The header's words:
_NEXT_FREED, _ARENA, _END = range(3)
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
    """Like `torch.empty_strided` on the CPU."""
    size = _pooled_bytes(shape, strides, dtype)
    if size and (arena := _arena()):
        holder = torch_internals.empty_strided_cpu((0,), (1,), dtype)
        with _lock:
            if time.monotonic() > arena.next_review:
                arena.review()
            try:
                arena.allocate(torch_internals.storage_address(holder), size)
            except IndexError:  # there is no room
                return torch_internals.empty_strided_cpu(shape, strides, dtype)
        return torch_internals.reinterpret_tensor(holder, shape, strides, 0)
    return torch_internals.empty_strided_cpu(shape, strides, dtype)


@functools.lru_cache(4096)
def _pooled_bytes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> int:
    """0 for a tensor that is too small for the pool."""
    size = bytes_spanned(shape, strides, dtype)
    return size if min(size, math.prod(shape) * dtype.itemsize) >= SMALLEST_POOLED_BYTES else 0


def bytes_spanned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """How much memory a tensor needs, with any gaps between its elements."""
    return (1 + last_offset(shape, strides)) * dtype.itemsize if all(shape) else 0


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    strides: Any = contiguous_strides(shape)
    return empty_strided(tuple(shape), strides, dtype)


def release_memory() -> None:
    """Give the system back all pooled memory that no tensor is using."""
    if _arena.cache_info().currsize and (arena := _arena()):
        with _lock:
            arena.release(0)


class _Arena:
    """Best-fit allocation from one reserved range of addresses."""

    def __init__(self, size: int, storage_words: torch_internals.StorageWords) -> None:
        self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self._words = memoryview(self._memory).cast("q")
        self._base = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        table_bytes = 8 * _GAPS + 16 * (size // SMALLEST_POOLED_BYTES + 2)
        first = self._base + table_bytes + -table_bytes % mmap.PAGESIZE
        self._words[_GAP_COUNT] = 1
        self._words[_GAPS], self._words[_GAPS + 1] = first, self._base + size
        (deleter,) = compiler.load(str(_deleter()), ["deleter"], host_target())
        with using_target(host_target()):
            launch = compile_kernel(_allocator(storage_words))
        # Takes a storage that has no memory, and a size. With none, it only collects what is free.
        self.allocate = functools.partial(launch, 1, self._base, deleter)
        self.next_review = time.monotonic() + _IDLE_SECONDS
        compiler.keep_forever(self)

    def review(self) -> None:
        self.release(self._words[_TOP])
        self._words[_TOP], self.next_review = 0, time.monotonic() + _IDLE_SECONDS

    def release(self, lowest: int) -> None:
        """Drop the pages of the gaps, from the address `lowest` up."""
        self.allocate(None, 0)
        for gap in range(_GAPS, _GAPS + 2 * self._words[_GAP_COUNT], 2):
            start, end = max(self._words[gap], lowest), self._words[gap + 1]
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            if start < end:
                self._memory.madvise(mmap.MADV_DONTNEED, start - self._base, end - start)


@functools.cache
def _arena() -> _Arena | None:
    storage_words = torch_internals.storage_words()
    if os.name != "posix" or storage_words is None:
        return None
    try:
        return _Arena(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE, storage_words)
    except OSError:  # the address space is limited
        return None


def _words_at(address: Value) -> Value:
    return address.function.cast("inttoptr", address, "ptr").pointing_to("i64")


def _allocator(words: torch_internals.StorageWords) -> Kernel:
    kernel = Kernel()
    arena, deleter, storage, size = (
        kernel.pointer("i64"),
        kernel.integer(),
        kernel.pointer("i64"),
        kernel.integer(),
    )
    _collect(kernel, arena)
    with kernel.when(size > 0):
        length = ((size + 4095) & -4096) + _STAGGER_BYTES
        gap = _tightest_gap(kernel, arena, length)
        start = kernel.load(gap)
        end, data = start + length, start + _HEADER_BYTES
        kernel.store(gap, end)  # one that is now empty goes when a neighbour is freed
        kernel.store(arena + _TOP, kernel.maximum(kernel.load(arena + _TOP), end))
        kernel.store(_words_at(start) + _ARENA, arena)
        kernel.store(_words_at(start) + _END, end)
        fields = {words.data: data, words.context: data, words.deleter: deleter, words.size: size}
        for word, value in fields.items():
            kernel.store(storage + word, value)
    return kernel


def _tightest_gap(kernel: Kernel, arena: Value, length: Value) -> Value:
    none = (1 << 63) - 1
    best, least = kernel.variable(arena), kernel.variable(none)
    with kernel.loop(0, kernel.load(arena + _GAP_COUNT)) as number:
        gap = arena + (number * 2 + _GAPS)
        room = kernel.load(gap + 1) - kernel.load(gap)
        with kernel.when((room >= length) & (room < least.get())):
            best.set(gap)
            least.set(room)
    kernel.fail_if(least.get().equals(none))
    return best.get()


def _collect(kernel: Kernel, arena: Value) -> None:
    """Make a gap of each freed block, together with the gaps that it touches."""
    block = kernel.variable(
        kernel.instruction(f"atomicrmw xchg {arena + _FREED}, i64 0 acquire", "i64")
    )
    with kernel.repeat() as leave_if:
        leave_if(block.get().equals(0))
        header = _words_at(block.get())
        start, end = kernel.variable(block.get()), kernel.variable(kernel.load(header + _END))
        block.set(kernel.load(header + _NEXT_FREED))
        kept = kernel.variable(0)

        def keep(low: Value, high: Value) -> None:
            gap = arena + (kept.get() * 2 + _GAPS)
            kernel.store(gap, low)
            kernel.store(gap + 1, high)
            kept.set(kept.get() + 1)

        with kernel.loop(0, kernel.load(arena + _GAP_COUNT)) as number:
            low, high = (kernel.load(arena + (number * 2 + _GAPS + n)) for n in range(2))
            with kernel.when(high.equals(start.get()) | low.equals(end.get())) as otherwise:
                start.set(kernel.minimum(low, start.get()))
                end.set(kernel.maximum(high, end.get()))
                otherwise()
                keep(low, high)
        keep(start.get(), end.get())
        kernel.store(arena + _GAP_COUNT, kept.get())


def _deleter() -> Function:
    """Adds a block to the list of freed ones. It needs neither a lock nor Python."""
    function = Function("deleter", "void", ["ptr"])
    header = (function.parameters[0] + -_HEADER_BYTES).pointing_to("ptr")
    head = function.load(header + _ARENA).pointing_to("ptr") + _FREED
    with function.repeat() as leave_if:
        first = function.instruction(f"load atomic ptr, {head} monotonic, align 8", "ptr")
        function.store(header + _NEXT_FREED, first)
        pair = function.instruction(
            f"cmpxchg {head}, {first}, {header} release monotonic", "{ptr, i1}"
        )
        leave_if(function.instruction(f"extractvalue {pair}, 1", "i1"))
    return function
