"""The CPU executor: fused, vectorised and multithreaded kernels, with no C compiler."""

import functools
from collections.abc import Callable
from typing import Any

from thunder_like.executors import passes
from thunder_like.executors.base import Context, Executor, Pass, Phase
from thunder_like.executors.cpu import convolution, loops, products
from thunder_like.executors.cpu.convolution import routes
from thunder_like.executors.cpu.convolution.fusion import fuse_epilogues, with_frozen_weights
from thunder_like.executors.cpu.fuser.fusion import compile_region, wait_for_kernels
from thunder_like.executors.cpu.fuser.policy import is_translatable
from thunder_like.executors.cpu.machine import Machine, host_machine
from thunder_like.executors.cpu.native import background
from thunder_like.executors.cpu.products.attention.planning import is_worth_fusing
from thunder_like.executors.cpu.products.choosing import begin_races, choose_products
from thunder_like.executors.cpu.products.quantized import use_narrow_weights
from thunder_like.executors.cpu.products.siblings import merge_siblings
from thunder_like.executors.cpu.sequences import join_sequences
from thunder_like.ir import BoundSymbol, Symbol, Trace
from thunder_like.ir.verify import is_strict
from thunder_like.launch.verification import verify_reuse
from thunder_like.ops.lowering import remembering_checker


class CpuExecutor(Executor):
    supervised = False

    def __init__(self, machine: Machine | None = None) -> None:
        """With no `machine` it is this one, with the threads that torch has at each compilation."""
        super().__init__("cpu")
        self._machine = machine
        self._can_fuse = remembering_checker(is_translatable)

    @property
    def machine(self) -> Machine:
        return self._machine or host_machine()

    def anticipate(self, trace: Trace, context: Context) -> None:
        routes.begin_races(trace, context, self.machine)
        begin_races(trace, context, self.machine)

    def passes(self) -> list[Pass]:
        machine, after = self.machine, Phase.AFTER_GRAD
        return [
            passes.match_attention(functools.partial(is_worth_fusing, machine)),
            Pass(
                "narrow weights",
                after,
                lambda trace, _: use_narrow_weights(trace, machine),
                reorders=True,
            ),
            Pass(
                "channels last",
                after,
                lambda trace, _: routes.lay_out_channels(trace, machine.target),
            ),
            Pass(
                "our convolutions",
                after,
                lambda trace, context: routes.use_our_kernels(trace, context, machine),
            ),
            Pass("fuse epilogues", after, fuse_epilogues),
            passes.FOLD_CONSTANTS,
            Pass("pack filters", after, with_frozen_weights),
            passes.MERGE_PRODUCTS,
            Pass(
                "choose products",
                after,
                lambda trace, context: choose_products(trace, context, machine),
            ),
            Pass("merge siblings", after, functools.partial(merge_siblings, machine=machine)),
            passes.recomputed_norms("cpu"),
        ]

    def implement(self, line: BoundSymbol) -> Symbol | None:
        machine = self.machine
        return (
            convolution.implement(line, machine)
            or products.implement(line, machine)
            or loops.implement(line, machine)
        )

    def can_fuse(self, line: BoundSymbol) -> bool:
        return self._can_fuse(line)

    def compile(self, region: Trace) -> Callable[..., Any]:
        return compile_region(region, self.machine)

    def wait_for(self, function: Callable[..., Any]) -> None:
        if plan := getattr(function, "plan", None):
            wait_for_kernels(plan)

    def after_claim(self, trace: Trace) -> Trace:
        if is_strict():
            verify_reuse(trace)
        joined = join_sequences(trace, self.name, self.machine)
        background.finish()  # LLVM must not compete with the kernels, or with the user's next line
        return joined
