"""The attention kernels against torch's own operators."""

import re

import pytest
import torch

from tests.cpu.processors import (
    AVX512,
    AVX512_BFLOAT16,
    LOOKALIKES,
    NEON,
    assembly,
    using_pairs,
    using_target,
)
from thunder_like.executors.cpu import products
from thunder_like.executors.cpu.machine import host_machine
from thunder_like.executors.cpu.products.attention import planning
from thunder_like.executors.cpu.products.attention.forward import Forward
from thunder_like.executors.cpu.products.attention.paired import PairedForward
from thunder_like.executors.cpu.products.attention.writer import Variant
from thunder_like.ir import Names, building
from thunder_like.ir.proxies import map_leaves
from thunder_like.ir.strides import same_layout
from thunder_like.ops.recording import proxy_like
from thunder_like.ops.rules.attention import flash, flash_backward, general, general_backward


def run_ours(symbol, *args, **kwargs):
    proxies, options = map_leaves(
        lambda x: proxy_like(x, "x") if isinstance(x, torch.Tensor) else x, (args, kwargs)
    )
    with building(Names()) as built:
        symbol(*proxies, **options)
    return products.implement(built.lines[0], host_machine()).function(*args, **kwargs)


def check(query, key, value, is_causal=False, gradient=None, **options):
    gradient = torch.randn_like(query) if gradient is None else gradient
    forward = query, key, value, 0.0, is_causal
    out, logarithms = flash.function(*forward, **options)
    backward = gradient, query, key, value, out, logarithms, 0.0, is_causal
    expected = out, logarithms, *flash_backward.function(*backward, **options)
    actual = (
        *run_ours(flash, *forward, **options),
        *run_ours(flash_backward, *backward, **options),
    )
    # Eager rounds the weights and their gradient to the operands' dtype, and we do not.
    tolerance = {} if query.dtype == torch.float32 else {"atol": 0.04, "rtol": 0.02}
    for ours, theirs in zip(actual, expected, strict=True):
        assert same_layout(ours.shape, ours.stride(), theirs.stride())
        torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)


def heads(batch, count, length, features, dtype=torch.float32):
    """Laid out as a slice of a projection's result."""
    return torch.randn(batch, length, count + 1, features, dtype=dtype)[:, :, 1:].transpose(1, 2)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "features"),
    [(1, 1, 32), (1, 77, 32), (5, 3, 7), (48, 48, 32), (49, 100, 7), (130, 97, 32), (7, 600, 32)],
)
def test_sizes(queries, keys, features, is_causal):
    query = torch.randn(2, 3, queries, features)
    check(query, heads(2, 3, keys, features), heads(2, 3, keys, features), is_causal)


def test_grouped_queries_and_a_scale():
    check(heads(3, 6, 70, 32), heads(3, 2, 70, 32), heads(3, 2, 70, 32), True, scale=0.1)


def test_one_head_is_shared_among_workers():
    check(*(heads(1, 1, 230, 32) for _ in range(3)), True)


def test_a_gradient_that_is_broadcast():
    operands = [heads(1, 2, 20, 32) for _ in range(3)]
    check(*operands, gradient=torch.ones(()).expand(1, 2, 20, 32))


def hiding(hidden):
    return torch.randn(hidden.shape).masked_fill(hidden, -torch.inf)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "hidden",
    [
        lambda: torch.ones(60, 75).triu(16).bool(),
        lambda: torch.ones(60, 75).tril(-3).bool(),
        lambda: torch.rand(2, 2, 60, 75) < 0.5,
        lambda: torch.arange(75) >= torch.tensor([9, 75]).view(2, 1, 1, 1),
        lambda: torch.arange(75) >= torch.randint(0, 75, (1, 2, 60, 1)),
        lambda: (torch.rand(60, 1) < 0.5).expand(60, 75),
    ],
    ids=["causal", "leading", "random", "padding", "ragged", "whole rows"],
)
def test_masks(hidden, is_causal):
    operands = heads(2, 2, 60, 32), heads(2, 2, 75, 32), heads(2, 2, 75, 32)
    check(*operands, is_causal, attn_mask=hiding(hidden()))


@pytest.mark.parametrize("poisoned", range(4))
def test_nan_shows_through_a_mask(poisoned):
    query, key, value, gradient = tensors = [heads(1, 2, 60, 32) for _ in range(4)]
    tensors[poisoned][0, 0, 59, 31] = torch.nan
    mask = hiding((torch.arange(60) > 20).expand(60, 60))
    check(query, key, value, gradient=gradient, attn_mask=mask)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(dtype, monkeypatch):
    monkeypatch.setattr(planning, "_prefers_library", lambda *_: False)
    mask = hiding(torch.rand(30, 30) < 0.3).to(dtype)
    check(*(heads(1, 2, 30, 24, dtype) for _ in range(3)), attn_mask=mask)


@pytest.mark.parametrize("vector_bytes", [None, 64])
@pytest.mark.parametrize("is_causal", [False, True])
def test_pairs_of_bfloat16_round_as_little_as_eager(is_causal, vector_bytes):
    for queries, keys, features in [(9, 1, 38), (49, 101, 38), (130, 97, 38), (200, 192, 38)]:
        query = torch.randn(2, 4, queries, features + 1).bfloat16()[..., 1:]
        operands = query, *(heads(2, 2, keys, features, torch.bfloat16) for _ in range(2))
        exact = flash.function(*(x.double() for x in operands), 0.0, is_causal)
        with using_pairs(vector_bytes):
            ours = run_ours(flash, *operands, 0.0, is_causal)
        eager = flash.function(*operands, 0.0, is_causal)
        assert (ours[0] - exact[0]).norm() <= 1.1 * (eager[0] - exact[0]).norm()
        torch.testing.assert_close(ours[1], exact[1].float())


@pytest.mark.parametrize("poisoned", range(3))
def test_nan_shows_through_a_mask_in_pairs(poisoned):
    tensors = [heads(1, 2, 61, 32, torch.bfloat16) for _ in range(3)]
    tensors[poisoned][0, 0, 60, 31] = torch.nan
    with using_pairs():
        check(*tensors, attn_mask=hiding((torch.arange(61) > 20).expand(61, 61)).bfloat16())


def test_dropout_in_pairs():
    mask = hiding(torch.ones(1, 4, 53, 103).triu(40).bool()).bfloat16()
    operands = [heads(2, *sizes, 40, torch.bfloat16) for sizes in ((4, 53), (2, 103), (2, 103))]
    operands += [mask, torch.tensor([7, -5], dtype=torch.int32)]
    options = {"scale": 0.2, "fill": 0.0, "chance": 0.8, "is_safe": True}
    with using_pairs():
        out, statistics = run_ours(general, *operands, **options)
    exact = general.function(*(x.float() for x in operands[:4]), operands[4], **options)
    assert (out - exact[0]).norm() < torch.finfo(torch.bfloat16).eps / 2 * exact[0].norm()
    torch.testing.assert_close(statistics, exact[1])


@pytest.mark.parametrize("on", LOOKALIKES)
def test_the_general_form_with_the_tiles_of_other_processors(on):
    mask = hiding(torch.ones(1, 4, 53, 103).triu(40).bool())
    seed = torch.tensor([7, -5], dtype=torch.int32)
    operands = heads(2, 4, 53, 40), heads(2, 2, 103, 40), heads(2, 2, 103, 40)
    options = {"scale": 0.2, "fill": 0.0, "chance": 0.8, "is_safe": True}
    results = general.function(*operands, mask, seed, **options)
    backward = torch.randn(2, 4, 53, 40), *operands, *results, mask, seed
    with using_target(on):
        torch.testing.assert_close(run_ours(general, *operands, mask, seed, **options), results)
        torch.testing.assert_close(
            run_ours(general_backward, *backward, **options, wanted=4),
            general_backward.function(*backward, **options, wanted=4),
        )


@pytest.mark.parametrize("on", LOOKALIKES)
def test_few_queries_on_other_processors(on):
    operands = heads(2, 4, 2, 137), heads(2, 2, 45, 137), heads(2, 2, 45, 137)
    mask = hiding(torch.rand(2, 45) < 0.3)
    with using_target(on):
        actual = run_ours(flash, *operands, attn_mask=mask)
    torch.testing.assert_close(actual, flash.function(*operands, attn_mask=mask))


@pytest.mark.parametrize(("on", "instruction"), [(AVX512, "vfmadd231ps"), (NEON, "fmla")])
def test_code_for_other_processors(on, instruction):
    kernel = Forward(Variant(on, torch.float32, 64, torch.bool, True, 2)).write()
    assert instruction in assembly(str(kernel), on)


@pytest.mark.parametrize(
    "writer, dtype", [(Forward, torch.float32), (PairedForward, torch.bfloat16)]
)
def test_the_tiles_keep_their_operands_in_registers(writer, dtype):
    kernel = writer(Variant(AVX512_BFLOAT16, dtype, 64, None, False, 1)).write()
    blocks = re.split(r"\n\.LBB", assembly(str(kernel), AVX512_BFLOAT16))
    loops = [x.partition("\n\tj")[0] for x in blocks]
    loops = [x for x in loops if len(re.findall("vfmadd231ps|vdpbf16ps", x)) == 64]
    assert len(loops) == 2 and not any(re.search(r"%zmm\d+, -?\d*\(%r", x) for x in loops)
