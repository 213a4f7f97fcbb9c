"""Runs a scan whose step only launches our kernels as one native call: see Note [Plans].

The kernels read each element, and write each result, where it lies in its sequence. What is carried
alternates between two buffers.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.memory import MEMORY, allocator_for
from thunder_like.executors.cpu.native.sequencing import Move, loop_launcher
from thunder_like.executors.cpu.routines import Program, Sized
from thunder_like.executors.cpu.sequences import KEPT_SIZES, joins_a_sequence
from thunder_like.ir import BoundSymbol, FloatProxy, Symbol, Tag, Trace
from thunder_like.ir.proxies import tensors_in
from thunder_like.launch.plan import Buffer
from thunder_like.launch.status import Declined
from thunder_like.ops.rules import control_flow as flow


def implement(line: BoundSymbol, machine: Machine) -> Symbol | None:
    """For a line whose body has been claimed."""
    if line.symbol is not flow.scan:
        return None
    (step,), _, closed, numbers = line.args
    # A long step is a sequence already, and its launches are wanted one by one.
    lines = [
        part
        for whole in step.lines
        for part in (whole.children if any(n.executor for n in whole.children) else (whole,))
    ]
    if not all(map(joins_a_sequence, lines)) or any(type(x) is FloatProxy for x in numbers):
        return None
    if any(x.device.type != "cpu" for x in line.inputs):
        return None
    program, inputs = Program(step.derive(step.stage, lines), machine), tensors_in(step.inputs)
    names = [x.name for x in step.inputs[len(step.inputs) - len(numbers) :]]
    carries, count = line.kwargs["carries"], len(flow.signature(step, closed)[0])

    @functools.lru_cache(KEPT_SIZES)
    def specialized(numbers: tuple[int, ...]) -> Callable[..., Any] | None:
        sized = program.at(dict(zip(names, numbers, strict=True)))
        return sized and _loop(
            sized, [*map(sized.known, inputs)], program.constants, carries, count
        )

    def scan(
        bodies: Sequence[Trace], given: Any, closed: Any, numbers: Any, **settings: Any
    ) -> Any:
        if loop := specialized(numbers):
            with contextlib.suppress(Declined):
                return loop(given, closed, settings["reverse"])
        results = flow.run_scan(bodies, given, closed, numbers, **settings)
        return *results[:carries], *(x.contiguous() for x in results[carries:])

    return Symbol("cpu_scan", scan, tags=Tag.EXACT_LAYOUT)


def _loop(
    step: Sized, inputs: list[Buffer], constants: list[torch.Tensor], carries: int, count: int
) -> Callable[..., Any]:
    """The step's first `count` inputs are its own parameters."""
    state, emitted = step.results[:carries], step.results[carries:]
    first_result = 1 + len(inputs)  # after the working memory
    moves = {}
    for place in range(carries):
        moves[1 + place] = Move(first_result + place, 0)
        moves[first_result + place] = Move(1 + place, 0)
    sliced = [*enumerate(inputs[:count], 1)][carries:]
    for place, x in [*sliced, *enumerate(emitted, first_result + carries)]:
        moves[place] = Move(place, x.bytes)
    places = range(first_result + len(step.results) + len(constants))
    launch = loop_launcher(step.tables, [moves.get(place, Move(place, 0)) for place in places])

    def loop(given: Sequence[torch.Tensor], closed: Sequence[torch.Tensor], reverse: bool) -> Any:
        length = given[carries].shape[0]
        even = [allocator_for(x)().copy_(first) for x, first in zip(state, given, strict=False)]
        odd = [allocator_for(x)() for x in state]
        stacks = [allocator_for(Buffer.contiguous((length, *x.shape), x.dtype))() for x in emitted]
        memory = MEMORY.working_memory(step.working_bytes // 4, 0)
        tensors = *even, *given[carries:], *closed, *odd, *stacks, *constants
        launch(length, reverse, memory, *tensors)
        return *(odd if length % 2 else even), *stacks

    return loop
