"""Activation checkpoints. The block is traced once, and the backward recomputes its lines."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils.checkpoint

from thunder_like.capture.effects.reaching import Snapshot, reachable
from thunder_like.capture.handlers import handles
from thunder_like.capture.torch.statistics import Statistics
from thunder_like.capture.torch.whole_calls import (
    as_a_whole,
    finish_call,
    needs_gradient,
    proxy_of,
    without_effects,
)
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_instance, is_tensor
from thunder_like.ir import TensorProxy, Unsupported


@handles(torch.utils.checkpoint.checkpoint)
def _checkpoint(
    tracer: Tracer, function: Any, /, *args: Any, use_reentrant: Any = None, **kwargs: Any
) -> Any:
    with as_a_whole(tracer, "a checkpoint"):
        if use_reentrant is None or "context_fn" in kwargs:
            raise Unsupported("it has a context_fn, or use_reentrant is not given")
        if use_reentrant and not any(needs_gradient(tracer, x) for x in args):
            raise Unsupported("it is reentrant, and no argument requires a gradient")
        options = ("preserve_rng_state", "determinism_check", "debug", "early_stop")
        kwargs = {name: value for name, value in kwargs.items() if name not in options}
        if not torch.is_grad_enabled():
            return finish_call(tracer, function, args, kwargs)
        built = tracer.builder
        outer, built.recompute = built.recompute, built.recompute or len(built.lines) + 1
        snapshot = (
            Snapshot(tracer.outside, tracer.tensors, function, args, kwargs)
            if use_reentrant
            else None
        )
        statistics, updated = Statistics(tracer), list[TensorProxy]()
        with without_effects(tracer, updated):
            result = finish_call(tracer, function, args, kwargs)
            updated += statistics.accept(lambda: _differentiable(tracer, result))
        if snapshot and (snapshot.has_changed() or _hides_a_history(tracer, result)):
            raise Unsupported("it is reentrant, and so only its own results get a history")
        built.recompute = outer
        statistics.repeat_in_backward()
        return result


def _differentiable(tracer: Tracer, result: Any) -> list[TensorProxy]:
    found = reachable(tracer.outside, result)
    return [proxy_of(tracer, x) for x in found if needs_gradient(tracer, x)]


def _hides_a_history(tracer: Tracer, result: Any) -> bool:
    results = tracer.sequences.items(result) if is_instance(result, tuple) else [result]
    nested = reachable(tracer.outside, *(x for x in results if not is_tensor(x)))
    return any(needs_gradient(tracer, x) for x in nested)
