"""What `torch.optim` and gradient clipping need in order to be traced as they are written."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.handlers import DECLINED, handles, substitute
from thunder_like.capture.polyfills import torch_parts
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_tensor
from thunder_like.ir import BoundSymbol, NumberProxy, Tag, Trace
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ops.recording import unwrap

_MOST_COUNTER_LINES = 8

substitute(torch_internals.group_tensors, torch_parts.group_tensors)


class _NoRange(contextlib.ContextDecorator):
    """Fusion moves work across the edges of a profiler range, so a trace has none."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __enter__(self) -> _NoRange:
        return self

    def __exit__(self, *error: Any) -> None:
        pass


substitute(torch.autograd.profiler.record_function, _NoRange)


@handles(torch_internals.optimizer_scalar)
def _read_counter(tracer: Tracer, counter: Any) -> Any:
    """An optimizer keeps its step count in a tensor. The prologue reads it, as a symbolic float."""
    if not is_tensor(counter):
        return counter
    value = unwrap(tracer.tensors.wrapper(counter, tracer.steps))
    inputs = tracer.tensors.by_proxy
    wanted = {value}.difference(inputs)
    lines: list[BoundSymbol] = []
    for line in reversed(tracer.builder.lines):
        if not wanted or len(lines) > _MOST_COUNTER_LINES:
            break
        if not wanted.isdisjoint(line.outputs):
            lines.insert(0, line)
            wanted = wanted.difference(line.outputs).union(line.inputs).difference(inputs)
    parameters = free_proxies(lines, value)
    tensors = [x for x in (value, *parameters) if not isinstance(x, NumberProxy)]
    if (
        wanted
        or not value.dtype.is_floating_point
        or any(line.has(Tag.RANDOM | Tag.MAY_RAISE) for line in lines)
        or any(x.ndim or x.device.type != "cpu" for x in tensors)
    ):
        return DECLINED
    trace = Trace("counter", parameters, lines, value, tracer.builder.names)
    arguments = [
        x.hint if isinstance(x, NumberProxy) else inputs[x].known.value for x in parameters
    ]
    for x in tensors[1:]:
        tracer.tensors.check_now(inputs[x])
    function = tracer.guards.constant(trace.function, "counter")
    expression = f"{function}({', '.join([x.name for x in parameters])}).item()"
    source = Source(expression, "a step count")
    return tracer.outside.number(trace(*arguments).item(), source, is_restless=True)
