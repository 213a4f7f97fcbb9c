"""Passes sizes to kernels, so that one kernel serves every layer.

Note [Records]
A record is a named tuple of integers, worked out once for each shape. A launch passes its fields as
arguments, and the kernel's builder sees the same named tuple with a `Value` in each field.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.toolkit.elements import IN_MEMORY
from thunder_like.executors.cpu.toolkit.matrices import Matrix
from thunder_like.launch.status import Status

Record = TypeVar("Record", bound=tuple[Any, ...])


def declare(kernel: Kernel, kind: type[Record]) -> Record:
    """See Note [Records]."""
    record: Any = kind
    return cast(Record, record(*(kernel.integer() for _ in record._fields)))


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
    kernel.fail_if(kernel.any(probe.differs(probe)), Status.NOT_FINITE)
