"""The small set of operations that fusers translate.

Prims say what the values are, not where they lie: inside a decomposition their strides mean
nothing, and only the decomposed operator's results have a layout. Elementwise prims compute in
the dtype of their tensor operands, which must agree; a number operand (plain or proxy) is converted
to that dtype. Decompositions widen half-precision operands first and round the result back.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.ir import Shape, Size, Symbol, Tag, TensorProxy
from thunder_like.ir.numbers import same
from thunder_like.ir.strides import broadcast_shapes


def _prim(
    function: Callable[..., Any], tags: Tag = Tag.NONE
) -> Callable[[Callable[..., Any]], Symbol]:
    """Define a prim from its shape rule. `function` is its reference implementation."""
    return lambda rule: Symbol(f"prims.{rule.__name__}", function, rule, tags=tags | Tag.PRIM)


class _Elementwise(Symbol):
    """Records a `broadcast` for each operand that needs one, so that fusers see equal shapes."""

    def __call__(self, *operands: Any) -> Any:
        shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, TensorProxy)))
        return super().__call__(
            *(
                broadcast(x, shape)
                if isinstance(x, TensorProxy) and not same(x.shape, shape)
                else x
                for x in operands
            )
        )


def _elementwise(name: str, function: Any = None, dtype: torch.dtype | None = None) -> Symbol:
    function = function or getattr(torch, name)
    conditions = int(name == "where")

    def infer(*operands: Any) -> TensorProxy:
        tensors = [x for x in operands[conditions:] if isinstance(x, TensorProxy)]
        if len({tensor.dtype for tensor in tensors}) != 1:
            raise TypeError(f"prims.{name} needs tensors of one dtype, not {operands}")
        return tensors[0].fresh(dtype=dtype)

    def run(*operands: Any) -> Any:
        like = next(x for x in operands[conditions:] if isinstance(x, torch.Tensor))
        return function(*(x if isinstance(x, torch.Tensor) else _like(x, like) for x in operands))

    return _Elementwise(f"prims.{name}", run, infer, tags=Tag.PRIM | Tag.POINTWISE)


def _like(number: Any, tensor: torch.Tensor) -> torch.Tensor:
    wide = torch.float64 if isinstance(number, float) else None
    return torch.tensor(number, dtype=wide, device=tensor.device).to(tensor.dtype)


abs = _elementwise("abs")
neg = _elementwise("neg")
sqrt = _elementwise("sqrt")
rsqrt = _elementwise("rsqrt")
exp = _elementwise("exp")
expm1 = _elementwise("expm1")
log = _elementwise("log")
log1p = _elementwise("log1p")
log2 = _elementwise("log2")
log10 = _elementwise("log10")
sin = _elementwise("sin")
cos = _elementwise("cos")
tanh = _elementwise("tanh")
sigmoid = _elementwise("sigmoid")
erf = _elementwise("erf")
floor = _elementwise("floor")
ceil = _elementwise("ceil")
trunc = _elementwise("trunc")
round = _elementwise("round")  # halves go to the even neighbour
bitwise_not = _elementwise("bitwise_not")

add = _elementwise("add")  # never on bool: that is `bitwise_or`, and `mul` is `bitwise_and`
sub = _elementwise("sub")
mul = _elementwise("mul")
div = _elementwise("div")  # floats only
pow = _elementwise("pow")  # floats only
# Integers only, rounding toward zero. The divisor is a number that is neither 0 nor -1.
quotient = _elementwise("quotient", lambda a, b: torch.div(a, b, rounding_mode="trunc"))
maximum = _elementwise("maximum")  # NaN wins, here and in `amax` and `amin`
minimum = _elementwise("minimum")
bitwise_and = _elementwise("bitwise_and")
bitwise_or = _elementwise("bitwise_or")
bitwise_xor = _elementwise("bitwise_xor")
# Signed integers only, copying the sign bit. The count is a plain number below the width.
shift_right = _elementwise("shift_right", torch.bitwise_right_shift)
eq = _elementwise("eq", dtype=torch.bool)
ne = _elementwise("ne", dtype=torch.bool)
lt = _elementwise("lt", dtype=torch.bool)
le = _elementwise("le", dtype=torch.bool)
gt = _elementwise("gt", dtype=torch.bool)
ge = _elementwise("ge", dtype=torch.bool)
where = _elementwise("where")  # at least one branch is a tensor


@_prim(lambda x, dtype: x.to(dtype, copy=True), Tag.POINTWISE)
def convert(x: TensorProxy, dtype: torch.dtype) -> TensorProxy:
    return x.fresh(dtype=dtype)


@_prim(lambda shape, value, dtype, device: torch.full(shape, value, dtype=dtype, device=device))
def full(shape: Shape, value: Any, dtype: torch.dtype, device: torch.device) -> TensorProxy:
    return TensorProxy(shape, dtype, device)


@_prim(lambda length, device: torch.arange(length, device=device))
def iota(length: Size, device: torch.device) -> TensorProxy:
    """0, 1, ..., length - 1 as int64."""
    return TensorProxy((length,), torch.int64, device)


@_prim(torch.broadcast_to)
def broadcast(x: TensorProxy, shape: Shape) -> TensorProxy:
    """Add leading dimensions and repeat those of size 1."""
    return x.fresh(shape)


@_prim(torch.reshape)
def reshape(x: TensorProxy, shape: Shape) -> TensorProxy:
    """`shape` holds no -1."""
    return x.fresh(shape)


@_prim(torch.permute)
def permute(x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return x.fresh([x.shape[dim] for dim in dims])


def _resized(x: TensorProxy, dim: int, size: Size) -> TensorProxy:
    return x.fresh((*x.shape[:dim], size, *x.shape[dim + 1 :]))


@_prim(lambda x, dim, start, n, step: torch.ops.aten.slice(x, dim, start, start + n * step, step))
def slice(x: TensorProxy, dim: int, start: Size, length: Size, step: int) -> TensorProxy:
    """`length` elements, all within bounds, with a positive step."""
    return _resized(x, dim, length)


@_prim(torch.flip)
def flip(x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return x.fresh()


@_prim(torch.cat)
def cat(tensors: Sequence[TensorProxy], dim: int) -> TensorProxy:
    length: Size = 0
    for tensor in tensors:
        length += tensor.shape[dim]
    return _resized(tensors[0], dim, length)


def _run_pad(x: torch.Tensor, dim: int, before: int, after: int, value: Any) -> torch.Tensor:
    return torch.constant_pad_nd(x, (0, 0) * (x.ndim - 1 - dim) + (before, after), value)


@_prim(_run_pad)
def pad(x: TensorProxy, dim: int, before: Size, after: Size, value: Any) -> TensorProxy:
    """Neither width is negative."""
    return _resized(x, dim, before + x.shape[dim] + after)


@_prim(lambda x, dim, index: torch.gather(x, dim, index), Tag.MAY_RAISE)
def gather(x: TensorProxy, dim: int, index: TensorProxy) -> TensorProxy:
    """`index` is int64 and has the shape of `x`, except along `dim`.

    An index outside `[0, size)` must raise, though any exception will do: the segment then runs
    again natively, which raises eager's.
    """
    return x.fresh(index.shape)


def _reduced(x: TensorProxy, dims: Sequence[int]) -> TensorProxy:
    return x.fresh([size for dim, size in enumerate(x.shape) if dim not in dims])


def _reduction(name: str, function: Callable[..., Any]) -> Symbol:
    """`dims` is sorted and not empty, and those dimensions are dropped. The dtype is kept."""
    return Symbol(f"prims.{name}", function, _reduced, tags=Tag.PRIM)


sum = _reduction("sum", lambda x, dims: torch.sum(x, dims, dtype=x.dtype))
amax = _reduction("amax", torch.amax)
amin = _reduction("amin", torch.amin)


@_prim(lambda x, dims: torch.var_mean(x, dims, correction=0))
def var_mean(x: TensorProxy, dims: Sequence[int]) -> tuple[TensorProxy, TensorProxy]:
    """The biased variance and the mean, accurate even where the mean dwarfs the spread."""
    return _reduced(x, dims), _reduced(x, dims)


# The prims below also appear at the top level of traces, where their layouts do count.


def _run_relayout(x: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    return x.new_empty_strided(x.shape, strides).copy_(x)


@_prim(_run_relayout, Tag.POINTWISE | Tag.EXACT_LAYOUT)
def relayout(x: TensorProxy, strides: Shape) -> TensorProxy:
    """A copy with the given strides, which do not overlap."""
    return x.fresh(strides=strides)


@_prim(torch.Tensor.copy_, Tag.WRITES | Tag.EXACT_LAYOUT)
def write(destination: TensorProxy, value: TensorProxy) -> TensorProxy:
    """Overwrite a tensor with one of the same shape and dtype, and advance its version counter."""
    return destination.aliased()
