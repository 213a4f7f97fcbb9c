"""Custom autograd functions.

Note [Assumptions about a custom function]
Its backward is traced at once, and eager runs it much later. The two agree only if nothing that the
`ctx` reaches changes in between, or gets out to where it could be changed. And eager gives a
history to the very tensors that the forward returns, where the trace makes new ones, so nothing
else may use the forward's. A segment that breaks either assumption ends before the function.
"""

from __future__ import annotations

import contextlib
import enum
import types
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.utils.checkpoint

from thunder_like import torch_internals
from thunder_like.capture.effects.reaching import Snapshot, reachable
from thunder_like.capture.handlers import handles
from thunder_like.capture.polyfills import torch_parts
from thunder_like.capture.python.attributes import get_attribute
from thunder_like.capture.recording.tensor_methods import read_property
from thunder_like.capture.recording.torch_calls import call_torch
from thunder_like.capture.torch.whole_calls import (
    as_a_whole,
    finish_call,
    needs_gradient,
    proxy_of,
    undoing_of,
    without_effects,
)
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_constant, is_instance, is_singleton, is_tensor
from thunder_like.interpreter import semantics
from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace, Unsupported
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.recording import computed, graphs, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.rules.custom_gradient import CustomBackward, with_backward

_LIBRARIES = ("torch", "math", "numpy", "builtins", "thunder_like")


@contextlib.contextmanager
def _switched_off(tracer: Tracer, *settings: tuple[Any, ...]) -> Iterator[None]:
    before = [tracer.modes.set(setter, (*args, False)) for setter, *args in settings]
    yield
    for (setter, *args), value in zip(settings, before, strict=True):
        tracer.modes.set(setter, (*args, value))


@handles(torch_internals.FUNCTION_APPLY)
def _apply(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    with as_a_whole(tracer, kind.__name__):
        if kwargs:
            raise Unsupported("it is given keyword arguments")
        if torch_internals.are_transforms_active():
            raise Unsupported("it is inside a transform of torch.func")
        needs = tuple([needs_gradient(tracer, argument) for argument in args])
        watched = [x for x, need in zip(args, needs, strict=True) if need]
        inputs = tuple(proxy_of(tracer, x) for x in watched)
        parents = [graphs.node_of(tracer.tensors.wrapper(x, tracer.steps)) for x in watched]
        context = torch_parts.FunctionContext(needs)
        with _switched_off(tracer, (torch_internals.set_grad_enabled,)):
            result = _forward(tracer, kind, context, args)
        if is_instance(result, tuple) and type(result) is not tuple:
            raise Unsupported("it returns a subclass of tuple")
        results = tracer.sequences.items(result) if type(result) is tuple else [result]
        is_recorded = torch.is_grad_enabled() and any(needs)
        positions = [
            position
            for position, x in enumerate(results)
            if is_recorded and is_tensor(x) and _is_differentiable(tracer, x, context)
        ]
        context.non_differentiable = ()  # or they would count as held
        given, arguments = list(results), set(map(id, args))
        for position, x in enumerate(given):
            is_shared = is_tensor(x) and (id(x) in arguments or needs_gradient(tracer, x))
            if position not in positions and is_shared:
                proxy_of(tracer, x)  # which refuses a subclass, whose `detach` eager never calls
                results[position] = call_torch(tracer, torch.Tensor.detach, (x,), {})
        if positions:
            _attach(tracer, kind, context, inputs, parents, given, results, positions)
        for position in positions:
            if id(given[position]) not in arguments:
                why = "its forward keeps a tensor that it returns"
                undoing = undoing_of(tracer, kind.__name__, why)
                tracer.tensors.supersede(given[position], results[position], undoing)
        return tuple(results) if type(result) is tuple else results[0]


def _forward(tracer: Tracer, kind: Any, context: Any, args: tuple[Any, ...]) -> Any:
    forward = get_attribute(tracer, kind, "forward")
    setup = get_attribute(tracer, kind, "setup_context")
    if setup is torch.autograd.Function.setup_context:
        return finish_call(tracer, forward, (context, *args))
    if getattr(forward, "__defaults__", None):
        raise Unsupported("its forward has default arguments")
    result = finish_call(tracer, forward, args)
    finish_call(tracer, setup, (context, args, result))
    return result


def _is_differentiable(tracer: Tracer, tensor: Any, context: Any) -> bool:
    dtype = read_property(tracer, tensor, "dtype")
    is_excluded = any(tensor is other for other in context.non_differentiable)
    return (dtype.is_floating_point or dtype.is_complex) and not is_excluded


def _attach(
    tracer: Tracer,
    kind: Any,
    context: Any,
    inputs: tuple[TensorProxy, ...],
    parents: list[Any],
    given: list[Any],
    results: list[Any],
    positions: list[int],
) -> None:
    """Replace the results at `positions` by ones whose gradient is the user's backward."""
    if not context.materializes and len(given) > 1:
        raise Unsupported("its backward asks which gradients are absent")
    values = tuple(proxy_of(tracer, given[position]) for position in positions)
    line = WithBackward(tracer, values, inputs)
    for position, output in zip(positions, line.outputs, strict=True):
        results[position] = computed(output)
    later = {id(given[position]): results[position] for position in positions}
    context.saved_tensors = tuple(
        later[id(x)] if id(x) in later and proxy_of(tracer, x) not in inputs else x
        for x in context.to_save
    )
    cotangents = line.cotangents
    arriving = dict(zip(positions, map(wrap, cotangents), strict=True))
    held = [later.get(id(x), x) for x in reachable(tracer.outside, context)]
    snapshot = Snapshot(tracer.outside, tracer.tensors, context, *held)
    with without_effects(tracer, cotangents), _freeing_nothing(context):
        gradients = _backward(tracer, kind, context, results, arriving)
    if snapshot.has_changed():
        raise Unsupported("its backward changes what its ctx holds")
    tracer.contexts.append(
        (snapshot, undoing_of(tracer, kind.__name__, "what its ctx holds can change"))
    )
    receivers = [x for x, gradient in zip(parents, gradients, strict=True) if gradient is not None]
    for position in positions:
        results[position].grad_fn.parents = receivers or None
    line.finish(gradients)


class WithBackward:
    """A line that gives `values` a backward: all that is traced from now until `finish`."""

    def __init__(
        self, tracer: Tracer, values: tuple[TensorProxy, ...], inputs: tuple[TensorProxy, ...]
    ) -> None:
        with tracking(True):
            self.outputs: tuple[TensorProxy, ...] = with_backward(values, inputs)
        self._tracer, self._calls = tracer, len(tracer.calls)
        self.index = len(tracer.builder.lines) - 1
        self.cotangents = [x.fresh(strides=dense_strides(x)) for x in self.outputs]
        for cotangent in self.cotangents:
            cotangent.name = tracer.builder.names.numbered("t")

    def finish(self, gradients: tuple[TensorProxy | None, ...]) -> tuple[TensorProxy, ...]:
        """Return what the backward needs of the forward."""
        tracer, index, cotangents, outputs = self._tracer, self.index, self.cotangents, self.outputs
        lines = tracer.builder.lines
        added = lines[index + 1 :]
        if any(line.has(Tag.RANDOM | Tag.EFFECT) for line in added):
            raise Unsupported("its backward draws random numbers or has effects")
        body = live_lines(added, gradients)
        own = {*cotangents, *outputs, *(x for line in body for x in line.outputs)}
        free = tensors_in(([line.inputs for line in body], gradients))
        saved = tuple(x for x in dict.fromkeys(free) if x not in own)
        numbers = (*tracer.outside.numbers, *tracer.outside.environment.found)
        parameters = [*cotangents, *outputs, *saved, *numbers]
        backward = CustomBackward(
            Trace("backward", parameters, body, gradients, tracer.builder.names)
        )
        line = replace(lines[index], args=(*lines[index].args, saved, numbers, backward))
        lines[index:] = [line, *_views_of_forward(added, cotangents)]
        del tracer.calls[self._calls :]
        return saved


@contextlib.contextmanager
def _freeing_nothing(context: Any) -> Iterator[None]:
    """A backward may let go of what its `ctx` holds, which only spoils it for a second one."""
    attributes, before = vars(context), dict(vars(context))
    yield
    kept = {k: v for k, v in attributes.items() if v is not None or is_constant(before.get(k))}
    attributes.clear()
    attributes.update(before | kept)


def _views_of_forward(lines: list[BoundSymbol], cotangents: list[TensorProxy]) -> list[BoundSymbol]:
    """Views are made when first read, so the rest of the forward may count on these."""
    gone, kept = set(cotangents), []
    for line in lines:
        if line.has(Tag.VIEW) and gone.isdisjoint(line.inputs):
            kept.append(line)
        else:
            gone.update(line.outputs)
    return kept


def _backward(
    tracer: Tracer, kind: Any, context: Any, results: list[Any], arriving: dict[int, Any]
) -> tuple[Any, ...]:
    """The gradients of the inputs that need one."""
    settings = [(torch.set_autocast_enabled, device) for device in ("cpu", "cuda")]
    with _switched_off(tracer, (torch_internals.set_grad_enabled,), *settings):
        cotangents = [
            arriving[position]
            if position in arriving
            else (call_torch(tracer, torch.zeros_like, (x,), {}) if is_tensor(x) else None)
            for position, x in enumerate(results)
        ]
        backward = get_attribute(tracer, kind, "backward")
        outer, tracer.observer = tracer.observer, _forbid_late_reads
        returned = finish_call(tracer, backward, (context, *cotangents))
        tracer.observer = outer
    gradients = tracer.sequences.items(returned) if type(returned) is tuple else [returned]
    needs = context.needs_input_grad
    wanted = [x for x, need in zip(gradients, needs, strict=False) if need]
    fits = len(gradients) >= len(needs) and all(x is None for x in gradients[len(needs) :])
    if not fits or not all(x is None or is_tensor(x) for x in wanted):
        raise Unsupported("its backward does not return one gradient for each input")
    return tuple(None if x is None else proxy_of(tracer, x) for x in wanted)


def _is_code(value: Any) -> bool:
    return is_singleton(value) or type(value) in (types.FunctionType, types.MethodType)


def _forbid_late_reads(tracer: Tracer, function: Any, args: Sequence[Any], result: Any) -> None:
    """Guards run before the forward, and so cannot tell what the backward will find."""
    if function is torch_internals.set_grad_enabled or function is torch.is_grad_enabled:
        raise Unsupported("its backward uses the grad mode, which `create_graph=True` changes")
    if function is torch_parts.call_on_subclasses:
        raise Unsupported("its backward uses a tensor subclass")
    if tracer.frames[-1].globals is vars(torch.amp.autocast_mode):
        return  # `custom_bwd` and `autocast` read only what they were made with
    for value in args:
        known = tracer.outside.find(value)
        if known and _may_change(value, function, args, result):
            is_variable = function is semantics.read_global or function is semantics.read_cell
            what = args[1] if is_variable else known.source.path
            raise Unsupported(f"its backward reads {what}, which may change until then")


def _may_change(value: Any, function: Any, args: Sequence[Any], result: Any) -> bool:
    """Whether a call may have read from an outside object what is not code or a library's."""
    if function is semantics.define_function or function is semantics.import_module:
        return False
    if function is semantics.read_cell:
        return not _is_code(result)
    if is_tensor(value):
        is_read = (function is getattr or function is hasattr) and value is args[0]
        return is_read and (args[1] == "grad" or not hasattr(torch.Tensor, args[1]))
    if function is semantics.read_global or is_instance(value, type | types.ModuleType):
        owner = value.get("__name__") if type(value) is dict else value.__name__
        owner = value.__module__ if is_instance(value, type) else owner
        is_reading = function is semantics.read_global or function is getattr
        is_fixed = type(result) is value if is_instance(result, enum.Enum) else _is_code(result)
        return is_reading and not is_fixed and str(owner).partition(".")[0] not in _LIBRARIES
    return not (type(value) is tuple or _is_code(value) or type(result) is types.MethodType)
