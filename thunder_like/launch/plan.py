"""Compiled code as data: the buffers that it needs, and the launches that fill them.

Note [Plans]
Every kernel family, on every target, returns a `Plan`. One printer makes a Python function of it.
Joining many launches into one call, sharing memory, verifying and storing read the same plan.
A number in a plan may be symbolic: a proxy or a `Formula`, whose text uses the plan's inputs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from thunder_like.ir import FloatProxy, NumberProxy, Shape
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import contiguous_strides, last_offset


@dataclass(eq=False)
class Buffer:
    """A tensor in memory: an input, a result or a temporary. It may have gaps."""

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    is_temporary: bool = False  # of a region, so that the fuser may choose its layout
    is_scratch: bool = False  # inside one kernel, and private to the thread that uses it

    @staticmethod
    def contiguous(shape: Shape, dtype: torch.dtype, **kind: bool) -> Buffer:
        return Buffer(shape, contiguous_strides(shape), dtype, **kind)

    @property
    def elements_hint(self) -> int:
        return int(math.prod(map(hint, self.shape)))

    @property
    def bytes(self) -> int:
        """For static sizes."""
        return bytes_spanned(self.shape, self.strides, self.dtype)

    def broadcast_strides(self, rank: int) -> tuple[int, ...]:
        """For static sizes. Dimensions of size 1, and missing ones, have a stride of 0."""
        own = [0 if size == 1 else n for size, n in zip(self.shape, self.strides, strict=True)]
        return (0,) * (rank - len(own)) + tuple(own)


class WorkingBuffer(Buffer):
    """A temporary that kernels pass on to each other. It is only an address, never a tensor."""

    def __init__(self, words: int) -> None:
        super().__init__((words,), (1,), torch.float32)


class Scratch(NamedTuple):
    """Working memory that only one launch uses."""

    words: int  # of 4 bytes
    is_per_thread: bool = False


@dataclass(frozen=True)
class Formula:
    """A symbolic number, as the Python that computes it."""

    text: str


@dataclass(frozen=True)
class Deferred:
    """A constant tensor that is not made unless a launch needs it. `make` remembers its result."""

    make: Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Either:
    """Two kernels that compute the same, of which the sizes choose one."""

    condition: Formula
    if_true: Any
    if_false: Any


class Launch(NamedTuple):
    """A call of one of our kernels, or of a library's function."""

    kernel: Any
    arguments: Sequence[Any]  # buffers, numbers, the kinds above, None, and tuples of these
    out: Buffer | None = None  # what a library returns, or writes if it is given as `out=`

    @property
    def buffers(self) -> list[Buffer]:
        return [*dict.fromkeys(_buffers_in((self.arguments, self.out)))]


@dataclass(frozen=True, eq=False)
class Plan:
    """See Note [Plans]."""

    launches: Sequence[Launch]
    results: Buffer | Sequence[Buffer | None]
    # The function's parameters: buffers, symbolic numbers, and anything else for one it ignores.
    inputs: Sequence[Any] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    donors: Mapping[Buffer, Buffer] = field(default_factory=dict)  # whose memory a buffer takes
    # Makes the plan that runs on the same inputs instead, if a launch raises `Declined`.
    otherwise: Callable[[], Plan] | None = None

    @property
    def outputs(self) -> list[Buffer]:
        return [*_buffers_in(self.results)]

    @property
    def parameters(self) -> list[Any]:
        return [*self.inputs, *self.keywords.values()]

    def linked(self, link: Callable[[Any], Any]) -> Plan:
        """With what `link` makes of each kernel in its place."""
        return replace(self, launches=[n._replace(kernel=link(n.kernel)) for n in self.launches])


def first_owner(buffer: Buffer, donors: Mapping[Buffer, Buffer]) -> Buffer:
    while buffer in donors:
        buffer = donors[buffer]
    return buffer


def bytes_spanned(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> int:
    """How much memory a tensor needs, with any gaps between its elements."""
    return (1 + last_offset(shape, strides)) * dtype.itemsize if all(shape) else 0


def as_formula(number: NumberProxy | Formula) -> Formula:
    """A float stays one, although an int may be passed for it."""
    if isinstance(number, Formula):
        return number
    return Formula(f"float({number})" if isinstance(number, FloatProxy) else number.text)


def _buffers_in(value: Any) -> Iterator[Buffer]:
    if isinstance(value, Buffer):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if not isinstance(item, int):
                yield from _buffers_in(item)
