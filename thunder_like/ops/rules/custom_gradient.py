"""Gives values the backward that a user wrote for them, in place of their own."""

from dataclasses import dataclass
from typing import Any

import torch

from thunder_like.ir import Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import current
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import map_leaves, substitute, tensors_in
from thunder_like.ir.trace import evaluator
from thunder_like.ops import structure


@dataclass(frozen=True, eq=False)
class CustomBackward:
    """Its trace takes cotangents, results, saved tensors and numbers, and returns gradients."""

    trace: Trace


class _WithBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: Any, *inputs: torch.Tensor) -> Any:
        values, saved, context.numbers, context.trace = call
        results = tuple(value.detach() for value in values)
        context.save_for_backward(*results, *saved)
        return results

    @staticmethod
    def backward(context: Any, *cotangents: torch.Tensor) -> Any:
        trace, count = context.trace, len(cotangents) + len(context.saved_tensors)
        strides = [x.strides for x in trace.inputs[:count]]
        layouts = evaluator(trace.inputs[count:], strides)(*context.numbers)
        tensors = map(with_strides, (*cotangents, *context.saved_tensors), layouts)
        return None, *trace(*tensors, *context.numbers)


def _run(values: Any, inputs: Any, saved: Any, numbers: Any, backward: CustomBackward) -> Any:
    return _WithBackward.apply((values, saved, numbers, backward.trace), *inputs)


def _infer(values: Any, *rest: Any) -> tuple[TensorProxy, ...]:
    return tuple(x.aliased() for x in values)


def _gradient(
    needs: Any, cotangents: Any, results: Any, values: Any, inputs: Any, saved: Any, *rest: Any
) -> Any:
    trace = rest[-1].trace
    given = [
        structure.filled_like(result, 0) if cotangent is None else cotangent
        for cotangent, result in zip(cotangents, results, strict=True)
    ]
    known = {
        parameter: structure.with_layout(x, map_leaves(current, parameter.strides))
        for parameter, x in zip(trace.inputs, (*given, *results, *saved), strict=False)
    }
    for line in trace.lines:
        args, kwargs = map_leaves(current, substitute((line.args, line.kwargs), known))
        known.update(zip(line.outputs, tensors_in(line.symbol(*args, **kwargs)), strict=True))
    return None, substitute(trace.output, known)


with_backward = Symbol("prims.with_backward", _run, _infer, None, _gradient, Tag.EXACT_LAYOUT)
