"""Turns a long run of small kernels into one call: see Note [Plans].

Between small kernels, Python and torch's allocator take as long as the work. In a sequence, views
are only offsets, and tensors that do not leave it are places in one block of memory.

With symbolic sizes the lines run one by one, until the same sizes have come a few times.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.memory import MEMORY
from thunder_like.executors.cpu.native.launch import settings_of
from thunder_like.executors.cpu.native.sequencing import Place, compile_sequence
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
from thunder_like.launch.memory import lay_out
from thunder_like.launch.plan import Buffer, Deferred, Either, Formula, Plan, Scratch, as_formula
from thunder_like.launch.verification import Span, Step, span, verify_steps

_FEWEST_KERNELS = 6
_LARGEST_RESULT_BYTES = 1 << 20
_MOST_BYTES = 32 << 20  # nothing that a sequence reads or returns is freed before it ends
_CALLS_BEFORE_SPECIALIZING = 8  # it takes about as long as it saves in that many
_MOST_SPECIALIZATIONS = 256


def join_sequences(
    trace: Trace, executor: str, machine: Machine, static_only: bool = False
) -> Trace:
    """For a trace whose lines have been claimed."""
    last_reader = {x: line for line in trace.lines for x in line.inputs}
    returned = set(tensors_in(trace.output))
    lines: list[BoundSymbol] = []
    for run in _runs(trace.lines, static_only):
        if sum(map(_is_kernel, run)) < _FEWEST_KERNELS:
            lines += run
            continue
        members = set(run)
        made = [x for line in run for x in line.outputs]
        wanted = [x for x in made if x in returned or last_reader.get(x, run[0]) not in members]
        lines += _joined(run, wanted, trace.names, executor, machine)
    return trace if lines == trace.lines else trace.derive(trace.stage, lines)


def _runs(lines: Sequence[BoundSymbol], static_only: bool) -> Iterator[list[BoundSymbol]]:
    run: list[BoundSymbol] = []
    size = 0
    for line in lines:
        joins = joins_a_sequence(line)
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


def joins_a_sequence(line: BoundSymbol) -> bool:
    return _is_kernel(line) or _is_address(line)


def _is_kernel(line: BoundSymbol) -> bool:
    return (
        _is_native(getattr(line.symbol.function, "plan", None))
        and not line.has(Tag.EFFECT | Tag.WRITES)
        and all(x.bytes_hint <= _LARGEST_RESULT_BYTES for x in line.outputs)
    )


def _is_native(plan: Plan | None) -> bool:
    """Whether it only launches kernels of ours, none of which may decline."""
    if not isinstance(plan, Plan) or plan.otherwise:
        return False
    return all(isinstance(n.kernel, Either) or settings_of(n.kernel) for n in plan.launches)


def _is_address(line: BoundSymbol) -> bool:
    """Whether it is a view or a constant, which takes no work."""
    x = line.output
    if type(x) is not TensorProxy or x.device.type != "cpu" or x.dtype.is_complex:
        return False
    return line.is_plain_view or (line.has(Tag.CONSTANT) and not line.args)


def _joined(
    run: list[BoundSymbol], wanted: list[TensorProxy], names: Names, executor: str, machine: Machine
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
    function = _compile(body, {}, machine) if is_static else _specializing(body, executor, machine)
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


def _specializing(body: Trace, executor: str, machine: Machine) -> Callable[..., Any]:
    """The inputs are tensors, and then numbers."""
    count = len(tensors_in(body.inputs))
    names = [number.name for number in body.inputs[count:]]
    renamed = replace(body, names=Names())
    general = join_sequences(renamed, executor, machine, static_only=True).function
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
                special[numbers] = _compile(body, dict(zip(names, numbers, strict=True)), machine)
        return results

    return sequence


@dataclass(eq=False)
class _Address:
    """Where a tensor lies: so many bytes into an input, a constant or a new buffer."""

    base: TensorProxy | Buffer
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_written: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return self.base.dtype


class Gathered(NamedTuple):
    """Its `Place`s count the working memory, the inputs, the results and then the constants."""

    launches: list[tuple[Any, ...]]
    working_bytes: int
    inputs: list[Buffer]
    results: list[Buffer]
    constants: list[torch.Tensor]


def gather(body: Trace, numbers: dict[str, int], machine: Machine) -> Gathered | None:
    """None if some line needs Python at these sizes."""
    inputs, gathering = tensors_in(body.inputs), _Gathering(numbers, machine.threads)
    for x in inputs:
        gathering.place(x, x)
    if not all(map(gathering.add, body.lines)):
        return None
    launches, addresses = gathering.launches, gathering.addresses
    constants = {n.output: n.symbol.function() for n in body.lines if n.has(Tag.CONSTANT)}
    made: list[Any] = [addresses[x].base for x in body.output]
    positions = {x: position for position, x in enumerate([*inputs, *made, *constants], 1)}
    temporaries: list[list[Any]] = [
        [x.base for x in launch if isinstance(x, _Address) and x.base not in positions]
        for launch in launches
    ]
    scratches = [x.words for launch in launches for x in launch if isinstance(x, Scratch)]
    offsets, size = lay_out(temporaries, floor=4 * max(scratches, default=1))
    if is_strict():
        _verify(gathering, [*inputs, *constants], made, offsets, size)

    def resolved(argument: Any) -> Any:
        if isinstance(argument, Scratch):
            return Place(0, 0)
        if not isinstance(argument, _Address):
            return argument
        base: Any = argument.base
        return Place(positions.get(base, 0), offsets.get(base, 0) + argument.offset)

    given = [Buffer(addresses[x].shape, addresses[x].strides, x.dtype) for x in inputs]
    placed = [tuple(map(resolved, each)) for each in launches]
    return Gathered(placed, size, given, made, [*constants.values()])


def _compile(body: Trace, numbers: dict[str, int], machine: Machine) -> Callable[..., Any] | None:
    """A function of the tensors alone, or None if some line needs Python at these sizes."""
    if (gathered := gather(body, numbers, machine)) is None:
        return None
    launches, size, _, made, constants = gathered
    launch = compile_sequence(launches, machine.threads)
    allocators = [
        functools.partial(MEMORY.pool_for(x) or MEMORY.empty_strided, x.shape, x.strides, x.dtype)
        for x in made
    ]
    working_memory = MEMORY.working_memory

    def sequence(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = [allocate() for allocate in allocators]
        launch(working_memory(size // 4, 0), *tensors, *outputs, *constants)
        return outputs

    return sequence


class _Constant(int):
    """The address of a tensor, which it keeps alive."""

    tensor: torch.Tensor


class _Gathering:
    """Collects the launches of one line after another, with values for the symbolic numbers."""

    def __init__(self, numbers: dict[str, int], threads: int) -> None:
        self.addresses: dict[TensorProxy, _Address] = {}
        self.launches: list[tuple[Any, ...]] = []
        self._threads = threads
        self._namespace = {"math": math, "torch": torch, **numbers}
        self._values: dict[str, Any] = {}

    def known(self, leaf: Any) -> Any:
        if isinstance(leaf, NumberProxy | Formula):
            if (text := as_formula(leaf).text) not in self._values:
                self._values[text] = eval(text, self._namespace)
            return self._values[text]
        return self.addresses[leaf] if type(leaf) is TensorProxy else leaf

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
        else:
            return self._add_kernels(line, [*args, *kwargs.values()])
        return True

    def _add_kernels(self, line: BoundSymbol, given: list[Any]) -> bool:
        function: Any = line.symbol.function
        replan = getattr(function, "plan_in_sequence", None)
        plan = replan(*given) if replan else function.plan
        if not _is_native(plan):
            return False
        # A region's numbers have the trace's own names. A planner's floats have the plan's.
        pairs = [*zip(plan.parameters, given, strict=True)]
        floats = {x.text: value for x, value in pairs if replan and isinstance(x, Formula)}
        addresses = {x: value for x, value in pairs if isinstance(x, Buffer)}

        def argument(x: Any) -> Any:
            if isinstance(x, Buffer):
                if x not in addresses:
                    shape, strides = map_leaves(self.known, (x.shape, x.strides))
                    new = Buffer(shape, strides, x.dtype)
                    addresses[x] = _Address(new, 0, shape, strides, is_written=True)
                return addresses[x]
            if isinstance(x, Scratch):
                return Scratch(x.words * self._threads) if x.is_per_thread else x
            if isinstance(x, Deferred):
                constant = _Constant(x.make().data_ptr())
                constant.tensor = x.make()
                return constant
            return eval(x.text, {}, floats) if floats and isinstance(x, Formula) else self.known(x)

        for kernel, arguments, _ in plan.launches:
            launcher = kernel.if_true if isinstance(kernel, Either) else kernel
            self.launches.append((launcher, *map(argument, arguments)))
        results = [argument(x).base for x in plan.outputs]
        for x, result in zip(line.outputs, results, strict=True):
            self.place(x, result)
        return all(result.bytes <= _LARGEST_RESULT_BYTES for result in results)


def _verify(
    gathering: _Gathering, given: list[Any], made: list[Buffer], offsets: dict[Any, int], size: int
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
