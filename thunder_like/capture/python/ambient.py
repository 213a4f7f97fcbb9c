"""State that is no object's: warnings, context variables, and what only a getter can reach."""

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
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture import polyfills
from thunder_like.capture.effects.modes import SETTINGS
from thunder_like.capture.guards.outside import UNTRACKED
from thunder_like.capture.guards.prologue import Source, Stability
from thunder_like.capture.handlers import DECLINED, handles, handles_each
from thunder_like.capture.pure import plain
from thunder_like.capture.stops import NotPlain, Unbuildable
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import SymbolicSize, instance_dict, is_constant, is_tensor, type_of
from thunder_like.interpreter import NULL, Raised
from thunder_like.ir import IntegerProxy, Unsupported
from thunder_like.ir.numbers import current, hint
from thunder_like.ir.printing import tuple_text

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
    tracer.outside.touch(UNTRACKED)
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
        if texts:  # its numbers can become symbolic only under a path without the arguments
            calls = tracer.cached_calls.setdefault(known, {})
            path = f"{known.name}(... of call {calls.setdefault(expression, len(calls) + 1)})"
    return tracer.outside.load(answer, Source(expression, path, Stability.IN_LIBRARY))


def _cached_answer(getter: Any, modes: tuple[Any, ...], /, *args: Any, **kwargs: Any) -> Any:
    """It may be computed now, and kept, so the modes must be the program's. NULL if it raises."""
    if modes:
        setter, *where, value = modes[0]
        before = SETTINGS[setter](*where)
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
