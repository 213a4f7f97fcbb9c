"""Passes sizes to kernels, so that one kernel serves every layer.

Note [Plans]
A plan is a named tuple of integers, worked out once for each shape. A launch passes its fields as
arguments, and the kernel's builder sees the same named tuple with a `Value` in each field.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.toolkit.elements import IN_MEMORY
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.executors.cpu.toolkit.resources import scratch

Plan = TypeVar("Plan", bound=tuple[Any, ...])

# Sizes may vary without end, so only the latest plans are kept.
planner = functools.lru_cache(maxsize=2048)


def declare(kernel: Kernel, plan: type[Plan]) -> Plan:
    """See Note [Plans]."""
    record: Any = plan
    return cast(Plan, record(*(kernel.integer() for _ in record._fields)))


def declare_tensor(kernel: Kernel, dtype: torch.dtype) -> Matrix:
    """A tensor argument, to be addressed by a pixel's offset and a channel."""
    return Matrix(kernel.pointer(IN_MEMORY[dtype]), dtype, 1)


def at_address(like: Matrix, pointer: Value) -> Matrix:
    return replace(like, pointer=pointer.pointing_to(like.pointer.pointee))


def look_up(table: Value, row: Value | int, width: int = 1) -> list[Value]:
    """One row of a `Table` that has `width` entries in each."""
    kernel = table.function
    start = kernel.cast("inttoptr", table, "ptr").pointing_to("i64") + kernel.index(row) * width
    return [kernel.load(start + entry) for entry in range(width)]


def working_memory(shared_words: int, thread_words: int) -> tuple[Any, int]:
    """A tensor with room for the shared words, and the address in it of those of all threads.

    It lasts until the next call, and costs far less than an allocation.
    """
    start = shared_words + 16 & -16
    memory: Any = scratch(start + torch.get_num_threads() * thread_words)
    return memory, memory.data_ptr() + 4 * start


def in_vectors(
    kernel: Kernel, count: Value, body: Callable[[Value, int], None], widest: int = 0
) -> None:
    """Cover `range(count)` by `body(start, lanes)`. Masks would be slow on most processors."""
    done = kernel.constant(0)
    widest = widest or kernel.target.lanes(4)
    for lanes in dict.fromkeys((widest, min(widest, 8), 1)):
        stop = count & -lanes
        with kernel.loop(done, stop, lanes) as start:
            body(start, lanes)
        done = stop


def fail_unless_finite(kernel: Kernel, probe: Value) -> None:
    """`probe` is a sum of results times zero."""
    kernel.fail_if(kernel.any(probe.differs(probe)))
