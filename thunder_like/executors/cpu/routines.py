"""Makes the tables from which one native call runs many lines: see Note [Routines]."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native.launch import Table, settings_of
from thunder_like.executors.cpu.native.sequencing import Tables, Word, call_table, routine_table
from thunder_like.ir import BoundSymbol, NumberProxy, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import variables_in
from thunder_like.ir.proxies import leaves, map_leaves, structure_key, tensors_in
from thunder_like.ir.verify import is_strict
from thunder_like.launch.memory import lay_out, whole_lines
from thunder_like.launch.plan import (
    Buffer,
    Deferred,
    Either,
    Formula,
    Launch,
    Plan,
    Scratch,
    as_formula,
)
from thunder_like.launch.status import Declined
from thunder_like.launch.verification import Span, Step, span, verify_steps

_MEMORY = 1  # the first operand of a sequence, and of each routine, is its working memory
_NAMES = {"math": math, "torch": torch}


def is_native(plan: Plan | None) -> bool:
    """Whether it only launches kernels of ours."""
    if not isinstance(plan, Plan):
        return False
    return all(isinstance(n.kernel, Either) or settings_of(n.kernel) for n in plan.launches)


def _second_choice(plan: Plan) -> Sequence[Launch]:
    """What runs if a launch that only decides declines. That is common, so a routine holds both."""
    decides = any((x := settings_of(n.kernel)) and x.manner.only_decides for n in plan.launches)
    return plan.otherwise().launches if plan.otherwise and decides else ()


class _Sizes:
    """The values of the symbolic numbers, and of the variables so far."""

    def __init__(self, numbers: Mapping[str, int]) -> None:
        self._numbers = numbers
        self.variables: list[Any] = [0]

    def known(self, leaf: Any) -> Any:
        if isinstance(leaf, NumberProxy | Formula):
            return eval(_compiled(as_formula(leaf).text), _NAMES, self._numbers)
        if isinstance(leaf, TensorProxy | Buffer):
            shape, strides = map_leaves(self.known, (leaf.shape, leaf.strides))
            return Buffer(shape, strides, leaf.dtype)
        return leaf

    def value(self, word: Word) -> int:
        return int(word.constant + self.variables[word.variable])


_compiled = functools.lru_cache(4096)(lambda text: compile(text, "<size>", "eval"))


class _Variables:
    """How to compute each variable, from the sizes and the variables before it."""

    def __init__(self) -> None:
        self._places: dict[Hashable, int] = {}
        self.rules: list[Callable[[_Sizes], Any]] = []

    def define(self, key: Hashable, rule: Callable[[_Sizes], Any]) -> Word:
        if key not in self._places:
            self.rules.append(rule)
            self._places[key] = len(self.rules)
        return Word(variable=self._places[key])

    def fixed(self, key: Hashable, value: Any) -> Word:
        return self.define(key, lambda _: value)

    def number(self, number: Any) -> Word:
        if not isinstance(number, NumberProxy | Formula):
            return Word(_bits(number))
        return self.define(as_formula(number).text, lambda sizes: _bits(sizes.known(number)))

    def add(self, place: Word, amount: Word) -> Word:
        first, second = place.variable, amount.variable
        variable = first or second
        if first and second:
            variable = self.define(
                (first, second), lambda sizes: sizes.variables[first] + sizes.variables[second]
            ).variable
        return Word(place.constant + amount.constant, variable, place.operand)

    def lay_out(
        self, steps: Sequence[Sequence[Buffer]], floor: int = 0
    ) -> tuple[dict[Buffer, Word], Word]:
        """The places of buffers in the working memory, and where they end.

        Those with symbolic sizes come last, and share memory only with others of their layout.
        """
        offsets, size = lay_out([[*filter(_is_static, step)] for step in steps], floor)
        places, end = {x: Word(n, 0, _MEMORY) for x, n in offsets.items()}, Word(size, 0, _MEMORY)
        last_use = {x: number for number, step in enumerate(steps) for x in step}
        free: dict[Any, list[Word]] = defaultdict(list)
        for number, step in enumerate(steps):
            lengths = {x: self._length(x) for x in step if x not in offsets}
            for x, length in lengths.items():
                if x not in places and free[length]:
                    places[x] = free[length].pop()
                elif x not in places:
                    places[x], end = end, self.add(end, length)
            for x, length in lengths.items():
                if last_use[x] == number:
                    free[length].append(places[x])
        return places, end

    def _length(self, x: Buffer) -> Word:
        return self.define(_layout(x), lambda sizes: whole_lines(sizes.known(x).bytes + 1))


def _layout(x: Buffer) -> Hashable:
    return x.dtype, *(n if isinstance(n, int) else n.text for n in (*x.shape, *x.strides))


def _is_static(x: Buffer) -> bool:
    return all(isinstance(n, int) for n in (*x.shape, *x.strides))


def _bits(number: Any) -> int:
    if isinstance(number, float):
        return int(struct.unpack("q", struct.pack("d", number))[0])
    return int(number or 0)


class _Routine:
    """Its operands are the working memory, the plan's tensors and then its results."""

    def __init__(self, plan: Plan, given: Sequence[Any], variables: _Variables, threads: int):
        # They keep kernels, tables and constants alive.
        self._launches = [*plan.launches, *_second_choice(plan)]
        inputs = [x for x in plan.parameters if isinstance(x, Buffer)]
        operands = {x: n for n, x in enumerate([*inputs, *plan.outputs], _MEMORY + 1)}
        pairs = zip(plan.parameters, given, strict=True)
        floats = {x.text: value for x, value in pairs if isinstance(value, float)}

        def words(x: Scratch) -> int:
            return x.words * (threads if x.is_per_thread else 1)

        scratches = [
            words(x) for n in self._launches for x in n.arguments if isinstance(x, Scratch)
        ]
        temporaries = [[x for x in n.buffers if x not in operands] for n in self._launches]
        self._floor = 4 * max(scratches, default=0)
        self._places, self.end = variables.lay_out(temporaries, self._floor)

        def word(x: Any) -> Word:
            if isinstance(x, Buffer):
                return self._places.get(x) or Word(operand=operands[x])
            if isinstance(x, Scratch):
                return Word(operand=_MEMORY)
            if isinstance(x, Deferred):
                return Word(x.make().data_ptr())
            is_of_floats = floats and isinstance(x, Formula)
            return variables.number(eval(_compiled(x.text), {}, floats) if is_of_floats else x)

        launches = [
            (kernel.if_true if isinstance(kernel, Either) else kernel, [*map(word, arguments)])
            for kernel, arguments, _ in self._launches
        ]
        self._otherwise = routine_table(launches[len(plan.launches) :])
        self.table = routine_table(launches[: len(plan.launches)], self._otherwise)
        self.tasks = [(words[0], n.__self__.grain_in_sequence) for n, words in launches]
        self.longest = max(map(len, [operands, *(words for _, words in launches)])) + 1

    def verify(self, sizes: _Sizes) -> None:
        places, steps = self._places, []
        for launch in self._launches:
            used = [x for x in launch.buffers if x in places]
            spans = [span(x, "block", sizes.value(places[x]), sizes.known(x)) for x in used]
            steps.append(Step(writes=[Span(object(), "block", 0, self._floor), *spans]))
        verify_steps(steps, {"block": sizes.value(self.end)})


class _Address(NamedTuple):
    """Where a tensor lies: so many bytes into an input, a constant or a new buffer."""

    base: TensorProxy | Buffer
    offset: Word


class Sized(NamedTuple):
    tables: Tables
    working_bytes: int
    results: list[Buffer]
    routines: list[_Routine]  # the tables point into these
    known: Callable[[TensorProxy], Buffer]


class Program:
    """Its tensors are the working memory, the body's inputs, its results and then `constants`."""

    def __init__(self, body: Trace, machine: Machine) -> None:
        self._threads, self._variables = machine.threads, _Variables()
        self._inputs, self._shifts = tensors_in(body.inputs), dict[Any, Word]()
        self._addresses = {x: _Address(x, Word()) for x in self._inputs}
        self._routines: dict[Any, int] = {}
        self._lines: list[tuple[int, list[TensorProxy], list[TensorProxy]]] = []
        for line in body.lines:
            self._add(line)
        constants = {n.output: n.symbol.function() for n in body.lines if n.has(Tag.CONSTANT)}
        self.constants: list[torch.Tensor] = [*constants.values()]
        self._results: list[Any] = [self._addresses[x].base for x in body.output]
        self._layouts = [*map(_layout, self._results)]
        self._given = [*self._inputs, *constants]
        outside = [*self._inputs, *self._results, *constants]
        self._places: dict[Any, Word] = {
            x: Word(operand=n) for n, x in enumerate(outside, _MEMORY + 1)
        }
        bases: Any = [[self._addresses[x].base for x in (*a, *b)] for _, a, b in self._lines]
        places, self._end = self._variables.lay_out(
            [[x for x in step if x not in self._places] for step in bases]
        )
        self._places |= places
        self._words = {x: self._word(x) for x in self._addresses}
        self._calls = call_table(
            (routine, [self._end, *(self._words[x] for x in (*inputs, *outputs))])
            for routine, inputs, outputs in self._lines
        )

    def at(self, numbers: Mapping[str, int]) -> Sized | None:
        """None if some line needs Python at these sizes."""
        sizes = _Sizes(numbers)
        values = sizes.variables
        for rule in self._variables.rules:
            values.append(rule(sizes))
        routines = [values[variable] for variable in self._routines.values()]
        if not all(routines):
            return None
        if is_strict():
            self._verify(sizes, routines)
        shares = [sizes.value(tasks) // grain for x in routines for tasks, grain in x.tasks]
        team = min(max([1, *shares]), self._threads)
        variables = Table(x.table if isinstance(x, _Routine) else x for x in values)
        tables = Tables(self._calls, variables, team, max([1, *(x.longest for x in routines)]))
        size = sizes.value(self._end) + max([4, *(sizes.value(x.end) for x in routines)])
        distinct = dict(zip(self._layouts, self._results, strict=True))
        results = {layout: sizes.known(x) for layout, x in distinct.items()}
        return Sized(tables, size, [results[n] for n in self._layouts], routines, sizes.known)

    def _word(self, x: TensorProxy) -> Word:
        base, offset = self._addresses[x]
        return self._variables.add(self._places[base], offset)

    def _add(self, line: BoundSymbol) -> None:
        if line.has(Tag.CONSTANT):
            self._addresses[line.output] = _Address(line.output, Word())
        elif line.has(Tag.VIEW):
            base, offset = self._addresses[line.args[0]]
            offset = self._variables.add(offset, self._shift(line))
            self._addresses[line.output] = _Address(base, offset)
        else:
            given = [*line.args, *line.kwargs.values()]
            inputs = [x for x in given if isinstance(x, TensorProxy)]
            self._lines.append((self._routine(line, given), inputs, line.outputs))
            for x in line.outputs:
                self._addresses[x] = _Address(Buffer(x.shape, x.strides, x.dtype), Word())

    def _shift(self, view: BoundSymbol) -> Word:
        """Stored offsets go stale when a base is replaced, so it is inferred again."""
        symbol: Any = view.symbol
        key = symbol, structure_key((view.args, view.kwargs), _signature)
        if key not in self._shifts:
            x, *rest = view.args
            shift = symbol.infer(x.fresh(strides=x.strides), *rest, **view.kwargs).offset
            self._shifts[key] = self._variables.number(shift * view.output.dtype.itemsize)
        return self._shifts[key]

    def _routine(self, line: BoundSymbol, given: list[Any]) -> int:
        """The variable that has it. Repeated layers share one."""
        function: Any = line.symbol.function
        key = function.plan, structure_key(given, _signature)
        if key in self._routines:
            return self._routines[key]
        threads, replan = self._threads, getattr(function, "plan_in_sequence", None)

        def planned_for(sizes: _Sizes) -> _Routine | None:
            known = map_leaves(sizes.known, given)
            plan = replan(*known)  # type: ignore[misc]
            with contextlib.suppress(Declined):  # as packing a frozen weight may
                return _Routine(plan, known, _Variables(), threads) if is_native(plan) else None
            return None

        varies = any(x.variables for x in line.inputs) or variables_in(leaves(given))
        if replan and varies:
            word = self._variables.define(key, planned_for)
        elif replan:
            word = self._variables.fixed(key, planned_for(_Sizes({})))
        else:  # a region's plan is right for any sizes, and names them as the trace does
            routine = _Routine(function.plan, given, self._variables, threads)
            word = self._variables.fixed(key, routine)
        self._routines[key] = word.variable
        return self._routines[key]

    def _verify(self, sizes: _Sizes, routines: list[_Routine]) -> None:
        def place(x: TensorProxy) -> Span:
            word, base = self._words[x], self._addresses[x].base
            memory = "block" if word.operand == _MEMORY else base
            return span(base, memory, sizes.value(word), sizes.known(x))

        inputs = [*map(place, self._given)]
        results = [span(x, x, 0, sizes.known(x)) for x in self._results]
        steps = [Step([*map(place, a)], [*map(place, b)]) for _, a, b in self._lines]
        lengths = {x.memory: x.end for x in inputs + results} | {"block": sizes.value(self._end)}
        verify_steps([Step(writes=inputs), *steps, Step(results)], lengths)
        for routine in routines:
            routine.verify(sizes)


def _signature(x: TensorProxy) -> Any:
    return x.signature
