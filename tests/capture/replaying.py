"""Checks that replaying a model's layers captures just what interpreting each of them does."""

import re
from typing import NamedTuple

import pytest

from tests.checking import assert_like_eager
from thunder_like.capture.blocks.replay import Replay
from thunder_like.capture.blocks.reuse import Blocks
from thunder_like.capture.epilogue import Epilogue
from thunder_like.runtime.segments import Segment


class Replays(NamedTuple):
    finished: int
    diverged: int


def assert_replays_as_interpreted(scenario, **options):
    """Run `scenario(jit)` eagerly, with replays and without. Return how many there were."""
    options = {"executors": ["torch"], "fullgraph": True, **options}
    run, outcomes = Replay.run, []

    def counting_run(replay):
        outcomes.append(False)
        result = run(replay)
        outcomes[-1] = True
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Replay, "run", counting_run)
        replayed = _generated_code(scenario, options)
        patch.setattr(Blocks, "_may_be_a_layer", lambda blocks, module: False)
        interpreted = _generated_code(scenario, options)
    assert replayed
    for got, want in zip(replayed, interpreted, strict=True):
        for got_line, want_line in zip(got, want, strict=True):
            assert got_line == want_line
    return Replays(outcomes.count(True), outcomes.count(False))


def _generated_code(scenario, options):
    """The lines of each segment's prologue, captured trace and epilogue."""
    initialize, write_epilogue, epilogues, found = Segment.__init__, Epilogue.listing, [], []

    def noting_epilogue(epilogue, calls):
        epilogues.append(write_epilogue(epilogue, calls))
        return epilogues[-1]

    def noting_segment(segment, *args):
        initialize(segment, *args)
        traces = segment.compilation.stages[:1]
        flags = [
            (x.tracked, x.recompute) for t in traces for n in t.lines for x in (n, *n.children)
        ]
        parts = segment.stop, segment.catches, segment.guards, *traces, *epilogues[-1:], flags
        found.append(_normalized("\n".join(map(str, parts))).splitlines())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Epilogue, "listing", noting_epilogue)
        patch.setattr(Segment, "__init__", noting_segment)
        assert_like_eager(scenario, **options)
    return found


def _normalized(text):
    """Without addresses, and without the numbers that tell equal devices apart.

    Tensors are numbered again, since an attempt at a torch call that fails leaves a gap.
    """
    numbers = {}
    text = re.sub(r"\d{10,}", "address", re.sub(r"\bdevice_\d+", "device", text))
    return re.sub(r"\bt\d+\b", lambda name: f"t{numbers.setdefault(name[0], len(numbers))}", text)
