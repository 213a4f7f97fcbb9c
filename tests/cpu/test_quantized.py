"""Products with weights that a program widens from integers."""

import copy
import math
import re

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.processors import (
    AVX2,
    AVX512,
    LOOKALIKES,
    NEON,
    assembly,
    using_pairs,
    using_target,
    using_threads,
)
from thunder_like.executors.cpu.products import coded, gemm

COLUMNS, DEPTH = 37, 192


def halves(codes):
    return torch.stack([codes & 15, codes >> 4], -1)


def in_groups(x, scales):
    return (x.reshape(*scales.shape, -1) * scales[..., None]).flatten(1)


# From the codes, the scales and the zeros to a weight for `linear`; the codes' dtype; the groups.
FORMS = {
    "bytes": (lambda c, s, z: c.to(s.dtype) * s, torch.int8, 1),
    "promoted": (lambda c, s, z: s * c, torch.uint8, 1),
    "unscaled": (lambda c, s, z: c.to(s.dtype), torch.int8, 1),
    "one scale": (lambda c, s, z: c.to(s.dtype) * 0.02, torch.int8, 1),
    "through float32": (lambda c, s, z: (c.float() * s.float()).to(s.dtype), torch.int8, 1),
    "stored by rows": (lambda c, s, z: (c.view(DEPTH, -1).to(s.dtype) * s.T).T, torch.int8, 1),
    "scaled along the sum": (lambda c, s, z: c.to(s.dtype) * s[0], torch.int8, DEPTH),
    "groups": (lambda c, s, z: in_groups(c.to(s.dtype), s), torch.int8, 4),
    "one zero": (lambda c, s, z: (c.to(s.dtype) - 128) * 0.02, torch.uint8, 1),
    "zeros": (
        lambda c, s, z: in_groups(c.view(*z.shape, -1).int() - z[..., None], s),
        torch.uint8,
        6,
    ),
    "halves": (lambda c, s, z: in_groups(halves(c[:, ::2]).to(s.dtype) - 8, s), torch.uint8, 6),
    "halves of 16": (lambda c, s, z: in_groups(halves(c[:, 96:]).char() - 8, s), torch.uint8, 12),
    "high half first": (
        lambda c, s, z: in_groups(torch.stack([(h := c[:, :96]) >> 4 & 15, h & 15], 2), s),
        torch.uint8,
        2,
    ),
    "halves with zeros": (
        lambda c, s, z: in_groups(
            halves(c[:, :96]).view(*z.shape, -1).to(s.dtype) - z[..., None], s
        ),
        torch.uint8,
        3,
    ),
}

# These look alike, but mean something else.
OTHERS = {
    "wraps around": lambda c, s, z: in_groups(halves(c[:, :96]) - 8, s),
    "changes sign": lambda c, s, z: in_groups(c.char().to(s.dtype), s),
    "wraps with zeros": lambda c, s, z: in_groups(c.view(*z.shape, -1) - z[..., None], s),
    "rounds": lambda c, s, z: in_groups(c.bfloat16(), s.bfloat16()).float(),
    "truncates": lambda c, s, z: in_groups(c.float(), s).int().float(),
    "subtracts last": lambda c, s, z: in_groups(c.float(), s) - 3,
    "subtracts twice as much": lambda c, s, z: in_groups(torch.sub(c.float(), 8, alpha=2), s),
    "scales take turns": lambda c, s, z: (c.view(COLUMNS, -1, 6) * s[:, None]).flatten(1),
    "halves far apart": lambda c, s, z: in_groups(
        torch.stack([c[:, :96] & 15, c[:, :96] >> 4], 1), s
    ),
    "halves of two": lambda c, s, z: in_groups(torch.stack([c[:, :96] & 15, c[:, 96:] >> 4], 2), s),
    "axes mixed": lambda c, s, z: in_groups(c.float(), s).view(DEPTH, COLUMNS).T,
}


def operands(kind, groups, dtype=torch.float32):
    codes = torch.randint(256, (COLUMNS, DEPTH)).to(kind)
    zeros = torch.randint(16, (COLUMNS, groups), dtype=torch.uint8)
    return codes, (torch.randn(COLUMNS, groups) / 50).to(dtype), zeros


def assert_as_exact_as_eager(jitted, function, *args):
    exact = function(*(x.double() if x.is_floating_point() else x for x in args))
    eager = function(*args)
    for _ in range(2):
        actual = jitted(*args)
        assert (actual.dtype, actual.shape) == (eager.dtype, eager.shape)
        assert (actual - exact).norm() <= 3 * (eager - exact).norm()


def names(jitted):
    return str(thunder_like.last_traces(jitted)[-1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("form", FORMS)
def test_the_wide_weight_never_exists(form, dtype):
    widen, kind, groups = FORMS[form]

    def layer(x, bias, *weight):
        return F.linear(x, widen(*weight), bias)

    weight, bias = operands(kind, groups, dtype), torch.randn(COLUMNS).to(dtype)
    jitted = thunder_like.jit(layer, fullgraph=True)
    for rows in (1, 3, 29, 300):
        assert_as_exact_as_eager(jitted, layer, torch.randn(rows, DEPTH).to(dtype), bias, *weight)
        text = names(jitted)
        assert "cpu_quantized_mm" in text
        assert f"f32[{COLUMNS}, {DEPTH}]" not in text or groups == DEPTH
        assert f"bf16[{DEPTH}, {COLUMNS}]" not in text and f"f32[{DEPTH}, {COLUMNS}]" not in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("depth", [16, 112, 240, 288])
def test_a_column_may_end_in_narrower_vectors(depth, dtype):
    def layer(x, codes, scales):
        return F.linear(x, in_groups(halves(codes).to(dtype) - 8, scales))

    codes = torch.randint(256, (COLUMNS, depth // 2), dtype=torch.uint8)
    scales, x = (torch.randn(n).to(dtype) for n in [(COLUMNS, depth // 16), (3, depth)])
    jitted = thunder_like.jit(layer, fullgraph=True)
    assert_as_exact_as_eager(jitted, layer, x, codes, scales)
    assert "cpu_quantized_mm" in names(jitted)


@pytest.mark.parametrize("vector_bytes", [None, 64])
@pytest.mark.parametrize(
    "form", ["bytes", "stored by rows", "groups", "halves of 16", "halves with zeros"]
)
def test_many_rows_of_bfloat16_are_multiplied_in_pairs(form, vector_bytes, monkeypatch):
    widen, kind, groups = FORMS[form]

    def layer(x, *weight):
        return F.linear(x, widen(*weight))

    variants, kernel = [], gemm.gemm_kernel
    monkeypatch.setattr(gemm, "gemm_kernel", lambda x: variants.append(x) or kernel(x))
    weight = operands(kind, groups, torch.bfloat16)
    with using_pairs(vector_bytes):
        for rows in (6, 301):
            jitted, x = thunder_like.jit(layer, fullgraph=True), torch.randn(rows, DEPTH).bfloat16()
            assert_as_exact_as_eager(jitted, layer, x, *weight)
    assert variants and all(x.tile.pairs for x in variants)


@pytest.mark.parametrize("form", OTHERS)
def test_what_only_looks_alike(form):
    def layer(x, *weight):
        return F.linear(x, OTHERS[form](*weight).to(x.dtype))

    jitted, weight = thunder_like.jit(layer, fullgraph=True), operands(torch.uint8, 6)
    for rows in (1, 1, 9):
        x = torch.randn(rows, DEPTH)
        expected = layer(x, *weight)
        assert (jitted(x, *weight) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("sizes", [(16, 5), (48, 1), (1040, 700), (4096, 70)])
def test_sizes_and_threads(bits, sizes):
    layer = thunder_like.quantize(torch.nn.Linear(*sizes), bits).requires_grad_(False)
    jitted = thunder_like.jit(layer, fullgraph=True, freeze=True)
    with using_threads(3):
        for rows in (1, 2, 4, 5, 70):
            x = torch.randn(sizes[0], rows).T
            torch.testing.assert_close(jitted(x), layer(x))
            assert "cpu_quantized_mm" in names(jitted)


@pytest.mark.parametrize("bits", [8, 4])
def test_rows_that_data_chooses_may_be_none(bits):
    layer = thunder_like.quantize(torch.nn.Linear(32, 8, bias=False), bits)

    def chosen(x):
        return layer(x[x[:, 0] > 0])

    jitted = thunder_like.jit(chosen, fullgraph=True)
    for x in (torch.randn(20, 32), -torch.rand(20, 32)):
        torch.testing.assert_close(jitted(x), chosen(x))
    assert "cpu_quantized_mm" in names(jitted)


@pytest.mark.parametrize("target", LOOKALIKES)
@pytest.mark.parametrize("form", ["halves", "high half first", "halves with zeros", "zeros"])
def test_other_vector_widths(target, form):
    widen, kind, groups = FORMS[form]

    def layer(x, *weight):
        return F.linear(x, widen(*weight))

    weight, jitted = operands(kind, groups, torch.float16), thunder_like.jit(layer, fullgraph=True)
    with using_target(target):
        for rows in (2, 19):
            assert_as_exact_as_eager(jitted, layer, torch.randn(rows, DEPTH).half(), *weight)
            assert "cpu_quantized_mm" in names(jitted)


@pytest.mark.parametrize(
    "target, instruction", [(AVX2, "vpmaddwd.*ymm"), (AVX512, "vpmaddwd.*zmm"), (NEON, "fmla")]
)
def test_code_for_other_processors(target, instruction, monkeypatch):
    monkeypatch.setattr(coded, "compile_kernel", str)
    coding = coded.Coding(4, False, False, coded.Grouped(torch.bfloat16, 32), 8)
    code = coded.coded_dots_kernel.__wrapped__(
        target, torch.bfloat16, coding, 1, (target.lanes(),), True
    )
    assert re.search(instruction, assembly(code, target))


@pytest.mark.parametrize("bits", [8, 4])
def test_inputs_of_any_magnitude(bits):
    layer = thunder_like.quantize(torch.nn.Linear(256, 64, bias=False).bfloat16(), bits)
    exact, jitted = copy.deepcopy(layer).double(), thunder_like.jit(layer, fullgraph=True)
    spread = torch.randn(256).mul(4).exp()
    for size in (0, 1e-25, 1e25, spread):
        x = (torch.randn(2, 256) * size).bfloat16()
        actual, eager, expected = jitted(x), layer(x), exact(x.double())
        assert (actual - expected).norm() <= 1.5 * (eager - expected).norm()
    for bad in (math.nan, math.inf):
        x[0, 77] = bad
        assert not jitted(x)[0].isfinite().any() and torch.equal(jitted(x)[1], actual[1])
    assert "cpu_quantized_mm" in names(jitted)


def test_a_large_input_whose_weights_are_zero_swamps_nothing():
    layer, x = torch.nn.Linear(64, 16).requires_grad_(False), torch.randn(1, 64)
    layer.weight[:, 0], x[:, 0] = 0, 1e8
    small = thunder_like.quantize(layer, 4)
    jitted = thunder_like.jit(small, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), small(x))
    assert "cpu_quantized_mm" in names(jitted)
