"""Loops whose work a quicker thread takes over from a slower one.

Note [Helping]
Cores that are shared with other programs, or that are of two kinds, differ in speed by a third or
more. So each worker starts with an equal share, and takes half of what is left of it at a time,
from the front. Then it does the same with its neighbours' shares, from the back. Work stays in long
runs, which is what prefetching and packing need. Who does a task has no effect on its result.

A share has a *cursor*: one word with the launch's serial number, and how many pieces are gone at
each end.
"""

import contextlib
from collections.abc import Callable, Iterator

from thunder_like.executors.cpu.native.emitter import Value
from thunder_like.executors.cpu.native.launch import CURSOR_SPACING, Kernel

_COUNT_BITS = 8
_MOST_PIECES = 64
_MOST_HELPED = 3  # each is a wait for another core's cache, even when there is nothing to take


@contextlib.contextmanager
def taking(
    kernel: Kernel, workers: Value, size_of: Callable[[Value], Value]
) -> Iterator[tuple[Value, Value, Value]]:
    """Loop over `(worker, first, last)`, where the last two count within that worker's share.

    The launch has one task for each worker. Scratch memory goes by `kernel.first`, not by `worker`.
    """
    cursors, serial = kernel.cursors()
    untouched, mask = serial << 2 * _COUNT_BITS, (1 << _COUNT_BITS) - 1
    stop = kernel.minimum(kernel.last + _MOST_HELPED, kernel.first + workers)
    with kernel.loop(kernel.first, stop) as turn:
        worker, is_own = turn % workers, turn < kernel.last
        cursor, size = cursors + worker * CURSOR_SPACING, size_of(worker)
        unit = kernel.maximum((size + (_MOST_PIECES - 1)) // _MOST_PIECES, 1)
        count = (size + unit - 1) // unit
        with kernel.repeat() as leave_if:
            seen = kernel.instruction(f"load atomic i64, {cursor} monotonic, align 8", "i64")
            word = kernel.maximum(seen, untouched)
            front, back = word & mask, word >> _COUNT_BITS & mask
            left = count - front - back
            leave_if(left <= 0)
            taken = kernel.select(workers > 1, (left + 1) >> 1, left)
            after = word + kernel.select(is_own, taken, taken << _COUNT_BITS)
            pair = f"cmpxchg {cursor}, {seen}, {after} monotonic monotonic"
            outcome = kernel.instruction(pair, "{i64, i1}")
            with kernel.when(kernel.instruction(f"extractvalue {outcome}, 1", "i1")):
                first = kernel.select(is_own, front, count - back - taken)
                yield worker, first * unit, kernel.minimum((first + taken) * unit, size)


@contextlib.contextmanager
def shared_loop(kernel: Kernel, workers: Value, count: Value) -> Iterator[Value]:
    """Loop over this thread's part of `range(count)`."""

    def start(worker: Value) -> Value:
        return worker * count // workers

    with (
        taking(kernel, workers, lambda n: start(n + 1) - start(n)) as (worker, first, last),
        kernel.loop(start(worker) + first, start(worker) + last) as task,
    ):
        yield task
