"""Turns a logged call back into tensors, and checks and times it."""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

import thunder_like
from benchmarks.operators.database import Call, TensorSpec, has_bound
from thunder_like import torch_internals
from thunder_like.ir.proxies import leaves
from thunder_like.ir.strides import last_offset

aten = torch.ops.aten

# They return a view, a fresh tensor or a Python number, though their schemas do not all say so.
_NOT_WORK = ("_unsafe_view", "_local_scalar_dense", "lift_fresh_copy")
# Of the distance from eager's result, relative to that result's size.
_TOLERANCES = {torch.float64: 1e-9, torch.bfloat16: 2e-2, torch.float16: 3e-3}
_USUAL_TOLERANCE = 1e-4


class MismatchError(Exception):
    """A compiled operator does not do what eager's does."""


def find(name: str) -> Any:
    """The operator, or None if this torch does not have it."""
    try:
        return functools.reduce(getattr, name.split("."), torch.ops)
    except AttributeError:
        return None


def specs(call: Call) -> list[TensorSpec]:
    return [x for x in leaves((call.args, call.kwargs)) if isinstance(x, TensorSpec)]


def is_view_or_constructor(call: Call) -> bool:
    name, operator = call.operator.split(".")[1], find(call.operator)
    if not specs(call) or name in _NOT_WORK or name.startswith("new_") or name.endswith("_like"):
        return True
    return bool(operator) and (operator.is_view or torch.Tag.inplace_view in operator.tags)


def _strides(spec: TensorSpec) -> tuple[int, ...]:
    return spec.strides or torch.empty(spec.shape, device="meta").stride()


def _memory(spec: TensorSpec, is_positive: bool) -> torch.Tensor:
    reach = last_offset(spec.shape, _strides(spec))
    length = 1 + reach if math.prod(spec.shape) else 0
    if has_bound(spec.dtype) or spec.dtype is torch.bool:
        return torch.randint(spec.bound or 2, (length,), dtype=spec.dtype)
    if is_positive:
        return torch.rand(length, dtype=spec.dtype).add_(0.5)
    return torch.randn(length, dtype=spec.dtype)


class Replay:
    """One call, with inputs that are valid for it. Raises if eager cannot make it."""

    def __init__(self, call: Call) -> None:
        self._call, self._operator = call, find(call.operator)
        if self._operator is None:
            raise LookupError(f"this torch has no operator {call.operator}")
        self.eager = torch_internals.fast_callable(self._operator)
        torch.manual_seed(0)
        for is_positive in (False, True):  # an argument may be a variance, or go to a logarithm
            self._memories = [_memory(spec, is_positive) for spec in specs(call)]
            self._want = self._outcome(self.eager)
            if not any(isinstance(x, torch.Tensor) and x.isnan().any() for x in self._want):
                break

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """New tensors each time, with the same values."""
        memories = iter(self._memories)

        def fill(value: Any) -> Any:
            if not isinstance(value, TensorSpec):
                return value
            return next(memories).clone().as_strided(value.shape, _strides(value))

        args, kwargs = self._call.mapped(fill)
        if self._operator is aten.max_pool2d_with_indices_backward.default:
            # Each index has to be in its own window.
            args[7].copy_(aten.max_pool2d_with_indices(*args[1:7])[1])
        return args, kwargs

    def compiled(self, backend: str) -> Callable[..., Any]:
        """Raises if the result is not eager's."""
        operator = self._operator

        def function(*args: Any, **kwargs: Any) -> Any:
            return operator(*args, **kwargs)

        if backend == "torch_compile":
            torch.compiler.reset()  # or it would count every call as a recompilation of one
            compiled = torch.compile(function, dynamic=False)
        else:
            compiled = thunder_like.jit(function, dynamic=False)
        for _ in range(2):  # the second call takes the cached path
            for index, pair in enumerate(zip(self._outcome(compiled), self._want, strict=True)):
                if problem := self._difference(*pair):
                    raise MismatchError(f"item {index} of the results and arguments {problem}")
        return compiled

    def _outcome(self, function: Callable[..., Any]) -> list[Any]:
        args, kwargs = self.arguments()
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        return [*leaves(function(*args, **kwargs)), *tensors]

    def _is_random(self) -> bool:
        if torch.Tag.nondeterministic_seeded not in self._operator.tags:
            return False
        # Attention has the tag, with dropout or without.
        again = zip(self._outcome(self.eager), self._want, strict=True)
        return not all(torch.equal(x, y) for x, y in again if isinstance(y, torch.Tensor))

    def _difference(self, got: Any, want: Any) -> str | None:
        if not isinstance(want, torch.Tensor) or not isinstance(got, torch.Tensor):
            # A result that the call did not ask for is None or anything.
            return None if want is None or got == want else f"is {got!r}, not {want!r}"
        if (got.dtype, got.shape) != (want.dtype, want.shape):
            return f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        if torch.equal(got, want) or self._is_random():
            return None
        if not (want.is_floating_point() or want.is_complex()):
            return f"differs in {int((got != want).sum())} elements"
        same = (got == want) | (got.isnan() & want.isnan())
        distance = (got - want).masked_fill_(same, 0).abs().double().norm()
        # Inputs are of size one, so a result that cancels to less keeps their rounding.
        size = want.abs().double().nan_to_num(0, 0).norm().clamp(min=1)
        error = float(distance / size)
        is_close = error <= _TOLERANCES.get(want.dtype, _USUAL_TOLERANCE)
        return None if is_close else f"has a relative error of {error:.1e}"


def microseconds(calls: Sequence[Callable[[], Any]], budget: float) -> list[float]:
    """The best time of each. They take turns, three or more, for about `budget` seconds each."""
    best = [math.inf] * len(calls)
    deadline = time.perf_counter() + budget * len(calls)
    for turn in itertools.count():
        if turn >= 3 and time.perf_counter() > deadline:
            break
        for index, call in enumerate(calls):
            start = time.perf_counter()
            call()
            best[index] = min(best[index], time.perf_counter() - start)
    return [seconds * 1e6 for seconds in best]
