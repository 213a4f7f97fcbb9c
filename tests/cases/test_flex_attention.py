"""Torch's own `flex_attention` needs Dynamo, and has no backward on a CPU. `vmap` has both."""

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, and_masks, flex_attention

import thunder_like
from tests.checking import assert_same, compiled_lines, leaf

pytestmark = pytest.mark.filterwarnings("error:thunder_like")
LENGTH = 32
TABLE = torch.linspace(-1, 1, 8 * LENGTH).view(4, 2 * LENGTH).requires_grad_()
DOCUMENTS = torch.arange(LENGTH) // 12


def distance_bias(score, batch, head, query, key):
    return torch.where(query >= key, score - 0.1 * (head + 1) * (query - key), -torch.inf)


def capped(score, batch, head, query, key):
    return torch.tanh(score / 2) * 2


def learnt_bias(score, batch, head, query, key):
    return score + torch.ops.aten.index(TABLE, [head, query - key + LENGTH])


def negated(score, batch, head, query, key):
    return 0.1 * key - score


def replaced(score, batch, head, query, key):
    return torch.where(key > batch, score, 0.5)


def before(batch, head, query, key):
    return key < query  # the first query sees nothing


def same_document(batch, head, query, key):
    return torch.ops.aten.index(DOCUMENTS, [query]) == torch.ops.aten.index(DOCUMENTS, [key])


def block_mask(mask_mod):
    count, index = torch.ones(1, 1, 1, dtype=torch.int32), torch.zeros(1, 1, 1, 1).int()
    return BlockMask.from_kv_blocks(count, index, mask_mod=mask_mod, seq_lengths=(LENGTH, LENGTH))


def reference(q, k, v, score_mod, mask_mod):
    def one(score, *indices):
        score = score_mod(score, *indices) if score_mod else score
        return torch.where(mask_mod(*indices), score, -torch.inf) if mask_mod else score

    for dim in reversed(range(4)):
        one = torch.vmap(one, (0, *(0 if n == dim else None for n in range(4))))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / q.shape[-1] ** 0.5
    return torch.ops.aten._safe_softmax(one(scores, *map(torch.arange, scores.shape)), -1) @ v


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "has_kernel"),
    [
        (distance_bias, None, True),
        (None, and_masks(before, same_document), True),
        (learnt_bias, before, False),
        (capped, before, False),
        (negated, None, False),
        (replaced, None, False),
    ],
)
def test_forward_and_backward(score_mod, mask_mod, has_kernel):
    f, mask = thunder_like.jit(flex_attention, fullgraph=True), mask_mod and block_mask(mask_mod)
    for _ in range(2):
        q = leaf(2, 4, LENGTH, 16, order=(0, 2, 1, 3))
        k, v = leaf(2, 2, LENGTH, 16), leaf(2, 2, LENGTH, 16)
        got, want = (
            f(q, k, v, score_mod, mask, enable_gqa=True),
            reference(q, k, v, score_mod, mask_mod),
        )
        assert_same(got, want)
        assert got.stride() == q.stride()
        cotangent, leaves = torch.randn_like(got), (q, k, v, TABLE)
        assert_same(
            *(torch.autograd.grad(y, leaves, cotangent, allow_unused=True) for y in (got, want))
        )
    if has_kernel:
        assert any("attention" in n.symbol.name and n.executor == "cpu" for n in compiled_lines(f))


def test_a_function_that_mixes_scores_is_left_to_torch():
    f = thunder_like.jit(flex_attention, fullgraph=True)
    with pytest.raises(thunder_like.GraphBreakError, match="on a score or an index"):
        f(*torch.randn(3, 1, 1, 4, 16), lambda score, *indices: score - score.sum())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_torch_agrees_with_the_reference():
    def attend(q, k, v):
        def bias(score, batch, head, query, key):
            return distance_bias(score, batch, head, query, key) + table[head, key]

        return flex_attention(q, k, v, bias, mask)

    f, table, mask = thunder_like.jit(attend, fullgraph=True), TABLE.detach(), block_mask(before)
    for _ in range(2):
        operands = torch.randn(3, 2, 2, LENGTH, 16)
        assert_same(f(*operands), attend(*operands))
