"""Lets decompositions be written as formulas, with eager's type promotion and rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.ir import NumberProxy, Shape, Symbol, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ir.proxies import leaves, map_leaves, tensors_in
from thunder_like.ops import prims
from thunder_like.ops.dtypes import HALVES, is_ordinary, promoted_dtype, wide_dtype
from thunder_like.ops.registry import Rule, decomposition


def call(prim: Symbol, *args: Any) -> Any:
    return map_leaves(Term, prim(*map_leaves(_unwrapped, args)))


def _unwrapped(leaf: Any) -> Any:
    return leaf.proxy if type(leaf) is Term else leaf


def _operator(prim: Symbol, on_bool: Symbol | None = None, reflected: bool = False) -> Any:
    def apply(term: Term, other: Any) -> Term:
        chosen = on_bool if on_bool and term.dtype == torch.bool else prim
        operands = term.proxy, _unwrapped(other)
        return Term(chosen(*(operands[::-1] if reflected else operands)))

    return apply


class Term:
    """A tensor in a formula. Python's operators record prims, and so does `term.exp()`."""

    def __init__(self, proxy: TensorProxy) -> None:
        self.proxy = proxy
        self.shape, self.dtype, self.device = proxy.shape, proxy.dtype, proxy.device
        self.ndim = proxy.ndim

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return functools.partial(call, getattr(prims, name), self)

    __add__ = __radd__ = _operator(prims.add, prims.bitwise_or)
    __mul__ = __rmul__ = _operator(prims.mul, prims.bitwise_and)
    __sub__, __rsub__ = _operator(prims.sub), _operator(prims.sub, reflected=True)
    __truediv__, __rtruediv__ = _operator(prims.div), _operator(prims.div, reflected=True)
    __and__, __or__, __xor__ = map(
        _operator, (prims.bitwise_and, prims.bitwise_or, prims.bitwise_xor)
    )
    __lt__, __le__, __gt__, __ge__ = map(_operator, (prims.lt, prims.le, prims.gt, prims.ge))
    __rshift__ = _operator(prims.shift_right)

    def __neg__(self) -> Any:
        return self.neg()

    def __invert__(self) -> Any:
        return self.bitwise_not()

    def to(self, dtype: torch.dtype) -> Term:
        return self if dtype == self.dtype else self.convert(dtype)

    def wide(self) -> Term:
        return self.to(wide_dtype(self.dtype))

    def shaped(self, shape: Sequence[Any]) -> Term:
        return self if same(self.shape, shape) else self.reshape(tuple(shape))

    def spread(self, shape: Sequence[Any]) -> Term:
        return self if same(self.shape, shape) else self.broadcast(tuple(shape))

    def along(self, dim: int, ndim: int) -> Term:
        """A vector, shaped so that it broadcasts along one of `ndim` dimensions."""
        return self.shaped((*self.shape, *[1] * (ndim - 1 - dim)))

    def reduce(self, prim: Symbol, dims: Sequence[int], keepdim: bool = True) -> Any:
        if not dims:
            return (self - self, self) if prim is prims.var_mean else self
        result = call(prim, self, sorted(dims))
        shape = reduced_shape(self.shape, dims, keepdim)
        return map_leaves(lambda term: term.shaped(shape), result)

    def total(self, dims: Sequence[int], keepdim: bool = True) -> Any:
        return self.reduce(prims.sum, dims, keepdim)


def reduced_shape(shape: Shape, dims: Sequence[int], keepdim: bool) -> Shape:
    return tuple(1 if d in dims else n for d, n in enumerate(shape) if keepdim or d not in dims)


def as_term(value: Any, like: Term) -> Any:
    """A number is converted as an operand of `like` would be: integers wrap around."""
    if type(value) is Term:
        return value
    dtype = like.dtype if like.dtype.is_floating_point else promoted_dtype([value])
    return call(prims.full, (), value, dtype, like.device).to(like.dtype)


def positions(like: Term, dim: int) -> Any:
    """Each element's index along a dimension."""
    return call(prims.iota, like.shape[dim], like.device).along(dim, like.ndim)


def rounded(value: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """A term or a number as a kernel for `dtype` sees it, ready for arithmetic."""
    if type(value) is Term:
        return value.to(dtype).wide()
    if dtype not in HALVES or value is None:
        return value
    if isinstance(value, NumberProxy):
        return call(prims.full, (), value, torch.float32, device).to(dtype).wide()
    return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()


def formula(*symbols: Symbol) -> Callable[[Rule], Rule]:
    """Decompose with a function of terms. Empty tensors and unusual dtypes are left to torch."""

    def register(rule: Rule) -> Rule:
        @decomposition(*symbols)
        def decompose(*args: Any, **kwargs: Any) -> Any:
            first = tensors_in(args)[:1]
            if not first or same(first[0].numel, 0):
                return NotImplemented
            if not all(map(is_ordinary, leaves((args, kwargs)))):
                return NotImplemented
            args, kwargs = map_leaves(
                lambda leaf: Term(leaf) if type(leaf) is TensorProxy else leaf, (args, kwargs)
            )
            return map_leaves(_unwrapped, rule(*args, **kwargs))

        return rule

    return register


def elementwise(
    *symbols: Symbol, operands: int = 1, floating: bool = False, exact_scalar: bool = False
) -> Callable[[Rule], Rule]:
    """A formula whose leading `operands` arrive promoted and widened, the first as a term.

    With `floating`, integers become floats. With `exact_scalar`, a last operand that is a single
    number is not rounded to half precision on its way.
    """

    def register(rule: Rule) -> Rule:
        @formula(*symbols)
        def promoted(*args: Any, **kwargs: Any) -> Any:
            given = args[:operands]
            dtype = promoted_dtype([x for x in given if x is not None])
            if floating and not dtype.is_floating_point:
                dtype = torch.get_default_dtype()
            dtypes = [dtype] * len(given)
            if exact_scalar and (type(given[-1]) is not Term or given[-1].ndim == 0):
                dtypes[-1] = wide_dtype(dtype)
            device = next(x.device for x in given if type(x) is Term)
            first, *others = (rounded(x, to, device) for x, to in zip(given, dtypes, strict=True))
            if type(first) is not Term:
                first = call(prims.full, (), first, wide_dtype(dtype), device)
            return rule(first, *others, *args[operands:], **kwargs)

        return rule

    return register
