"""Makes a GPU's dropouts functions of one draw from torch's generator, so that they fuse.

See Note [Masks from a seed].
"""

from collections.abc import Callable
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, TensorProxy, Trace
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import FLOATS, wide_dtype
from thunder_like.ops.rules import random
from thunder_like.transforms.rewrite import Producers, rewrite


def with_hashed_dropout(trace: Trace, is_chosen: Callable[[BoundSymbol], bool]) -> Trace:
    """For a trace before the grad transform."""
    lines = [line for line in trace.lines if _is_ordinary(line) and is_chosen(line)]
    if not lines:
        return trace
    places = {line.output[0]: place for place, line in enumerate(lines)}
    seeds: dict[torch.device, TensorProxy] = {}

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if not line.outputs or line.outputs[0] not in places:
            return None
        (x, chance, _), (result, kept) = line.args, line.output
        if x.device not in seeds:
            seeds[x.device] = random.draw_seeds(len(lines), x.device)
        start = 2 * places[result]
        seed = aten.slice.Tensor(seeds[x.device], 0, start, start + 2)
        mask = random.mask(seed, kept.shape, kept.strides, 1 - chance)
        wide = aten.mul.Tensor(structure.converted(x, wide_dtype(x.dtype)), mask)
        return structure.converted(aten.mul.Tensor(wide, 1 / (1 - chance)), x.dtype), mask

    return rewrite(trace, "With dropout from seeds", rule)


def _is_ordinary(line: BoundSymbol) -> bool:
    if line.symbol is not aten.native_dropout.default or line.kwargs:
        return False
    x, chance, train = line.args
    is_random = train is not False and 0 < chance < 1
    return bool(is_random and x.dtype in FLOATS and 0 < x.numel < random.MOST_ELEMENTS)
