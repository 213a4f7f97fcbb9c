"""Passes sizes to kernels, so that one kernel serves every layer.

Note [Plans]
A plan is a named tuple of integers, worked out once for each shape. A launch passes its fields as
arguments, and the kernel's builder sees the same named tuple with a `Value` in each field.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar, cast

import torch

from thunder_like.executors.cpu.elements import IN_MEMORY
from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.products.matrices import Matrix
from thunder_like.executors.cpu.products.resources import scratch

Number: TypeAlias = Any  # an int in a plan, and a `Value` in a kernel
Plan = TypeVar("Plan", bound=tuple[Any, ...])

# Sizes may vary without end, so only the latest plans are kept.
planner = functools.lru_cache(maxsize=2048)


def declare(k: Kernel, plan: type[Plan]) -> Plan:
    """See Note [Plans]."""
    record: Any = plan
    return cast(Plan, record(*(k.integer() for _ in record._fields)))


def declare_tensor(k: Kernel, dtype: torch.dtype) -> Matrix:
    """A tensor argument, to be addressed by a pixel's offset and a channel."""
    return Matrix(k.pointer(IN_MEMORY[dtype]), dtype, 1)


def at_address(like: Matrix, pointer: Value) -> Matrix:
    return replace(like, pointer=pointer.pointing_to(like.pointer.pointee))


def look_up(table: Value, row: Value | int, width: int = 1) -> list[Value]:
    """One row of a `Table` that has `width` entries in each."""
    k = table.function
    start = k.cast("inttoptr", table, "ptr").pointing_to("i64") + k.index(row) * width
    return [k.load(start + entry) for entry in range(width)]


def working_memory(shared_words: int, thread_words: int) -> tuple[Any, int]:
    """A tensor with room for the shared words, and the address in it of those of all threads.

    It lasts until the next call, and costs far less than an allocation.
    """
    start = shared_words + 16 & -16
    memory: Any = scratch(start + torch.get_num_threads() * thread_words)
    return memory, memory.data_ptr() + 4 * start


def in_vectors(
    k: Kernel, count: Value, body: Callable[[Value, int], None], widest: int = 0
) -> None:
    """Cover `range(count)` by `body(start, lanes)`. Masks would be slow on most processors."""
    done = k.constant(0)
    widest = widest or k.target.lanes(4)
    for lanes in dict.fromkeys((widest, min(widest, 8), 1)):
        stop = count & -lanes
        with k.loop(done, stop, lanes) as start:
            body(start, lanes)
        done = stop


def parts(size: Number, part: Number) -> Number:
    """How many parts of that size it takes to cover `size`."""
    return (size + part - 1) // part


def rounded_up(size: Number, unit: Number) -> Number:
    return parts(size, unit) * unit


def even_part(size: int, most: int, unit: int = 1) -> int:
    """A multiple of `unit`, at most about `most`, that splits `size` into nearly equal parts."""
    part: int = rounded_up(parts(size, parts(size, max(most, 1))), unit)
    return part


def balanced(splits: int, pieces: int, threads: int) -> int:
    """At least so many splits of each piece of work that a few tasks divide among the threads."""
    is_few = pieces * splits < 8 * threads
    return int(rounded_up(splits, threads // math.gcd(pieces, threads))) if is_few else splits


def fail_unless_finite(k: Kernel, probe: Value) -> None:
    """`probe` is a sum of results times zero."""
    k.fail_if(k.any(probe.differs(probe)))
