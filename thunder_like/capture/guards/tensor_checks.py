"""What the prologue calls to check tensors, and to say how they have changed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.misses import Change, Describe, Miss
from thunder_like.capture.guards.outside import Known
from thunder_like.capture.locations import Site
from thunder_like.ir import NumberProxy, Size, TensorProxy
from thunder_like.ir.strides import last_offset
from thunder_like.ops.recording import TracedTensor

# The kind of change that a difference in each fact is, apart from the shape.
_CHANGES = {"stride()": Change.STRIDE, "requires_grad": Change.MODE, "is_inference()": Change.MODE}


@dataclass(eq=False)
class Input:
    known: Known
    proxy: TensorProxy
    wrapper: TracedTensor
    first_use: int  # steps of the tracer
    site: Site | None  # of its first use, unless no operator comes before that
    first_write: int | None = None


def metadata_check(entries: list[Input]) -> Any:
    def static(numbers: Sequence[Size]) -> list[Any]:
        return [None if isinstance(number, NumberProxy) else number for number in numbers]

    return torch_internals.TensorGuards(
        *(entry.known.value for entry in entries),
        dynamic_dims_sizes=[static(entry.proxy.shape) for entry in entries],
        dynamic_dims_strides=[static(entry.proxy.strides) for entry in entries],
    ).check


def _span(tensor: torch.Tensor) -> tuple[Any, int, int]:
    reach = last_offset(tensor.shape, tensor.stride())
    start = tensor.data_ptr()
    return tensor.get_device(), start, start + (reach + 1) * tensor.itemsize


def overlaps(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """The positions of each two tensors whose ranges of memory meet."""
    spans = sorted((*_span(x), index) for index, x in enumerate(tensors) if x.numel())
    pairs = []
    for position, (device, _, end, index) in enumerate(spans):
        for other in itertools.islice(spans, position + 1, None):
            if other[0] != device or other[1] >= end:
                break
            pairs.append((index, other[3]))
    return pairs


class OverlapCheck:
    """Whether an input that is written shares memory with another."""

    def __init__(self, written: list[int], entries: list[Input]) -> None:
        self._written = set(written)
        is_static = not any(entry.proxy.variables for entry in entries)
        spans = [_span(entry.known.value) for entry in entries]
        self._sizes = [end - start for _, start, end in spans] if is_static else None

    def __call__(self, *tensors: torch.Tensor) -> bool:
        if self._sizes is not None:
            spans = sorted(zip(map(torch.Tensor.data_ptr, tensors), self._sizes, strict=True))
            if all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans)):
                return False
        return any(not self._written.isdisjoint(pair) for pair in overlaps(tensors))


def _facts(tensor: Any) -> dict[str, Any]:
    if not torch_internals.is_ordinary(tensor):
        return {"kind": "unusual"}
    names = ("shape", "dtype", "device", "requires_grad")
    facts = {"kind": "ordinary", **{name: getattr(tensor, name) for name in names}}
    return facts | {"stride()": tensor.stride(), "is_inference()": tensor.is_inference()}


def describer(entries: Sequence[Any]) -> Describe:
    before = []
    for entry in entries:
        known, like = (entry.known, entry.proxy) if type(entry) is Input else entry
        facts = hints = _facts(known.value)
        if type(like) is TensorProxy and like.variables:
            facts = hints | {"shape": like.shape, "stride()": like.strides}
        site = entry.site if type(entry) is Input else None
        before.append((known.name, known.path, facts, hints, site))

    def describe(names: dict[str, Any]) -> Miss:
        seen: dict[int, str] = {}
        for name, path, facts, hints, site in before:
            present = _facts(names[name])
            changes = {}
            for fact, now in present.items():
                if not _fits(now, facts[fact], names):
                    old, now = (list(x) if isinstance(x, tuple) else x for x in (hints[fact], now))
                    changes[fact] = f"{path}.{fact} was {old}, and is now {now}"
            if "shape" in changes:
                changes.pop("stride()", None)
            if changes:
                others = [_CHANGES.get(fact, Change.TYPE) for fact in changes if fact != "shape"]
                change = others[0] if others else _resizing(hints["shape"], present["shape"])
                return Miss("; ".join(changes.values()), change, site=site)
            if seen.setdefault(id(names[name]), path) != path:
                return Miss(f"{path} is now the same tensor as {seen[id(names[name])]}")
        return Miss("a mode of torch's has changed", Change.MODE)

    return describe


def _resizing(before: Sequence[int], now: Sequence[int]) -> Change:
    if len(before) != len(now):
        return Change.TYPE
    is_small = any(a != b and min(a, b) < 2 for a, b in zip(before, now, strict=True))
    return Change.SMALL_SIZE if is_small else Change.SIZE


def _fits(value: Any, expected: Any, names: dict[str, Any]) -> bool:
    if isinstance(expected, tuple):
        return len(value) == len(expected) and all(
            map(_fits, value, expected, itertools.repeat(names))
        )
    return bool(
        value == (eval(expected.text, names) if isinstance(expected, NumberProxy) else expected)
    )
