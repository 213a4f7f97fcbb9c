"""The executor that writes regions of GPU tensors as Triton kernels."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.executors.base import Context, Executor
from thunder_like.executors.triton import elements, library
from thunder_like.executors.triton.devices import Device, gpu, in_background, start_triton
from thunder_like.executors.triton.interpreting import Interpreter
from thunder_like.executors.triton.plans import Plan, plan_region
from thunder_like.fusion.evaluation import is_elementwise, operation_name
from thunder_like.ir import BoundSymbol, Trace
from thunder_like.ir.printing import Listing
from thunder_like.ops import aten
from thunder_like.ops.lowering import remembering_checker
from thunder_like.transforms.optimize import library_attention
from thunder_like.transforms.optimize.alignment import align_products
from thunder_like.transforms.optimize.attention import fuse_attention
from thunder_like.transforms.optimize.dropout import with_hashed_dropout
from thunder_like.transforms.optimize.exposing import expose_to_fusion
from thunder_like.transforms.optimize.freeze import fold_constants
from thunder_like.transforms.optimize.gathering import gather_chores
from thunder_like.transforms.optimize.layout import prefer_channels_last
from thunder_like.transforms.optimize.normalization import recompute_norms

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


class TritonExecutor(Executor):
    supervised = False

    def __init__(self) -> None:
        super().__init__("triton")
        self._device_type = "cpu" if library.is_interpreting() else "cuda"
        self._consists_of_prims = remembering_checker(_is_translatable)

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        if self._device_type == "cuda":
            start_triton()
        if context.exact:
            return trace
        trace = fuse_attention(trace, library_attention.is_wanted, library_attention.takes_masking)
        return trace if context.draws_like_eager else with_hashed_dropout(trace, self._is_on_device)

    def after_grad(self, trace: Trace, context: Context) -> Trace:
        trace = expose_to_fusion(library_attention.use_library_attention(trace), self._is_on_device)
        trace = prefer_channels_last(trace, self._prefers_channels_last, with_weights=True)
        trace = align_products(recompute_norms(trace, self._device_type), self._is_on_device)
        return fold_constants(trace, context.frozen)

    def before_claim(self, trace: Trace) -> Trace:
        return gather_chores(trace, self.can_fuse)

    def can_fuse(self, line: BoundSymbol) -> bool:
        return self._is_on_device(line) and self._consists_of_prims(line)

    def compile(self, region: Trace) -> Callable[..., Any] | Future[Any]:
        device = self.device_for(
            next(x.device for n in region.lines for x in (*n.outputs, *n.inputs))
        )
        function, compilations = _function_of(plan_region(region, device.machine), device)
        return in_background(_once_compiled, function, compilations) if compilations else function

    def device_for(self, device: torch.device) -> Device:
        return Interpreter() if device.type == "cpu" else gpu(device.index)

    def _is_on_device(self, line: BoundSymbol) -> bool:
        return all(x.device.type == self._device_type for x in (*line.inputs, *line.outputs))

    def _prefers_channels_last(self, line: BoundSymbol) -> bool:
        """Matrix units take only that layout, so cuDNN would otherwise transpose for each call."""
        if line.symbol not in _CONVOLUTIONS or not self._is_on_device(line):
            return False
        x = line.args[0]
        uses_matrix_units = x.dtype.itemsize == 2 or (
            x.dtype == torch.float32 and torch_internals.convolutions_may_use_tf32()
        )
        return bool(x.ndim == 4 and uses_matrix_units)


def _is_translatable(prim: BoundSymbol) -> bool:
    if any(x.dtype not in elements.TYPES for x in (*prim.inputs, *prim.outputs)):
        return False
    if not is_elementwise(prim):
        return True
    return operation_name(prim.symbol) in elements.operations(prim.inputs[-1].dtype)


def _function_of(plan: Plan, device: Device) -> tuple[Callable[..., Any], list[Future[Any]]]:
    """The function has the attributes `plan`, `loop_ir` and `code`, the last in Triton."""
    launchers = [device.launcher(launch) for launch in plan.launches]
    names: dict[str, Any] = {f"launch{n}": run for n, (run, _) in enumerate(launchers)}
    names |= {"empty_strided": device.empty_strided, "current_stream": device.current_stream}
    names["increment_versions"] = torch_internals.increment_versions
    namespace = {name + plan.suffix: value for name, value in names.items()}
    listing = Listing("triton_fusion", plan.source, {**namespace, "math": math, "torch": torch})
    function: Any = device.selected_for(listing.function)
    kernels = dict.fromkeys(launch.kernel.source for launch in plan.launches)
    function.plan, function.loop_ir = plan, plan.source
    function.code = "\n\n".join([library.HEADER, elements.PRELUDE, *kernels])
    return function, [compilation for _, compilation in launchers if compilation]


def _once_compiled(function: Callable[..., Any], compilations: Sequence[Future[Any]]) -> Any:
    for compilation in compilations:
        compilation.result()
    return function
