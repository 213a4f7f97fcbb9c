"""Memory for large tensors that stays mapped from one step to the next.

The C allocator hands large blocks back to the system, and faulting them in again costs several
times more than filling them. Pooled tensors are ordinary ones whose storage has a deleter of ours,
so a block returns only when torch itself frees it, and on whichever thread that happens.

The bookkeeping is generated code: it runs between kernels, when Python is out of the caches. A
thread that mostly sleeps gives idle pages back, since the program may never call again.
"""

import _thread
import contextlib
import ctypes
import functools
import math
import mmap
import os
import sys
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.native import compiler
from thunder_like.executors.cpu.native.emitter import Function, Value
from thunder_like.executors.cpu.native.launch import Kernel, compile_kernel
from thunder_like.executors.cpu.native.libraries import torch_symbol
from thunder_like.executors.cpu.native.target import host_target
from thunder_like.ir.strides import contiguous_strides
from thunder_like.launch.plan import bytes_spanned
from thunder_like.launch.status import Declined, Status

SMALLEST_POOLED_BYTES = 256 << 10

# The arena's table starts with these words. Two lists of spans follow, each span as its start and
# its end: the gaps, and the parts of them that no block has covered since the last review.
_FREED, _GAP_COUNT, _IDLE_COUNT, _IDLE_START, _GAPS = range(5)
# A block is a header and then the data. The header's words:
_NEXT_FREED, _ARENA, _END = range(3)
_HEADER_BYTES = 64
# Arrays that start a whole number of pages apart would compete for the same cache sets.
_STAGGER_BYTES = 5 * 64
_IDLE_SECONDS = 10.0  # memory that is not needed for this long goes back to the system
_SMALLEST_RANGE = 256 << 20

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
    if size and (arena := _arena()) and not _is_profiling_memory():
        holder = torch_internals.empty_strided_cpu((0,), (1,), dtype)
        with _lock:
            is_filled = arena.fill(torch_internals.storage_address(holder), size)
        if is_filled:
            return torch_internals.reinterpret_tensor(holder, shape, strides, 0)
    return torch_internals.empty_strided_cpu(shape, strides, dtype)


def _is_profiling_memory() -> bool:
    """The profiler sees only what torch's allocator does. In doubt, any profile is of memory."""
    if not torch_internals.is_profiling():
        return False
    address = torch_symbol(torch_internals.IS_PROFILING_MEMORY)
    return not address or bool(ctypes.CFUNCTYPE(ctypes.c_bool)(address)())


@functools.lru_cache(4096)
def _pooled_bytes(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> int:
    """0 for a tensor that is too small for the pool."""
    size = bytes_spanned(shape, strides, dtype)
    return size if min(size, math.prod(shape) * dtype.itemsize) >= SMALLEST_POOLED_BYTES else 0


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    strides: Any = contiguous_strides(shape)
    return empty_strided(tuple(shape), strides, dtype)


def prepare() -> None:
    """Begin to compile the bookkeeping."""
    _arena()


def release_memory() -> None:
    """Give the system back all pooled memory that no tensor is using."""
    if _arena.cache_info().currsize and (arena := _arena()):
        with _lock:
            arena.release(arena.gaps())


class _Arena:
    """Best-fit allocation from ranges of addresses that are reserved when they are needed."""

    def __init__(self, most_bytes: int, storage_words: torch_internals.StorageWords) -> None:
        self._most_bytes = most_bytes
        self._ranges: dict[int, mmap.mmap] = {}  # by their first address
        list_words = 2 * (most_bytes // SMALLEST_POOLED_BYTES + most_bytes // _SMALLEST_RANGE + 4)
        table = mmap.mmap(-1, 8 * (_GAPS + 2 * list_words), flags=mmap.MAP_PRIVATE)
        self._words = memoryview(table).cast("q")
        self._words[_IDLE_START] = _GAPS + list_words
        self._deleter = compiler.load(str(_deleter()), "deleter", host_target())
        launch = compile_kernel(_allocator(storage_words))
        # Takes a storage that has no memory, and a size. With none, it only collects what is free.
        self._allocate = functools.partial(launch, 1, _address(table), self._deleter.address)
        self._is_watched = False
        os.register_at_fork(after_in_child=functools.partial(setattr, self, "_is_watched", False))
        compiler.keep_forever(self)

    def fill(self, storage: int, size: int) -> bool:
        """Give a storage memory, unless there is no room."""
        if not self._is_watched:
            self._is_watched = True
            with contextlib.suppress(RuntimeError):  # no more threads can start
                _thread.start_new_thread(self._watch, ())
        while True:
            try:
                self._allocate(storage, size)
                return True
            except Declined:
                if not self._grow(size):
                    return False

    def _grow(self, size: int) -> bool:
        """Ranges double, so they are few. Under a limit, spare addresses would be the user's."""
        import resource  # only POSIX has it

        limits = [resource.getrlimit(n)[0] for n in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        total, needed = sum(map(len, self._ranges.values())), (size >> 21) + 2 << 21
        # Each is longer than those before, so that best fit fills them in order on every step.
        length = min(max(needed, total + _SMALLEST_RANGE), self._most_bytes - total)
        if length < needed or limits != [resource.RLIM_INFINITY] * 2:
            return False
        try:
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        except OSError:
            return False
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        start, gap = _address(memory), _GAPS + 2 * self._words[_GAP_COUNT]
        self._ranges[start] = memory
        # Ranges that touched would merge, and the next step would begin in pages never used before.
        self._words[gap], self._words[gap + 1] = start, start + length - mmap.PAGESIZE
        self._words[_GAP_COUNT] += 1
        return True

    def _watch(self) -> None:
        while True:
            time.sleep(_IDLE_SECONDS)
            with _lock:
                self.review()

    def review(self) -> None:
        """Release what has been idle since the last review."""
        start = self._words[_IDLE_START]
        self.release(self._words[start : start + 2 * self._words[_IDLE_COUNT]])
        gaps = self.gaps()
        self._words[start : start + len(gaps)] = gaps
        self._words[_IDLE_COUNT] = len(gaps) // 2

    def gaps(self) -> memoryview:
        self._allocate(None, 0)
        return self._words[_GAPS : _GAPS + 2 * self._words[_GAP_COUNT]]

    def release(self, spans: memoryview) -> None:
        """Drop the pages that lie wholly inside the spans."""
        # To macOS, the second only says that they will not be needed soon.
        advice = mmap.MADV_FREE if sys.platform == "darwin" else mmap.MADV_DONTNEED
        for base, memory in self._ranges.items():
            for low, high in zip(spans[::2], spans[1::2], strict=True):
                start, end = max(low - base, 0), min(high - base, len(memory))
                start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
                if start < end:
                    with contextlib.suppress(OSError):  # some of them are locked
                        memory.madvise(advice, start, end - start)


@functools.cache
def _arena() -> _Arena | None:
    """Windows needs none: torch allocates there with mimalloc, which keeps freed blocks."""
    storage_words = torch_internals.storage_words()
    if os.name != "posix" or storage_words is None:
        return None
    try:
        return _Arena(os.sysconf("SC_PHYS_PAGES") // 2 * mmap.PAGESIZE, storage_words)
    except OSError:  # there is no room even for its table
        return None


def _address(memory: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))


def _words_at(address: Value) -> Value:
    return address.function.cast("inttoptr", address, "ptr").pointing_to("i64")


def _allocator(words: torch_internals.StorageWords) -> Kernel:
    kernel = Kernel(host_target())
    kernel.is_brief = True
    arena = kernel.pointer("i64")
    deleter = kernel.integer()
    storage = kernel.pointer("i64")
    size = kernel.integer()
    _collect(kernel, arena)
    with kernel.when(size > 0):
        length = ((size + 4095) & -4096) + _STAGGER_BYTES
        gap = _tightest_gap(kernel, arena, length)
        start = kernel.load(gap)
        end, data = start + length, start + _HEADER_BYTES
        kernel.store(gap, end)  # one that is now empty goes when a neighbour is freed
        _end_idleness(kernel, arena, start, end)
        kernel.store(_words_at(start) + _ARENA, arena)
        kernel.store(_words_at(start) + _END, end)
        fields = {words.data: data, words.context: data, words.deleter: deleter, words.size: size}
        for word, value in fields.items():
            kernel.store(storage + word, value)
    return kernel


def _end_idleness(kernel: Kernel, arena: Value, start: Value, end: Value) -> None:
    """A block starts where a gap does, so it can only take the beginning of an idle span."""
    spans = arena + kernel.load(arena + _IDLE_START)
    with kernel.loop(0, kernel.load(arena + _IDLE_COUNT) * 2, 2) as place:
        low, high = (kernel.load(spans + (place + n)) for n in range(2))
        with kernel.when((low < end) & (start < high)):
            kernel.store(spans + place, kernel.minimum(end, high))


def _tightest_gap(kernel: Kernel, arena: Value, length: Value) -> Value:
    none = (1 << 63) - 1
    best, least = kernel.variable(arena), kernel.variable(none)
    with kernel.loop(0, kernel.load(arena + _GAP_COUNT)) as number:
        gap = arena + (number * 2 + _GAPS)
        room = kernel.load(gap + 1) - kernel.load(gap)
        with kernel.when((room >= length) & (room < least.get())):
            best.set(gap)
            least.set(room)
    kernel.fail_if(least.get().equals(none), Status.POOL_FULL)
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
