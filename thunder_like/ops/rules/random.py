"""Random numbers.

Note [Masks from a seed]
A dropout mask on a CPU is two lines. One draws a seed from torch's generator, and the other hashes
that seed with each element's position. The second is a pure function, so it fuses with its users,
and the backward can compute it again instead of saving it.
"""

import math
from typing import Any

import torch

from thunder_like.ir import Shape, Symbol, Tag, TensorProxy, builder
from thunder_like.ir.strides import dimension_order
from thunder_like.ops import prims, structure
from thunder_like.ops.dtypes import FLOATS, is_ordinary
from thunder_like.ops.inference import CPU, infer_pointwise
from thunder_like.ops.layouts import suggested_strides
from thunder_like.ops.recording import unwrap, wrap
from thunder_like.ops.registry import aten, expansion, gradient, shape_rule
from thunder_like.ops.rules.factories import new_like, new_tensor
from thunder_like.ops.terms import Term, as_term, call, formula

MOST_ELEMENTS = _LIMIT = 2**31  # of int32
UNIFORM_BITS = 24
_DRAWS = Tag.RANDOM | Tag.MAY_RAISE


def _mixed(bits: Any, shift: int, multiplier: int) -> Any:
    return (bits ^ ((bits >> shift) & (2 ** (32 - shift) - 1))) * multiplier


def uniform(counter: Any, first_key: Any, second_key: Any) -> Any:
    """Integers in `[0, 2**24)`, from int32 terms or tensors. Products wrap around."""
    bits = _mixed(counter + first_key, 17, 0xED5AD4BB - 2**32)
    bits = _mixed(bits ^ second_key, 11, 0xAC4C1B51 - 2**32)
    bits = _mixed(bits, 15, 0x31848BAB)
    return (bits >> (32 - UNIFORM_BITS)) & (2**UNIFORM_BITS - 1)


def _run_mask(seed: torch.Tensor, shape: Any, strides: Any, chance: float) -> torch.Tensor:
    counter = torch.arange(math.prod(shape), dtype=torch.int32, device=seed.device)
    mask = uniform(counter, *seed).float() < chance * 2**UNIFORM_BITS
    return mask.as_strided(shape, strides)


def _infer_mask(seed: TensorProxy, shape: Shape, strides: Shape, chance: Any) -> TensorProxy:
    return seed.fresh(shape, torch.bool, strides)


# True with the given chance. The strides are dense, and an element's offset is its counter.
mask = Symbol("prims.random_mask", _run_mask, _infer_mask, tags=Tag.CHEAP | Tag.EXACT_LAYOUT)


@formula(mask)
def _mask(seed: Term, shape: Shape, strides: Shape, chance: Any) -> Any:
    counter = as_term(0, seed)
    for dim in dimension_order(strides):
        steps = call(prims.iota, shape[dim], seed.device).to(torch.int32) * strides[dim]
        counter = counter + steps.along(dim, len(shape))
    keys = (seed.slice(0, position, 1, 1).shaped(()) for position in range(2))
    return uniform(counter, *keys).to(torch.float32) < chance * 2**UNIFORM_BITS


def draw_seeds(count: int, device: torch.device) -> Any:
    """Each is two numbers from the device's generator."""
    return aten.randint.low(-_LIMIT, _LIMIT, [2 * count], dtype=torch.int32, device=device)


@expansion(aten.bernoulli.p)
def _bernoulli(like: torch.Tensor, chance: float = 0.5, *, generator: Any = None) -> Any:
    """See Note [Masks from a seed]."""
    result = new_like(unwrap(like))
    ordinary = result.device == CPU and is_ordinary(result) and 0 < result.numel < _LIMIT
    if generator is not None or builder().draws_like_eager:
        return NotImplemented
    if not (ordinary and 0 <= chance <= 1):
        return NotImplemented
    seed = draw_seeds(1, CPU)
    return wrap(structure.converted(mask(seed, result.shape, result.strides, chance), result.dtype))


@shape_rule(aten.native_dropout.default, tags=_DRAWS)
def _infer_dropout(x: TensorProxy, chance: float, train: bool | None) -> Any:
    if x.dtype not in FLOATS or x.numel == 0:
        return NotImplemented
    return new_like(x), new_like(x, dtype=torch.bool)


@shape_rule(aten.native_dropout_backward.default, tags=Tag.POINTWISE)
def _infer_dropout_backward(grad: TensorProxy, *rest: Any) -> Any:
    result = infer_pointwise(aten.native_dropout_backward.default.operator, grad, *rest)
    return result.fresh(strides=suggested_strides(grad)) if grad.device.type == "cuda" else result


@formula(aten.native_dropout_backward.default)
def _dropout_backward(grad: Term, kept: Term, scale: Any) -> Any:
    if grad.dtype not in FLOATS or kept.dtype != torch.bool:
        return NotImplemented
    return grad.wide() * kept.to(grad.wide().dtype) * scale


@shape_rule(aten.rand.default, aten.randn.default, tags=_DRAWS)
def _infer_draw(shape: Shape, **options: Any) -> Any:
    return new_tensor(shape, **options)


@shape_rule(aten.randint.default, aten.randint.low, tags=_DRAWS)
def _infer_integers(*bounds_and_shape: Any, dtype: Any = None, **options: Any) -> Any:
    return new_tensor(bounds_and_shape[-1], dtype=dtype or torch.int64, **options)


@shape_rule(aten.randperm.default, tags=_DRAWS)
def _infer_permutation(length: Any, **options: Any) -> Any:
    return _infer_integers([length], **options)


@shape_rule(
    aten.rand_like.default, aten.randn_like.default, aten.bernoulli.p, aten.uniform.default,
    aten.normal_functional.default, aten.exponential.default, aten.cauchy.default,
    aten.geometric.default, aten.log_normal.default, tags=_DRAWS,
)  # fmt: skip
def _infer_draw_like(x: TensorProxy, *settings: Any, generator: Any = None, **options: Any) -> Any:
    return new_like(x, **options)


@gradient(aten.rrelu_with_noise_functional.default)
def _rrelu_gradient(
    needs: Any, cotangents: Any, results: Any, x: TensorProxy, noise: TensorProxy,
    lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None,
) -> Any:  # fmt: skip
    """The slopes that were drawn are the second result."""
    if cotangents[0] is None:
        return ()
    backward = aten.rrelu_with_noise_backward.default
    return (backward(cotangents[0], x, results[1], lower, upper, training, False),)
