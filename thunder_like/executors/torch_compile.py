"""Hands regions to `torch.compile`. It takes all it can, so that its regions are large."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from thunder_like.executors.base import Executor
from thunder_like.ir import BoundSymbol, FloatProxy, NumberProxy, Symbol, Tag, Trace, building
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import prims
from thunder_like.ops.lowering import lower_to_prims


class TorchCompileExecutor(Executor):
    def __init__(self, device_types: Collection[str] | None = None) -> None:
        super().__init__("torch_compile")
        self._device_types = device_types

    def can_fuse(self, line: BoundSymbol) -> bool:
        # Inductor draws from its own random stream, which a double backward could not replay.
        if not line.outputs or line.has(Tag.RANDOM | Tag.EFFECT | Tag.WRITES):
            return False
        # Its kernels answer a bad index by aborting the process, where eager raises.
        if line.has(Tag.MAY_RAISE) and not all(x.dtype.is_floating_point for x in line.inputs):
            return False
        types = self._device_types
        if types is not None and any(x.device.type not in types for x in line.outputs):
            return False
        if any(x.dtype.is_complex for x in (*line.inputs, *line.outputs)):
            return False
        if any(isinstance(proxy, FloatProxy) for proxy in line.uses):
            return False  # Dynamo would compile again for each value
        namespace = getattr(line.symbol.operator, "namespace", None)
        return namespace == "aten" or line.symbol.decompose is not None or line.symbol is prims.relayout

    def compile(self, region: Trace) -> Callable[..., Any]:
        with building(region.names) as built:
            for line in region.lines:
                built.lines += _in_torch_terms(line, region)
            # Inductor keeps the strides of results, and this makes each a new tensor too.
            output = tuple(prims.relayout(x, x.strides) for x in region.output)
        function = region.derive("", built.lines, output=output).function
        dynamic = any(isinstance(proxy, NumberProxy) for proxy in region.inputs)
        options: dict[str, Any] = {"emulate_precision_casts": True}
        return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def _in_torch_terms(line: BoundSymbol, region: Trace) -> list[BoundSymbol]:
    """Lines whose functions Dynamo can trace, which our quicker bindings are not."""
    operator = line.symbol.operator
    if operator is not None:
        return [replace(line, symbol=Symbol(f"torch.ops.{operator}", operator))]
    if line.symbol is prims.relayout:
        return [line]
    lowered = lower_to_prims(region.derive("", [line], output=line.output))
    pairs = zip(tensors_in(lowered.output), line.outputs, strict=True)
    return lowered.lines + [BoundSymbol(prims.relayout, (x, y.strides), {}, y) for x, y in pairs]
