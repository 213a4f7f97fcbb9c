"""What happens around torch's fused attention kernels, which only a real GPU has."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.checking import leaf
from tests.gpu.launching import jit, lines_of, on_a_real_gpu
from tests.ops.comparing import assert_call_like_eager, copied

pytestmark = on_a_real_gpu


def fused_calls(function, *operands, **options):
    jitted, operands = jit(function, **options), copied(operands, "cuda")
    for _ in range(2):
        assert_call_like_eager(jitted, function, operands)
    return [line for line in lines_of(jitted) if line.symbol.name.endswith("_attention")]


def heads(dtype, count=4, length=64):
    return leaf(2, count, length, 32, dtype=dtype)


def past(length):
    steps = torch.arange(length, device="cuda")
    return steps[None, :] <= steps[:, None]


@pytest.mark.parametrize(
    ("mask", "is_kept"),
    [
        (lambda: past(64), False),
        (lambda: torch.where(past(64), 0, -math.inf).half().expand(2, 1, 64, 64), False),
        (lambda: (torch.arange(64, device="cuda") >= 0)[:, None].expand(2, 1, 64, 64), False),
        (lambda: past(64).T.contiguous(), True),
        (lambda: torch.where(past(64), 0, -3).half(), True),
    ],
    ids=["causal", "added", "idle", "future", "soft"],
)
def test_a_constant_mask_is_dropped_only_if_it_says_nothing_more(mask, is_kept):
    def f(*operands):
        return F.scaled_dot_product_attention(*operands, attn_mask=mask()).contiguous()

    (call,) = fused_calls(f, *(heads(torch.float16) for _ in range(3)))
    assert len(call.inputs) == 3 + is_kept


@pytest.mark.parametrize("length", [64, 1])
def test_repeated_heads_are_not_copied(length):
    def f(query, key, value, mask):
        key, value = (
            x[:, :, None].expand(2, 2, 2, 64, 32).reshape(2, 4, 64, 32) for x in (key, value)
        )
        with torch.autocast("cuda"):
            return F.scaled_dot_product_attention(query, key, value, mask).contiguous()

    mask = torch.arange(64).view(1, 1, 1, 64) < 40 if length == 1 else None
    operands = heads(torch.float16, 4, length), heads(torch.float16, 2), heads(torch.float16, 2)
    (call,) = fused_calls(f, *operands, mask)
    assert call.args[1].shape[1] == (4 if "efficient" in call.symbol.name else 2)


def spelt_out(query, key, value, hidden=None):
    scores = query @ key.mT / math.sqrt(32)
    return (scores if hidden is None else scores.masked_fill(hidden, -math.inf)).softmax(-1) @ value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "hidden", [None, torch.ones(64, 64).triu(1).bool()], ids=["plain", "causal"]
)
def test_attention_that_is_spelt_out_becomes_one_kernel(dtype, hidden):
    assert len(fused_calls(spelt_out, *(heads(dtype) for _ in range(3)), hidden)) == 1


def test_a_query_that_sees_no_key_is_not_a_number():
    operands = (heads(torch.float32).detach() for _ in range(3))
    assert fused_calls(spelt_out, *operands, torch.ones(64, 64).triu().bool())


def test_attention_that_is_spelt_out_has_a_second_derivative():
    x = torch.randn(2, 4, 64, 32, device="cuda", requires_grad=True)
    found = []
    for function in (jit(spelt_out), spelt_out):
        (first,) = torch.autograd.grad(function(x, x, x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(first.square().mean(), x))
    torch.testing.assert_close(*found)
