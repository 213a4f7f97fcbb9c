"""Turns a long run of small kernels into one call: see Note [Recipes].

Between small kernels, Python and torch's allocator take as long as the work. In a sequence, views
are only offsets, and tensors that do not leave it are places in one block of memory.

With symbolic sizes the lines run one by one, until the same sizes have come a few times.
"""

import bisect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunder_like.executors.cpu.native.recipes import (
    Fresh,
    Place,
    Scratch,
    compile_sequence,
)
from thunder_like.executors.cpu.toolkit.division import round_up
from thunder_like.executors.cpu.toolkit.resources import scratch
from thunder_like.executors.cpu.verification import Span, Step, span, verify_steps
from thunder_like.ir import (
    BoundSymbol,
    FloatProxy,
    Names,
    NumberProxy,
    Symbol,
    Tag,
    TensorProxy,
    Trace,
)
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.proxies import map_leaves, tensors_in
from thunder_like.ir.verify import is_strict

_FEWEST_KERNELS, _FEWEST_LINES = 6, 16
_LARGEST_RESULT_BYTES = 1 << 20
_MOST_BYTES = 32 << 20  # nothing that a sequence reads or returns is freed before it ends
_CALLS_BEFORE_SPECIALIZING = 8  # it takes about as long as it saves in that many
_MOST_SPECIALIZATIONS = 256


def join_sequences(trace: Trace, executor: str, static_only: bool = False) -> Trace:
    """For a trace whose lines have been claimed."""
    last_reader = {x: line for line in trace.lines for x in line.inputs}
    returned = set(tensors_in(trace.output))
    lines: list[BoundSymbol] = []
    for run in _runs(trace.lines, static_only):
        if len(run) < _FEWEST_LINES or sum(map(_is_kernel, run)) < _FEWEST_KERNELS:
            lines += run
            continue
        members = set(run)
        made = [x for line in run for x in line.outputs]
        wanted = [x for x in made if x in returned or last_reader.get(x, run[0]) not in members]
        lines += _joined(run, wanted, trace.names, executor)
    return trace if lines == trace.lines else trace.derive(trace.stage, lines)


def _runs(lines: Sequence[BoundSymbol], static_only: bool) -> Iterator[list[BoundSymbol]]:
    run: list[BoundSymbol] = []
    size = 0
    for line in lines:
        joins = _is_kernel(line) or _is_address(line)
        joins &= not (static_only and any(isinstance(proxy, NumberProxy) for proxy in line.uses))
        if not joins or size > _MOST_BYTES:
            yield run
            run, size = [], 0
        if joins:
            run.append(line)
            size += sum(x.bytes_hint for x in line.outputs) if _is_kernel(line) else 0
        else:
            yield [line]
    yield run


def _is_kernel(line: BoundSymbol) -> bool:
    return (
        hasattr(line.symbol.function, "recipe")
        and not line.has(Tag.EFFECT | Tag.WRITES)
        and all(x.bytes_hint <= _LARGEST_RESULT_BYTES for x in line.outputs)
    )


def _is_address(line: BoundSymbol) -> bool:
    """Whether it is a view or a constant, which takes no work."""
    x = line.output
    if type(x) is not TensorProxy or x.device.type != "cpu" or x.dtype.is_complex:
        return False
    return line.is_plain_view or (line.has(Tag.CONSTANT) and not line.args)


def _joined(
    run: list[BoundSymbol], wanted: list[TensorProxy], names: Names, executor: str
) -> list[BoundSymbol]:
    """The sequence, and then the views and constants that later lines need as tensors."""
    producers = {x: line for line in run for x in line.outputs}
    later: set[BoundSymbol] = set()
    results: dict[TensorProxy, None] = {}
    for x in wanted:
        while x in producers and not _is_kernel(producers[x]):
            later.add(producers[x])
            x = next(iter(producers[x].inputs), None)  # type: ignore[assignment]
        if x in producers:
            results[x] = None
    body = Trace("sequence", free_proxies(run, ()), run, tuple(results), names, frees=True)
    is_static = all(isinstance(proxy, TensorProxy) for proxy in body.inputs)
    function = _compile(body, {}) if is_static else _specializing(body, executor)
    if function is None:
        return run
    tags = Tag.EXACT_LAYOUT
    for line in run:
        tags |= line.symbol.tags & (Tag.RANDOM | Tag.MAY_RAISE)
    symbol = Symbol(names.numbered(f"{executor}_sequence"), function, tags=tags)
    location = next((line.location for line in run if line.location), None)
    arguments = tuple(body.inputs)
    joined = BoundSymbol(
        symbol, arguments, {}, body.output, tuple(run), location, executor=executor
    )
    return [joined, *(line for line in run if line in later)]


def _specializing(body: Trace, executor: str) -> Callable[..., Any]:
    """The inputs are tensors, and then numbers."""
    count = len(tensors_in(body.inputs))
    names = [number.name for number in body.inputs[count:]]
    general = join_sequences(replace(body, names=Names()), executor, static_only=True).function
    special: dict[tuple[Any, ...], Callable[..., Any] | None] = {}
    calls: Counter[tuple[Any, ...]] = Counter()
    # Equal floats can differ, as the two zeros do.
    may_specialize = not any(isinstance(number, FloatProxy) for number in body.inputs)

    def sequence(*arguments: Any) -> Any:
        numbers = arguments[count:]
        if function := special.get(numbers):
            return function(*arguments[:count])
        results = general(*arguments)
        if may_specialize and numbers not in special and len(special) < _MOST_SPECIALIZATIONS:
            if len(calls) > 16 * _MOST_SPECIALIZATIONS:
                calls.clear()
            calls[numbers] += 1
            if calls[numbers] >= _CALLS_BEFORE_SPECIALIZING:
                special[numbers] = _compile(body, dict(zip(names, numbers, strict=True)))
        return results

    return sequence


@dataclass(eq=False)
class _Address:
    """Stands for a tensor in a recipe."""

    base: TensorProxy | Fresh
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_written: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype

    def stride(self) -> tuple[int, ...]:
        return self.strides


def _compile(body: Trace, numbers: dict[str, int]) -> Callable[..., Any] | None:
    """A function of the tensors alone, or None if some line has no recipe for these numbers."""
    inputs, gathering = tensors_in(body.inputs), _Gathering(numbers)
    for x in inputs:
        gathering.place(x, x)
    if not all(map(gathering.add, body.lines)):
        return None
    addresses = gathering.addresses
    constants = {n.output: n.symbol.function() for n in body.lines if n.has(Tag.CONSTANT)}
    made: list[Any] = [addresses[x].base for x in body.output]
    positions = {x: position for position, x in enumerate([*inputs, *made, *constants], 1)}
    offsets, size = _lay_out(gathering.launches, positions)
    if is_strict():
        _verify(gathering, [*inputs, *constants], made, offsets, size)

    def resolved(argument: Any) -> Any:
        if isinstance(argument, Scratch):
            return Place(0, 0)
        if not isinstance(argument, _Address):
            return argument
        base = argument.base
        return Place(positions.get(base, 0), offsets.get(base, 0) + argument.offset)

    launch = compile_sequence([tuple(map(resolved, each)) for each in gathering.launches])
    allocators = [fresh.allocator for fresh in made]

    def sequence(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = [allocate() for allocate in allocators]
        launch(scratch(size // 4), *tensors, *outputs, *constants.values())
        return outputs

    return sequence


class _Gathering:
    """Collects the launches of one line after another, with values for the symbolic numbers."""

    def __init__(self, numbers: dict[str, int]) -> None:
        self.addresses: dict[TensorProxy, _Address] = {}
        self.launches: list[tuple[Any, ...]] = []
        self._namespace = {"math": math, "torch": torch, **numbers}
        self._known: dict[Any, Any] = {}

    def known(self, leaf: Any) -> Any:
        if isinstance(leaf, NumberProxy | Fresh):
            if id(leaf) not in self._known:
                self._known[id(leaf)] = leaf, self._evaluate(leaf)
            return self._known[id(leaf)][1]
        return self.addresses[leaf] if type(leaf) is TensorProxy else leaf

    def _evaluate(self, leaf: NumberProxy | Fresh) -> Any:
        if isinstance(leaf, Fresh):
            shape, strides = map_leaves(self.known, (leaf.shape, leaf.strides))
            return _Address(Fresh(shape, strides, leaf.dtype), 0, shape, strides, is_written=True)
        value = eval(leaf.name, self._namespace)
        return float(value) if isinstance(leaf, FloatProxy) else value

    def place(self, x: TensorProxy, base: Any, offset: int = 0) -> None:
        layout = (
            map_leaves(self.known, (x.shape, x.strides)) if x.variables else (x.shape, x.strides)
        )
        self.addresses[x] = _Address(base, offset, *layout)

    def add(self, line: BoundSymbol) -> bool:
        symbol: Any = line.symbol
        args, kwargs = map_leaves(self.known, (line.args, line.kwargs))
        if line.has(Tag.CONSTANT):
            self.place(line.output, line.output)
        elif line.has(Tag.VIEW):
            (start, *rest), like = args, line.output
            operand = TensorProxy(start.shape, like.dtype, like.device, start.strides)
            shift = symbol.infer(operand, *rest, **kwargs).offset * like.dtype.itemsize
            self.place(like, start.base, start.offset + shift)
        elif recipe := symbol.function.recipe(*args, **kwargs):
            self.launches += [tuple(map(self.known, launch)) for launch in recipe.launches]
            for x, fresh in zip(line.outputs, recipe.results, strict=True):
                self.place(x, self.known(fresh).base)
            sizes = (self.known(fresh).base.bytes for fresh in recipe.results)
            return all(size <= _LARGEST_RESULT_BYTES for size in sizes)
        return line.has(Tag.CONSTANT | Tag.VIEW)


def _lay_out(launches: list[tuple[Any, ...]], outside: Any) -> tuple[dict[Any, int], int]:
    """Give each temporary the lowest offset that is free while it lives. Scratch comes first."""
    temporaries = [
        [x.base for x in launch if isinstance(x, _Address) and isinstance(x.base, Fresh)]
        for launch in launches
    ]
    last_use = {x: step for step, group in enumerate(temporaries) for x in group}
    words = [x.words for launch in launches for x in launch if isinstance(x, Scratch)]
    floor = size = round_up(4 * max(words, default=1), 64)
    offsets: dict[Any, int] = {}
    taken: list[tuple[int, int, int]] = []  # the start, the end and the last use
    for step, group in enumerate(temporaries):
        taken = [block for block in taken if block[2] >= step]
        for x in group:
            if x in offsets or x in outside:
                continue
            start, length = floor, round_up(x.bytes, 64) + 64
            for low, high, _ in taken:
                if start + length <= low:
                    break
                start = high
            bisect.insort(taken, (start, start + length, last_use[x]))
            offsets[x], size = start, max(size, start + length)
    return offsets, size


def _verify(
    gathering: _Gathering, given: list[Any], made: list[Fresh], offsets: dict[Any, int], size: int
) -> None:
    def place(x: _Address) -> Span:
        memory = "block" if x.base in offsets else x.base
        return span(x.base, memory, offsets.get(x.base, 0) + x.offset, x)

    inputs = [place(gathering.addresses[x]) for x in given]
    results = [span(x, x, 0, x) for x in made]
    steps = [Step(writes=inputs)]
    for launch in gathering.launches:
        tensors = [x for x in launch if isinstance(x, _Address)]
        writes = [Span(object(), "block", 0, 4 * x.words) for x in launch if isinstance(x, Scratch)]
        writes += [place(x) for x in tensors if x.is_written]
        steps.append(Step([place(x) for x in tensors if not x.is_written], writes))
    sizes = {x.memory: x.end for x in inputs + results}
    verify_steps([*steps, Step(results)], {**sizes, "block": size})
