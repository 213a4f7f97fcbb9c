"""Every operator that has a rule, through `jit` and each executor: values and gradients."""

import pytest
import torch
from hypothesis import given, note
from hypothesis import strategies as st

import thunder_like
from tests.ops.calls import CALLS, draw_call
from tests.ops.comparing import (
    assert_call_like_eager,
    assert_jits_like_eager,
    copied,
    described,
    eager_error,
    map_tensors,
    tensors,
)
from tests.ops.drawing import Draw, examples
from thunder_like.ops.registry import EXPANSIONS, symbol_for

pytestmark = pytest.mark.filterwarnings("ignore")


def check_operator(operator, draw, **options):
    def function(*args, **kwargs):
        return operator(*args, **kwargs)

    args, kwargs = draw_call(operator, draw)
    args, refusal = copied(args), eager_error(function, args, kwargs)
    if refusal is None and "_backward" not in str(operator):
        for x in tensors(args):
            x.requires_grad_(x.is_floating_point() and draw.integer(0, 3) < 3)
            x.requires_grad_(x.requires_grad and not eager_error(function, args, kwargs))
    note((map_tensors(described, args), kwargs))
    compiled = thunder_like.jit(function, fullgraph=refusal is None, **options)
    for _ in range(2):
        if refusal is None:
            assert_call_like_eager(compiled, function, args, kwargs)
        else:
            assert eager_error(compiled, args, kwargs) is refusal


@pytest.mark.parametrize("operator", CALLS, ids=str)
def test_torch_executor(operator):
    @examples(1)
    @given(st.data())
    def check(data):
        draw = Draw(data)
        check_operator(operator, draw, executors=["torch"], dynamic=draw.flag())

    check()


@pytest.mark.parametrize(
    "operator", [x for x in CALLS if symbol_for(x).decompose or x in EXPANSIONS], ids=str
)
def test_cpu_executor(operator):
    @examples(1)
    @given(st.data())
    def check(data):
        draw = Draw(data)
        check_operator(operator, draw, executors=["cpu"], dynamic=draw.flag())

    check()


@pytest.mark.slow
def test_torch_compile_executor():
    """Inductor takes seconds over each region, so a few operators share one."""
    aten = torch.ops.aten
    operators = [aten.addcmul.default, aten._log_softmax.default, aten.flip.default]

    def function(*calls):
        return [operator(*args) for operator, args in zip(operators, calls, strict=True)]

    @examples(1)
    @given(st.data())
    def check(data):
        draw = Draw(data, special=False)
        x = draw.tensor(draw.shape(2), torch.float32).detach().requires_grad_()
        calls = (x, draw.like(x), draw.broadcastable(x)), (x, draw.dim(x), False), (x, draw.dims(x))
        compiled = assert_jits_like_eager(function, calls, executors=["torch_compile"])
        assert "torch_compile_fusion0(" in str(thunder_like.last_traces(compiled)[-1])

    check()
