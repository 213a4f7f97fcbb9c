"""Random NumPy programs against NumPy. `NUMPY_TEST_PROGRAMS` says how many."""

import os

import numpy as np
import pytest

import thunder_like
from tests.capture.numpy_programs import assert_same_arrays, define, inputs, program

COUNT = int(os.environ.get("NUMPY_TEST_PROGRAMS", "36"))


@pytest.mark.parametrize(
    ("seeds", "options"),
    [
        (range(0, COUNT), {"executors": ["torch"]}),
        (range(COUNT, COUNT + COUNT // 4), {"executors": ["torch"], "dynamic": True}),
        (range(2 * COUNT, 2 * COUNT + COUNT // 6), {}),
    ],
    ids=["static", "symbolic", "fused"],
)
def test_random_programs(seeds, options):
    whole = 0
    for seed in seeds:
        function = define(source := program(seed))
        jitted = thunder_like.jit(function, **options)
        for call in range(2):
            ours, theirs = inputs(seed, call), inputs(seed, call)
            try:
                with np.errstate(all="ignore"):
                    assert_same_arrays([*jitted(*ours), *ours], [*function(*theirs), *theirs])
            except Exception as error:
                error.add_note(f"seed {seed}:\n{source}")
                raise
        whole += not thunder_like.explain(jitted).breaks
    assert whole >= len(seeds) // 2  # the others use what torch lacks, such as reversed results
