"""Rewrites that leave matrix products less to do. They hold on any device."""

import functools
import operator
import statistics
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten, views
from thunder_like.transforms.rewrite import Producers, rewrite


def improve_products(trace: Trace, cotangents: Collection[TensorProxy]) -> Trace:
    """For a trace whose gradients are already known."""
    if _may_merge(trace):
        trace = rewrite(trace, "Products merged", _Rules(trace, cotangents).shrink)
    if any(map(_is_outer, trace.lines)):
        trace = rewrite(trace, "Products merged", _by_broadcasting)
    if _may_merge(trace):
        trace = rewrite(trace, "Products merged", _Rules(trace, cotangents).accumulate)
    return trace


def _may_merge(trace: Trace) -> bool:
    """Whether some product is sliced, or added to something."""
    products = {line.output for line in trace.lines if line.symbol is aten.mm.default}
    readers = (aten.slice.Tensor, aten.add.Tensor)
    return any(
        line.symbol in readers and not products.isdisjoint(line.inputs) for line in trace.lines
    )


def _is_outer(line: BoundSymbol) -> bool:
    """Whether it is a product whose sums have one term, as each example's gradient of a weight."""
    is_product = line.symbol in (aten.mm.default, aten.bmm.default, aten.addmm.default)
    if not is_product or line.kwargs or line.output.dtype not in (torch.float32, torch.float64):
        return False
    return same(line.args[-2].shape[-1], 1)


def _by_broadcasting(line: BoundSymbol, producers: Producers) -> Any:
    """Then it fuses with its readers, and may never be stored."""
    if not _is_outer(line):
        return None
    *addends, left, right = line.args
    return functools.reduce(aten.add.Tensor, addends, aten.mul.Tensor(left, right))


class _Rules:
    def __init__(self, trace: Trace, cotangents: Collection[TensorProxy]) -> None:
        # A bit for each cotangent that a tensor comes from. Without them its line is dropped,
        # but as part of another it would be given zeros, and turn an infinity into NaN.
        self._origins = defaultdict(int, {x: 1 << place for place, x in enumerate(cotangents)})
        for line in trace.lines:
            origins = functools.reduce(operator.or_, (self._origins[x] for x in line.inputs), 0)
            self._origins.update(dict.fromkeys(line.outputs, origins))
        self._slices: dict[Any, TensorProxy] = {}
        returned = set(tensors_in(trace.output))
        self._only_reader = {
            x: lines[0]
            for x, lines in trace.consumers.items()
            if len(lines) == 1 and lines[0].inputs.count(x) == 1 and x not in returned
        }

    def _private_product(self, x: Any, producers: Producers) -> BoundSymbol | None:
        """The `mm` that makes `x`, if nothing else needs that result."""
        line = producers.get(x) if x in self._only_reader else None
        return line if line and line.symbol is aten.mm.default else None

    def shrink(self, line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol is aten.slice.Tensor:
            return self._only_what_is_read(line, producers)
        if _is_sum(line):
            reader = self._only_reader.get(line.output)
            return None if reader and _is_sum(reader) else self._one_long_sum(line, producers)
        return None

    def _only_what_is_read(self, line: BoundSymbol, producers: Producers) -> Any:
        """The gradient of a concatenation is often wanted for one of its parts only."""
        x, *where = line.args
        product = self._private_product(x, producers)
        if product is None or not where or 4 * line.output.bytes_hint > 3 * x.bytes_hint:
            return None
        operands, dim = list(product.args), views.wrap_dim(where[0], 2)
        key = operands[dim], repr(where)
        if key not in self._slices:
            self._slices[key] = aten.slice.Tensor(operands[dim], *where)
        operands[dim] = self._slices[key]
        return aten.mm.default(*operands)

    def _one_long_sum(self, line: BoundSymbol, producers: Producers) -> Any:
        """A weight that a loop shares gets its gradient from one product over all the steps."""
        terms, pending = [], list(line.args)
        while pending:
            x = pending.pop()
            inner = producers.get(x) if x in self._only_reader else None
            if inner and _is_sum(inner):
                pending += inner.args
            else:
                terms.append((x, self._private_product(x, producers)))
        shallow = {x: product.args for x, product in terms if product and _is_shallow(product)}
        usual = statistics.mode([self._origins[x] for x in shallow] or [0])
        shallow = {x: operands for x, operands in shallow.items() if self._origins[x] == usual}
        if len(shallow) < 3:
            return None
        lefts, rights = zip(*shallow.values(), strict=True)
        total = aten.mm.default(_joined(lefts, 1, producers), _joined(rights, 0, producers))
        for x, _ in terms:
            total = total if x in shallow else aten.add.Tensor(total, x)
        return total

    def accumulate(self, line: BoundSymbol, producers: Producers) -> Any:
        """In lower precision this would skip a rounding that eager does."""
        if line.symbol is not aten.add.Tensor or line.kwargs or len(line.inputs) != 2:
            return None
        if any(x.dtype != torch.float32 or x.device != line.output.device for x in line.inputs):
            return None
        for x, other in (line.args[::-1], line.args):
            product = self._private_product(x, producers)
            is_by_rows = other.ndim and same(
                (other.shape[-1], other.strides[-1]), (x.shape[-1:] + (1,))
            )
            is_never_dropped_alone = self._origins[x] == self._origins[line.output]
            if product and is_by_rows and is_never_dropped_alone and x.can_replace(line.output):
                return aten.addmm.default(other, *product.args)
        return None


def _is_sum(line: BoundSymbol) -> bool:
    """Whether it adds two matrices of one shape and dtype."""
    return (
        line.symbol is aten.add.Tensor
        and not line.kwargs
        and line.output.ndim == len(line.inputs) == 2
        and all(
            x.dtype == line.output.dtype and same(x.shape, line.output.shape) for x in line.args
        )
    )


def _is_shallow(product: BoundSymbol) -> bool:
    """Whether copying the operands is less work than adding the result to another."""
    return sum(x.bytes_hint for x in product.args) < product.output.bytes_hint


def _joined(matrices: tuple[TensorProxy, ...], dim: int, producers: Producers) -> Any:
    """Concatenate without transposing in memory."""
    if hint(matrices[0].strides[0]) >= hint(matrices[0].strides[1]):
        return aten.cat.default(list(matrices), dim)
    flipped = [
        line.args[0]
        if (line := producers.get(x)) and line.symbol is aten.t.default
        else aten.t.default(x)
        for x in matrices
    ]
    return aten.t.default(aten.cat.default(flipped, 1 - dim))
