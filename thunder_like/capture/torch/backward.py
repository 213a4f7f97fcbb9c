"""`backward()`, `autograd.grad` and hooks, inside a trace.

Note [Two ways to a gradient]
Traced tensors have the graph that eager's would have. So `autograd.grad` runs torch's own engine on
them, and its formulas are recorded like any torch call: with eager's strides, hooks and errors, and
differentiable again. A plain `backward()` needs none of that. It is one line, which is spelt out
after the forward has been optimised, and so gets the same kernels as a backward outside the trace.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.histories import Request
from thunder_like.capture.guards.tensor_checks import Input
from thunder_like.capture.handlers import DECLINED, handles
from thunder_like.capture.pure import plain
from thunder_like.capture.recording.tensor_methods import read_property, write_property
from thunder_like.capture.recording.torch_calls import call_torch
from thunder_like.capture.stops import Earlier, Failed, WithoutReplay
from thunder_like.capture.torch.whole_calls import finish_call
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_instance, is_tensor
from thunder_like.ir import Obstacle, Unsupported
from thunder_like.ops import prims, structure
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.recording import TracedTensor, graphs, resolve, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.rules.inner_gradients import gradients


def _refusal(why: str) -> Unsupported:
    return Unsupported(f"a backward runs natively, because {why}", Obstacle.BACKWARD)


def _wrappers(tracer: Tracer, given: Any) -> list[Any]:
    items = tracer.sequences.items(given) if is_instance(given, list | tuple) else [given]
    if not all(x is None or is_tensor(x) for x in items):
        raise _refusal("it is given something other than tensors")
    return [x if x is None else tracer.tensors.wrapper(x, tracer.steps) for x in items]


class _Backward:
    """One run from `outputs` to `targets`, or to every leaf if those are None."""

    def __init__(self, tracer: Tracer, outputs: Any, cotangents: Any, targets: Any) -> None:
        self.tracer, self.outputs = tracer, _wrappers(tracer, outputs)
        self.cotangents = None if cotangents is None else _wrappers(tracer, cotangents)
        given = None if targets is None else _wrappers(tracer, targets)
        if any(x is None or not x.requires_grad for x in (*self.outputs, *(given or ()))):
            raise Failed("a backward is given a tensor that needs no gradient", Obstacle.RAISES)
        try:
            self.nodes = graphs.upstream(self.outputs)
        except graphs.HiddenHistory:
            if tracer.has_replayed:
                raise WithoutReplay from None
            raise
        ends = [node for node in self.nodes.values() if not graphs.parents_of(node)]
        leaves = [node for node in ends if torch.is_tensor(node)]
        self.targets: list[Any] = leaves if given is None else given
        self._require_whole_graph(ends, is_to_all=given is None)
        self.run = graphs.run_for(self.nodes, map(graphs.node_of, self.targets))
        if any(line.recompute for line in tracer.builder.lines):
            raise _refusal("it would keep what a checkpoint frees")
        if any(id(node) in tracer.histories.freed for node in self.run):
            raise Failed("a backward runs through a graph that was freed", Obstacle.RAISES)

    def _input(self, node: Any) -> Input | None:
        tensors = self.tracer.tensors
        if type(node) is not TracedTensor:
            return tensors.by_proxy.get(node.input)
        entry = tensors.input_under(node)
        return entry if entry and entry.wrapper is node else None

    def _require_whole_graph(self, ends: list[Any], is_to_all: bool) -> None:
        """The trace knows nothing of its inputs' own histories, and does not run their hooks."""
        wanted = {id(graphs.node_of(x)) for x in self.targets}
        inputs = [(id(node) in wanted, entry) for node in ends if (entry := self._input(node))]
        served = [entry for is_wanted, entry in inputs if is_wanted or is_to_all]
        outside = [x for x in self.targets if self.tracer.tensors.visible(x) is not x]
        if not (served or outside):
            return
        is_alone = len(outside) == 1 and not is_to_all
        leaves = [entry for is_wanted, entry in inputs if not (is_wanted and is_alone)]
        if any(torch_internals.has_node_hooks(entry.known.value) for entry in served):
            raise _refusal("something watches a tensor's gradient")
        subclasses, guards = self.tracer.tensors.subclasses, self.tracer.guards
        if any(subclasses.holder(entry.wrapper) is not entry.wrapper for _, entry in inputs):
            raise _refusal("it reaches a subclass of tensor")
        for entries, fails, why in [
            (leaves, _has_history, "it goes on through a tensor from outside the trace"),
            (served, torch_internals.has_gradient_hooks, "a tensor from outside has a hook"),
        ]:
            if any(fails(entry.known.value) for entry in entries):
                raise _refusal(why)
            names = "".join(f"{entry.known.name}, " for entry in entries)
            guards.forbid(f"any(map({guards.constant(fails)}, ({names})))", f"now {why}")

    def holding(self) -> list[Any]:
        """The nodes that running frees."""
        try:
            with self.tracer.tensors.recorder:
                return [node for node in self.run if graphs.has_saved_tensors(node)]
        except RuntimeError as error:
            raise Failed(f"a backward raised RuntimeError: {error}", Obstacle.RAISES) from None

    def by_engine(self, **options: Any) -> Sequence[Any]:
        """See Note [Two ways to a gradient]."""
        tracer = self.tracer
        if any(map(graphs.is_stand_in, self.run)):
            if tracer.has_replayed:
                raise WithoutReplay
            raise _refusal("it passes through a custom function")
        tracer.builder.location = tracer.location()
        tracer.modes.remember()
        try:
            # The builder belongs to this thread, and a GPU's nodes would run on another.
            with torch.autograd.set_multithreading_enabled(False), tracer.tensors.recorder:
                return torch.autograd.grad(
                    self.outputs, self.targets, self.cotangents, retain_graph=True, **options
                )
        except Earlier:
            raise
        except Exception as error:  # a hook may have had effects
            is_ours = isinstance(error, Unsupported)
            reason = str(_refusal(str(error) if is_ours else f"it raised {error!r}"))
            raise Earlier(tracer.steps, reason, Obstacle.BACKWARD, not is_ours) from None

    def as_one_line(self) -> Sequence[Any] | None:
        """None if the engine has to run."""
        tracer, entries = self.tracer, [*map(self._input, self.targets)]
        cotangents = self.cotangents or [None] * len(self.outputs)
        if tracer.histories.requests or not all(entries) or len(cotangents) != len(self.outputs):
            return None
        tracer.builder.location = tracer.location()
        outputs, seeds = [*map(resolve, self.outputs)], []
        for x, cotangent in zip(outputs, cotangents, strict=True):
            if x.dtype.is_complex or (cotangent is None and x.numel != 1):
                return None
            with tracking(False):
                seed = structure.filled_like(x, 1) if cotangent is None else resolve(cotangent)
            if seed.shape != x.shape or (seed.dtype, seed.device) != (x.dtype, x.device):
                return None
            seeds.append(seed)
        sources = [entry.proxy for entry in entries if entry]
        with tracking(False):
            return [*map(wrap, gradients(outputs, seeds, sources))]


def _has_history(tensor: torch.Tensor) -> bool:
    return not tensor.is_leaf


@handles(torch.autograd.grad)
def _grad(
    tracer: Tracer, outputs: Any, inputs: Any, grad_outputs: Any = None, retain_graph: Any = None,
    create_graph: Any = False, only_inputs: Any = True, allow_unused: Any = None,
    is_grads_batched: Any = False, materialize_grads: Any = False,
) -> Any:  # fmt: skip
    if is_grads_batched or only_inputs is not True or inputs is None:
        return DECLINED
    retains, creates, *options = plain(
        tracer, (retain_graph, create_graph, allow_unused, materialize_grads)
    )
    backward = _Backward(tracer, outputs, grad_outputs, inputs)
    freed = [] if (creates if retains is None else retains) else backward.holding()
    found = backward.by_engine(
        create_graph=creates, allow_unused=options[0], materialize_grads=options[1]
    )
    tracer.histories.free(freed, tracer.steps)
    for x in found:
        if x is not None and x.requires_grad and x.is_leaf and tracer.tensors.visible(x) is x:
            tracer.histories.add_leaf(x, tracer.steps)
    return tuple([x if x is None else tracer.tensors.visible(x) for x in found])


@handles(torch.Tensor.backward)
def _backward_of_tensor(
    tracer: Tracer, tensor: Any, /, gradient: Any = None, retain_graph: Any = None,
    create_graph: Any = False, inputs: Any = None,
) -> Any:  # fmt: skip
    return _backward(tracer, tensor, gradient, retain_graph, create_graph, inputs=inputs)


@handles(torch.autograd.backward)
def _backward(
    tracer: Tracer, tensors: Any, grad_tensors: Any = None, retain_graph: Any = None,
    create_graph: Any = False, grad_variables: Any = None, inputs: Any = None,
) -> Any:  # fmt: skip
    if create_graph is not False or grad_variables is not None:
        raise _refusal("it would leave gradients that have a history")
    backward = _Backward(tracer, tensors, grad_tensors, inputs)
    if not (backward.targets and all(x.is_leaf for x in backward.targets)):
        raise _refusal("it is for tensors that are not leaves")
    reached = {id(x): x for x in backward.targets if id(x) in backward.nodes}
    if not reached:
        raise _refusal("it reaches none of its inputs")
    backward.targets = [*reached.values()]
    leaves = [*map(tracer.tensors.visible, backward.targets)]
    earlier = [read_property(tracer, x, "grad") for x in leaves]
    for x in earlier:
        if x is not None:
            tracer.tensors.wrapper(x, tracer.steps)  # it may be sparse
    holding = backward.holding()
    found = backward.as_one_line() or backward.by_engine(allow_unused=True)
    tracer.histories.free(() if plain(tracer, retain_graph) else holding, tracer.steps)
    was_enabled = tracer.modes.set(torch_internals.set_grad_enabled, (False,))
    try:
        for leaf, target, old, new in zip(leaves, backward.targets, earlier, found, strict=True):
            if new is not None and old is not None:
                call_torch(tracer, torch.Tensor.add_, (old, tracer.tensors.visible(new)), {})
            elif new is not None:
                with tracking(False):
                    own = prims.relayout(resolve(new), dense_strides(resolve(target)))
                write_property(tracer, leaf, "grad", wrap(own))
    except Unsupported as error:
        raise Earlier(tracer.steps, str(error), Obstacle.BACKWARD) from None
    tracer.modes.set(torch_internals.set_grad_enabled, (was_enabled,))
    return None


def _is_watchable(tensor: Any) -> bool:
    return type(tensor) is TracedTensor and tensor.requires_grad


@handles(torch.Tensor.register_hook)
def _register_hook(tracer: Tracer, tensor: Any, /, hook: Any) -> Any:
    """A backward inside the trace steps through the hook. The epilogue registers it for others."""
    if not _is_watchable(tensor):
        return DECLINED

    def step_through(gradient: Any) -> Any:
        with torch_internals.without_current_modes():
            result = finish_call(tracer, hook, (tracer.tensors.visible(gradient),))
            return result if result is None else _wrappers(tracer, [result])[0]

    handle = tensor.register_hook(step_through)
    hooks = handle.hooks_dict_ref()
    call, writes = (torch.Tensor.register_hook, hook), tensor.alias.root.writes
    request = Request(tensor, call, tracer.steps, writes, lambda: handle.id in hooks)
    tracer.histories.requests.append(request)
    tracer.unbuildable[id(handle)] = "a hook's handle outlives the trace"
    return handle


@handles(torch.utils.hooks.RemovableHandle.remove)
def _remove_hook(tracer: Tracer, handle: Any) -> Any:
    return handle.remove() if id(handle) in tracer.unbuildable else DECLINED


@handles(torch.Tensor.retain_grad)
def _retain_grad(tracer: Tracer, tensor: Any) -> Any:
    if not _is_watchable(tensor):
        return DECLINED
    if not tensor.is_leaf:
        tensor.retain_grad()
        call, writes = (torch.Tensor.retain_grad,), tensor.alias.root.writes
        tracer.histories.requests.append(Request(tensor, call, tracer.steps, writes, lambda: True))
    return None
