"""What happens to a convolution's sums on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from thunder_like.executors.cpu import mathematics
from thunder_like.executors.cpu.convolution.records import declare_tensor
from thunder_like.executors.cpu.native import Kernel, Value


def _hardswish(x: Value) -> Value:
    return x * x.function.minimum(6.0, x.function.maximum(0.0, x + 3.0)) * (1 / 6)


# Activations that are too long to be in every kernel, by the names of their operators.
CURVES: dict[str, Callable[[Value], Value]] = {
    "hardswish": _hardswish,
    "silu": lambda x: x * mathematics.sigmoid(x),
    "gelu": lambda x: x * 0.5 * (mathematics.erf(x * math.sqrt(0.5)) + 1.0),
}


class Epilogue(NamedTuple):
    """`clamp(sums * scale + shift + residual, low, high)`, each part being optional.

    A kernel that is built for one of `CURVES` applies that instead of the clamp.
    """

    scale: torch.Tensor | None = None  # float32 and contiguous, by channel
    shift: torch.Tensor | None = None
    residual: torch.Tensor | None = None  # laid out like the result
    low: float = -math.inf
    high: float = math.inf


class Writer:
    """Declares a kernel's result and then the fields of an `Epilogue`, and emits the stores."""

    def __init__(self, k: Kernel, dtype: torch.dtype, curve: str) -> None:
        self._k, self._curve = k, CURVES.get(curve, self._clamp)
        self.result = declare_tensor(k, dtype)
        self._scale, self._shift = k.pointer("float"), k.pointer("float")
        self._residual = declare_tensor(k, dtype)
        self._low, self._high = (k.cast("fptrunc", k.real(), "float") for _ in range(2))
        self._has_residual = self._residual.pointer.differs(0)
        by_channel = self._scale.differs(0) | self._shift.differs(0)
        clamps = (self._low > -math.inf) | (self._high < math.inf)
        self.is_plain = ~(by_channel | clamps | self._has_residual | bool(curve))

    def prefetch(self, pixels: Sequence[Value], channel: Value, count: int) -> None:
        k = self._k
        starts = [channel + n for n in range(0, count, 64 // self.result.dtype.itemsize)]
        for pixel in pixels:
            for start in starts:
                k.prefetch(self.result.at(pixel, start), write=True)
        with k.when(self._has_residual):
            for pixel in pixels:
                for start in starts:
                    k.prefetch(self._residual.at(pixel, start))

    def write(self, pixels: Sequence[Value], channel: Value, sums: Sequence[Value]) -> None:
        """Store one vector of channels for each pixel's offset, in order."""
        k, lanes = self._k, sums[0].lanes
        scale = self._by_channel(self._scale, channel, lanes, 1.0)
        shift = self._by_channel(self._shift, channel, lanes, -0.0)
        values = [k.variable(k.fma(value, scale, shift)) for value in sums]
        with k.when(self._has_residual):
            for pixel, value in zip(pixels, values, strict=True):
                value.set(value.get() + self._residual.load(pixel, channel, lanes))
        for pixel, value in zip(pixels, values, strict=True):
            self.result.store(pixel, channel, self._curve(value.get()))

    def _clamp(self, x: Value) -> Value:
        return self._k.minimum(self._high, self._k.maximum(self._low, x))

    def _by_channel(self, values: Value, channel: Value, lanes: int, default: float) -> Value:
        k = self._k
        chosen = k.variable(k.constant(default, "float", lanes))
        with k.when(values.differs(0)):
            chosen.set(k.load(values + channel, lanes))
        return chosen.get()
