"""State that is no object's: torch's modes, and what only a getter can reach."""

from __future__ import annotations

import contextvars
import functools
import logging
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from thunder_like import torch_internals
from thunder_like.capture import polyfills
from thunder_like.capture.guards import Guards, Source, Stability
from thunder_like.capture.handlers import DECLINED, handles, handles_each, natively
from thunder_like.capture.misses import Change, Miss
from thunder_like.capture.pure import plain
from thunder_like.capture.stops import NotPlain, Unbuildable
from thunder_like.capture.values import SymbolicSize, instance_dict, is_constant, is_tensor, type_of
from thunder_like.interpreter import NULL, Raised
from thunder_like.ir import IntegerProxy, Unsupported
from thunder_like.ir.numbers import current, hint
from thunder_like.ir.printing import tuple_text

if TYPE_CHECKING:
    from thunder_like.capture.tracer import Tracer

# Each setter with its getter, which takes the same arguments but the last.
_SETTINGS: dict[Any, Callable[..., Any]] = {
    torch_internals.set_grad_enabled: torch.is_grad_enabled,
    torch.set_autocast_enabled: torch.is_autocast_enabled,
    torch.set_autocast_dtype: torch.get_autocast_dtype,
    torch.set_autocast_cache_enabled: torch.is_autocast_cache_enabled,
    **torch_internals.ATTENTION_SWITCHES,
}
_GETTERS = (
    torch.get_default_device, torch.cuda.is_available, torch.cuda.current_device,
    torch.cuda.device_count, torch.cuda.is_bf16_supported, torch.cuda.get_device_capability,
    torch.cuda.amp.common.amp_definitely_not_available,
    torch.cuda.is_current_stream_capturing, torch.accelerator.current_accelerator,
    torch.accelerator.is_available, torch.distributed.is_available, os.getpid,
    sys.getrecursionlimit, threading.get_ident, threading.current_thread, weakref.ref.__call__,
    type.__subclasses__,
    *(getattr(torch.distributed, name) for name in ("is_initialized", "get_rank", "get_world_size")
      if torch.distributed.is_available()),
)  # fmt: skip


# They keep their answers in caches, behind locks and weak references.
_GETTER_CODE = (
    functools.singledispatch(len).dispatch.__code__,
    logging.Logger.isEnabledFor.__code__,
)


def _modes() -> dict[str, Any]:
    devices = ("cpu", "cuda")
    return {
        "grad mode": torch.is_grad_enabled(),
        **{f"autocast on {name}": torch.is_autocast_enabled(name) for name in devices},
        **{f"the dtype of autocast on {name}": torch.get_autocast_dtype(name) for name in devices},
        "the default dtype": torch.get_default_dtype(),
        "the number of threads": torch.get_num_threads(),
        "determinism": torch.are_deterministic_algorithms_enabled(),
    }


class Modes:
    """Torch calls must be recorded under the modes that the program sets, so those are really set.

    They are put back when tracing ends, and the segment sets them again after it has run.
    """

    def __init__(self, guards: Guards) -> None:
        self._originals: dict[tuple[Any, ...], Any] = {}
        self._guards, self._attention = guards, torch_internals.attention_settings()
        self.nesting = 0
        self.variables: dict[Any, Any] = {}  # context variables, with the token that set each
        before = _modes()

        def describe(names: dict[str, Any]) -> Miss:
            changes = [
                f"{k} was {before[k]}, and is now {v}"
                for k, v in _modes().items()
                if v != before[k]
            ]
            return Miss((*changes, "a global setting of torch's has changed")[0], Change.MODE)

        check = guards.constant(torch_internals.GlobalStateGuard().check, "modes_are_as_traced")
        guards.forbid(f"not {check}()", describe)
        level = f"{guards.constant(torch_internals.forward_ad)}.{torch_internals.FORWARD_AD_LEVEL}"
        guards.forbid(f"{level} >= 0", "forward-mode differentiation is on")
        if modes := torch_internals.function_modes():
            getter = guards.constant(torch_internals.function_modes)
            guards.require_equal(Source(f"{getter}()", "the default device"), modes)

    def guard_attention(self) -> None:
        """Few programs depend on these switches, so they are guarded on demand."""
        getter = self._guards.constant(torch_internals.attention_settings)
        source = Source(f"{getter}()", "the choice of attention kernels")
        self._guards.require_equal(source, self._attention)

    def get(self, getter: Any, args: tuple[Any, ...]) -> Any:
        if getter in torch_internals.ATTENTION_SWITCHES.values():
            self.guard_attention()
        return natively(getter, *args)

    def set(self, setter: Any, args: tuple[Any, ...]) -> Any:
        """Return the previous value."""
        before = self.get(_SETTINGS[setter], args[:-1])
        natively(setter, *args)
        # It would hand out casts to the previous dtype, or in torch 2.10 casts with no history.
        if setter in (torch.set_autocast_dtype, torch_internals.set_grad_enabled):
            torch.clear_autocast_cache()
        self._originals.setdefault((setter, *args[:-1]), before)
        return before

    def changes(self) -> list[tuple[Any, ...]]:
        """The calls that lead from the original modes to the program's."""
        return [
            (setter, *args, now)
            for (setter, *args), before in self._originals.items()
            if (now := _SETTINGS[setter](*args)) != before
        ]

    def restore(self) -> list[tuple[Any, ...]]:
        """Return the calls that would undo this."""
        calls = self.changes()
        for setter, *args, _ in calls:
            setter(*args, self._originals[setter, *args])
        self._originals.clear()
        step = torch.autocast_increment_nesting if self.nesting > 0 else _leave_autocast
        return calls + [(step,)] * abs(self.nesting)


def _leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()


@handles_each(*_SETTINGS)
def _set(tracer: Tracer, setter: Any, *args: Any) -> None:
    tracer.modes.set(setter, plain(tracer, args))


@handles_each(
    *_SETTINGS.values(), torch_internals.is_common_autocast_enabled, torch.get_default_dtype
)
def _get(tracer: Tracer, getter: Any, *args: Any) -> Any:
    return tracer.modes.get(getter, plain(tracer, args))


@handles_each(torch.autocast_increment_nesting, torch.autocast_decrement_nesting)
def _nest(tracer: Tracer, function: Any) -> Any:
    tracer.modes.nesting += 1 if function is torch.autocast_increment_nesting else -1
    return ask(tracer, torch_internals.autocast_nesting) + tracer.modes.nesting


@handles(torch.clear_autocast_cache)
def _clear_autocast_cache(tracer: Tracer) -> None:
    """While tracing it holds traced tensors, and compiled code does not use it."""
    torch.clear_autocast_cache()


@handles(torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling)
def _is_compiling(tracer: Tracer) -> bool:
    """Optimizers are traced as eager runs them. Their other path does its sums in float32."""
    return not str(tracer.frames[-1].globals.get("__name__")).startswith("torch.optim.")


@handles(torch.jit.is_scripting, torch.jit.is_tracing, torch.compiler.is_exporting)
def _is_exporting(tracer: Tracer) -> bool:
    return False


@handles(torch_internals.log_api_usage)
def _log_api_usage(tracer: Tracer, event: Any) -> None:
    """Only the first call has an effect."""
    natively(torch_internals.log_api_usage, plain(tracer, event))


@handles(warnings.warn)
def _warn(
    tracer: Tracer, message: Any, category: Any = None, stacklevel: Any = 1, **others: Any
) -> Any:
    """Unless it could raise, a warning can wait until the segment has run."""
    category = plain(tracer, category or UserWarning)
    if others or type_of(message) is not str or ask(tracer, _may_raise, category):
        return DECLINED
    frames = [frame for frame in tracer.frames if id(frame.globals) not in polyfills.NAMESPACES]
    if not frames:
        return DECLINED
    frame = frames[-min(max(plain(tracer, stacklevel), 1), len(frames))]
    place = frame.code.original.co_filename, frame.line, tracer.namespace(frame)
    tracer.warnings.append((_warn_at, message, category, *place))
    return None


def _may_raise(category: type[Warning]) -> bool:
    return any(entry[0] == "error" and issubclass(category, entry[2]) for entry in warnings.filters)


def _warn_at(message: str, category: Any, file: str, line: int, namespace: dict[str, Any]) -> None:
    registry = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, namespace.get("__name__"), registry)


def _has_changed(tracer: Tracer, value: Any) -> bool:
    """Whether native code would miss one of the segment's writes to it, or to its attributes."""
    known = tracer.outside.find(value)
    has_attributes = type(value).__dictoffset__ and not issubclass(type(value), type)
    return bool(
        (known and known.is_changed)
        or (has_attributes and tracer.mappings.has_written(instance_dict(value)))
    )


def _spell(tracer: Tracer, value: Any) -> tuple[str, Any]:
    known = tracer.outside.find(value)
    if known is not None and not is_tensor(value) and not isinstance(value, list | tuple):
        if _has_changed(tracer, value):
            raise NotPlain(f"{known.path} is given to native code after the trace has changed it")
        return known.name, value
    if type(value) is tuple and not is_constant(value):
        parts = [_spell(tracer, item) for item in tracer.sequences.items(value)]
        return tuple_text([text for text, _ in parts]), tuple([item for _, item in parts])
    if type(value) is SymbolicSize:
        text, sizes = _spell(tracer, tuple(value))
        return f"torch.Size({text})", torch.Size(sizes)
    if type(value) is IntegerProxy and type(value := current(value)) is IntegerProxy:
        return value.text, hint(value)
    value = plain(tracer, value)
    if not is_constant(value):
        raise NotPlain(f"a {type(value).__name__} is given to native code")
    return tracer.guards.literal(value), value


@handles_each(*_GETTERS)
def ask(tracer: Tracer, getter: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that changes nothing. The prologue will call it too, and guard the answer."""
    positional = [_spell(tracer, argument) for argument in args]
    keywords = {name: _spell(tracer, argument) for name, argument in kwargs.items()}
    known = tracer.outside.find(getter) or tracer.outside.trust(getter)
    if type(cached := getattr(getter, "__wrapped__", None)) is types.FunctionType:
        is_stale = any(_has_changed(tracer, cell) for cell in cached.__closure__ or ())
        names = cached.__code__.co_names
        if is_stale or any(tracer.mappings.has_written(cached.__globals__, x) for x in names):
            raise Unsupported(f"{known.path} reads a variable that the trace has changed")
    try:
        answer = getter(*(x for _, x in positional), **{k: x for k, (_, x) in keywords.items()})
    except Exception as error:
        raise Unsupported(f"{known.path} raised {type(error).__name__}") from None
    texts = [text for text, _ in positional] + [
        f"**{{{k!r}: {v}}}" for k, (v, _) in keywords.items()
    ]
    expression = path = f"{known.name}({', '.join(texts)})"
    if cached is not None:
        tracer.outside.guard_numbers()  # so that it gets no sizes that the program keeps from it
        modes = tracer.guards.literal(tuple(tracer.modes.changes()))
        arguments = ", ".join([known.name, modes, *texts])
        expression = f"{tracer.guards.constant(_cached_answer)}({arguments})"
    if cached is not None and texts:
        # Its numbers can become symbolic only under a path that does not change with the arguments.
        calls = tracer.cached_calls.setdefault(known, {})
        path = f"{known.name}(... of call {calls.setdefault(expression, len(calls) + 1)})"
    return tracer.outside.load(answer, Source(expression, path, Stability.IN_LIBRARY))


def _cached_answer(getter: Any, modes: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    """It may be computed now, and kept, so the modes must be the program's. NULL if it raises."""
    if modes:
        setter, *where, value = modes[0]
        before = _SETTINGS[setter](*where)
        setter(*where, value)
        torch.clear_autocast_cache()
        try:
            return _cached_answer(getter, modes[1:], *args, **kwargs)
        finally:
            setter(*where, before)
            torch.clear_autocast_cache()
    try:
        return getter(*args, **kwargs)
    except Exception:
        return NULL


def is_getter(function: Any) -> bool:
    if type(function) is types.BuiltinFunctionType:
        return torch_internals.is_state_query(function)
    if type(function) is types.FunctionType:
        return function.__code__ in _GETTER_CODE
    return type(function) is type(functools.cache(len))


class _Token:
    def __init__(self, previous: Any) -> None:
        self.previous = previous


@handles(contextvars.ContextVar.get)
def _get_variable(tracer: Tracer, variable: Any, *default: Any) -> Any:
    known = tracer.outside.find(variable)
    if known in tracer.modes.variables:
        return tracer.modes.variables[known][0]
    if known is None:
        return DECLINED
    known.is_compared = True
    found = ask(tracer, _variable_value, variable, bool(default))
    if found is NULL and not default:
        raise Raised(LookupError(variable))
    return default[0] if found is NULL else found


def _variable_value(variable: contextvars.ContextVar[Any], has_default: bool) -> Any:
    try:
        return variable.get(NULL) if has_default else variable.get()
    except LookupError:
        return NULL


@handles(contextvars.ContextVar.set)
def _set_variable(tracer: Tracer, variable: Any, value: Any) -> Any:
    known = tracer.outside.find(variable)
    if known is None:
        return DECLINED
    known.is_compared = True
    token = _Token(tracer.modes.variables.get(known))
    tracer.modes.variables[known] = value, token
    tracer.unbuildable[id(token)] = "a context variable is set"
    return token


@handles(contextvars.ContextVar.reset)
def _reset_variable(tracer: Tracer, variable: Any, token: Any) -> Any:
    known, variables = tracer.outside.find(variable), tracer.modes.variables
    if type(token) is not _Token or known not in variables:
        return DECLINED
    if variables[known][1] is not token:
        raise Unbuildable(token, "context variables are reset out of order")
    variables[known] = token.previous
    if token.previous is None:
        del variables[known]
    return None
