"""Gives stages that are alike and independent one launch, as in an optimizer's step."""

from collections.abc import Sequence
from typing import Any

from thunder_like.executors.triton.tiling import Form
from thunder_like.executors.triton.writing import COUNTS, Body, Call
from thunder_like.fusion.stages import Stage
from thunder_like.launch.plan import Buffer

# Each count is a kernel of its own, so a batch is filled up to the next with empty members.
MEMBER_COUNTS = (1, 4, 16)
_MOST_ARGUMENTS = 480  # a launch takes 4 KB of them


def batch(stages: Sequence[Stage], calls: Sequence[Call]) -> list[list[Call]]:
    """The calls of each launch, in a valid order. A call only ever moves to an earlier launch."""
    launches: list[list[Call]] = []
    last_read: dict[Buffer, int] = {}
    last_stored: dict[Buffer, int] = {}
    latest: dict[Any, int] = {}
    for stage, call in zip(stages, calls, strict=True):
        # Stages that fill one buffer fill different parts of it, unless they overwrite it.
        conflicts = [last_stored.get(buffer, -1) for buffer in (*stage.loads, *stage.overwrites)]
        conflicts += [last_read.get(buffer, -1) for buffer in stage.stored]
        # Members must agree on the tile, and only a flat kernel's does not depend on its sizes.
        is_flat = call.body.shape.form is Form.FLAT
        key = call.body, is_flat or repr(call.sizes[: len(COUNTS)])
        place = latest.get(key, -1)
        if place <= max(conflicts, default=-1) or len(launches[place]) == _most_members(call.body):
            place = latest[key] = len(launches)
            launches.append([])
        launches[place].append(call)
        for places, buffers in ((last_read, stage.loads), (last_stored, stage.stored)):
            places.update({buffer: max(place, places.get(buffer, 0)) for buffer in buffers})
    return launches


def _most_members(body: Body) -> int:
    arguments = len(body.pointers) + body.size_count + body.float_count
    fitting = [count for count in MEMBER_COUNTS if count * arguments <= _MOST_ARGUMENTS]
    return max(fitting, default=1)
