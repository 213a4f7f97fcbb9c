"""Turns a long run of kernels into one call: see Note [Plans].

Between small kernels, Python and torch's allocator take as long as the work. A large kernel drives
their code out of the caches, so they are slow there too, while all other threads wait. In a
sequence, views are only offsets, and the tensors that stay inside share one block of memory.
"""

import contextlib
import functools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.memory import MEMORY, allocator_for
from thunder_like.executors.cpu.native.sequencing import sequence_launcher
from thunder_like.executors.cpu.routines import Program, Sized, is_native
from thunder_like.ir import BoundSymbol, FloatProxy, Names, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.proxies import tensors_in
from thunder_like.launch.status import Declined
from thunder_like.ops.lowering import region_key

KEPT_SIZES = 256
_SIZES_AHEAD = 7
_FEWEST_KERNELS = 6
_MOST_BYTES = 32 << 20  # nothing that a sequence reads or returns is freed before it ends
_MOST_WRITTEN_BYTES = 256 << 20  # Ctrl-C has to wait for a sequence's end
_MOST_SHARED_LINES = 500

_functions: weakref.WeakValueDictionary[Any, Callable[..., Any]] = weakref.WeakValueDictionary()


def join_sequences(trace: Trace, executor: str, machine: Machine) -> Trace:
    """For a trace whose lines have been claimed."""
    last_reader = {x: line for line in trace.lines for x in line.inputs}
    returned = set(tensors_in(trace.output))
    lines: list[BoundSymbol] = []
    for run in _runs(trace):
        if sum(map(_is_kernel, run)) < _FEWEST_KERNELS:
            lines += run
            continue
        members = set(run)
        made = [x for line in run for x in line.outputs]
        wanted = [x for x in made if x in returned or last_reader.get(x, run[0]) not in members]
        lines += _joined(run, wanted, trace.names, executor, machine)
    return trace if lines == trace.lines else trace.derive(trace.stage, lines)


def _runs(trace: Trace) -> Iterator[list[BoundSymbol]]:
    dying = _dying(trace)
    run: list[BoundSymbol] = []
    made: set[TensorProxy] = set()
    held = written = 0
    for line in trace.lines:
        joins = joins_a_sequence(line)
        outputs = line.outputs if joins and _is_kernel(line) else ()
        size = sum(x.bytes_hint for x in outputs)
        if not joins or held + size > _MOST_BYTES or written + size > _MOST_WRITTEN_BYTES:
            yield run
            run, made, held, written = [], set(), 0, 0
        if not joins:
            yield [line]
            continue
        run.append(line)
        made.update(outputs)
        held += size + sum(x.bytes_hint * (-1 if x in made else 1) for x in dying[line])
        written += size
    yield run


def _dying(trace: Trace) -> dict[BoundSymbol, list[TensorProxy]]:
    """The memory that would be freed after each line."""
    last_use = {trace.storage(x): line for line in trace.lines for x in line.inputs}
    lasting = {*map(trace.storage, tensors_in(trace.output))}
    lasting |= {*tensors_in(trace.inputs)}.difference(*trace.groups.values())
    lasting |= {line.output for line in trace.lines if line.has(Tag.CONSTANT)}
    found = defaultdict(list)
    for x, line in last_use.items():
        if x not in lasting:
            found[line].append(x)
    return found


def joins_a_sequence(line: BoundSymbol) -> bool:
    """A symbolic float, such as a learning rate, would ask for new tables on every call."""
    if any(isinstance(proxy, FloatProxy) for proxy in line.uses):
        return False
    return _is_kernel(line) or _is_address(line)


def _is_kernel(line: BoundSymbol) -> bool:
    is_pure = not line.has(Tag.EFFECT | Tag.WRITES)
    return is_pure and is_native(getattr(line.symbol.function, "plan", None))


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
    tags = Tag.EXACT_LAYOUT
    for line in run:
        tags |= line.symbol.tags & (Tag.RANDOM | Tag.MAY_RAISE)
    symbol = Symbol(names.numbered(f"{executor}_sequence"), _shared(body, machine), tags=tags)
    location = next((line.location for line in run if line.location), None)
    arguments = tuple(body.inputs)
    joined = BoundSymbol(
        symbol, arguments, {}, body.output, tuple(run), location, executor=executor
    )
    return [joined, *(line for line in run if line in later)]


def _shared(body: Trace, machine: Machine) -> Callable[..., Any]:
    """A short sequence may be that of one layer, and then the other layers have it too."""
    if len(body.lines) > _MOST_SHARED_LINES:
        return _function(body, machine)
    key = machine, region_key(body, lambda line: getattr(line.symbol.function, "plan", line.symbol))
    return _functions.get(key) or _functions.setdefault(key, _function(body, machine))


def _function(body: Trace, machine: Machine) -> Callable[..., Any]:
    """The inputs are tensors, and then numbers."""
    program, count = Program(body, machine), len(tensors_in(body.inputs))
    names = [number.name for number in body.inputs[count:]]

    def make(*numbers: int) -> Callable[..., Any] | None:
        sized = program.at(dict(zip(names, numbers, strict=True)))
        if sized is None or (numbers and sized.working_bytes > _MOST_BYTES):
            return None
        return _sized_function(sized, program.constants)

    at = functools.lru_cache(KEPT_SIZES)(_looking_ahead(make))
    line_by_line = functools.cache(lambda: replace(body, names=Names()).function)

    def sequence(*arguments: Any) -> Any:
        if function := at(*arguments[count:]):
            try:
                return function(*arguments[:count])
            except Declined:  # it has changed no input, and a line knows what to do instead
                pass
        return line_by_line()(*arguments)

    if not names:
        at()
    return sequence


def _looking_ahead(make: Callable[..., Any]) -> Callable[..., Any]:
    """While sizes grow by one, as in decoding, the next few are made at once.

    Most of the time of making one goes on bringing Python's code back into the caches.
    """
    ready: dict[tuple[int, ...], Any] = {}
    latest: tuple[int, ...] = ()

    def take(*numbers: int) -> Any:
        nonlocal latest
        steps, latest = [*map(operator.sub, numbers, latest)], numbers
        if (found := ready.pop(numbers, None)) is not None:
            return found
        ready.clear()
        found, later = make(*numbers), numbers
        for _ in range(_SIZES_AHEAD if found and {1} <= {*steps} <= {0, 1} else 0):
            later = tuple(map(operator.add, later, steps))
            with contextlib.suppress(Exception):  # the guards may never let such sizes through
                ready[later] = make(*later)
        return found

    return take


def _sized_function(sized: Sized, constants: list[torch.Tensor]) -> Callable[..., Any]:
    launch, words = sequence_launcher(sized.tables), sized.working_bytes // 4
    distinct = {x: allocator_for(x) for x in set(sized.results)}
    allocators, working_memory = [distinct[x] for x in sized.results], MEMORY.working_memory

    def sequence(*tensors: torch.Tensor) -> list[torch.Tensor]:
        outputs = [allocate() for allocate in allocators]
        launch(working_memory(words, 0), *tensors, *outputs, *constants)
        return outputs

    sequence.sized = sized  # type: ignore[attr-defined]  # it keeps the routines alive
    return sequence
