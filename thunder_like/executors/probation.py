"""Compares a region's first launch with eager, for kernels that real hardware has not yet proved.

Both run on copies of what they overwrite, so the call itself loses nothing if they disagree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.ir import Tag, Trace
from thunder_like.ir.verify import is_strict
from thunder_like.ops.structure import copy_span

_LEAST_NUDGE = 2**-14  # relative, where one rounding is less
_PERIODS = (2, 3, 5, 7, 11)  # of the elements that are nudged. One try may move little by chance
_MARGIN = 4
_MOST_TRIALS = 4


def can_be_compared(region: Trace) -> bool:
    return not any(line.has(Tag.RANDOM) or "empty" in line.symbol.name for line in region.lines)


class OnProbation:
    """A compiled region. It shows the attributes of the function that it was given."""

    def __init__(
        self,
        function: Callable[..., Any],
        region: Trace,
        eager: Callable[[], Callable[..., Any]],
        substitute: Callable[[], Callable[..., Any]],
        complain: Callable[[str], None],
    ) -> None:
        """`substitute` compiles the region with the executors further down."""
        self._original, self._eager = function, eager
        self._substitute, self._complain = substitute, complain
        self._trusted: Callable[..., Any] | None = None
        self._trials = 0
        written = {region.storage(n.inputs[0]) for n in region.lines if n.has(Tag.WRITES)}
        self._is_changed = [x in written or x in region.spent for x in region.inputs]
        self._is_on_gpu = any(x.device.type == "cuda" for x in region.output)

    def __call__(self, *inputs: Any) -> Any:
        if self._trusted is not None:
            return self._trusted(*inputs)
        if self._is_on_gpu and torch.cuda.is_current_stream_capturing():  # nothing can be read
            return self._original(*inputs)
        try:
            is_right = self._agrees(inputs)
        except (RuntimeError, IndexError):  # too little memory, or an error that the call raises
            is_right = None
        self._trials += 1
        if is_right is None and self._trials < _MOST_TRIALS:
            return self._original(*inputs)
        if is_right is False:
            if is_strict():
                raise AssertionError("a region's results differ from eager's")
            self._complain("its results differ from eager's")
        self._trusted = self._substitute() if is_right is False else self._original
        return self._trusted(*inputs)

    @torch.no_grad()
    def _agrees(self, inputs: Sequence[Any]) -> bool | None:
        """None if they agree only on zeros, as a first gradient or an empty batch may be."""

        def copies() -> list[Any]:
            pairs = zip(inputs, self._is_changed, strict=True)
            return [copy_span(x) if is_changed else x for x, is_changed in pairs]

        eager = self._eager()
        expected = eager(*copies())
        errors = [*map(_distance, self._original(*copies()), expected)]
        errors = [error - _nudge(x) * _size(x) for error, x in zip(errors, expected, strict=True)]
        # Where a sum cancels, its result is all rounding. Then the scale of an error is how far
        # eager's own result moves when the inputs are nudged.
        for period in _PERIODS:
            if not any(error > 0 for error in errors):
                break
            moves = map(_distance, eager(*(_nudged(x, period) for x in copies())), expected)
            errors = [0 if a <= _MARGIN * b else a for a, b in zip(errors, moves, strict=True)]
        if any(error > 0 for error in errors):
            return False
        return any(x.any() for x in expected) or None

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_original"), name)


def _nudge(x: torch.Tensor) -> float:
    return max(torch.finfo(x.dtype).eps, _LEAST_NUDGE) if x.is_floating_point() else 0.0


def _size(x: torch.Tensor) -> float:
    return _distance(x.nan_to_num(0, 0, 0), x.new_zeros(()))


def _distance(first: torch.Tensor, second: torch.Tensor) -> float:
    """For integers, the number of places where they differ."""
    if not first.is_floating_point():
        return float((first != second).sum())
    is_same = (first == second) | (first.isnan() & second.isnan())
    difference = (first - second).masked_fill_(is_same, 0).nan_to_num_(math.inf, math.inf, math.inf)
    return float(torch.linalg.vector_norm(difference, dtype=torch.float64))


def _nudged(x: Any, period: int) -> Any:
    """Only some elements move, since a norm would undo a common factor."""
    if not isinstance(x, torch.Tensor) or not x.is_floating_point():
        return x
    x = copy_span(x)
    x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,))[::period] *= 1 + _nudge(x)
    return x
