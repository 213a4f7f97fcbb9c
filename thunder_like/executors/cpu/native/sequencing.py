"""A kernel that does a whole list of launches, with no Python between them."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunder_like.executors.cpu.native.emitter import Value
from thunder_like.executors.cpu.native.launch import Kernel, Table, compile_kernel
from thunder_like.executors.cpu.native.target import host_target

# About as patient as OpenMP's own threads. A core that is given away may be gone for milliseconds.
_SPINS_BEFORE_YIELDING = (
    100 if os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive" else 10**5
)
_KERNEL, _TASKS, _SHARES, _WAITS, _COUNT, _HEADER_WORDS = range(6)  # the words that start a step
_ARRIVED, _FAILED = range(2)  # the words that threads share


class Place(NamedTuple):
    """An address: so many bytes into one of the tensors that a sequence is called with."""

    tensor: int
    offset: int


def compile_sequence(launches: Sequence[tuple[Any, ...]], threads: int) -> Callable[..., None]:
    """Return a function of the tensors that the `Place`s among the arguments refer to.

    Each launch is a launcher, followed by its arguments.
    """
    words, most_shares, earlier_shares = [], 1, 0
    for launcher, tasks, *arguments in launches:
        address, grain = launcher.__self__.code.address, launcher.__self__.grain_in_sequence
        shares = max(min(tasks // grain, threads), 1) if tasks else 0
        waits = earlier_shares and max(shares, earlier_shares) > 1
        words += [address, tasks, shares, waits, len(arguments)]
        words += [word for argument in arguments for word in _base_and_offset(argument)]
        most_shares, earlier_shares = max(most_shares, shares), max(shares, 1)
    launch, steps = _sequence_kernel(), Table([*words, 0])
    longest = max(map(len, launches), default=1)

    def run(*tensors: Any) -> None:
        launch(most_shares, steps, most_shares, Table((0, 0)), longest, None, *tensors)

    run.launches = launches  # type: ignore[attr-defined]  # they keep their tables alive
    return run


def _base_and_offset(argument: Any) -> tuple[int, int]:
    """Base 0 is null."""
    if isinstance(argument, Place):
        return argument.tensor + 1, argument.offset
    if isinstance(argument, float):
        return 0, struct.unpack("q", struct.pack("d", argument))[0]
    return 0, int(argument or 0)


@functools.cache
def _sequence_kernel() -> Callable[..., None]:
    """Its tasks are the shares of every step, so it is right for a team of any size."""
    kernel = Kernel(host_target())
    step, team, shared = (
        kernel.variable(kernel.pointer("i64")),
        kernel.integer(),
        kernel.pointer("i64"),
    )
    arguments = kernel.instruction(f"alloca i64, {kernel.integer()}", "ptr", pointee="i64")
    bases = kernel.parameters[0].pointing_to("i64") + 4  # the arguments that follow
    expected = kernel.variable(0)
    with kernel.repeat() as leave_if:
        header = step.get()
        entry = kernel.load(header.pointing_to("ptr") + _KERNEL)
        leave_if(entry.equals(0))
        tasks, shares, waits, count = (
            kernel.load(header + n) for n in (_TASKS, _SHARES, _WAITS, _COUNT)
        )
        with kernel.loop(0, kernel.select(kernel.first < shares, count, 0)) as position:
            base, offset = (
                kernel.load(header + (position * 2 + _HEADER_WORDS + n)) for n in range(2)
            )
            kernel.store(arguments + position, kernel.load(bases + base) + offset)
        with kernel.when(waits.differs(0)):
            expected.set(expected.get() + team)
            _meet(kernel, shared + _ARRIVED, expected.get())
        has_failed = _read_shared(shared + _FAILED).differs(0)
        with kernel.loop(
            kernel.first, kernel.select(has_failed, 0, kernel.minimum(kernel.last, shares))
        ) as share:
            first, last = (tasks * n // shares for n in (share, share + 1))
            status = kernel.call(entry, "i64", arguments, first, last, share)
            with kernel.when(status.differs(0)):
                kernel.emit(f"store atomic {status}, {shared + _FAILED} release, align 8")
        step.set(header + (count * 2 + _HEADER_WORDS))
    status = _read_shared(shared + _FAILED)
    with kernel.when(status.differs(0)):
        kernel.finish(status)
    return compile_kernel(kernel)


def _read_shared(word: Value) -> Value:
    return word.function.instruction(f"load atomic i64, {word} acquire, align 8", "i64")


def _meet(kernel: Kernel, arrived: Value, expected: Value) -> None:
    """Wait until every share of the step before is done."""
    kernel.instruction(f"atomicrmw add {arrived}, {kernel.last - kernel.first} acq_rel", "i64")
    spins = kernel.variable(0)
    with kernel.repeat() as leave_if:
        leave_if(_read_shared(arrived) >= expected)
        spins.set(spins.get() + 1)
        if kernel.target.is_x86:
            kernel.call("llvm.x86.sse2.pause", "void")
        if os.name == "posix":  # the thread that is late may be waiting for this core
            with kernel.when(spins.get() > _SPINS_BEFORE_YIELDING):
                kernel.call("sched_yield", "i32")
