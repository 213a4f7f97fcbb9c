"""Translates loops to LLVM IR. See Note [Kernels are keyed by their text]."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from thunder_like.executors.cpu.fuser.listing import Argument, Arguments
from thunder_like.executors.cpu.fuser.loops import (
    SCRATCH_ELEMENTS,
    Accumulate,
    Carry,
    Loop,
    Prefetch,
    Reduction,
    Reload,
    Statement,
    Stream,
    identity,
)
from thunder_like.executors.cpu.native import Kernel, Target, Value
from thunder_like.executors.cpu.native.emitter import Variable
from thunder_like.executors.cpu.toolkit import elements
from thunder_like.executors.cpu.toolkit.elements import IN_MEMORY, IN_REGISTERS
from thunder_like.fusion.expressions import COMPARISONS, Index, Node
from thunder_like.fusion.stages import Store
from thunder_like.ir import FloatProxy, Size
from thunder_like.launch.plan import Buffer
from thunder_like.launch.status import Status
from thunder_like.ops.dtypes import HALVES

_LINE_BYTES = 64


def generate(body: Sequence[Statement], arguments: Arguments, target: Target) -> Kernel:
    generator = _Generator(arguments, target)
    generator.block(body)
    if generator.has_streamed:
        generator.function.call("llvm.x86.sse.sfence", "void")
    return generator.function


def _unravel(flat: Value, extents: Sequence[Value]) -> list[Value]:
    point = []
    for extent in reversed(extents[1:]):
        point.append(flat % extent)
        flat = flat // extent
    return [flat, *reversed(point)]


class _Generator:
    def __init__(self, arguments: Arguments, target: Target) -> None:
        self.function = Kernel(target)
        self.arguments = arguments
        self.given = {argument: self._declare(argument.value) for argument in arguments}
        self.scratch: dict[Buffer, Value] = {}
        # Of nodes, and of the part of each index that is the same in every lane. An axis that is
        # spread over the lanes has its first lane's value. Only what varies by lane is a vector.
        self.values: dict[Node | Index, Value] = {}
        self.lane: Node | None = None
        self.lanes = 1
        self.redone: Value | None = None  # how many of the lanes the step before has done
        self.has_streamed = False
        self.loaded: set[Buffer] = set()
        self.accumulators: dict[Node, Variable] = {}
        self.carried: dict[Node, Variable] = {}

    def _declare(self, value: Any) -> Value:
        if isinstance(value, Buffer):
            return self.function.pointer(IN_MEMORY[value.dtype])
        return self.function.real() if isinstance(value, FloatProxy) else self.function.integer()

    def _integer(self, value: Argument | int) -> Value:
        return self.given[value] if isinstance(value, Argument) else self.function.constant(value)

    def size(self, size: Size) -> Value:
        return self._integer(self.arguments.size(size))

    def block(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Node():
                    self.values[statement] = self.compute(statement)
                case Loop():
                    self.loop(statement)
                case Reduction():
                    self.reduction(statement)
                case Accumulate(result):
                    self.accumulate(result)
                case Carry(result):
                    self.carry(result)
                case Reload(store):
                    self.values[store.value] = self.load(store.buffer, store.index)
                case Store():
                    self.store(statement)
                case Stream(store):
                    self.store(store, is_streamed=True)
                case Prefetch(buffer, index):
                    self.prefetch(buffer, index)

    # Loops

    def loop(self, loop: Loop) -> None:
        function = self.function
        extents = [self.size(member.extent) for member in loop.axes]
        total = functools.reduce(lambda a, b: a * b, extents) if extents else function.constant(1)
        start, stop = function.constant(0), total
        if loop.is_parallel:
            start, stop = function.first, function.last
        elif loop.part is not None and loop.block:
            start = self.values[loop.part] * self.size(loop.block)
            stop = function.minimum(start + self.size(loop.block), total)
        elif loop.part is not None:
            share, shares = self.values[loop.part], self.size(loop.part.extent)
            start, stop = total * share // shares, total * (share + 1) // shares
        if loop.lanes > 1:
            self.vector_loop(loop, start, stop, total)
        elif not loop.axes and loop.part is None:
            self.scoped(loop.body, {})
        else:
            with self.points(extents, start, stop) as point:
                self.scoped(loop.body, dict(zip(loop.axes, point, strict=False)))

    def scoped(self, body: Sequence[Statement], axes: dict[Node | Index, Value]) -> None:
        outside, self.values = self.values, self.values | axes
        self.block(body)
        self.values = outside

    @contextlib.contextmanager
    def points(self, extents: list[Value], start: Value, stop: Value) -> Iterator[list[Value]]:
        """Loop over a range of a grid's points, dividing only where the last axis starts again."""
        function = self.function
        if len(extents) < 2:
            with function.loop(start, stop) as index:
                yield [index]
            return
        *outer, length = extents
        with (
            function.when(start < stop),
            function.loop(start // length, (stop - 1) // length + 1) as row,
        ):
            point, passed = _unravel(row, outer), row * length
            with function.loop(
                function.maximum(start - passed, 0), function.minimum(stop - passed, length)
            ) as index:
                yield [*point, index]

    def vector_loop(self, loop: Loop, start: Value, stop: Value, extent: Value) -> None:
        """See Note [Ragged ends]."""
        function, (lane,), lanes = self.function, loop.axes, loop.lanes
        middle = stop
        if loop.ends_in_scalars:
            middle = (
                function.select(extent < lanes, start, stop) if loop.steps_back else stop & -lanes
            )
        last = extent - lanes
        with function.loop(start, middle, lanes) as step:
            first = function.minimum(step, last) if loop.steps_back else step
            self.lane, self.lanes = lane, lanes
            self.redone = step - first if loop.steps_back else None
            self.scoped(loop.body, {lane: first})
            self.lane, self.lanes, self.redone = None, 1, None
        if loop.ends_in_scalars:
            with function.loop(middle, stop) as index:
                self.scoped(loop.body, {lane: index})

    # Reductions

    def neutral(self, result: Node, lanes: int) -> Value:
        return self.function.constant(
            identity(result.data, result.dtype), IN_REGISTERS[result.dtype], lanes
        )

    def reduction(self, reduction: Reduction) -> None:
        function, lanes = self.function, max(reduction.lanes, self.lanes)
        for result in reduction.results:
            self.accumulators[result] = function.variable(self.neutral(result, lanes))
            if reduction.is_long and result.data == "add" and result.dtype.is_floating_point:
                self.carried[result] = function.variable(function.constant(0, "double", lanes))
        # Lanes that are rows of their own are not redone within a row.
        redone, self.redone = self.redone, None
        self.block(reduction.body)
        self.redone = redone
        for result in reduction.results:
            value, dtype = self.accumulators.pop(result).get(), result.dtype
            if result in self.carried:
                value, dtype = self.carried.pop(result).get(), torch.float64
            if reduction.lanes > 1:
                value = function.reduce(
                    value, functools.partial(elements.apply, result.data, dtype)
                )
            self.values[result] = (
                elements.convert(value, dtype, result.dtype) if dtype != result.dtype else value
            )

    def accumulate(self, result: Node) -> None:
        function, accumulator = self.function, self.accumulators[result]
        total, value = accumulator.get(), self.values[result.operands[0]]
        neutral = self.neutral(result, total.lanes)
        if self.lanes < total.lanes:
            value = function.insert(neutral, value, 0)
        elif self.redone is not None:
            value = function.select(function.first_lanes(self.redone, self.lanes), neutral, value)
        accumulator.set(
            elements.apply(result.data, result.dtype, function.like(value, total), total)
        )

    def carry(self, result: Node) -> None:
        part = self.accumulators[result].get()
        wide = elements.convert(part, result.dtype, torch.float64)
        self.carried[result].set(self.carried[result].get() + wide)
        self.accumulators[result].set(0)

    # Values

    def compute(self, member: Node) -> Value:
        function = self.function
        match member.operation:
            case "load":
                return self.load(member.data, member.index)
            case "index":
                return self.index(member.index, member.dtype)
            case "number":
                return self.number(self.arguments.number(member), member.dtype)
            case "quotient" if member.index is not None:
                dividend = self.index(member.index)
                divisor = self._integer(self.arguments.constant(member.data))
                return function.select(dividend < 0, dividend - divisor + 1, dividend) // divisor
            case "checked":
                index = self.values[member.operands[0]]
                is_outside = function.compare("uge", index, self.size(member.data))
                function.fail_if(function.any(is_outside), Status.BAD_INDEX)
                return index
        operands = [self.values[operand] for operand in member.operands]
        is_against_scalar = member.operation in COMPARISONS and operands[1].lanes == 1
        if is_against_scalar and self.counts_lanes(member.operands[0]):
            return self.compare_counter(member.operation, member.operands[0], operands[1])
        source = member.operands[-1].dtype
        if member.operation == "convert":
            return elements.convert(operands[0], source, member.dtype)
        return elements.apply(member.operation, source, *operands)

    def counts_lanes(self, member: Node) -> bool:
        if member.operation != "index" or member.dtype != torch.int64:
            return False
        return self.lane_step(member.index).text == "1" and not self.scattered_atoms(member.index)

    def compare_counter(self, operation: str, counter: Node, bound: Value) -> Value:
        """Measured from the first lane, a comparison needs only half as many registers."""
        function = self.function
        distance = function.intrinsic("ssub.sat", bound, self.uniform_part(counter.index))
        near = function.cast(
            "trunc", function.minimum(function.maximum(distance, -1), self.lanes), "i32"
        )
        return elements.apply(
            operation, torch.int32, function.constant(range(self.lanes), "i32"), near
        )

    def number(self, value: Any, dtype: torch.dtype) -> Value:
        if isinstance(value, Argument):
            given = self.given[value]
            source = torch.float64 if given.is_float else torch.int64
            return given if source == dtype else elements.convert(given, source, dtype)
        if dtype in HALVES:
            value = torch.tensor(float(value), dtype=torch.float64, device="cpu").to(dtype).item()
        elif not dtype.is_floating_point and dtype != torch.bool and not math.isfinite(value):
            value = 0
        return self.function.constant(value, IN_REGISTERS[dtype])

    def uniform_part(self, index: Index) -> Value:
        if index not in self.values:
            total = self.size(index.constant)
            # Outer axes come first, so that their sum can leave the inner loops.
            for atom, value in list(self.values.items()):
                if atom in index.terms and value.lanes == 1:
                    term = value * self.size(index.terms[atom])
                    total = term if total.text == "0" else total + term
            self.values[index] = total
        return self.values[index]

    def scattered_atoms(self, index: Index) -> list[Node]:
        return [atom for atom in index.terms if self.values[atom].lanes > 1]

    def index(self, index: Index, dtype: torch.dtype = torch.int64) -> Value:
        def narrowed(value: Value) -> Value:
            return value if dtype == torch.int64 else elements.convert(value, torch.int64, dtype)

        total = narrowed(self.uniform_part(index))
        if self.lane is not None and self.lane in index.terms:
            counts = self.function.constant(range(self.lanes), total.element)
            total = total + counts * narrowed(self.size(index.terms[self.lane]))
        for atom in self.scattered_atoms(index):
            total = total + narrowed(self.values[atom] * self.size(index.terms[atom]))
        return total

    # Memory

    def pointer(self, buffer: Buffer) -> Value:
        if not buffer.is_scratch:
            return self.given[self.arguments.buffer(buffer)]
        if buffer not in self.scratch:
            self.scratch[buffer] = self.function.local(IN_MEMORY[buffer.dtype], SCRATCH_ELEMENTS)
        return self.scratch[buffer]

    def lane_step(self, index: Index) -> Value:
        return self.size(0 if self.lane is None else index.terms.get(self.lane, 0))

    def load(self, buffer: Buffer, index: Index) -> Value:
        function, lanes, step = self.function, self.lanes, self.lane_step(index)
        self.loaded.add(buffer)
        if self.scattered_atoms(index):
            return elements.widen(
                function.load(self.pointer(buffer) + self.index(index)), buffer.dtype
            )
        first = self.pointer(buffer) + self.uniform_part(index)
        if step.text in ("0", "1"):
            value = function.load(first, lanes if step.text == "1" else 1)
        elif step.text == "-1":
            value = function.shuffle(
                function.load(first + (1 - lanes), lanes), None, range(lanes)[::-1]
            )
        elif step.text == "2":  # the halves overlap, so as not to read past the last element
            halves = function.load(first, lanes), function.load(first + (lanes - 1), lanes)
            value = function.shuffle(*halves, [2 * n + (2 * n >= lanes) for n in range(lanes)])
        else:
            value = function.constant(0, first.pointee, lanes)
            for lane in range(lanes):
                value = function.insert(value, function.load(first), lane)
                first = first + step
        return elements.widen(value, buffer.dtype)

    def store(self, store: Store, is_streamed: bool = False) -> None:
        function, dtype, step = self.function, store.buffer.dtype, self.lane_step(store.index)
        value = self.values[store.value]
        if store.combine:
            old = self.load(store.buffer, store.index)
            value = elements.apply(store.combine, dtype, function.like(value, old), old)
        value = function.splat(elements.narrow(value, dtype, is_rounded=True), self.lanes)
        first = self.pointer(store.buffer) + self.uniform_part(store.index)
        if is_streamed:
            self.has_streamed = True
            alignment = min(self.lanes * dtype.itemsize, _LINE_BYTES)
            function.emit(f"store {value}, {first}, align {alignment}, !nontemporal !{{i32 1}}")
        elif self.lanes > 1 and step.text == "1" and store.buffer in self.loaded:
            # LLVM would turn a choice of the old value into a masked store, which is slow on AMD.
            function.emit(f"store volatile {value}, {first}, align {dtype.itemsize}")
        elif self.lanes == 1 or step.text == "1":
            function.store(first, value)
        else:
            for lane in range(self.lanes):
                function.store(first, function.extract(value, lane))
                first = first + step

    def prefetch(self, buffer: Buffer, index: Index) -> None:
        first = self.pointer(buffer) + self.uniform_part(index)
        for lane in range(0, self.lanes, _LINE_BYTES // buffer.dtype.itemsize):
            self.function.prefetch(first + lane, level=2)
