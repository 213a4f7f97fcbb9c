"""The loop IR: what a kernel does, in order, before it is translated for a processor.

Note [Ragged ends]
Masked loads are slow or missing for narrow types, so a vector loop does without. Its last step
moves back to end with the axis, and redoes some elements; reductions ignore those lanes. Where
doing an element twice would be wrong, or the axis may be too short, a scalar loop finishes instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

from thunder_like.fusion.expressions import Index, Node
from thunder_like.fusion.stages import Store
from thunder_like.ir import Size
from thunder_like.launch.plan import Buffer

SCRATCH_ELEMENTS = 8192


@dataclass
class Loop:
    """Runs its body for each point of its axes, or for the part of them that `part` picks.

    The parts are `block` points long if that is given, and otherwise as nearly equal as can be.
    """

    axes: list[Node]
    body: list[Statement] = field(default_factory=list)
    part: Node | None = None
    block: int = 0
    is_parallel: bool = False
    lanes: int = 1
    # See Note [Ragged ends].
    steps_back: bool = False
    ends_in_scalars: bool = False


class Reduction(NamedTuple):
    """Defines `results` by running `body`. If it is long, that carries its sums now and then."""

    results: list[Node]
    lanes: int  # how many the body's loop over the reduced axes has
    is_long: bool
    body: list[Statement]


class Accumulate(NamedTuple):
    result: Node


class Carry(NamedTuple):
    """Moves a sum so far into an accumulator of double precision."""

    result: Node


class Reload(NamedTuple):
    """Defines the value of an earlier store again."""

    store: Store


class Stream(NamedTuple):
    """A store of whole, aligned vectors that goes past the caches, and so need not read first."""

    store: Store


@dataclass
class Prefetch:
    """Asks for memory early. The index may lie outside the buffer."""

    buffer: Buffer
    index: Index


# A node, as a statement, computes its value.
Step: TypeAlias = Node | Store | Accumulate | Carry | Reload | Stream | Prefetch
Statement: TypeAlias = Step | Loop | Reduction


class Nest(NamedTuple):
    body: list[Statement]
    tasks: Size  # the points of its parallel loop
    elements: Size
    fewest_for_threads: int  # elements


def identity(combine: str, dtype: torch.dtype) -> Any:
    if combine == "add":
        return 0
    if dtype.is_floating_point:
        lowest, highest = -math.inf, math.inf
    elif dtype == torch.bool:
        lowest, highest = 0, 1
    else:
        lowest, highest = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    return lowest if combine == "maximum" else highest
