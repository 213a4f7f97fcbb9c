"""Draws operands: shapes, dtypes, strides, broadcasting and special values."""

import math
import os

import torch
from hypothesis import HealthCheck, Phase, assume, settings
from hypothesis import strategies as st

FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
DTYPES = (*FLOATS, *INTEGERS, torch.bool)
_SPECIAL = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 3, -3, 0.5, 2.5, 30])


def examples(count):
    """Settings for a property test. `OPERATOR_TEST_SCALE` multiplies its number of examples."""
    scale = float(os.environ.get("OPERATOR_TEST_SCALE", 1))
    return settings(
        max_examples=max(round(count * scale), 1),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )


class Draw:
    """Hypothesis picks the structure, and a seed for the values."""

    def __init__(self, data, special=True):
        self._draw = data.draw
        seed = self.integer(0, 1000)
        assume(seed)  # or a short run would spend itself on the simplest example
        self._generator = torch.Generator().manual_seed(seed)
        self.special = special and self.flag()

    def integer(self, low, high):
        return self._draw(st.integers(low, high))

    def flag(self):
        return self._draw(st.booleans())

    def choice(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, value):
        return self.choice(value, None)

    def permutation(self, count):
        return self._draw(st.permutations(range(count)))

    def shape(self, lowest_rank=0, highest_rank=4, empty=False):
        sizes = (3, 2, 1, 4, 5, 3, 2, 19) + (0,) * empty
        shape = [self.choice(*sizes) for _ in range(self.integer(lowest_rank, highest_rank))]
        while math.prod(shape) > 1000:
            shape[shape.index(max(shape))] = 2
        return shape

    def dim(self, x):
        return self.integer(-max(x.ndim, 1), max(x.ndim, 1) - 1)

    def dims(self, x):
        dims = self.permutation(x.ndim)[: self.integer(0, x.ndim)]
        return [dim - x.ndim for dim in dims] if self.flag() else dims

    def number(self):
        extremes = (math.inf, math.nan, -0.0, 70000.0, 300) if self.special else ()
        return self.choice(2, 0.5, -3, 1, 0, -1.25, 0.1, True, 3, -1, -0.5, *extremes)

    def tensor(self, shape=None, dtypes=DTYPES):
        shape = self.shape(empty=True) if shape is None else shape
        dtype = dtypes if isinstance(dtypes, torch.dtype) else self.choice(*dtypes)
        if dtype.is_floating_point:
            values = torch.randn(shape, dtype=torch.float64, generator=self._generator) * 2
            if self.special:
                picks = self._integers(shape, 0, 4 * len(_SPECIAL))
                values = torch.where(picks < len(_SPECIAL), _SPECIAL[picks % len(_SPECIAL)], values)
        elif dtype == torch.bool:
            values = self._integers(shape, 0, 2)
        else:
            limit = 2**62 if self.special else 6
            values = self._integers(shape, -limit, limit)
        return self.laid_out(values.to(dtype))

    def floats(self, shape=None):
        return self.tensor(shape, FLOATS)

    def like(self, x):
        return self.tensor(x.shape, x.dtype)

    def broadcastable(self, x, dtypes=None):
        """A tensor that broadcasts to `x`, most often with its shape and dtype."""
        shape = x.shape
        if self.integer(0, 2) == 2:
            shape = [self.choice(size, 1) for size in shape[self.integer(0, x.ndim) :]]
        return self.tensor(shape, dtypes or self.choice(x.dtype, x.dtype, DTYPES))

    def indices(self, shape, size, negative=False):
        values = self._integers(shape, -size if negative else 0, max(size, 1))
        return self.laid_out(values)

    def laid_out(self, x):
        """A tensor of the same shape with other strides."""
        layout = self.choice("contiguous", "permuted", "channels last", "gaps", "expanded")
        if not x.ndim or layout == "contiguous":
            return x
        if layout == "expanded":
            dim = self.dim(x)
            return x.narrow(dim, 0, min(x.shape[dim], 1)).expand(x.shape)
        last = [0, *range(2, x.ndim), 1] if x.ndim > 1 else [0]
        order = last if layout == "channels last" else self.permutation(x.ndim)
        dense = x.permute(order).contiguous()
        if layout == "gaps":
            dense = torch.stack([dense, dense], -1)[..., 1]
        return dense.permute([order.index(dim) for dim in range(x.ndim)])

    def _integers(self, shape, low, high):
        return torch.randint(low, high, tuple(shape), generator=self._generator)
