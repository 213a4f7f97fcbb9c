"""The CPU executor: fused, vectorised and multithreaded kernels, with no C compiler."""

from collections.abc import Callable
from typing import Any

from thunder_like.executors.base import Context, Executor
from thunder_like.executors.cpu import convolution, products
from thunder_like.executors.cpu.fuser.fusion import compile_region
from thunder_like.executors.cpu.fuser.policy import is_translatable
from thunder_like.executors.cpu.sequences import join_sequences
from thunder_like.executors.cpu.verification import verify_reuse
from thunder_like.ir import BoundSymbol, Symbol, Trace
from thunder_like.ir.verify import is_strict
from thunder_like.ops.lowering import remembering_checker
from thunder_like.transforms.optimize.normalization import recompute_norms


class CpuExecutor(Executor):
    supervised = False

    def __init__(self) -> None:
        super().__init__("cpu")
        self._can_fuse = remembering_checker(is_translatable)

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        return products.before_grad(trace, context)

    def after_grad(self, trace: Trace, context: Context) -> Trace:
        trace = products.after_grad(convolution.after_grad(trace, context), context)
        return recompute_norms(trace, "cpu")

    def implement(self, line: BoundSymbol) -> Symbol | None:
        return convolution.implement(line) or products.implement(line)

    def can_fuse(self, line: BoundSymbol) -> bool:
        return self._can_fuse(line)

    def compile(self, region: Trace) -> Callable[..., Any]:
        return compile_region(region)

    def after_claim(self, trace: Trace) -> Trace:
        if is_strict():
            verify_reuse(trace)
        return join_sequences(trace, self.name)
