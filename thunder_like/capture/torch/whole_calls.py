"""For calls that are traced whole or not at all, since torch must see them from start to end."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from thunder_like.capture.effects.reaching import Snapshot
from thunder_like.capture.handlers import handles
from thunder_like.capture.polyfills import torch_parts
from thunder_like.capture.recording.tensor_methods import read_property
from thunder_like.capture.stops import Earlier
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_tensor
from thunder_like.interpreter import NULL
from thunder_like.ir import Obstacle, TensorProxy, Unsupported
from thunder_like.ops.recording import resolve


@contextlib.contextmanager
def as_a_whole(tracer: Tracer, what: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        raise Earlier(*undoing_of(tracer, what, str(error)), Obstacle.WHOLE_FUNCTION) from None


def undoing_of(tracer: Tracer, what: str, why: str) -> tuple[int, str]:
    """The step before which the segment has to end, for the current call to run natively."""
    return tracer.steps, f"{what} runs natively, because {why}"


def finish_call(tracer: Tracer, function: Any, args: Sequence[Any], kwargs: Any = None) -> Any:
    """Trace a call to its end now, where `tracer.call` may only give a frame for it."""
    depth = len(tracer.frames)
    call = function, tuple(args), kwargs or {}
    tracer.frames.append(tracer.call(torch_parts.call_or_give_up, call, {}))
    tracer.run(depth)
    return tracer.frames[-1].stack.pop()


@handles(torch_parts.give_up)
def _give_up(tracer: Tracer, error: BaseException) -> None:
    raise Unsupported(f"it raises {type(error).__name__}", Obstacle.RAISES)


def _effects(tracer: Tracer) -> list[Any]:
    """What the segment has changed outside so far, without what it has changed back."""
    written = {
        (overlay.known, key): id(value)
        for overlay in tracer.mappings.overlays.values()
        if overlay.writes
        for key, value in tracer.mappings.latest(overlay).items()
        if value is not dict.get(overlay.known.value, key, NULL)
    }
    contents = [
        (len(shadow.appended), list(map(id, shadow.contents or ())))
        for shadow in tracer.sequences.shadows.values()
        if shadow.known.is_changed
    ]
    tensors = tracer.tensors
    others = tracer.cell_writes, tracer.field_writes, tracer.classes.writes, tensors.gradients
    identities = [list(map(id, writes.values())) for writes in others]
    return [written, contents, identities, len(tracer.generator_shadows), len(tensors.actions)]


@contextlib.contextmanager
def without_effects(tracer: Tracer, new: Sequence[TensorProxy] = ()) -> Iterator[None]:
    """Eager runs this code during the backward, so its effects would come at another time."""
    lines, overwritten = tracer.builder.lines, tracer.tensors.overwritten
    effects, start, writes = _effects(tracer), len(lines), len(overwritten)
    yield
    made = {*new, *(x for line in lines[start:] for x in line.outputs)}
    if _effects(tracer) != effects or not made.issuperset(overwritten[writes:]):
        raise Unsupported("it changes something that outlives it")


def call_without_effects(tracer: Tracer, function: Any, args: Sequence[Any]) -> Any:
    """For a function that is traced once, however often it is to run."""
    written = [tracer.mappings.latest(x) for x in tracer.mappings.overlays.values() if x.writes]
    roots = function, args, written, [*tracer.cell_writes.values()]
    snapshot = Snapshot(tracer.outside, tracer.tensors, *roots)
    ambient = tracer.modes.changes(), len(tracer.warnings)
    with without_effects(tracer):
        result = finish_call(tracer, function, args)
    if snapshot.has_changed() or (tracer.modes.changes(), len(tracer.warnings)) != ambient:
        raise Unsupported("it changes something that outlives it")
    return result


def needs_gradient(tracer: Tracer, value: Any) -> bool:
    return is_tensor(value) and bool(read_property(tracer, value, "requires_grad"))


def proxy_of(tracer: Tracer, tensor: Any) -> Any:
    return resolve(tracer.tensors.wrapper(tensor, tracer.steps))
