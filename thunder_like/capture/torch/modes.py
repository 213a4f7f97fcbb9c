"""The functions that set torch's modes, or ask about them."""

from __future__ import annotations

from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.modes import SETTINGS
from thunder_like.capture.handlers import handles, handles_each
from thunder_like.capture.pure import plain
from thunder_like.capture.python.ambient import ask
from thunder_like.capture.stops import natively
from thunder_like.capture.tracer import Tracer


@handles_each(*SETTINGS)
def _set(tracer: Tracer, setter: Any, *args: Any) -> None:
    tracer.modes.set(setter, plain(tracer, args))


@handles_each(
    *SETTINGS.values(), torch_internals.is_common_autocast_enabled, torch.get_default_dtype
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
