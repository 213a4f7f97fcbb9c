"""Lets a kernel put a result where an operand was that nobody needs again.

That memory is in the cache already, so the kernel saves reading it in just to overwrite it.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from thunder_like.fusion.expressions import exact_quotient
from thunder_like.fusion.stages import Stage
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.strides import is_dense
from thunder_like.launch.plan import Buffer, first_owner
from thunder_like.launch.verification import Span, Step, span, verify_steps

_LONG_AXIS = 512  # beside which a scalar loop at its end does not matter


def reuse_memory(
    stages: Sequence[Stage], spent: Collection[Buffer], lanes: int
) -> tuple[list[Stage], dict[Buffer, Buffer]]:
    """Also return whose memory each buffer takes. Temporaries and `spent` inputs give theirs."""
    last_reader = {buffer: stage for stage in stages for buffer in stage.loads}
    store_counts = Counter(store.buffer for stage in stages for store in stage.stores)
    result: list[Stage] = []
    donors: dict[Buffer, Buffer] = {}
    for stage in stages:
        if not _can_do_without_redoing(stage, lanes):
            result.append(stage)
            continue
        dying = [
            buffer
            for buffer in stage.loads
            if last_reader[buffer] is stage
            and (buffer.is_temporary or (buffer in spent and buffer not in store_counts))
        ]
        taking = set()
        for buffer, indices in stage.stored.items():
            fitting = (d for d in dying if stage.loads[d] == indices and _fits(buffer, d))
            is_whole = store_counts[buffer] == 1 and buffer not in stage.overwrites
            if is_whole and (donor := next(fitting, None)):
                donors[buffer] = donor
                dying.remove(donor)
                taking.add(buffer)
        result.append(replace(stage, overwrites=stage.overwrites | taking) if taking else stage)
    return result, donors


def verify_stages(
    stages: Sequence[Stage],
    donors: Mapping[Buffer, Buffer],
    inputs: Iterable[Buffer],
    outputs: Iterable[Buffer],
) -> None:
    def place(buffer: Buffer) -> Span:
        return span(buffer, first_owner(buffer, donors), 0, buffer)

    given = {buffer: place(buffer) for buffer in inputs}
    # Every load of an input is of its old values, so what overwrites it is another tensor.
    new = {buffer: old._replace(tensor=object()) for buffer, old in given.items()}
    steps = [Step(writes=[*given.values()])]
    for stage in stages:
        in_step = {
            old
            for buffer, indices in stage.stored.items()
            if buffer in stage.overwrites
            and stage.loads.get(old := donors.get(buffer, buffer)) == indices
        }
        reads = [place(buffer) for buffer in stage.loads if buffer not in in_step]
        writes = [new.get(buffer) or place(buffer) for buffer in stage.stored]
        steps.append(Step(reads, writes, [*map(place, in_step)]))
    steps.append(Step([new.get(buffer) or place(buffer) for buffer in outputs]))
    buffers = {buffer for stage in stages for buffer in stage.buffers}.union(given)
    verify_steps(steps, {buffer: place(buffer).end for buffer in buffers})


def _can_do_without_redoing(stage: Stage, lanes: int) -> bool:
    """See Note [Ragged ends]."""
    extent = stage.axes[-1].extent if stage.axes else 1
    return hint(extent) >= _LONG_AXIS or exact_quotient(extent, lanes) is not None


def _fits(buffer: Buffer, donor: Buffer) -> bool:
    return (
        buffer.dtype == donor.dtype
        and same(math.prod(buffer.shape), math.prod(donor.shape))
        and all(is_dense(x.shape, x.strides) for x in (buffer, donor))
    )
