"""Recognises a matrix that a program widens from integers: `(codes - zeros) * scales`.

It walks back from the matrix. Views on the way split and reorder its two axes, so each dimension of
the tensor in hand is described as a part of one of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.ir import BoundSymbol, TensorProxy
from thunder_like.ir.numbers import hint
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import HALVES, SUMMED_AS_FLOAT32
from thunder_like.transforms.rewrite import Producers

_BYTES = (torch.int8, torch.uint8)
_HOLDING_ANY_BYTE = (*SUMMED_AS_FLOAT32, torch.int16, torch.int32, torch.int64)
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze", "clone", "detach", "alias", "relayout"}


class _Part(NamedTuple):
    """An index along this dimension adds `step` to the index along the matrix's `axis`."""

    axis: int
    size: int
    step: int


class Spread(NamedTuple):
    """A tensor that has one value for each block of the matrix."""

    tensor: TensorProxy
    order: list[int]  # of its dimensions, in which it can be reshaped to the transposed blocks
    shape: tuple[int, int]

    def matrix(self) -> TensorProxy:
        x = self.tensor
        if self.order != sorted(self.order):
            x = aten.permute.default(x, self.order)
        result: TensorProxy = aten.t.default(structure.reshaped(x, self.shape[::-1]))
        return result


class Widened(NamedTuple):
    codes: Spread  # int8 or uint8. With 4 bits, a byte has two neighbours down a column
    bits: int = 8
    is_high_first: bool = False
    zeros: Spread | float = 0
    scales: Spread | float = 1


def widened_from(matrix: TensorProxy, producers: Producers) -> Widened | None:
    if matrix.variables or not matrix.numel:
        return None
    parts = [_Part(axis, hint(size), 1) for axis, size in enumerate(matrix.shape)]
    return _Walk(producers).back_from(matrix, parts, may_have=("mul", "sub"))


class _Walk:
    def __init__(self, producers: Producers) -> None:
        self._producers = producers

    def back_from(self, x: Any, parts: list[_Part], may_have: Sequence[str]) -> Widened | None:
        """`may_have` names the arithmetic that can still come, in the order of the walk."""
        if not isinstance(x, TensorProxy) or x.variables or x.shape != tuple(n.size for n in parts):
            return None
        line = self._producers.get(x)
        found = self._through(line, parts, may_have) if line else None
        if found or x.dtype not in _BYTES:
            return found
        codes = _spread(x, parts)
        return codes and Widened(codes)

    def _through(
        self, line: BoundSymbol, parts: list[_Part], may_have: Sequence[str]
    ) -> Widened | None:
        name = _name(line)
        if name in may_have:
            return (
                self._arithmetic(line, parts) if len(line.args) == 2 and not line.kwargs else None
            )
        if name == "stack":
            return self._halves(line, parts)
        if name == "_to_copy":
            return self._cast(line, parts, may_have)
        earlier = _before_view(line, parts)
        return self.back_from(line.args[0], earlier, may_have) if earlier else None

    def _cast(
        self, line: BoundSymbol, parts: list[_Part], may_have: Sequence[str]
    ) -> Widened | None:
        """No cast on the way may change a code, or round a product to an integer."""
        source, dtype = line.args[0], line.output.dtype
        if source.device != line.output.device:
            return None
        if source.dtype.is_floating_point and not dtype.is_floating_point:
            return None
        if source.dtype in HALVES and dtype != source.dtype:
            may_have = ()  # the program has asked for a rounding that the product would skip
        found = self.back_from(source, parts, may_have)
        holds_them = dtype in _HOLDING_ANY_BYTE or (
            found and dtype == torch.int8 and _is_small(found)
        )
        return found if holds_them else None

    def _arithmetic(self, line: BoundSymbol, parts: list[_Part]) -> Widened | None:
        is_product, dtype = _name(line) == "mul", line.output.dtype
        for x, other in (line.args, line.args[::-1]) if is_product else (line.args,):
            amount = other if type(other) in (int, float) else _spread(other, parts)
            found = self.back_from(x, parts, ("sub",) if is_product else ())
            if found is None or amount is None:
                continue
            found = found._replace(scales=amount) if is_product else found._replace(zeros=amount)
            if dtype in SUMMED_AS_FLOAT32 or (not is_product and _cannot_wrap(found, dtype)):
                return found
        return None

    def _halves(self, line: BoundSymbol, parts: list[_Part]) -> Widened | None:
        """`stack([codes & 15, codes >> 4], -1)`, or the other way round."""
        pair, dim = line.args[0], line.args[1] if len(line.args) > 1 else line.kwargs.get("dim", 0)
        if parts[dim] != _Part(0, 2, 1):
            return None
        (first, is_high), (second, is_other_high) = map(self._half, pair)
        if first is None or first is not second or is_high == is_other_high:
            return None
        rest = [part for place, part in enumerate(parts) if place != dim % len(parts)]
        codes = _spread(first, [n._replace(step=n.step // 2) if n.axis == 0 else n for n in rest])
        return codes and Widened(codes, 4, is_high)

    def _half(self, x: TensorProxy) -> tuple[TensorProxy | None, bool]:
        """The bytes of which `x` is one half, and whether it is the high one."""
        masked = self._operand(x, ("bitwise_and", "__and__"), 15)
        shifted = self._operand(masked or x, ("__rshift__", "bitwise_right_shift"), 4)
        return shifted or masked, shifted is not None

    def _operand(self, x: TensorProxy, names: Sequence[str], number: int) -> TensorProxy | None:
        line = self._producers.get(x)
        if line is None or _name(line) not in names or x.dtype != torch.uint8:
            return None
        source, other = line.args
        is_match = type(other) is int and other == number and source.dtype == torch.uint8
        return source if is_match else None


def _name(line: BoundSymbol) -> str:
    library, _, rest = line.symbol.name.partition(".")
    return rest.split(".")[0] if library in ("aten", "prims") else ""


def _is_small(found: Widened) -> bool:
    zeros = found.zeros
    return found.bits == 4 and not isinstance(zeros, Spread) and 0 <= zeros <= 16


def _cannot_wrap(found: Widened, dtype: torch.dtype) -> bool:
    """Whether the difference of the codes and their zeros fits an integer dtype."""
    zeros = found.zeros
    are_bytes = zeros.tensor.dtype in _BYTES if isinstance(zeros, Spread) else abs(zeros) <= 256
    return (dtype in _HOLDING_ANY_BYTE and are_bytes) or (dtype == torch.int8 and _is_small(found))


def _before_view(line: BoundSymbol, parts: list[_Part]) -> list[_Part] | None:
    name, order = _name(line), [*range(len(parts))]
    if name in _RESHAPES:
        x = line.args[0]
        is_plain = x.dtype == line.output.dtype and not x.variables
        return _reshaped(parts, x.shape) if is_plain else None
    if name == "t":
        order.reverse()
    elif name == "transpose":
        first, second = line.args[1:]
        order[first], order[second] = order[second], order[first]
    elif name == "permute":
        order = [dim % len(parts) for dim in line.args[1]]
    else:
        return None
    return [parts[order.index(dim)] for dim in range(len(parts))]


def _reshaped(parts: list[_Part], shape: Sequence[int]) -> list[_Part] | None:
    """None if a dimension would be no single part of one axis."""
    runs: list[_Part] = []
    for part in (part for part in parts if part.size > 1):
        if runs and runs[-1].axis == part.axis and runs[-1].step == part.size * part.step:
            part = part._replace(size=runs.pop().size * part.size)
        runs.append(part)
    result = []
    for size in reversed(shape):
        run = runs.pop() if size > 1 else _Part(0, 1, 0)
        if run.size % size:
            return None
        result.append(run._replace(size=size))
        runs += [_Part(run.axis, run.size // size, run.step * size)] if run.size > size else []
    return result[::-1]


def _spread(x: Any, parts: list[_Part]) -> Spread | None:
    """`x` is broadcast to the parts. Along each axis it must vary with the coarsest ones only."""
    if not isinstance(x, TensorProxy) or x.variables:
        return None
    if x.dtype not in (*_BYTES, *_HOLDING_ANY_BYTE):
        return None
    own = parts[len(parts) - x.ndim :]
    varying = [part for part, size in zip(own, x.shape, strict=True) if size > 1]
    constant = [part for part in parts if part.size > 1 and part not in varying]
    if any(a.axis == b.axis and a.step < b.step for a in varying for b in constant):
        return None
    rows, columns = (math.prod(n.size for n in varying if n.axis == axis) for axis in (0, 1))
    order = sorted(range(x.ndim), key=lambda dim: (-own[dim].axis, -own[dim].step))
    return Spread(x, order, (rows, columns))
