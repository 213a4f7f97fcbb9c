"""What happens to a convolution's sums on their way to memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from thunder_like.executors.cpu.convolution.records import declare_tensor
from thunder_like.executors.cpu.native import Kernel, Value
from thunder_like.executors.cpu.toolkit.activations import CURVES
from thunder_like.executors.cpu.toolkit.tiles import Sums, narrowed_sums
from thunder_like.launch.plan import Buffer, Formula


class Epilogue(NamedTuple):
    """`clamp(sums * scale + shift + residual, low, high)`, each part being optional.

    A kernel that is built for one of `CURVES` applies that instead of the clamp.
    """

    scale: Buffer | None = None  # float32 and contiguous, by channel
    shift: Buffer | None = None
    residual: Buffer | None = None  # laid out like the result
    low: Formula | float = -math.inf
    high: Formula | float = math.inf


Fields = dict[str, Any]  # of an `Epilogue`, and perhaps its "curve"


class Writer:
    """Declares a kernel's result and then the fields of an `Epilogue`, and emits the stores."""

    def __init__(self, kernel: Kernel, dtype: torch.dtype, curve: str) -> None:
        self._kernel, self._curve = kernel, CURVES.get(curve, self._clamp)
        self.result = declare_tensor(kernel, dtype)
        self._scale, self._shift = kernel.pointer("float"), kernel.pointer("float")
        residual = declare_tensor(kernel, dtype)
        self._low, self._high = (kernel.cast("fptrunc", kernel.real(), "float") for _ in range(2))
        self._has_residual = residual.pointer.differs(0)
        # One vector that adds nothing stands in for all of an absent residual.
        nothing = replace(
            residual, pointer=kernel.local(residual.pointer.pointee, kernel.target.lanes(4))
        )
        nothing.store(0, 0, kernel.constant(-0.0, "float", kernel.target.lanes(4)))
        chosen = kernel.select(self._has_residual, residual.pointer, nothing.pointer)
        self._residual = replace(residual, pointer=chosen)
        self._residual_mask = kernel.cast("sext", self._has_residual, "i64")
        by_channel = self._scale.differs(0) | self._shift.differs(0)
        clamps = (self._low > -math.inf) | (self._high < math.inf)
        self._is_plain = ~(by_channel | clamps | self._has_residual | bool(curve))

    def prefetch(self, pixels: Sequence[Value], channel: Value, count: int) -> None:
        kernel = self._kernel
        starts = [channel + n for n in range(0, count, 64 // self.result.dtype.itemsize)]
        for pixel in pixels:
            for start in starts:
                kernel.prefetch(self.result.at(pixel, start), write=True)
        with kernel.when(self._has_residual):
            for pixel in pixels:
                for start in starts:
                    kernel.prefetch(self._residual.at(pixel, start))

    def write(self, pixels: Sequence[Value], channels: Sequence[Value], sums: Sums) -> None:
        """Store, for each pixel's offset in order, the vectors that start at `channels`."""
        kernel, lanes = self._kernel, sums[0][0].lanes

        def store(finish: Callable[[Value, Value, Value], Value]) -> None:
            for pixel, vectors in zip(pixels, sums, strict=True):
                for channel, vector in zip(channels, vectors, strict=True):
                    bits = narrowed_sums(finish(vector, pixel, channel), self.result.dtype)
                    kernel.store(self.result.at(pixel, channel), bits)

        with kernel.when(self._is_plain) as otherwise:
            store(lambda vector, *place: vector)
            otherwise()
            scales = {n: self._by_channel(self._scale, n, lanes, 1.0) for n in channels}
            shifts = {n: self._by_channel(self._shift, n, lanes, -0.0) for n in channels}

            def finish(vector: Value, pixel: Value, channel: Value) -> Value:
                affine = kernel.fma(vector, scales[channel], shifts[channel])
                residual = self._residual.load((pixel + channel) & self._residual_mask, 0, lanes)
                return self._curve(affine + residual)

            store(finish)

    def _clamp(self, x: Value) -> Value:
        return self._kernel.minimum(self._high, self._kernel.maximum(self._low, x))

    def _by_channel(self, values: Value, channel: Value, lanes: int, default: float) -> Value:
        kernel = self._kernel
        chosen = kernel.variable(kernel.constant(default, "float", lanes))
        with kernel.when(values.differs(0)):
            chosen.set(kernel.load(values + channel, lanes))
        return chosen.get()
