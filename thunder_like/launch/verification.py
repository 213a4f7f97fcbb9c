"""Checks, in strict mode, that a plan which shares memory between tensors loses none of them.

The check plays the plan through. It measures each tensor by its own shape and strides, and takes
from the planner only where the tensor starts, so that it does not repeat the planner's mistakes.
"""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.proxies import tensors_in
from thunder_like.launch.plan import first_owner


class MalformedPlanError(AssertionError):
    """A plan would let one tensor destroy another, or read what is not there."""


class Span(NamedTuple):
    """The bytes of a block of memory in which a step expects a tensor, or some view of it."""

    tensor: Hashable
    memory: Hashable
    start: int
    end: int


class Step(NamedTuple):
    reads: Sequence[Span] = ()
    writes: Sequence[Span] = ()  # several steps may each fill a part of one tensor
    consumes: Sequence[Span] = ()  # read, each element before anything is written in its place


def span(tensor: Hashable, memory: Hashable, start: int, layout: Any) -> Span:
    """`layout` has a shape, strides and a dtype. Symbolic sizes count as the ones first seen."""
    sizes, strides = ([*map(hint, numbers)] for numbers in (layout.shape, layout.strides))
    last = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return Span(tensor, memory, start, start + all(sizes) * (last + 1) * layout.dtype.itemsize)


def verify_steps(steps: Sequence[Step], sizes: Mapping[Any, int]) -> None:
    """`sizes` has the bytes of each block of memory. The first step writes the inputs."""
    finished = {x.tensor: number for number, step in enumerate(steps) for x in step.writes}
    intact: dict[Hashable, dict[Hashable, Span]] = {memory: {} for memory in sizes}
    lost: dict[Hashable, Span] = {}

    def fail(x: Span, problem: str) -> NoReturn:
        raise MalformedPlanError(f"in step {number}, {x} {problem}")

    def check_intact(x: Span) -> None:
        if x.tensor in lost:
            fail(x, f"is still needed, but overlaps {lost[x.tensor]}")

    def read(x: Span) -> None:
        if x.start == x.end:
            return
        check_intact(x)
        if finished.get(x.tensor, number) >= number:
            fail(x, "is read before it is written")
        whole = intact[x.memory][x.tensor]
        if not whole.start <= x.start < x.end <= whole.end:
            fail(x, f"reaches beyond what was written, {whole}")

    for number, step in enumerate(steps):  # noqa: B007
        for x in step.consumes:
            read(x)
        for x in step.writes:
            if not 0 <= x.start <= x.end <= sizes[x.memory]:
                fail(x, f"reaches beyond its memory of {sizes[x.memory]} bytes")
            others = intact[x.memory]
            for other in [*others.values()]:
                overlaps = max(x.start, other.start) < min(x.end, other.end)
                if overlaps and other.tensor is not x.tensor:
                    lost[others.pop(other.tensor).tensor] = x
            others[x.tensor] = x
        for x in step.writes:
            check_intact(x)
        for x in step.reads:
            read(x)


def verify_reuse(trace: Trace) -> None:
    """For a trace in which regions' results may take their inputs' memory."""
    spans = {x: span(x, x, 0, x) for x in tensors_in(trace.inputs)}
    steps = [Step(writes=[*spans.values()])]

    def shown(tensors: Sequence[TensorProxy]) -> list[Span]:
        return [spans[trace.storage(x)] for x in tensors]

    for line in trace.lines:
        reused = _reused(line)
        kept = [x for place, x in enumerate(line.args) if place not in reused.values()]
        donors = shown([line.args[place] for place in reused.values()])
        memories = {place: donor.memory for place, donor in zip(reused, donors, strict=True)}
        made = [] if line.has(Tag.VIEW | Tag.WRITES) else line.outputs
        spans |= {x: span(x, memories.get(place, x), 0, x) for place, x in enumerate(made)}
        steps.append(Step(shown(tensors_in((kept, line.kwargs))), shown(made), donors))
    steps.append(Step(shown(tensors_in((trace.inputs, trace.output)))))
    verify_steps(steps, {x: place.end for x, place in spans.items()})


def _reused(line: BoundSymbol) -> dict[int, int]:
    """The argument whose memory a result takes, by their positions."""
    if (plan := getattr(line.symbol.function, "plan", None)) is None:
        return {}
    places = {id(x): place for place, x in enumerate(plan.inputs)}
    owners = {
        n: first_owner(x, plan.donors) for n, x in enumerate(plan.outputs) if x in plan.donors
    }
    return {n: places[id(owner)] for n, owner in owners.items() if id(owner) in places}
