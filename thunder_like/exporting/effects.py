"""Finds what a traced call does to Python's objects, which an exported program cannot do."""

from collections.abc import Iterator
from typing import Any

from thunder_like.capture.effects.mappings import base_of
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import differs, is_constant, is_set
from thunder_like.interpreter import NULL


def changes(tracer: Tracer) -> Iterator[str]:
    """What the call has changed so far. Libraries often set a value and then put it back."""
    for overlay in tracer.mappings.overlays.values():
        mapping, path = overlay.known.value, overlay.known.path
        for key, value in tracer.mappings.latest(overlay).items():
            if not _is_same(value, base_of(mapping).get(mapping, key, NULL)):
                yield f"{path}.{key}".removeprefix(".") if type(key) is str else f"{path}[{key!r}]"
    for shadow in tracer.sequences.shadows.values():
        old, new = shadow.known.value, shadow.contents
        is_changed = shadow.known.is_changed and new is not None
        if shadow.appended or (
            is_changed and not (len(new) == len(old) and all(map(_is_same, new, old)))
        ):
            yield shadow.known.path
    for known, value in tracer.cell_writes.items():
        if known.value == type(known.value)() or not _is_same(value, known.value.cell_contents):
            yield "a nonlocal variable"
    for (known, slot), value in tracer.field_writes.items():
        if not (is_set(slot, known.value) and _is_same(value, slot.__get__(known.value))):
            yield f"{known.path}.{slot.__name__}"
    for (kind, name), value in tracer.classes.writes.items():
        if not _is_same(value, vars(kind).get(name, NULL)):
            yield f"{kind.__name__}.{name}"
    for known in tracer.tensors.gradients:
        yield f"{known.path}.grad"
    for path, *_ in tracer.tensors.actions:
        yield path
    for known in tracer.generator_shadows:
        yield known.path
    for setter, *_ in tracer.modes.changes():
        yield f"a mode of torch's, with {setter.__name__}"


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (is_constant(new) and not differs(old, new))
