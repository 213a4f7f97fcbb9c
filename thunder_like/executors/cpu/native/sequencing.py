"""A kernel that does a whole list of launches, with no Python between them.

Note [Routines]
A sequence is a list of calls. Each calls a routine, which is the launches of one line, and gives it
the addresses of its operands. Whatever depends on symbolic sizes is read from a table of variables,
and so is the address of each routine. New sizes therefore need only a new table of variables.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from thunder_like.executors.cpu.native import openmp
from thunder_like.executors.cpu.native.emitter import Value, Variable
from thunder_like.executors.cpu.native.launch import (
    CURSOR_SPACING,
    CURSORS,
    HIDDEN_WORDS,
    SERIAL,
    Kernel,
    Table,
    compile_kernel,
)
from thunder_like.executors.cpu.native.target import host_target

# The words that threads share. The cursors follow.
_ARRIVED, _FAILED, _PATIENCE, _TAKEN = range(4)


class Word(NamedTuple):
    """The sum of a constant, a variable and the address of an operand."""

    constant: int = 0
    variable: int = 0  # the first is always zero
    operand: int = 0  # they count from one, and zero is for none


def routine_table(launches: Iterable[tuple[Any, Sequence[Word]]], otherwise: int = 0) -> Table:
    """Each launch is a launcher and its arguments, of which the first is the number of tasks.

    If one that only decides declines, the routine goes on with the table `otherwise`.
    """
    words = []
    for launcher, arguments in launches:
        settings = launcher.__self__
        words += [settings.code.address, settings.grain_in_sequence, settings.manner.is_dynamic]
        words += [otherwise if settings.manner.only_decides else 0, *_listed(arguments)]
    return Table([*words, 0])


def call_table(calls: Iterable[tuple[int, Sequence[Word]]]) -> Table:
    """Each call is the variable that has its routine's table, and the routine's operands."""
    return Table([*(n for routine, operands in calls for n in (routine, *_listed(operands))), 0])


def _listed(words: Sequence[Word]) -> list[int]:
    return [len(words), *(n for word in words for n in word)]


class Tables(NamedTuple):
    """A sequence at one set of sizes."""

    calls: Table
    variables: Table
    team: int  # the threads that it can use
    longest: int  # the most operands or arguments in one list


@functools.cache
def _shared_words(team: int) -> tuple[int, ...]:
    """A waiting thread spins about as long as OpenMP's own before it offers its core to others.

    A core that is given away may be gone for milliseconds. But with more threads than cores, the
    thread that is late is waiting for one.
    """
    is_passive = os.environ.get("OMP_WAIT_POLICY", "").lower() == "passive"
    patience = 0 if team > openmp.core_count() else 100 if is_passive else 10**5
    return 0, 0, patience, 0, *[0] * (CURSOR_SPACING * (team + 1))


def sequence_launcher(tables: Tables) -> Callable[..., None]:
    """Return a function of the tensors that the calls have as operands."""
    launch, team, shared = _sequence_kernel(), tables.team, _shared_words(tables.team)

    def run(*tensors: Any) -> None:
        launch(team, *tables, Table(shared), None, *tensors)

    return run


class Move(NamedTuple):
    """How one of the tensors of a loop changes from round to round."""

    when_odd: int  # the tensor that takes its place in every other round
    advance: int  # the bytes from one of its elements to the next


def loop_launcher(tables: Tables, moves: Sequence[Move]) -> Callable[..., None]:
    """Like `sequence_launcher`. The function first takes the rounds, and whether to count down."""
    launch, team, count = _loop_kernel(), tables.team, len(moves) + 1
    table = Table([0, 0, *(n for move in moves for n in (move.when_odd + 1, move.advance))])
    shared = _shared_words(team)

    def run(rounds: int, reverse: bool, *tensors: Any) -> None:
        launch(team, *tables, Table(shared), rounds, int(reverse), table, count, None, *tensors)

    return run


@functools.cache
def _sequence_kernel() -> Callable[..., None]:
    """Its tasks are the shares of every launch, so it is right for a team of any size."""
    writer = _Writer()
    writer.do_calls(writer.kernel.parameters[0].pointing_to("i64") + 5)  # what follows them
    return writer.finish()


@functools.cache
def _loop_kernel() -> Callable[..., None]:
    writer = _Writer()
    kernel = writer.kernel
    rounds, reverse = kernel.integer(), kernel.integer()
    moves, count = kernel.pointer("i64"), kernel.integer()
    given, tensors = kernel.parameters[0].pointing_to("i64") + 9, kernel.room_for(count)
    with kernel.loop(0, rounds) as number:
        element = kernel.select(reverse.differs(0), rounds - number - 1, number)
        with kernel.loop(0, count) as place:
            when_odd, advance = (kernel.load(moves + (place * 2 + n)) for n in range(2))
            source = kernel.select((number & 1).differs(0), when_odd, place)
            kernel.store(tensors + place, kernel.load(given + source) + advance * element)
        writer.do_calls(tensors)
    return writer.finish()


class _Writer:
    """It declares the first five arguments."""

    def __init__(self) -> None:
        kernel = self.kernel = Kernel(host_target())
        self.calls, self.variables = kernel.pointer("i64"), kernel.pointer("i64")
        self.team, longest = kernel.integer(), kernel.integer()
        self.shared = kernel.pointer("i64")
        self.operands = kernel.room_for(longest + 1)
        self.arguments = kernel.room_for(longest + HIDDEN_WORDS) + HIDDEN_WORDS
        self.serial = self.arguments + (1 + SERIAL)
        kernel.store(self.serial, kernel.constant(0))
        kernel.store(self.arguments + (1 + CURSORS), self.shared + CURSOR_SPACING)
        kernel.store(self.operands, kernel.constant(0))
        self.expected = kernel.variable(0)  # the arrivals so far, once all are at the last meeting
        self.earlier_shares = kernel.variable(0)
        self.taken = kernel.variable(0)  # what the shared count will be when this launch begins

    def do_calls(self, tensors: Value) -> None:
        kernel = self.kernel
        call = kernel.variable(self.calls)
        with kernel.repeat() as leave_if:
            variable = self._next(call)
            leave_if(variable.equals(0))
            self._resolve(call, tensors, self.operands + 1)
            routine = kernel.load(self.variables.pointing_to("ptr") + variable)
            launch = kernel.variable(routine.pointing_to("i64"))
            with kernel.repeat() as return_if:
                entry = self._next(launch, "ptr")
                return_if(entry.equals(0))
                grain, is_dynamic = self._next(launch), self._next(launch).differs(0)
                other = self._next(launch, "ptr")
                self._resolve(launch, self.operands, self.arguments)
                with kernel.when(other.equals(0)) as otherwise:
                    self._launch(entry, grain, is_dynamic)
                    otherwise()
                    launch.set(kernel.select(self._declines(entry), other, launch.get()))

    def _next(self, cursor: Variable, element: str = "i64") -> Value:
        word = cursor.get()
        cursor.set(word + 1)
        return self.kernel.load(word.pointing_to(element))

    def _resolve(self, cursor: Variable, operands: Value, into: Value) -> None:
        """Reads a list of `Word`s."""
        kernel = self.kernel
        with kernel.loop(0, self._next(cursor)) as position:
            constant, variable, operand = (self._next(cursor) for _ in Word._fields)
            address = kernel.load(operands + operand) + kernel.load(self.variables + variable)
            kernel.store(into + position, address + constant)

    def _wait(self, shares: Value) -> None:
        """For the launch before, unless one thread does both."""
        kernel, earlier = self.kernel, self.earlier_shares.get()
        with kernel.when((earlier > 0) & (kernel.maximum(shares, earlier) > 1)):
            self.expected.set(self.expected.get() + self.team)
            _meet(kernel, self.shared, self.expected.get())
        self.earlier_shares.set(shares)

    def _declines(self, entry: Value) -> Value:
        """Every thread finds out for itself. All must agree, so even a failure stops none."""
        kernel, zero = self.kernel, self.kernel.constant(0)
        self._wait(self.team)
        tasks = kernel.load(self.arguments)
        return kernel.call(entry, "i64", self.arguments + 1, zero, tasks, zero).differs(0)

    def _launch(self, entry: Value, grain: Value, is_dynamic: Value) -> None:
        kernel, failure = self.kernel, self.shared + _FAILED
        tasks = kernel.load(self.arguments)
        shares = kernel.maximum(kernel.minimum(tasks // grain, self.team), 1)
        self._wait(shares)
        kernel.store(self.serial, kernel.load(self.serial) + 1)
        is_idle = _read_shared(failure).differs(0) | (tasks <= 0)
        stop = kernel.select(is_idle, 0, kernel.minimum(kernel.last, shares))

        def run(first: Value, last: Value, share: Value) -> None:
            status = kernel.call(entry, "i64", self.arguments + 1, first, last, share)
            with kernel.when(status.differs(0)):
                kernel.emit(f"store atomic {status}, {failure} release, align 8")

        with kernel.loop(kernel.first, stop) as share, kernel.when(is_dynamic) as otherwise:
            with kernel.repeat() as leave_if:
                taking = f"atomicrmw add {self.shared + _TAKEN}, i64 1 monotonic"
                task = kernel.instruction(taking, "i64") - self.taken.get()
                leave_if(kernel.compare("uge", task, tasks))
                run(task, task + 1, share)
            otherwise()
            run(tasks * share // shares, tasks * (share + 1) // shares, share)
        # Each share also raises the count once to find that no task is left.
        asked = kernel.select(is_dynamic & (tasks > 0), tasks + shares, 0)
        self.taken.set(self.taken.get() + asked)

    def finish(self) -> Callable[..., None]:
        status = _read_shared(self.shared + _FAILED)
        with self.kernel.when(status.differs(0)):
            self.kernel.finish(status)
        return compile_kernel(self.kernel)


def _read_shared(word: Value) -> Value:
    return word.function.instruction(f"load atomic i64, {word} acquire, align 8", "i64")


def _meet(kernel: Kernel, shared: Value, expected: Value) -> None:
    """Wait until every share of the step before is done."""
    arrived, patience = shared + _ARRIVED, kernel.load(shared + _PATIENCE)
    kernel.instruction(f"atomicrmw add {arrived}, {kernel.last - kernel.first} acq_rel", "i64")
    spins = kernel.variable(0)
    with kernel.repeat() as leave_if:
        leave_if(_read_shared(arrived) >= expected)
        spins.set(spins.get() + 1)
        if kernel.target.is_x86:
            kernel.call("llvm.x86.sse2.pause", "void")
        with kernel.when(spins.get() > patience):
            kernel.call("SwitchToThread" if kernel.target.is_windows else "sched_yield", "i32")
