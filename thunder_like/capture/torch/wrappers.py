"""Steps through the `__torch_dispatch__` of tensors that wrap others. See Note [Subclasses].

Eager's autograd records the operator on the wrapper, not what the wrapper makes of it, and gives
the operators of the backward to the wrapper too. So a call is traced as a custom function is, with
a backward that autograd itself runs on the tensors without data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.subclasses import Shell, make_wrapper
from thunder_like.capture.handlers import handles
from thunder_like.capture.python.attributes import get_attribute
from thunder_like.capture.recording.torch_calls import Arguments, for_frames
from thunder_like.capture.stops import Earlier, Failed
from thunder_like.capture.torch.custom_functions import WithBackward
from thunder_like.capture.torch.whole_calls import finish_call, without_effects
from thunder_like.capture.tracer import Tracer
from thunder_like.ir import Obstacle, TensorProxy, Unsupported
from thunder_like.ir.dataflow import descendants
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops.recording import TracedTensor, computed, resolve, wrap
from thunder_like.ops.recording.foreign import written_names
from thunder_like.ops.registry import bind
from thunder_like.transforms.autodiff.pullback import reached_from


class _Opening(torch_internals.DispatchMode):
    """Above the recorder, it gives each operator on a shell to the class of the wrapper."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        self.has_opened = False

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        def attempt(*args: Any, **kwargs: Any) -> Any:
            if self.has_opened:  # a second attempt would repeat the subclass's effects
                raise Failed("a torch function fails on it")
            with self:
                return function(*args, **kwargs)

        tensors = self._tracer.tensors
        traced = [x for x in leaves((args, kwargs)) if type(x) is TracedTensor]
        roots = {x.alias.root: x.alias.root.read() for x in traced}
        self._tracer.builder.location = self._tracer.location()
        try:
            result = tensors.recorder.run(attempt, args, kwargs)
        except (Unsupported, Earlier):
            raise
        except Exception as error:
            raise Failed(f"it raises {type(error).__name__}: {error}") from None
        tensors.note_writes(roots, self._tracer.steps)
        return result

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        shells = [x for x in leaves((args, kwargs)) if type(x) is Shell]
        if not shells:
            return operator(*args, **kwargs)
        if torch.Tag.inplace_view in operator.tags:
            raise Unsupported(f"{operator} changes its shape or strides")
        self.has_opened = True
        self._count_writes(operator, args, kwargs)
        holders = map(tracer.tensors.subclasses.holder, shells)
        wrappers = torch_internals.in_dispatch_order(list(holders), type)
        args, kwargs = map_leaves(lambda x: for_frames(tracer, x), (args, kwargs))
        call = operator, tuple(map(type, wrappers)), tuple(args), dict(kwargs)
        with torch_internals.without_current_modes(), torch.no_grad():
            for wrapper in wrappers:
                method = get_attribute(tracer, wrapper, "__torch_dispatch__")
                if (result := finish_call(tracer, method, call)) is not NotImplemented:
                    return _arguments(tracer, has_overrides=False).convert(result)
        raise Failed(f"no subclass implements {operator}")

    def _count_writes(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """So that a backward that has saved the wrapper still raises."""
        tensors, named = self._tracer.tensors, dict(bind(operator, args, kwargs))
        for shell in leaves([named[name] for name in written_names(operator)]):
            wrapper = tensors.subclasses.holder(shell)
            if type(shell) is Shell and (known := self._tracer.outside.find(wrapper)):
                tensors.actions.append((known.path, torch_internals.increment_versions, (wrapper,)))


def _arguments(tracer: Tracer, has_overrides: bool = True) -> Arguments:
    tensors = tracer.tensors

    def payload(tensor: Any) -> Any:
        if tensors.subclasses.is_wrapper(tensor):
            return tensors.subclasses.shell(tensor)
        if tensors.subclasses.has_override(tensor) and not has_overrides:
            raise Unsupported("its operator returns a subclass that wraps nothing")
        return tensors.wrapper(tensor, tracer.steps)

    return Arguments(tracer, "", payload)


def call_on_wrappers(tracer: Tracer, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = _arguments(tracer).convert_call(args, kwargs)
    tracer.modes.remember()
    operands: dict[int, Any] = {
        id(x): x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)
    }
    needing = [x for x in operands.values() if x.requires_grad and torch.is_grad_enabled()]
    # Leaves of their own keep the backward from going on into the lines that made them.
    own = {id(x): wrap(resolve(x), requires_grad=True) for x in needing if type(x) is TracedTensor}
    opening, start = _Opening(tracer), len(tracer.builder.lines)
    result = opening.run(function, *map_leaves(lambda x: own.get(id(x), x), (args, kwargs)))
    if own and not opening.has_opened:  # such as `x.view_as(wrapper)`, which reads only metadata
        result = opening.run(function, args, kwargs)
    elif needing and opening.has_opened:
        results = [x for x in leaves(result) if getattr(x, "requires_grad", False)]
        if results and any(type(x) is Shell for x in (*needing, *results)):
            raise Unsupported("it requires a gradient itself", Obstacle.UNUSUAL_TENSOR)
        shared = {x.alias.root for x in (*operands.values(), *own.values()) if type(x) is not Shell}
        if any(x.alias.writes for x in own.values()) or any(
            x.alias.root in shared for x in results
        ):
            raise Unsupported("it writes to an operand, or returns one, while autograd watches")
        if results:
            outputs = _with_gradients(tracer, results, list(own.values()), start)
            replaced = dict(zip(map(id, results), map(computed, outputs), strict=True))
            result = _with_parts(result, replaced)
    return for_frames(tracer, result)


def _with_parts(value: Any, parts: dict[int, Any]) -> Any:
    """Unlike `map_leaves`, it keeps the class of a named tuple."""
    if isinstance(value, list | tuple):
        return type(value)([_with_parts(x, parts) for x in value])
    return parts.get(id(value), value)


def _with_gradients(
    tracer: Tracer, results: list[Any], sources: list[Any], start: int
) -> tuple[TensorProxy, ...]:
    inputs, subclasses = tuple(map(resolve, sources)), tracer.tensors.subclasses
    forward = tracer.builder.lines[start:]
    line = WithBackward(tracer, tuple(map(resolve, results)), inputs)
    call = tuple(results), tuple(map(wrap, line.cotangents)), tuple(sources)
    # The backward runs later, outside whatever has turned overrides off.
    before, subclasses.are_overrides_on = subclasses.are_overrides_on, True
    with without_effects(tracer, line.cotangents), torch_internals.without_autocast():
        gradients = _Opening(tracer).run(torch_internals.run_backward, call, {})
    subclasses.are_overrides_on = before
    if any(type(x) is Shell for x in gradients):
        raise Unsupported("a gradient is a subclass")
    saved = line.finish(tuple(None if x is None else resolve(x) for x in gradients))
    lines = [*forward, *tracer.builder.lines[line.index + 1 :]]
    if descendants(lines, inputs).difference(reached_from(lines, inputs)).intersection(saved):
        raise Unsupported("its backward could not be differentiated again")
    return line.outputs


@handles(torch_internals.make_wrapper_subclass)
def _make_wrapper(tracer: Tracer, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    layout, kwargs = Arguments(tracer, "").convert_call(args, kwargs)
    if any(value for name, value in kwargs.items() if "dispatch" in name or name == "storage_size"):
        raise Unsupported(f"a {kind.__name__} keeps its own metadata", Obstacle.UNUSUAL_TENSOR)
    try:
        shell = torch_internals.make_wrapper_subclass(Shell, *layout, **kwargs)
    except (TypeError, RuntimeError) as error:
        raise Failed(f"making a {kind.__name__} raises {type(error).__name__}") from None
    if shell.layout is not torch.strided:
        raise Unsupported(f"a {kind.__name__} is sparse or the like", Obstacle.UNUSUAL_TENSOR)
    return tracer.tensors.subclasses.stand_in(kind, shell, make_wrapper)


@handles(torch_internals.return_and_correct_aliasing)
def _correct_aliasing(tracer: Tracer, operator: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """It also makes a view share its base's storage, in which a wrapper has nothing."""
    schema = torch_internals.schema(operator)
    written = [x.alias_info is not None and x.alias_info.is_write for x in schema.returns]
    if not any(written):
        return out
    if written != [True] or written_names(operator) != [schema.arguments[0].name]:
        raise Unsupported(f"{operator} writes to a tensor that wraps others")
    return tracer.sequences.item(args, 0)
