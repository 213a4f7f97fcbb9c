"""The CPU executor: fused, vectorised and multithreaded kernels, with no C compiler."""

from collections.abc import Callable
from typing import Any

from thunder_like.executors.base import Context, Executor
from thunder_like.executors.cpu import convolution, products
from thunder_like.executors.cpu.evaluation import is_translatable
from thunder_like.executors.cpu.fusion import compile_region
from thunder_like.ir import BoundSymbol, Symbol, Trace
from thunder_like.ops.lowering import remembering_checker


def _hooks(name: str) -> list[Callable[..., Any]]:
    """What the libraries of kernels that are not fused have to say at one step."""
    return [getattr(module, name) for module in (convolution, products) if hasattr(module, name)]


class CpuExecutor(Executor):
    def __init__(self) -> None:
        super().__init__("cpu")
        self._can_fuse = remembering_checker(is_translatable)

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        for rewrite in _hooks("before_grad"):
            trace = rewrite(trace, context)
        return trace

    def after_grad(self, trace: Trace, context: Context) -> Trace:
        for rewrite in _hooks("after_grad"):
            trace = rewrite(trace, context)
        return trace

    def implement(self, line: BoundSymbol) -> Symbol | None:
        symbols = (implement(line) for implement in _hooks("implement"))
        return next((symbol for symbol in symbols if symbol is not None), None)

    def can_fuse(self, line: BoundSymbol) -> bool:
        return self._can_fuse(line)

    def compile(self, region: Trace) -> Callable[..., Any]:
        return compile_region(region)
