"""`x.data = value`: the tensor keeps its history, and takes the other's memory."""

from __future__ import annotations

from typing import Any

from thunder_like import torch_internals
from thunder_like.capture.effects.subclasses import write_plainly
from thunder_like.capture.tracer import Tracer
from thunder_like.ir import Obstacle, TensorProxy, Unsupported
from thunder_like.ops import structure
from thunder_like.ops.recording import unwrap, wrap
from thunder_like.ops.recording.aliasing import Alias
from thunder_like.transforms.autodiff.pullback import reached_from


def assign_data(tracer: Tracer, tensor: Any, value: Any) -> None:
    tensors, known = tracer.tensors, tracer.outside.find(tensor)
    target, source = (tensors.wrapper(x, tracer.steps) for x in (tensor, value))
    if source.alias.is_same_as(target.alias):  # as after `x.data *= mask`
        return
    old, new, alias = unwrap(target), unwrap(source), source.alias.detached()
    has_gradient = target.requires_grad or known in tensors.gradients
    # Autograd saves the tensor itself, so it would see the new values. Autocast keeps the old ones.
    may_be_kept = known is None or torch_internals.is_any_autocast_enabled()
    if (
        (has_gradient and (new.dtype != old.dtype or new.shape != old.shape))
        or (new.device, source.is_inference()) != (old.device, target.is_inference())
        or source.is_conj()
        or alias.is_borrowed()
        or (may_be_kept and _is_operand_of_a_node(tracer, old))
    ):
        raise Unsupported("data of a tensor is written", Obstacle.REAL_TENSOR)
    data = replacement = wrap(new, alias)
    if target.requires_grad:
        replacement = wrap(new, Alias(None, alias, (structure.keep_history, (old,))), True)
    if known is None:
        torch_internals.replace_metadata(target, replacement)
        target.alias = replacement.alias
        tensors.overwritten.append(old)
    else:
        known.is_changed = True
        tensors.subclasses.bind(tensor, replacement)
        tensors.actions.append((f"{known.path}.data", write_plainly, tensor, "data", data))
    tensors.recorder.writes += 1


def _is_operand_of_a_node(tracer: Tracer, x: TensorProxy) -> bool:
    lines = tracer.builder.lines
    readers = [line for line in lines if line.tracked and x in line.inputs]
    if not readers:
        return False
    needs = reached_from(lines, [x for x in tracer.tensors.by_proxy if x.requires_grad])
    return any(not needs.isdisjoint(line.outputs) for line in readers)
