"""Turns a long run of small kernels into one call: see Note [Recipes].

Between small kernels, Python and torch's allocator take as long as the work. In a sequence, views
are only offsets, and tensors that do not leave it are places in one block of memory.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thunder_like.executors.cpu.native.recipes import (
    Fresh,
    Place,
    Recipe,
    Scratch,
    compile_sequence,
)
from thunder_like.executors.cpu.products.resources import round_up, scratch
from thunder_like.ir import BoundSymbol, NumberProxy, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.symbols import substitute

_FEWEST_KERNELS = 16
_LARGEST_RESULT_BYTES = 1 << 20
_MOST_BYTES = 32 << 20  # nothing that a sequence reads or returns is freed before it ends


def join_sequences(trace: Trace, executor: str) -> Trace:
    """For a trace whose lines have been claimed."""
    last_reader = {x: line for line in trace.lines for x in line.inputs}
    returned = set(tensors_in(trace.output))
    lines: list[BoundSymbol] = []
    for run in _runs(trace.lines):
        if sum(map(_is_kernel, run)) < _FEWEST_KERNELS:
            lines += run
            continue
        members = set(run)
        made = [x for line in run for x in line.outputs]
        wanted = [x for x in made if x in returned or last_reader.get(x, run[0]) not in members]
        lines += _joined(run, wanted, trace.names.numbered(f"{executor}_sequence"), executor)
    return trace if lines == trace.lines else trace.derive(trace.stage, lines)


def _runs(lines: Sequence[BoundSymbol]) -> Iterator[list[BoundSymbol]]:
    run: list[BoundSymbol] = []
    size = 0
    for line in lines:
        is_static = not any(isinstance(proxy, NumberProxy) for proxy in line.uses)
        joins = is_static and (_is_kernel(line) or _is_offset(line) or line.has(Tag.CONSTANT))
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


def _is_offset(line: BoundSymbol) -> bool:
    is_plain_view = line.has(Tag.VIEW) and line.symbol.decompose is not None
    return is_plain_view and type(line.output) is TensorProxy and not line.output.dtype.is_complex


def _joined(
    run: list[BoundSymbol], wanted: list[TensorProxy], name: str, executor: str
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
    inputs = tuple(dict.fromkeys(x for line in run for x in line.inputs if x not in producers))
    tags = Tag.EXACT_LAYOUT
    for line in run:
        tags |= line.symbol.tags & (Tag.RANDOM | Tag.MAY_RAISE)
    symbol = Symbol(name, _compile(run, inputs, list(results)), tags=tags)
    location = next((line.location for line in run if line.location), None)
    joined = BoundSymbol(
        symbol, inputs, {}, tuple(results), tuple(run), location, executor=executor
    )
    return [joined, *(line for line in run if line in later)]


class _Address:
    """Stands for a tensor in a recipe."""

    def __init__(self, base: TensorProxy | Fresh | torch.Tensor, offset: int = 0) -> None:
        self.base, self.offset = base, offset


def _compile(
    run: list[BoundSymbol], inputs: Sequence[TensorProxy], results: Sequence[TensorProxy]
) -> Callable[..., Any]:
    addresses = {x: _Address(x) for x in inputs}
    launches = [launch for line in run for launch in _launches(line, addresses)]
    made: list[Any] = [addresses[x].base for x in results]
    positions = {x: position for position, x in enumerate([*inputs, *made], 1)}
    offsets, size = _lay_out(launches, positions)
    constants = [x.base for x in addresses.values() if isinstance(x.base, torch.Tensor)]

    def resolved(argument: Any) -> Any:
        if isinstance(argument, Scratch):
            return Place(0, 0)
        if not isinstance(argument, _Address):
            return argument
        base, offset = argument.base, argument.offset
        if isinstance(base, torch.Tensor):
            return base.data_ptr() + offset
        return (
            Place(0, offsets[base] + offset) if base in offsets else Place(positions[base], offset)
        )

    launch = compile_sequence([tuple(map(resolved, arguments)) for arguments in launches])
    allocators = [fresh.allocator for fresh in made]

    def sequence(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = [allocate() for allocate in allocators]
        launch(scratch(size // 4), *tensors, *outputs)
        return outputs

    sequence.constants = constants  # type: ignore[attr-defined]  # their addresses are in use
    return sequence


def _launches(line: BoundSymbol, addresses: dict[TensorProxy, _Address]) -> list[tuple[Any, ...]]:
    """Also note where the line's results are."""
    if line.has(Tag.CONSTANT):
        addresses[line.output] = _Address(line.symbol.function())
        return []
    if line.has(Tag.VIEW):
        assert line.symbol.infer is not None
        operand, start = line.inputs[0], addresses[line.inputs[0]]
        shift = line.symbol.infer(*line.args, **line.kwargs).offset - operand.offset
        addresses[line.output] = _Address(start.base, start.offset + shift * operand.dtype.itemsize)
        return []
    args, kwargs = substitute((line.args, line.kwargs), addresses)
    recipe: Recipe = line.symbol.function.recipe(*args, **kwargs)  # type: ignore[attr-defined]
    addresses.update(zip(line.outputs, map(_Address, recipe.results), strict=True))
    return [tuple(_Address(x) if isinstance(x, Fresh) else x for x in n) for n in recipe.launches]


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
