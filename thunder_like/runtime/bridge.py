"""Makes a compiled backward a node of torch's autograd graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, Symbol, Tag, Trace
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import tensors_in
from thunder_like.ir.strides import last_offset
from thunder_like.ir.trace import evaluator
from thunder_like.runtime.lock import compiler_lock
from thunder_like.runtime.pipeline import Compilation, checked
from thunder_like.runtime.profiling import with_named_regions
from thunder_like.runtime.replay import Held, Replay
from thunder_like.transforms.autodiff.grad import Node
from thunder_like.transforms.autodiff.split import without_cotangents

_conform = Symbol("with_strides", with_strides, tags=Tag.EXACT_LAYOUT)
_address = torch.Tensor.data_ptr


class Backward:
    """A node's backward. It is compiled on first use, for each set of absent cotangents."""

    def __init__(self, trace: Trace, node: Node, replay: Replay, compilation: Compilation) -> None:
        self.trace, self.replay = trace, replay
        self.node, self._compilation = node, compilation
        self._variants: dict[tuple[int, ...], list[Trace]] = {}
        self._functions: dict[tuple[int, ...], Callable[..., Any]] = {}
        self._latest: tuple[int, ...] = ()

    @property
    def latest(self) -> Trace | None:
        """The variant that ran last, as it ran. Asking compiles nothing."""
        return self._variants[self._latest][-1] if self._latest in self._variants else None

    def stages(self, absent: tuple[int, ...] | None = None) -> list[Trace]:
        """By default, those of the variant that ran last."""
        absent = self._latest = self._latest if absent is None else absent
        if absent not in self._variants:
            with compiler_lock.held(), torch_internals.compiler_context():
                stages = [self.trace]
                if absent:
                    stages.append(checked(without_cotangents(self.trace, self.node, absent)))
                stages.append(self._compilation.claim(_accepting_any_layout(stages[-1])))
                self._variants.setdefault(absent, stages)
        return self._variants[absent]

    def function(self, absent: tuple[int, ...]) -> Callable[..., Any]:
        self._latest = absent
        if torch_internals.is_profiling():
            return with_named_regions(self.stages(absent)[-1])
        if absent not in self._functions:
            self._functions[absent] = self._compilation.function_of(self.stages(absent)[-1])
        return self._functions[absent]

    def as_traced(self, saved: list[torch.Tensor], numbers: Sequence[Any]) -> list[torch.Tensor]:
        """A hook, or an assignment to `.data`, may have put other memory in a saved tensor."""
        layouts = self._layouts(*numbers)
        proxies = tensors_in(self.trace.groups["saved"])
        for x, like, (shape, _) in zip(saved, proxies, layouts, strict=True):
            if (x.shape, x.dtype, x.device) != (shape, like.dtype, like.device):
                raise RuntimeError("a saved tensor's shape, dtype or device has changed")
            reach = x.storage_offset() + last_offset(shape, x.stride()) + 1
            if x.numel() and x.untyped_storage().nbytes() < reach * x.itemsize:
                raise RuntimeError("a saved tensor's storage has been freed or has shrunk")
        return [with_strides(x, strides) for x, (_, strides) in zip(saved, layouts, strict=True)]

    @functools.cached_property
    def _layouts(self) -> Callable[..., Any]:
        layouts = [(x.shape, x.strides) for x in tensors_in(self.trace.groups["saved"])]
        return evaluator(self.trace.groups["numbers"], layouts)


def _accepting_any_layout(backward: Trace) -> Trace:
    used = {*backward.consumers, *backward.output}
    arriving, lines = [], []
    for x in backward.groups["cotangents"]:
        raw: Any = x
        if x in used:
            raw = raw.fresh(strides=raw.strides)
            raw.name = backward.names.like(f"given_{x.name}")
            lines.append(BoundSymbol(_conform, (raw, raw.strides), {}, x))
        arriving.append(raw)
    groups = {**backward.groups, "cotangents": arriving}
    inputs = [proxy for group in groups.values() for proxy in group]
    return backward.derive(backward.stage, lines + backward.lines, inputs=inputs, groups=groups)


class Compiled(torch.autograd.Function):
    """The forward has already run, so this only ties its results to the graph."""

    @staticmethod
    def forward(
        context: Any, call: tuple[Backward, Any, Sequence[torch.Tensor], Held], *inputs: Any
    ) -> Any:
        backward, (saved, numbers), outputs, context.held = call
        context.materialize_grads, count, addresses = False, len(saved), None
        if torch_internals.has_saved_tensor_hooks():
            context.held, saved = context.held.handed_over(saved)
        else:
            addresses = [*map(_address, saved)]
        context.to_save, context.call = tuple(saved), (backward, count, numbers, addresses)
        return outputs

    @staticmethod
    def backward(context: Any, *given: Any) -> Any:
        backward, count, numbers, addresses = context.call
        saved = list(context.saved_tensors) if count else []
        absent: tuple[int, ...] = ()
        is_plain = not torch.is_grad_enabled()
        for position, x in enumerate(given):
            if x is None:
                absent += (position,)
            elif not torch_internals.has_plain_memory(x):
                is_plain = False
        if not is_plain or (absent and not backward.node.can_drop_cotangents):
            held = context.held
            if addresses is None:
                held = held.taken_back(saved or context.saved_tensors)
            return None, *backward.replay.gradients(held, given)
        if count and not torch_internals.is_graph_retained():
            context.maybe_clear_saved_tensors()
            context.held = None
        if addresses != [*map(_address, saved)]:
            del saved[count:]
            saved = backward.as_traced(saved, numbers)
        function = backward.function(absent)
        if not torch_internals.is_any_autocast_enabled():
            return None, *function(saved, list(numbers), list(given))
        with torch_internals.without_autocast():
            return None, *function(saved, list(numbers), list(given))


torch_internals.call_backward_directly(Compiled)
attach = torch_internals.direct_apply(Compiled)
