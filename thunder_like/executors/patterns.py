"""Finds the places in a trace that compute what a function of tensors does."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace, builder
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.proxies import structure_key
from thunder_like.ops.recording import proxy_like, record
from thunder_like.transforms.rewrite import Producers


class Pattern:
    """The example gives the operators to look for.

    Their other arguments can depend on shapes, so the function is then recorded again on the
    tensors that were found, and has to agree exactly.
    """

    def __init__(self, function: Callable[..., Any], example: Sequence[torch.Tensor]) -> None:
        self._function = function
        self._outline = outline = self._recorded([proxy_like(x, "") for x in example])
        if type(outline.output) is not TensorProxy or not outline.lines:
            raise ValueError("a pattern must compute and return one tensor")
        if any(line.has(Tag.RANDOM | Tag.EFFECT | Tag.WRITES) for line in outline.lines):
            raise ValueError("a pattern must not draw random numbers or write to its arguments")
        if outline.storage(outline.output) in set(outline.inputs):
            raise ValueError("a pattern must not return a view of an argument")
        if not all(x in outline.consumers for x in outline.inputs):
            raise ValueError("a pattern must use each of its arguments")

    def operands(self, line: BoundSymbol, producers: Producers) -> list[TensorProxy] | None:
        """The function's arguments, if it ends in this line."""
        last = self._outline.lines[-1]
        if line.symbol is not last.symbol or len(line.outputs) != len(last.outputs):
            return None
        result = self.result_of(line)
        operands = _match(self._outline, result, producers, line, exactly=False)
        if operands is None:
            return None
        try:
            exact = self._recorded(operands)
        except (RuntimeError, IndexError):  # the function does not take such tensors
            return None
        found = _match(exact, result, producers, line, exactly=True)
        return operands if found == operands else None

    def result_of(self, line: BoundSymbol) -> TensorProxy:
        return line.outputs[self._outline.lines[-1].outputs.index(self._outline.output)]

    def spell_out(self, *operands: TensorProxy) -> TensorProxy:
        """Add the function's lines to the trace that is being built."""
        trace = self._recorded(operands)
        values: dict[Any, TensorProxy] = dict(zip(trace.inputs, operands, strict=True))
        for line in trace.lines:
            for x in line.outputs:
                x.name = ""
            added = replace(line.substitute(values))
            builder().add(added)
            added.tracked = line.tracked
        return trace.output

    def _recorded(self, operands: Sequence[TensorProxy]) -> Trace:
        with torch_internals.compiler_context(), torch.enable_grad():
            trace = record(self._function, *(x.aliased() for x in operands))
        return trace.derive("", live_lines(trace.lines, trace.output))


def _match(
    pattern: Trace, result: TensorProxy, producers: Producers, last: BoundSymbol, exactly: bool
) -> list[TensorProxy] | None:
    def settings(line: BoundSymbol) -> Any:
        return structure_key((line.args, line.kwargs), lambda x: TensorProxy)

    values: dict[Any, TensorProxy] = {}
    pending = [(pattern.output, result)]
    while pending:
        wanted, x = pending.pop()
        if wanted in values:
            if values[wanted] is not x:
                return None
            continue
        values[wanted] = x
        if (model := pattern.producers.get(wanted)) is None:
            continue
        line = last if x is result else producers.get(x)
        if line is None or line.symbol is not model.symbol or len(line.inputs) != len(model.inputs):
            return None
        if line.outputs.index(x) != model.outputs.index(wanted):
            return None
        if line.tracked != (last.tracked and model.tracked):
            return None
        # By their text, since comparing a symbolic number would leave a guard.
        if exactly and repr(settings(line)) != repr(settings(model)):
            return None
        pending += zip(model.inputs, line.inputs, strict=True)
    return [values[x] for x in pattern.inputs]
