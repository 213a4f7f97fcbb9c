"""Runs a call once with torch's kernels, to learn its traces and all the values in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from thunder_like.executors.base import Context, Executor
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.proxies import map_leaves, tensors_in
from thunder_like.jitting import compiler_of, jit
from thunder_like.ops import prims
from thunder_like.ops.structure import copy_span
from thunder_like.tools.minifying.checking import filled, scattered
from thunder_like.transforms.memory.edges import flatten


@dataclass
class Recording:
    trace: Trace  # of ATen operators, with fixed sizes
    values: dict[TensorProxy, torch.Tensor]


class _Observer(Executor):
    """Claims nothing, but makes each forward hand over its inputs the first time that it runs."""

    def __init__(self) -> None:
        super().__init__("observer")
        self.values: dict[TensorProxy, torch.Tensor] = {}
        self.unfinished: Trace | None = None

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        self.unfinished = trace
        return trace

    def after_claim(self, trace: Trace) -> Trace:
        if trace.name != "forward":
            return trace
        self.unfinished = None
        proxies = tensors_in(trace.inputs)

        def observe(*tensors: torch.Tensor) -> None:
            for proxy, tensor in zip(proxies, tensors, strict=True):
                if proxy not in self.values:
                    value = copy_span(tensor.detach())
                    is_weight = isinstance(tensor, torch.nn.Parameter)
                    self.values[proxy] = torch.nn.Parameter(value, False) if is_weight else value

        line = BoundSymbol(Symbol("observe", observe, tags=Tag.EFFECT), tuple(proxies), {}, None)
        return trace.derive(trace.stage, [line, *trace.lines])


def record_call(function: Callable[..., Any], args: Any, kwargs: Any) -> Iterator[Recording]:
    """One recording for each segment that has a trace."""
    observer = _Observer()
    # With a transform, a failure of the passes is raised instead of being run natively.
    jitted = jit(function, executors=[observer], transforms=[lambda trace: trace], dynamic=False)
    try:
        jitted(*args, **kwargs)
    except Exception:
        if observer.unfinished is None:
            raise
    for segment in dict.fromkeys(compiler_of(jitted).latest):
        if segment.program:
            yield _evaluated(flatten(segment.compilation.stages[0]), observer.values)
    if trace := observer.unfinished:  # it never ran, so its inputs were not seen
        yield _evaluated(trace, {x: _made_up(x) for x in tensors_in(trace.inputs)})


def _made_up(x: Any) -> torch.Tensor:
    values = scattered(x.shape, x.dtype, 0)
    return filled(values if x.dtype.is_floating_point else values.zero_(), x.strides, x.device)


def _with_fixed_numbers(trace: Trace) -> Trace:
    """Even without symbolic sizes a trace may take numbers, such as an optimizer's step count."""
    lines = [
        replace(line, args=map_leaves(hint, line.args), kwargs=map_leaves(hint, line.kwargs))
        for line in trace.lines
    ]
    return trace.derive(trace.stage, lines, inputs=tensors_in(trace.inputs))


def _evaluated(trace: Trace, given: dict[TensorProxy, torch.Tensor]) -> Recording:
    trace = _with_fixed_numbers(trace)
    lines = [
        replace(line, symbol=prims.relayout, args=(line.args[1], line.output.strides))
        if line.symbol is prims.write
        else replace(line, check_layout=not line.has(Tag.VIEW))
        for line in trace.lines
    ]
    made = tensors_in([*trace.producers])
    inputs = {x: given[x] for x in tensors_in(trace.inputs)}
    every_value = trace.derive("", lines, inputs=[*inputs], output=made, differentiable=False)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        return Recording(
            trace, inputs | dict(zip(made, every_value(*inputs.values()), strict=True))
        )
