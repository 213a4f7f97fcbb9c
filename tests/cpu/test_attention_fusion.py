"""Attention that is spelt out in operators, from the trace to its gradients."""

import math

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import leaf
from tests.cpu.fusing import Fused, compare
from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors import cpu

LENGTH, KEYS, FEATURES = 21, 110, 16
LOWEST = torch.finfo(torch.float32).min


def names(fused):
    return [line.symbol.name for trace in fused.traces for line in trace.lines]


def operands(heads=4, shared=4, length=LENGTH):
    order = (0, 2, 1, 3)
    query = leaf(2, heads, length, FEATURES, order=order)
    return query, *(leaf(2, shared, KEYS, FEATURES, order=order) for _ in range(2))


def check(function, *args, fuses=True, **options):
    fused = compare(lambda *xs: (function(*xs),), *args, **options)
    assert ("cpu_attention" in names(fused)) == fuses
    assert ("cpu_bmm" in names(fused)) != fuses
    return fused


def by_hand(change):
    def attend(query, key, value, *masks):
        return change(query @ key.transpose(-1, -2) / 4, *masks).softmax(-1) @ value

    return attend


def hidden():
    """The last query sees no key."""
    return (torch.arange(KEYS) > torch.arange(LENGTH)[:, None]) | (
        torch.arange(LENGTH)[:, None] == LENGTH - 1
    )


@pytest.mark.parametrize("fill", [-math.inf, LOWEST, -1e4])
def test_scores_that_are_replaced(fill):
    check(by_hand(lambda x, mask: x.masked_fill(mask, fill)), *operands(), hidden())
    check(by_hand(lambda x, mask: torch.where(mask, x, fill)), *operands(), ~hidden())


@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_a_mask_that_is_added(fill):
    mask = torch.zeros(LENGTH, KEYS).masked_fill(hidden(), fill)
    check(by_hand(lambda x, mask: mask + x), *operands(), mask)


def test_only_an_added_mask_lets_nan_through():
    query, key, value = (x.detach() for x in operands())
    key[0, 0, -1, 0] = torch.nan
    mask = torch.zeros(LENGTH, KEYS).masked_fill(hidden(), LOWEST)
    check(by_hand(torch.add), query, key, value, mask)
    check(by_hand(lambda x, mask: x.masked_fill(mask, LOWEST)), query, key, value, hidden())


@pytest.mark.parametrize("shape", [(4, LENGTH, KEYS), (2, 1, 1, KEYS), (LENGTH, 1)])
def test_a_learnt_bias(shape):
    check(by_hand(torch.add), *operands(), leaf(*shape))


def test_a_learnt_bias_in_torchs_own_function():
    bias = leaf(1, 4, LENGTH, KEYS)
    check(F.scaled_dot_product_attention, *operands(), bias)


def test_masks_on_regrouped_scores():
    def windows(x, bias, mask):
        return ((x + bias).view(2, 2, 2, LENGTH, KEYS) + mask).view(x.shape)

    check(by_hand(windows), *operands(), leaf(4, LENGTH, KEYS), torch.randn(2, 1, LENGTH, KEYS))


def test_three_dimensions():
    def attend(query, key, value, mask):
        return torch.baddbmm(mask, query * 0.3, key.mT, alpha=2).softmax(2).bmm(value)

    check(attend, *(leaf(3, n, 8) for n in (LENGTH, KEYS, KEYS)), torch.randn(LENGTH, KEYS))


@pytest.mark.parametrize(
    "attend",
    [
        lambda q, k, v, mask: (q @ k.mT).softmax(-2) @ v,
        lambda q, k, v, mask: ((q @ k.mT + mask) * 0.25).softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT * 0.25).softmax(-1) @ v[..., :8],
        lambda q, k, v, mask: (q @ k.mT * 0.25).detach().softmax(-1) @ v,
        lambda q, k, v, mask: (q @ k.mT * 0.25 + mask).masked_fill(mask > 1, -9).softmax(-1) @ v,
        lambda q, k, v, mask: (w := (q @ k.mT * 0.25).softmax(-1)) @ v + w[..., :1],
    ],
    ids=["axis", "scaled mask", "narrow values", "detached", "two kinds", "shared weights"],
)
def test_what_only_resembles_attention(attend):
    check(attend, *operands(), torch.randn(LENGTH, KEYS), fuses=False)


@pytest.mark.parametrize("attend", [by_hand(lambda x: x), F.scaled_dot_product_attention])
def test_repeated_heads_and_the_joined_result_are_not_copied(attend):
    def grouped(query, key, value):
        out = attend(query, key.repeat_interleave(3, 1), value.repeat_interleave(3, 1))
        return out.transpose(1, 2).reshape(2 * LENGTH, -1) @ query.new_ones(6 * FEATURES, 3)

    lines = check(grouped, *operands(heads=6, shared=2)).traces[0].lines
    (line,) = [line for line in lines if line.symbol.name == "cpu_attention"]
    assert [x.shape[1] for x in line.args[:3]] == [6, 2, 2]
    assert not any(child.symbol.name == "aten.clone" for n in lines for child in n.children)


def test_operands_are_read_where_they_were_before_contiguous():
    def attend(*projected):
        heads = [x.view(2, LENGTH, 4, FEATURES).transpose(1, 2).contiguous() for x in projected]
        return F.scaled_dot_product_attention(*heads).transpose(1, 2).contiguous().sin()

    lines = check(attend, *torch.randn(3, 2, LENGTH, 4 * FEATURES)).traces[0].lines
    assert not any(child.symbol.name == "aten.clone" for n in lines for child in n.children)


def test_a_copy_of_overlapping_queries_stays():
    def attend(x, key):
        query = x.unfold(2, FEATURES, 1).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(query, key, key)

    check(attend, torch.randn(2, LENGTH, FEATURES + 2), torch.randn(2, 3, KEYS, FEATURES))


def test_a_copy_that_the_backward_reads_stays():
    def attend(query, key):
        return F.scaled_dot_product_attention(query, key.clone(), key.clone())

    query, gradients = leaf(2, 4, LENGTH, FEATURES), []
    jitted, key = thunder_like.jit(attend, fullgraph=True), torch.randn(2, 4, KEYS, FEATURES)
    for function in (attend, jitted, jitted):
        reused = key.clone()
        out = function(query, reused)
        reused.mul_(3)
        gradients += torch.autograd.grad(out.sum(), query)
    torch.testing.assert_close(gradients[1:], gradients[:1] * 2)


def test_a_copy_stays_if_its_source_is_then_overwritten():
    def attend(x):
        source = x * 2
        copy = source.transpose(1, 2).contiguous()
        source.add_(1)
        return F.scaled_dot_product_attention(copy, copy * 2, copy.clone()) + source.transpose(1, 2)

    check(attend, torch.randn(2, LENGTH, 4, FEATURES))


def test_a_single_query_with_operators_in_place():
    def attend(query, key, value, mask):
        scores = query @ key.mT
        scores /= 4
        return scores.masked_fill_(mask, -math.inf).softmax(-1) @ value

    check(attend, *(x.detach() for x in operands(length=1)), torch.arange(KEYS) > 70)


@pytest.mark.parametrize("is_causal", [False, True])
def test_dropout_keeps_the_weights_that_it_would_unfused(is_causal, monkeypatch):
    def attend(*xs):
        return (F.scaled_dot_product_attention(*xs, dropout_p=0.3, is_causal=is_causal),)

    def results(fused):
        torch.manual_seed(1)
        (out,) = fused(*args)
        return out, *torch.autograd.grad(out, args, torch.randn_like(out))

    args = operands()
    fused = Fused(attend, *args)
    monkeypatch.setattr(cpu, "is_worth_fusing", lambda *_: False)
    unfused = Fused(attend, *args)
    torch.testing.assert_close(results(fused), results(unfused))
    assert "cpu_attention_backward" in names(fused)
    assert "cpu_attention" not in names(unfused)
    assert not torch.equal(*fused(*args), *fused(*args))


def test_second_derivatives():
    def results(function):
        (first,) = torch.autograd.grad(
            function(*args)[0].square().sum(), args[0], create_graph=True
        )
        return torch.autograd.grad(first.square().mean(), args)

    args, attend = operands(), by_hand(lambda x: x)
    torch.testing.assert_close(results(check(attend, *args)), results(lambda *xs: (attend(*xs),)))


def test_symbolic_lengths():
    attend = by_hand(torch.add)
    fused = check(attend, *operands(), leaf(LENGTH, KEYS), symbolic=[LENGTH])
    for length in (2, 35):
        args = *operands(length=length), leaf(length, KEYS)
        assert_call_like_eager(fused, lambda *xs: (attend(*xs),), args)
