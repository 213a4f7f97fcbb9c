"""The executor that hands regions of CUDA tensors to NVIDIA's nvFuser."""

from collections.abc import Callable
from typing import Any

from thunder_like.executors.base import Executor
from thunder_like.executors.nvfuser import library
from thunder_like.executors.nvfuser.fusion import Fusion
from thunder_like.executors.nvfuser.translation import is_translatable
from thunder_like.ir import BoundSymbol, Trace
from thunder_like.ops.lowering import remembering_checker


class NvFuserExecutor(Executor):
    def __init__(self) -> None:
        super().__init__("nvfuser")
        library.load()
        self._consists_of_prims = remembering_checker(is_translatable)

    def can_fuse(self, line: BoundSymbol) -> bool:
        # A line that only passes an operand on has no prims to object to it.
        on_gpu = all(x.device.type == "cuda" for x in (*line.inputs, *line.outputs))
        return on_gpu and self._consists_of_prims(line)

    def compile(self, region: Trace) -> Callable[..., Any]:
        return Fusion(region)
