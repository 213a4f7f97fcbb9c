"""Finds attention that is spelt out as products and a softmax, and makes it one operation.

Models write it so by hand, and torch does too on a CPU when there is dropout or a learnt mask.
Matching walks back from the second product, only through tensors that nothing else reads.
"""

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from thunder_like.ir import BoundSymbol, Shape, Size, TensorProxy, Trace
from thunder_like.ir.numbers import bounds, same
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.strides import contiguous_strides, same_layout
from thunder_like.ir.symbols import substitute
from thunder_like.ops import aten, prims, structure, views
from thunder_like.ops.dtypes import SUMMED_AS_FLOAT32
from thunder_like.ops.rules import attention, random
from thunder_like.transforms.optimize.library_attention import aligned_for_attention
from thunder_like.transforms.rewrite import Producers, rewrite

# Takes the shapes of the queries and of the keys, as (batch, head, position, feature), a tensor
# with their dtype and device, and whether there may be a backward.
Wish = Callable[[Shape, Shape, TensorProxy, bool], bool]
# Takes the number of keys, whether scores are masked, what a selecting mask fills in, and whether
# there is dropout.
MaskingWish = Callable[[Size, bool, float | None, bool], bool]

# These can let several heads of the queries share one of the keys and values.
_SHARING = (
    attention.flash,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_SOFTMAXES = (aten._softmax.default, aten._safe_softmax.default)
_RESHAPES = views.RESHAPES - {aten.detach.default} | {aten._unsafe_view.default}
_COPIES = (aten.clone.default, aten.expand.default)
_MULTIPLICATIONS = (aten.mul.Tensor, aten.mul.Scalar)
_DIVISIONS = (aten.div.Tensor, aten.div.Scalar)
_MOST_MASKS = 4


def fuse_attention(trace: Trace, is_wanted: Wish, takes_masking: MaskingWish) -> Trace:
    """For a trace before the grad transform."""
    if not any(line.symbol in (*_SOFTMAXES, *_SHARING) for line in trace.lines):
        return trace
    readers = Counter(x for line in trace.lines for x in _values_read(line))
    shared = {x for x, count in readers.items() if count > 1}.union(tensors_in(trace.output))
    rules = {
        aten.bmm.default: _Walk.fused,
        aten.clone.default: _Walk.without_copies,
        **dict.fromkeys(_SHARING, _Walk.with_uncopied_operands),
    }

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol not in rules:
            return None
        has_gradients = trace.differentiable and line.tracked
        found = rules[line.symbol](
            _Walk(line, producers, shared, has_gradients, is_wanted, takes_masking)
        )
        if found is None:
            return None
        pairs = zip(line.outputs, tensors_in(found), strict=True)
        results = {old: structure.with_layout(new, old.strides) for old, new in pairs}
        shared.update([new for old, new in results.items() if old in shared])
        return substitute(line.output, results)

    return rewrite(trace, "Attention fused", rule)


def _values_read(line: BoundSymbol) -> list[TensorProxy]:
    if line.symbol is aten.empty_like.default:
        return []
    return line.inputs[:1] if line.symbol is structure.keep_history else line.inputs


class _Mask(NamedTuple):
    tensor: TensorProxy
    shape: Shape  # of the scores, where it is applied
    is_inverted: bool = False


class _Scores(NamedTuple):
    query: TensorProxy
    key: TensorProxy
    scale: float
    masks: tuple[_Mask, ...] = ()  # some that are added, or one that selects `fill`
    fill: float | None = None


@dataclass
class _Walk:
    line: BoundSymbol
    producers: Producers
    shared: set[TensorProxy]
    has_gradients: bool
    is_wanted: Wish
    takes_masking: MaskingWish

    def producer(self, x: Any) -> BoundSymbol | None:
        """The line that makes `x`, if what it reads may be used instead."""
        line = self.producers.get(x) if type(x) is TensorProxy and x not in self.shared else None
        if line is None or (self.has_gradients and not line.tracked):
            return None
        return line if line.recompute == self.line.recompute else None

    def origin(self, x: TensorProxy, converts: bool = False) -> TensorProxy:
        """The first tensor that holds the same matrices, in any grouping."""
        while (line := self.producer(x)) and line.inputs:
            source = line.inputs[0]
            is_idle = line.symbol in _RESHAPES or line.symbol in _COPIES
            is_idle |= line.symbol is structure.keep_history and not self.has_gradients
            if converts and line.symbol is aten._to_copy.default:  # a narrower dtype would show
                is_idle = {source.dtype, x.dtype} <= {torch.float32, self.line.outputs[0].dtype}
            if not (
                is_idle and _has_same_matrices(source, x) and source.dtype in SUMMED_AS_FLOAT32
            ):
                break
            x = source
        return x

    def fused(self) -> Any:
        weights, value = self.line.args
        weights, seed, chance = self._without_dropout(self.origin(weights, True))
        softmax = self.producer(self.origin(weights, True))
        if softmax is None or softmax.symbol not in _SOFTMAXES:
            return None
        operand, dim = softmax.args[:2]
        scores = (
            self._scores(operand) if views.wrap_dim(dim, operand.ndim) == operand.ndim - 1 else None
        )
        if scores is None or softmax.output.dtype not in SUMMED_AS_FLOAT32 or operand.ndim < 2:
            return None
        if scores.query.dtype != value.dtype or not same(scores.query.shape[2], value.shape[2]):
            return None
        *outer, queries, keys = operand.shape
        heads = (math.prod(outer[:-1]), outer[-1]) if len(outer) > 1 else (math.prod(outer), 1)
        shapes = [(*heads, length, value.shape[2]) for length in (queries, keys)]
        if not self.is_wanted(shapes[0], shapes[1], value, self.has_gradients):
            return None
        if not self.takes_masking(keys, bool(scores.masks), scores.fill, seed is not None):
            return None
        query, query_factor = self._unscaled(scores.query)
        key, key_factor = self._untransposed(scores.key)
        pair = key, self.origin(value)
        masks = [_with_four_dimensions(mask, heads) for mask in scores.masks]
        out, _ = attention.general(
            structure.reshaped(query, shapes[0]),
            *(
                self._unrepeated(*pair, shapes[1])
                or [structure.reshaped(x, shapes[1]) for x in pair]
            ),
            functools.reduce(aten.add.Tensor, masks) if masks else None,
            seed,
            scale=float(scores.scale * query_factor * key_factor),
            fill=scores.fill or 0.0,
            chance=chance,
            is_safe=softmax.symbol is aten._safe_softmax.default,
        )
        return structure.reshaped(out, self.line.output.shape)

    def _without_dropout(self, x: TensorProxy) -> tuple[TensorProxy, TensorProxy | None, float]:
        """Dropout is recorded as `x * (mask / chance)`: see Note [Masks from a seed]."""
        line = self.producer(x)
        if line is None or line.symbol is not aten.mul.Tensor:
            return x, None, 1.0
        division = self._mask_step(line.args[1], aten.div.Scalar)
        conversion = division and self._mask_step(division.args[0], aten._to_copy.default)
        mask = conversion and self._mask_step(conversion.args[0], random.mask)
        if division and mask:
            seed, shape, strides, chance = mask.args
            is_in_order = same_layout(shape, strides, contiguous_strides(shape))
            is_plain = type(chance) is float and same(chance, division.args[1]) and chance > 0
            if is_plain and is_in_order and same(shape, line.args[0].shape):
                return line.args[0], seed, chance
        return x, None, 1.0

    def _mask_step(self, x: Any, symbol: Any) -> BoundSymbol | None:
        line = self.producers.get(x) if type(x) is TensorProxy else None
        if line and line.symbol is structure.keep_history:
            return self._mask_step(line.args[0], symbol)
        return line if line and line.symbol is symbol else None

    def _scores(self, x: TensorProxy, masks_left: int = _MOST_MASKS) -> _Scores | None:
        x, factor = self._unscaled(x, converts=True)
        line = self.producer(x)
        if line is None or x.dtype not in SUMMED_AS_FLOAT32:
            return None
        if line.symbol is aten.bmm.default:
            return _Scores(line.args[0], line.args[1], factor)
        if line.symbol is aten.baddbmm.default:
            beta, alpha = (line.kwargs.get(name, 1) for name in ("beta", "alpha"))
            if not (_is_plain(alpha) and (same(beta, 0) or (same(beta, 1) and factor == 1))):
                return None
            masks = (_Mask(line.args[0], x.shape),) if beta else ()
            return _Scores(line.args[1], line.args[2], alpha * factor, masks)
        for unmasked, mask, fill in self._maskings(line) if masks_left and factor == 1 else ():
            if mask.tensor.device == x.device and same(unmasked.shape, x.shape):
                inner = self._scores(unmasked, masks_left - 1)
                if inner and (not inner.masks or (fill is None and inner.fill is None)):
                    return inner._replace(masks=(*inner.masks, mask), fill=fill)
        return None

    def _maskings(self, line: BoundSymbol) -> list[tuple[TensorProxy, _Mask, float | None]]:
        """The ways to read a line as scores, a mask and its fill."""
        shape, args = line.outputs[0].shape, line.args
        if line.symbol is aten.add.Tensor and not line.kwargs and len(line.inputs) == 2:
            is_real = all(x.dtype in SUMMED_AS_FLOAT32 for x in args)
            return [(x, _Mask(mask, shape), None) for x, mask in (args, args[::-1]) if is_real]
        if line.symbol is aten.masked_fill.Scalar and _is_plain(args[2]):
            return [(args[0], _Mask(args[1], shape), float(args[2]))]
        if line.symbol is not aten.where.self or args[0].dtype != torch.bool:
            return []
        return [
            (x, _Mask(args[0], shape, x is args[1]), fill)
            for x, other in (args[1:], args[:0:-1])
            if (fill := self._filled_with(other)) is not None
        ]

    def _filled_with(self, x: TensorProxy) -> float | None:
        line = self.producers.get(x)
        positions = {aten.scalar_tensor.default: 0, aten.full.default: 1, structure.filled: 2}
        value = line.args[positions[line.symbol]] if line and line.symbol in positions else None
        return float(value) if _is_plain(value) and x.dtype in SUMMED_AS_FLOAT32 else None  # type: ignore[arg-type]

    def _unscaled(self, x: TensorProxy, converts: bool = False) -> tuple[TensorProxy, float]:
        factor = 1.0
        while line := self.producer(source := self.origin(x, converts)):
            is_scaling = line.symbol in _MULTIPLICATIONS + _DIVISIONS and _is_plain(line.args[1])
            if not (is_scaling and 0 < abs(line.args[1]) < math.inf):
                break
            if line.args[0].dtype != source.dtype:
                break
            x = line.args[0]
            factor *= line.args[1] if line.symbol in _MULTIPLICATIONS else 1 / line.args[1]
        return source, factor

    def _untransposed(self, x: TensorProxy) -> tuple[TensorProxy, float]:
        x, factor = self._unscaled(x)
        line = self.producer(x)
        swapped = [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]
        if line is None or views.permutation_of(line) != swapped:
            return aten.transpose.int(x, -2, -1), factor
        x, earlier_factor = self._unscaled(line.args[0])
        return x, factor * earlier_factor

    def _unrepeated(self, key: TensorProxy, value: TensorProxy, shape: Shape) -> list[TensorProxy]:
        """The keys and values before each of their heads was repeated, or nothing."""
        lines = [self.producer(x) for x in (key, value)]
        sources = [n.args[0] for n in lines if n and n.symbol is aten.expand.default]
        if len(sources) < 2 or key.ndim != 5 or not same(key.shape, value.shape):
            return []
        fewer = (shape[0], key.shape[1], *shape[2:])
        is_repeated = all(same(x.shape, (*fewer[:2], 1, *fewer[2:])) for x in sources)
        if not (is_repeated and same(key.shape[0], shape[0])):
            return []
        queries = (*shape[:2], self.line.args[0].shape[-2], shape[3])
        is_library = self.line.symbol in _SHARING[1:]
        is_wanted = is_library or self.is_wanted(queries, fewer, key, self.has_gradients)
        return [structure.reshaped(x, fewer) for x in sources if is_wanted]

    def with_uncopied_operands(self) -> Any:
        """Torch's fused operator, too, need not be given repeated heads or contiguous copies."""
        query, key, value, *rest = self.line.args
        fewer = self._unrepeated(self.origin(key, True), self.origin(value, True), key.shape)
        fewer = [structure.converted(x, query.dtype) for x in fewer]
        operands = [query, *(fewer or (key, value))]
        if key.device.type == "cpu":
            operands = [*map(self._uncopied, operands)]
        elif fewer:
            operands[1:] = map(aligned_for_attention, fewer)
        is_same = all(map(operator.is_, operands, self.line.args))
        return None if is_same else self.line.symbol(*operands, *rest, **self.line.kwargs)

    def _uncopied(self, x: TensorProxy) -> TensorProxy:
        """What `x` is a copy of, if the kernel can read that as it lies.

        With gradients the copy stays: the backward reads it, and its source may change before then.
        """
        line = self.producer(x)
        if self.has_gradients or line is None or line.symbol is not aten.clone.default:
            return x
        *outer, last = line.args[0].strides
        # The result is laid out like the query, and its features must be innermost.
        are_rows_apart = all(bounds(stride - x.shape[-1])[0] >= 0 for stride in outer)
        return line.args[0] if same(last, 1) and are_rows_apart else x

    def without_copies(self) -> Any:
        """The result is already laid out as the copy that joins its heads wants it."""
        swap = self.producer(self.line.args[0])
        if swap is None or views.permutation_of(swap) != [0, 2, 1, 3]:
            return None
        copy = self.producer(self.origin(swap.args[0]))
        if copy is None or copy.symbol is not prims.relayout:
            return None
        source = copy.args[0]
        is_same = same(source.shape, swap.args[0].shape)
        return aten.transpose.int(source, 1, 2) if is_same else None


def _is_plain(value: Any) -> bool:
    return type(value) in (int, float)


def _has_same_matrices(x: TensorProxy, other: TensorProxy) -> bool:
    is_alike = x.ndim >= 2 and x.device == other.device and same(x.numel, other.numel)
    return is_alike and same(x.shape[-2:], other.shape[-2:])


def _with_four_dimensions(mask: _Mask, heads: tuple[Size, Size]) -> TensorProxy:
    """It stays small if its leading dimensions broadcast to `heads`."""
    x = aten.bitwise_not.default(mask.tensor) if mask.is_inverted else mask.tensor
    *outer, rows, _ = sizes = (1,) * (len(mask.shape) - x.ndim) + x.shape
    if all(same(size, 1) for size in outer):
        heads = (1, 1)
    elif same(mask.shape[:-2], heads):
        heads = (outer[0], outer[1])
    else:
        outer = list(mask.shape[:-2])
    shape = (*outer, rows, mask.shape[-1])
    x = x if same(shape, sizes) else aten.expand.default(x, list(shape))
    return structure.reshaped(x, (*heads, *shape[-2:]))
