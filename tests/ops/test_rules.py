"""Shape rules and decompositions against eager's kernels, with no executor in between."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

from tests.ops.calls import CALLS, draw_call, one_line
from tests.ops.comparing import (
    assert_same_metadata,
    assert_same_values,
    described,
    map_tensors,
    tensors,
)
from tests.ops.drawing import Draw, examples
from thunder_like.ir import Tag
from thunder_like.ir.proxies import leaves, tensors_in
from thunder_like.ops.lowering import lower_to_prims, prims_of

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def run_as_prims(trace, args):
    return lower_to_prims(trace)(*tensors(args))


def check_refusal(operator, args, kwargs):
    """What eager refuses must fail in the shape rule, or be sure to fail when it runs."""
    try:
        trace = one_line(operator, args, kwargs)
    except Exception:
        return
    assert trace.lines[0].has(Tag.MAY_RAISE)
    if prims_of(trace.lines[0]) is not None:
        with pytest.raises((RuntimeError, IndexError)):
            run_as_prims(trace, args)


def check_rules(operator, args, kwargs):
    try:
        expected = leaves(operator(*args, **kwargs))
    except (RuntimeError, IndexError, ValueError):
        check_refusal(operator, args, kwargs)
        return
    trace = one_line(operator, args, kwargs)
    assert [x is None for x in trace.output] == [x is None for x in expected]
    for proxy, result in zip(tensors_in(trace.output), tensors(expected), strict=True):
        assert_same_metadata(proxy, result)
    if prims_of(trace.lines[0]) is not None:
        for actual, result in zip(
            tensors(run_as_prims(trace, args)), tensors(expected), strict=True
        ):
            assert_same_values(actual, result, tensors(args))


@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_rules_agree_with_eager(operator):
    @examples(5)
    @given(st.data())
    def check(data):
        args, kwargs = draw_call(operator, Draw(data))
        note((map_tensors(described, args), kwargs))
        check_rules(operator, args, kwargs)

    check()


def test_an_operator_with_two_results_takes_its_layout_from_the_same_operand():
    grad, x, slope = torch.randn(3, 3), torch.randn(3).expand(3, 3), torch.randn(3, 3).T
    operator = torch.ops.aten._prelu_kernel_backward.default
    traced = one_line(operator, (grad, x, slope), {}).output
    for actual, expected in zip(tensors_in(traced), operator(grad, x, slope), strict=True):
        assert_same_metadata(actual, expected)
