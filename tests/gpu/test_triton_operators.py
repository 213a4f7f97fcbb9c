"""The operator tests, the random programs and the behaviour cases, on the Triton executor."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.cases.test_cases import CASES, UNOBSERVED, WITH_BREAKS
from tests.checking import assert_like_eager
from tests.gpu.launching import DEVICE
from tests.ops.drawing import Draw, examples
from tests.ops.fusible_operators import OPERATORS, check_operator
from tests.ops.fusible_programs import check_random_program
from tests.ops.test_programs import check_program
from thunder_like.executors.selection import resolve

pytestmark = pytest.mark.filterwarnings("ignore")
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="these programs make CPU tensors")


@pytest.mark.parametrize("operator", OPERATORS, ids=str)
def test_operator(operator):
    if DEVICE == "cuda" and "log_sigmoid_forward" in str(operator):
        pytest.skip("it decomposes only on a CPU")
    check_operator(operator, resolve(["triton"])[0], DEVICE)


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUSER_TEST_PROGRAMS", 40))))
def test_random_program(seed):
    check_random_program(seed, "triton", 20_000 if DEVICE == "cpu" else 400_000, DEVICE)


@on_the_host
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])
def test_programs_with_views_and_writes(dynamic):
    traced = []

    @examples(15)
    @given(st.data())
    def check(data):
        traced.append(bool(check_program(Draw(data), "triton", dynamic)[1].segments))

    check()
    assert sum(traced) >= 0.9 * len(traced)


@on_the_host
@pytest.mark.parametrize("name", sorted(CASES.keys() - UNOBSERVED))
def test_case(name):
    assert_like_eager(CASES[name], executors=["triton"], fullgraph=name not in WITH_BREAKS)
