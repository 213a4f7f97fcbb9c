"""Translates prims into the operations of an nvFuser definition.

Note [Axes of size 1]
nvFuser tells broadcast axes from others by how they were made, not by their size. Here every axis
that is known to have size 1 is kept a broadcast axis, so that it can be expanded or squeezed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.executors.nvfuser import library
from thunder_like.executors.nvfuser.layouts import layout_of
from thunder_like.ir import (
    BoundSymbol,
    FloatProxy,
    NumberProxy,
    Proxy,
    Shape,
    Size,
    Symbol,
    TensorProxy,
)
from thunder_like.ir.numbers import bounds, same
from thunder_like.ops import prims
from thunder_like.ops.dtypes import wide_dtype

_HIGHEST_RANK = 8
_DTYPES = {
    torch.float64: "Double",
    torch.float32: "Float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Int",
    torch.int32: "Int32",
    torch.bool: "Bool",
}
_SAME_NAMES = """abs neg sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tanh sigmoid erf floor
    ceil trunc round bitwise_not add sub mul div pow maximum minimum bitwise_and bitwise_or
    bitwise_xor eq ne lt le gt ge where"""
_ELEMENTWISE: dict[Symbol, str] = {
    **{getattr(prims, name): name for name in _SAME_NAMES.split()},
    prims.quotient: "div",
    prims.shift_right: "bitwise_right_shift",
}
# On bool, some operations have other names, and those that are not listed have no meaning.
_ON_BOOL: dict[Symbol, str] = {
    **{symbol: _ELEMENTWISE[symbol] for symbol in (prims.eq, prims.ne, prims.where)},
    **dict.fromkeys((prims.bitwise_and, prims.minimum), "logical_and"),
    **dict.fromkeys((prims.bitwise_or, prims.maximum), "logical_or"),
    prims.bitwise_xor: "ne",
    prims.bitwise_not: "logical_not",
}
_REDUCTIONS = {prims.sum: "sum", prims.amax: "max", prims.amin: "min"}
_RULES: dict[Symbol, Callable[..., Any]] = {}


def is_translatable(prim: BoundSymbol) -> bool:
    symbol = prim.symbol
    if not all(map(_is_supported, (*prim.inputs, *prim.outputs))):
        return False
    if symbol in _ELEMENTWISE:
        return prim.inputs[-1].dtype != torch.bool or symbol in _ON_BOOL
    if symbol is prims.slice:
        return same(prim.args[4], 1)
    return symbol in _RULES


def _is_supported(x: TensorProxy) -> bool:
    return (
        x.device.type == "cuda"
        and x.dtype in _DTYPES
        and x.ndim <= _HIGHEST_RANK
        and all(bounds(size)[0] > 0 for size in x.shape)
    )


def _data_type(dtype: torch.dtype) -> Any:
    return getattr(library.load().DataType, _DTYPES[dtype])


class Translator:
    def __init__(self, definition: Any) -> None:
        self.definition, self.operations = definition, definition.ops
        self.inputs: list[Proxy] = []  # the tensors and number expressions to launch it with
        self.values: dict[Proxy, Any] = {}
        self.expanded: set[TensorProxy] = set()  # those that may repeat along an axis

    def add_input(self, x: TensorProxy) -> None:
        value = self.definition.define_tensor(**layout_of(x)._asdict(), dtype=_data_type(x.dtype))
        self.inputs.append(x)
        self.values[x] = value
        if any(same(stride, 0) for stride in x.strides):
            self.expanded.add(x)
        for dim, size in enumerate(x.shape):
            if isinstance(size, NumberProxy) and size not in self.values:
                self.values[size] = value.size(dim)

    def add_output(self, x: TensorProxy, stride_order: list[int]) -> None:
        """Left alone, nvFuser would choose the layout, and merge a result with an equal one."""
        value, operations = self.values[x], self.operations
        ordered = operations.stride_order(value, stride_order) if x.ndim else operations.set(value)
        self.definition.add_output(ordered)

    def translate(self, line: BoundSymbol) -> None:
        result = _RULES[line.symbol](self, line, *line.args, **line.kwargs)
        combine = all if line.symbol in _ELEMENTWISE else any
        if line.symbol is prims.broadcast or combine(x in self.expanded for x in line.inputs):
            self.expanded.update(line.outputs)
        results = result if isinstance(result, tuple) else (result,)
        for x, value in zip(line.outputs, results, strict=True):
            self.values[x] = self.converted(value, x.dtype)

    def converted(self, value: Any, dtype: torch.dtype) -> Any:
        """nvFuser widens half precision and integer sums, and prims do not."""
        wanted = _data_type(dtype)
        return value if value.dtype() == wanted else self.operations.cast(value, wanted)

    def variable(self, number: NumberProxy) -> Any:
        if number not in self.values:
            dtype = torch.float64 if isinstance(number, FloatProxy) else torch.int64
            self.values[number] = self.definition.define_scalar(None, _data_type(dtype))
            self.inputs.append(number)
        return self.values[number]

    def sizes(self, sizes: Sequence[Size]) -> list[Any]:
        """See Note [Axes of size 1]."""
        return [n if isinstance(n, int) else 1 if same(n, 1) else self.variable(n) for n in sizes]

    def scalar(self, number: Any, dtype: torch.dtype) -> Any:
        """A number converted to `dtype`. Kernels have no constants of half precision."""
        wide = wide_dtype(dtype)
        if isinstance(number, NumberProxy):
            value = self.variable(number)
            for step in dict.fromkeys((dtype, wide)):
                value = self.operations.cast(value, _data_type(step))
            return value
        exact = torch.float64 if isinstance(number, float) else None
        value = torch.tensor(number, dtype=exact, device="cpu").to(dtype).item()
        return self.definition.define_scalar(value, _data_type(wide))


def _rule(*symbols: Symbol) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        _RULES.update(dict.fromkeys(symbols, rule))
        return rule

    return register


@_rule(*_ELEMENTWISE)
def _elementwise(scope: Translator, line: BoundSymbol, *operands: Any) -> Any:
    dtype = line.inputs[-1].dtype
    values = [
        scope.converted(scope.values[x], wide_dtype(x.dtype))
        if type(x) is TensorProxy
        else scope.scalar(x, dtype)
        for x in operands
    ]
    names = _ON_BOOL if dtype == torch.bool else _ELEMENTWISE
    return getattr(scope.operations, names[line.symbol])(*values)


@_rule(prims.convert, prims.relayout)
def _same_values(scope: Translator, line: BoundSymbol, x: TensorProxy, setting: Any) -> Any:
    return scope.values[x]


@_rule(prims.full)
def _full(
    scope: Translator, line: BoundSymbol, shape: Shape, value: Any, dtype: torch.dtype, device: Any
) -> Any:
    number = scope.scalar(value, dtype)
    return scope.operations.full(scope.sizes(shape), number, _data_type(wide_dtype(dtype)))


@_rule(prims.iota)
def _iota(scope: Translator, line: BoundSymbol, length: Size, device: Any) -> Any:
    if same(length, 1):
        return _full(scope, line, (1,), 0, torch.int64, device)
    return scope.operations.iota(*scope.sizes((length, 0, 1)), _data_type(torch.int64))


@_rule(prims.broadcast)
def _broadcast(scope: Translator, line: BoundSymbol, x: TensorProxy, shape: Shape) -> Any:
    added = len(shape) - x.ndim
    value = _with_axes(scope, scope.values[x], [dim < added for dim in range(len(shape))])
    padded = (1,) * added + x.shape
    # -1 keeps an axis as it is.
    sizes = [size if same(old, 1) else -1 for old, size in zip(padded, shape, strict=True)]
    return value if same(padded, shape) else scope.operations.expand(value, scope.sizes(sizes))


def _with_axes(scope: Translator, value: Any, is_new: list[bool]) -> Any:
    return scope.operations.broadcast(value, is_new) if any(is_new) else value


@_rule(prims.reshape)
def _reshape(scope: Translator, line: BoundSymbol, x: TensorProxy, shape: Shape) -> Any:
    """Most reshapes only add or drop axes of size 1, which is easier on nvFuser's schedulers."""
    value = scope.values[x]
    if ones := [dim for dim, size in enumerate(x.shape) if same(size, 1)]:
        value = scope.operations.squeeze(value, ones)
    old, new = ([size for size in sizes if not same(size, 1)] for sizes in (x.shape, shape))
    if not same(old, new):
        value = scope.operations.reshape(value, scope.sizes(new))
    return _with_axes(scope, value, [same(size, 1) for size in shape])


@_rule(prims.permute)
def _permute(scope: Translator, line: BoundSymbol, x: TensorProxy, dims: Sequence[int]) -> Any:
    return scope.operations.permute(scope.values[x], [dim % x.ndim for dim in dims])


@_rule(prims.slice)
def _slice(
    scope: Translator, line: Any, x: TensorProxy, dim: int, start: Size, length: Size, step: int
) -> Any:
    if same(length, x.shape[dim]):
        return scope.values[x]
    starts: list[Size] = [0] * x.ndim
    ends = list(x.shape)
    starts[dim], ends[dim] = start, start + length
    limits = scope.sizes(starts), scope.sizes(ends), [1] * x.ndim
    return scope.operations.slice(scope.values[x], *limits, manual_normalization=True)


@_rule(prims.cat)
def _cat(scope: Translator, line: BoundSymbol, tensors: Sequence[TensorProxy], dim: int) -> Any:
    return scope.operations.cat([scope.values[x] for x in tensors], dim)


@_rule(prims.pad)
def _pad(
    scope: Translator, line: Any, x: TensorProxy, dim: int, before: Size, after: Size, value: Any
) -> Any:
    widths = [0, 0] * (x.ndim - 1 - dim) + scope.sizes((before, after))
    wide = scope.converted(scope.values[x], wide_dtype(x.dtype))
    return scope.operations.pad(wide, widths, scope.scalar(value, x.dtype))


@_rule(*_REDUCTIONS)
def _reduce(scope: Translator, line: BoundSymbol, x: TensorProxy, dims: Sequence[int]) -> Any:
    dtype = torch.int32 if x.dtype == torch.bool else wide_dtype(x.dtype)
    reduction = getattr(scope.operations, _REDUCTIONS[line.symbol])
    return reduction(scope.converted(scope.values[x], dtype), list(dims))


@_rule(prims.var_mean)
def _var_mean(scope: Translator, line: BoundSymbol, x: TensorProxy, dims: Sequence[int]) -> Any:
    wide = scope.converted(scope.values[x], wide_dtype(x.dtype))
    if x in scope.expanded:  # nvFuser would sum an expanded axis once, and divide by its size
        ones = _full(scope, line, x.shape, 1, x.dtype, x.device)
        wide = scope.operations.mul(wide, ones)
    return tuple(scope.operations.var_mean(wide, list(dims), correction=0))
