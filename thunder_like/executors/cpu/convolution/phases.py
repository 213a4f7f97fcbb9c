"""Runs a strided transposed convolution that has few result channels as one that has many.

Results that lie a multiple of the stride apart are a *phase*, and take the same taps. All phases
read the same pixels, so they can be the channels of one convolution with a stride of 1, whose
result is then interleaved. That fills the vectors which a picture's three channels would not.
"""

import itertools
import math
from typing import Any

from thunder_like.executors.cpu.convolution import symbols
from thunder_like.executors.cpu.convolution.geometry import Settings
from thunder_like.ir import Shape, TensorProxy
from thunder_like.ir.numbers import variables_in
from thunder_like.ir.proxies import leaves
from thunder_like.ops import aten, structure

_FEW_CHANNELS = 7


def suits_phases(x: TensorProxy, weight: TensorProxy, settings: Settings, sizes: Shape) -> bool:
    """Each phase must have equally many taps, and each result must lie where some tap reaches."""
    if variables_in(leaves((weight.shape, settings[:4]))):
        return False
    if settings.groups > 1 or weight.shape[1] > _FEW_CHANNELS or math.prod(settings.stride) == 1:
        return False
    for n, size, taps, step, pad, gap in zip(
        x.shape[2:], sizes, weight.shape[2:], *settings[:3], strict=True
    ):
        spare = (n - 1) * step + taps - pad - size
        is_reached = pad >= step - 1 or (isinstance(spare, int) and spare >= 0)
        if gap > 1 or taps % step or not is_reached:
            return False
    return True


def by_phases(
    x: TensorProxy, weight: TensorProxy, settings: Settings, sizes: Shape, **epilogue: TensorProxy
) -> Any:
    """The epilogue can only have a shift."""
    (summed, channels, *taps), steps, rank = weight.shape, settings.stride, len(sizes)
    taps, phases = [n // step for n, step in zip(taps, steps, strict=True)], math.prod(steps)
    lengths = [n + reach - 1 for n, reach in zip(x.shape[2:], taps, strict=True)]
    outer, inner = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    weight = structure.reshaped(weight, (summed, channels, *_interleaved(taps, steps)))
    weight = aten.permute.default(weight, [0, *inner, 1, *outer])
    weight = structure.reshaped(weight, (summed, phases * channels, *taps))
    for name, vector in epilogue.items():
        repeated = aten.clone.default(aten.expand.default(vector, [phases, channels]))
        epilogue[name] = structure.reshaped(repeated, (phases * channels,))
    plain = (1,) * rank, (0,) * rank, *settings[2:]
    y = symbols.transposed_convolution(x, weight, plain, tuple(lengths), **epilogue)
    y = structure.reshaped(y, (x.shape[0], *steps, channels, *lengths))
    pairs = _interleaved(range(rank + 2, 2 * rank + 2), range(1, rank + 1))
    y = aten.permute.default(y, [0, rank + 1, *pairs])
    y = structure.reshaped(y, (*y.shape[:2], *map(math.prod, zip(lengths, steps, strict=True))))
    for dim, (pad, size) in enumerate(zip(settings.padding, sizes, strict=True), 2):
        y = aten.slice.Tensor(y, dim, pad, pad + size)
    return y


def _interleaved(first: Any, second: Any) -> list[Any]:
    return [*itertools.chain(*zip(first, second, strict=True))]
