"""Takes operators apart where a fuser, or the choice of what to save, gains by seeing the parts."""

from collections.abc import Callable
from typing import Any

from thunder_like.ir import BoundSymbol, TensorProxy, Trace
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten, structure
from thunder_like.ops.dtypes import FLOATS, wide_dtype
from thunder_like.ops.registry import named_arguments
from thunder_like.ops.rules import windows
from thunder_like.transforms.rewrite import Producers, rewrite

_MAX_POOL_BACKWARD = aten.max_pool2d_with_indices_backward.default


def expose_to_fusion(trace: Trace, is_chosen: Callable[[BoundSymbol], bool]) -> Trace:
    """For a trace whose gradients are already known."""
    rules = _Rules(trace).by_symbol
    if not any(line.symbol in rules for line in trace.lines):
        return trace

    def rule(line: BoundSymbol, producers: Producers) -> Any:
        return rules[line.symbol](line) if line.symbol in rules and is_chosen(line) else None

    return rewrite(trace, "Exposed to fusion", rule)


class _Rules:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.returned = trace, set(tensors_in(trace.output))
        self.winners: dict[TensorProxy, TensorProxy] = {}  # what stands for a pooling's indices
        self.by_symbol = {
            aten.convolution.default: _convolution,
            aten.convolution_backward.default: _convolution_backward,
            aten._log_softmax.default: _log_softmax,
            aten.avg_pool2d.default: _average_pool,
            aten.avg_pool2d_backward.default: _average_pool,
            aten.max_pool2d_with_indices.default: self.max_pool,
            _MAX_POOL_BACKWARD: self.max_pool_backward,
        }

    def max_pool(self, line: BoundSymbol) -> Any:
        """If only the backward reads the indices, one byte can do for their eight."""
        values, indices = line.output
        found = windows.windows_of(line)
        readers = self.trace.consumers.get(indices, ())
        is_private = all(
            n.symbol is _MAX_POOL_BACKWARD and windows.windows_of(n) == found for n in readers
        )
        if found is None or indices in self.returned or not is_private:
            return None
        result, self.winners[indices] = windows.max_pool(
            line.args[0], found, values.shape, values.strides
        )
        return result, indices

    def max_pool_backward(self, line: BoundSymbol) -> Any:
        if (winners := self.winners.get(line.args[-1])) is None:
            return None
        layout = line.output.shape, line.output.strides
        return windows.max_pool_backward(line.args[0], winners, windows.windows_of(line), *layout)


def _average_pool(line: BoundSymbol) -> Any:
    if (found := windows.windows_of(line)) is None:
        return None
    named, is_forward = named_arguments(line), line.symbol is aten.avg_pool2d.default
    counting = named["divisor_override"] or bool(named["count_include_pad"])
    symbol = windows.average_pool if is_forward else windows.average_pool_backward
    return symbol(line.args[0], found, counting, line.output.shape, line.output.strides)


def _convolution(line: BoundSymbol) -> Any:
    """With cuDNN, eager adds the bias in a kernel of its own."""
    x, weight, bias, *settings = line.args
    if bias is None or x.dtype not in FLOATS:
        return None
    shaped = structure.reshaped(bias, (*bias.shape, *[1] * (x.ndim - 2)))
    return aten.add.Tensor(line.symbol(x, weight, None, *settings), shaped)


def _convolution_backward(line: BoundSymbol) -> Any:
    grad, *rest, (*others, wants_bias) = line.args
    if not wants_bias or grad.dtype not in FLOATS:
        return None
    results = line.symbol(grad, *rest, [*others, False])
    return *results[:2], aten.sum.dim_IntList(grad, [0, *range(2, grad.ndim)])


def _log_softmax(line: BoundSymbol) -> Any:
    """The backward can then be given two numbers for each row, and a loss never stores the rows."""
    x, dim, _ = line.args
    if x.dtype not in FLOATS or not x.ndim or not x.bytes_hint:
        return None
    x = structure.converted(x, wide_dtype(x.dtype))
    shifted = aten.sub.Tensor(x, aten.amax.default(x, [dim], True))
    total = aten.sum.dim_IntList(aten.exp.default(shifted), [dim], True)
    return structure.converted(aten.sub.Tensor(shifted, aten.log.default(total)), line.output.dtype)
