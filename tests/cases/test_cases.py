"""Programs drawn from the faults that users of JIT compilers report."""

import inspect

import pytest

import thunder_like
from tests.cases import autograd_cases, numerics_cases, state_cases
from tests.checking import assert_like_eager
from thunder_like.ir import Obstacle

CASES = {
    name: case
    for module in (state_cases, autograd_cases, numerics_cases)
    for name, case in vars(module).items()
    if inspect.isfunction(case) and case.__module__ == module.__name__ and not name.startswith("_")
}
# These need a real value or a real tensor part of the way through. All others are one trace.
WITH_BREAKS = {
    "branch_follows_tensor_value",
    "custom_function_that_writes_in_place_joins_the_graph",
    "inputs_that_start_to_alias_are_seen",
    "intermediate_hook_and_retain_grad_work",
    "print_runs_on_every_call_with_real_values",
}
# The test must not hold what these expect to see collected.
UNOBSERVED = {"dropped_module_is_collected"}


def test_no_case_is_lost():
    assert len(CASES) == 61
    assert CASES.keys() >= WITH_BREAKS | UNOBSERVED


@pytest.mark.parametrize("name", sorted(CASES.keys() - UNOBSERVED))
def test_case(name):
    jitted = assert_like_eager(CASES[name], fullgraph=name not in WITH_BREAKS)
    for one in jitted if isinstance(jitted, list) else [jitted]:
        compiler = one._jit_compiler
        segments = [
            s for place in (compiler.entry, *compiler.places.values()) for s in place.segments
        ]
        assert any(segment.program for segment in segments)
        assert all(stop.obstacle is Obstacle.RAISES for stop in compiler.native)


@pytest.mark.parametrize("name", sorted(UNOBSERVED))
def test_case_that_watches_lifetimes(name):
    assert all(CASES[name](lambda target: thunder_like.jit(target, fullgraph=True)))
