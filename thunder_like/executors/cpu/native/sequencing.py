"""A kernel that does a whole list of launches, with no Python between them."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from thunder_like.executors.cpu.native.emitter import Value, Variable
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
    steps, team, longest = _steps(launches, threads, 0)
    launch = _sequence_kernel()

    def run(*tensors: Any) -> None:
        launch(team, steps, team, Table((0, 0)), longest, None, *tensors)

    run.launches = launches  # type: ignore[attr-defined]  # they keep their tables alive
    return run


class Move(NamedTuple):
    """How one of the tensors of a loop changes from round to round."""

    when_odd: int  # the tensor that takes its place in every other round
    advance: int  # the bytes from one of its elements to the next


def compile_loop(
    launches: Sequence[tuple[Any, ...]], moves: Sequence[Move], threads: int
) -> Callable[..., None]:
    """Like `compile_sequence`. The function first takes the rounds, and whether to count down."""
    steps, team, longest = _steps(launches, threads, _steps(launches, threads, 0)[1])
    launch = _loop_kernel()
    table = Table([0, 0, *(n for move in moves for n in (move.when_odd + 1, move.advance))])
    count = len(moves) + 1

    def run(rounds: int, reverse: bool, *tensors: Any) -> None:
        settings = rounds, int(reverse), table, count
        launch(team, steps, team, Table((0, 0)), longest, *settings, None, *tensors)

    run.launches = launches  # type: ignore[attr-defined]
    return run


def _steps(
    launches: Sequence[tuple[Any, ...]], threads: int, earlier_shares: int
) -> tuple[Table, int, int]:
    """Their table, the threads that they can use, and the most arguments that one has."""
    words, most_shares = [], 1
    for launcher, tasks, *arguments in launches:
        address, grain = launcher.__self__.code.address, launcher.__self__.grain_in_sequence
        shares = max(min(tasks // grain, threads), 1) if tasks else 0
        waits = earlier_shares and max(shares, earlier_shares) > 1
        words += [address, tasks, shares, waits, len(arguments)]
        words += [word for argument in arguments for word in _base_and_offset(argument)]
        most_shares, earlier_shares = max(most_shares, shares), max(shares, 1)
    return Table([*words, 0]), most_shares, max(map(len, launches), default=1)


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
    state = _declare(kernel)
    _do_steps(kernel, state, kernel.parameters[0].pointing_to("i64") + 4)  # what follows them
    return _finish(kernel, state)


@functools.cache
def _loop_kernel() -> Callable[..., None]:
    kernel = Kernel(host_target())
    state = _declare(kernel)
    rounds, reverse = kernel.integer(), kernel.integer()
    moves, count = kernel.pointer("i64"), kernel.integer()
    given, bases = kernel.parameters[0].pointing_to("i64") + 8, _words(kernel, count)
    with kernel.loop(0, rounds) as number:
        element = kernel.select(reverse.differs(0), rounds - number - 1, number)
        with kernel.loop(0, count) as place:
            when_odd, advance = (kernel.load(moves + (place * 2 + n)) for n in range(2))
            source = kernel.select((number & 1).differs(0), when_odd, place)
            kernel.store(bases + place, kernel.load(given + source) + advance * element)
        _do_steps(kernel, state, bases)
    return _finish(kernel, state)


class _State(NamedTuple):
    steps: Value
    team: Value
    shared: Value
    arguments: Value  # room for those of one launch
    expected: Variable  # how many arrivals there have been once all are at the latest meeting


def _declare(kernel: Kernel) -> _State:
    """The first four arguments."""
    steps, team, shared = kernel.pointer("i64"), kernel.integer(), kernel.pointer("i64")
    return _State(steps, team, shared, _words(kernel, kernel.integer()), kernel.variable(0))


def _words(kernel: Kernel, count: Value) -> Value:
    return kernel.instruction(f"alloca i64, {count}", "ptr", pointee="i64")


def _do_steps(kernel: Kernel, state: _State, bases: Value) -> None:
    first_step, team, shared, arguments, expected = state
    step = kernel.variable(first_step)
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


def _finish(kernel: Kernel, state: _State) -> Callable[..., None]:
    status = _read_shared(state.shared + _FAILED)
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
