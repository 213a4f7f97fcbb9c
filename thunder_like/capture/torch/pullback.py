"""What `grad` and `vjp` come down to: natively it is autograd, and traced it is more lines."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import handles
from thunder_like.capture.recording.torch_calls import call_torch
from thunder_like.capture.torch.whole_calls import as_a_whole, finish_call, proxy_of
from thunder_like.capture.tracer import Tracer
from thunder_like.ir import BoundSymbol, TensorProxy, Unsupported
from thunder_like.ops import aten, prims, structure
from thunder_like.ops.layouts import dense_strides
from thunder_like.ops.recording import computed, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.transforms.autodiff.pullback import pull_back, reached_from


def run_and_pull_back(run: Callable[..., Any], primals: Sequence[torch.Tensor]) -> Any:
    """`run` takes copies of the primals, and returns anything, its outputs and their cotangents.

    This returns the same but for the last part, which becomes the gradients of the primals. As
    with `torch.func`, results require a gradient only if they depend on a tensor that does.
    """
    is_watched = torch.is_grad_enabled()
    with torch.enable_grad():
        roots = [
            x if is_watched and x.requires_grad else x.detach().requires_grad_() for x in primals
        ]
        sources = [x.view_as(x) for x in roots]
        extra, outputs, cotangents = run([x.clone() for x in sources])
    own = {id(root) for root, x in zip(roots, primals, strict=True) if root is not x}
    is_watched = is_watched and _has_other_leaves([*outputs, *cotangents], own)
    live = [position for position, x in enumerate(outputs) if x.requires_grad]
    results, seeds = ([group[position] for position in live] for group in (outputs, cotangents))
    gradients: Sequence[Any] = [None] * len(primals)
    if live and primals:
        gradients = torch.autograd.grad(
            results, sources, seeds, create_graph=is_watched, allow_unused=True
        )
    filled = [
        torch.zeros_like(x) if g is None else g for x, g in zip(primals, gradients, strict=True)
    ]
    return extra, [x if is_watched else x.detach() for x in outputs], filled


def _has_other_leaves(tensors: Sequence[torch.Tensor], own: set[int]) -> bool:
    pending = [torch.autograd.graph.get_gradient_edge(x).node for x in tensors if x.requires_grad]
    seen = set(pending)
    while pending:
        node: Any = pending.pop()
        if hasattr(node, "variable") and id(node.variable) not in own:
            return True
        earlier = {edge for edge, _ in node.next_functions if edge is not None} - seen
        seen |= earlier
        pending += earlier
    return False


@handles(run_and_pull_back)
def _trace(tracer: Tracer, run: Any, primals: Any) -> Any:
    built, items, is_watched = tracer.builder, tracer.sequences.items, torch.is_grad_enabled()
    with as_a_whole(tracer, "a gradient"):
        given = [proxy_of(tracer, x) for x in items(primals)]
        with tracking(is_watched):
            sources = [prims.relayout(x, dense_strides(x)) for x in given]
        start = len(built.lines)
        for x in sources:
            x.requires_grad = True  # for a gradient that is taken inside this one
        tracer.modes.set(torch_internals.set_grad_enabled, (True,))
        extra, outputs, cotangents = items(finish_call(tracer, run, [[*map(computed, sources)]]))
        tracer.modes.set(torch_internals.set_grad_enabled, (is_watched,))
        for x in sources:
            x.requires_grad = False
        outputs = list(items(outputs))
        results, seeds = ([proxy_of(tracer, x) for x in items(g)] for g in (outputs, cotangents))
        roots = [x for line in built.lines for x in line.inputs if x.requires_grad]
        watched = reached_from(built.lines, [*roots, *(x for x in seeds if x.requires_grad)])
        is_watched = is_watched and not watched.isdisjoint([*results, *seeds])
        forward = built.lines[start:]
        # Under grad mode, torch's formulas are those that can be differentiated again.
        with torch_internals.compiler_context(), torch.set_grad_enabled(is_watched):
            found = pull_back(forward, zip(results, seeds, strict=True), sources)
            gradients = [_owned(gradient, x) for gradient, x in zip(found, sources, strict=True)]
        end = start + len(forward)
        for line in built.lines[start:] if is_watched else ():
            if not _is_twice_differentiable(line):
                raise Unsupported(f"it could be differentiated again, through {line.symbol}")
        backward, built.lines[end:] = built.lines[end:], []
        for line in backward:
            built.lines.append(_tracked(line) if is_watched else replace(line, tracked=False))
    if not is_watched:
        outputs = [call_torch(tracer, torch.Tensor.detach, (x,), {}) for x in outputs]
    watched = reached_from(built.lines[end:], watched)
    return extra, outputs, [computed(x) if x in watched else wrap(x) for x in gradients]


def _owned(gradient: TensorProxy | None, source: TensorProxy) -> Any:
    if gradient is None:
        return structure.filled_like(source, 0)
    return prims.relayout(gradient, source.strides)


def _is_twice_differentiable(line: BoundSymbol) -> bool:
    is_copy = line.symbol in (prims.relayout, structure.keep_history)
    return line.symbol.is_aten or is_copy or not line.inputs


def _tracked(line: BoundSymbol) -> BoundSymbol:
    """The line as autograd would see it in a backward under `create_graph=True`."""
    # A saved result gets its history back when it is used, and every write is watched.
    if line.symbol in (aten.detach.default, structure.keep_history):
        line = replace(line, symbol=aten.alias.default, args=line.args[:1])
    return replace(line, tracked=True)
