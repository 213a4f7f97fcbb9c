"""The executor that writes regions of GPU tensors as Triton kernels."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from thunder_like.executors import passes
from thunder_like.executors.base import Context, Executor, Pass, Phase
from thunder_like.executors.triton import elements, library
from thunder_like.executors.triton.devices import Device, gpu, in_background, start_triton
from thunder_like.executors.triton.interpreting import Interpreter
from thunder_like.executors.triton.plans import SizedKernel, plan_region
from thunder_like.fusion.evaluation import is_elementwise, operation_name
from thunder_like.ir import BoundSymbol, Trace
from thunder_like.launch.plan import Plan
from thunder_like.launch.printing import function_of
from thunder_like.ops import aten
from thunder_like.ops.lowering import remembering_checker
from thunder_like.transforms.optimize import library_attention
from thunder_like.transforms.optimize.alignment import align_products
from thunder_like.transforms.optimize.dropout import with_hashed_dropout
from thunder_like.transforms.optimize.exposing import expose_to_fusion
from thunder_like.transforms.optimize.gathering import gather_chores
from thunder_like.transforms.optimize.library_attention import use_library_attention

_CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


class TritonExecutor(Executor):
    supervised = False
    is_on_probation = True  # until `make gpu-check` has passed on a GPU

    def __init__(self) -> None:
        super().__init__("triton")
        self._device_type = "cpu" if library.is_interpreting() else "cuda"
        self._consists_of_prims = remembering_checker(_is_translatable)

    def passes(self) -> list[Pass]:
        if self._device_type == "cuda":
            start_triton()
        is_ours, after = self._is_on_device, Phase.AFTER_GRAD
        return [
            passes.match_attention(library_attention.is_wanted, library_attention.takes_masking),
            Pass("hash dropout", Phase.BEFORE_GRAD, self._hash_dropout, reorders=True),
            Pass("library attention", after, lambda trace, _: use_library_attention(trace)),
            Pass("expose to fusion", after, lambda trace, _: expose_to_fusion(trace, is_ours)),
            passes.channels_last(self._prefers_channels_last, with_weights=True),
            passes.recomputed_norms(self._device_type),
            Pass("align products", after, lambda trace, _: align_products(trace, is_ours)),
        ]

    def _hash_dropout(self, trace: Trace, context: Context) -> Trace:
        return trace if context.draws_like_eager else with_hashed_dropout(trace, self._is_on_device)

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
        cudnn: Any = torch.backends.cudnn
        uses_matrix_units = x.dtype.itemsize == 2 or (
            x.dtype == torch.float32 and cudnn.conv.fp32_precision == "tf32"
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
    compilations: list[Future[Any]] = []

    def link(kernel: SizedKernel) -> Callable[..., None]:
        run, compilation = device.launcher(kernel)
        if compilation:
            compilations.append(compilation)
        return run

    printed: Any = function_of(plan.linked(link), "triton_fusion", device.memory)
    function: Any = device.selected_for(printed)
    kernels = [launch.kernel.kernel for launch in plan.launches]
    names = [f"# kernel{number} is {kernel.name}" for number, kernel in enumerate(kernels)]
    function.plan, function.loop_ir = plan, "\n".join([*names, printed.loop_ir])
    sources = dict.fromkeys(kernel.source for kernel in kernels)
    function.code = "\n\n".join([library.HEADER, elements.PRELUDE, *sources])
    return function, compilations


def _once_compiled(function: Callable[..., Any], compilations: Sequence[Future[Any]]) -> Any:
    for compilation in compilations:
        compilation.result()
    return function
