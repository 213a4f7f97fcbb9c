"""Hands regions to `torch.compile`. It takes all it can, so that its regions are large."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from thunder_like.executors.base import Executor
from thunder_like.ir import BoundSymbol, FloatProxy, NumberProxy, Symbol, Tag, Trace, building
from thunder_like.ops import aten, prims
from thunder_like.ops.lowering import lower_to_prims, prims_of

# Inductor calls the same library kernels for these as eager does.
_LIBRARY_CALLS = {
    aten.convolution.default,
    aten.convolution_backward.default,
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.baddbmm.default,
}
_SOFTMAX_BACKWARDS = {aten._softmax_backward_data.default, aten._log_softmax_backward_data.default}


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
        tensors, types = (*line.inputs, *line.outputs), self._device_types
        if types is not None and any(x.device.type not in types for x in tensors):
            return False
        if any(x.dtype.is_complex for x in tensors):
            return False
        if any(isinstance(proxy, FloatProxy) for proxy in line.uses):
            return False  # Dynamo would compile again for each value
        return line.symbol.is_aten or prims_of(line) is not None

    def compile(self, region: Trace) -> Callable[..., Any] | None:
        if all(line.has(Tag.VIEW) or line.symbol in _LIBRARY_CALLS for line in region.lines):
            return None
        with building(region.names) as built:
            for line in region.lines:
                _add_in_torch_terms(line, region, built.lines)
        function = region.derive("", built.lines).function
        dynamic = any(isinstance(proxy, NumberProxy) for proxy in region.inputs)
        options: dict[str, Any] = {"emulate_precision_casts": True}
        return torch.compile(function, fullgraph=True, dynamic=dynamic, options=options)


def _add_in_torch_terms(line: BoundSymbol, region: Trace, lines: list[BoundSymbol]) -> None:
    """Add lines whose functions Dynamo can trace, which our quicker bindings are not.

    Dynamo takes layouts from meta kernels, which are not always eager's, so a line whose layout is
    in doubt has it checked. Otherwise a view further on could be refused.
    """
    # Inductor's own decompositions of these ignore the dtype that is asked for.
    narrows = line.symbol in _SOFTMAX_BACKWARDS and line.output.dtype != line.args[0].dtype
    if line.symbol.is_aten and not narrows:
        symbol = Symbol(f"torch.ops.{line.symbol.operator}", line.symbol.operator)
        lines.append(replace(line, symbol=symbol, check_layout=not line.has(Tag.VIEW)))
        return
    lowered = lower_to_prims(region.derive("", [line], output=tuple(line.outputs)))
    lines += lowered.lines
    for value, x in zip(lowered.output, line.outputs, strict=True):
        lines.append(BoundSymbol(prims.relayout, (value, x.strides), {}, x))
