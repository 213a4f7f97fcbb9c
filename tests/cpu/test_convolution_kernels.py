"""The convolution kernels. Operands are small whole numbers, so direct sums are exact."""

import math
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu import processors
from tests.cpu.processors import (
    assembly,
    current_target,
    using_pairs,
    using_target,
    using_threads,
    with_vector_bytes,
)
from thunder_like.executors.cpu.convolution import (
    direct,
    planning,
    sliding,
    sparsity,
    symbols,
    weight_gradient,
    weights,
    winograd_gradient,
)
from thunder_like.executors.cpu.convolution.weights import FrozenWeight
from thunder_like.executors.cpu.planning import _shared_function

PLAIN = (1, 1), (1, 1), (1, 1), 1
PLAIN_VOLUME = (1, 1, 1), (1, 1, 1), (1, 1, 1), 1


def image(shape, layout="last", dtype=torch.float32):
    """What a kernel must not read is NaN."""
    values = torch.randint(-2, 3, shape).to(dtype)
    if layout == "first":
        return values
    if layout == "last":
        return values.movedim(1, -1).contiguous().movedim(-1, 1)
    images, channels, *sizes = shape
    room = torch.full((images, *(n + 1 for n in sizes), channels + 4), math.nan, dtype=dtype)
    return room[:, *[slice(1, None)] * len(sizes), 2:-2].movedim(-1, 1).copy_(values)


def reference(x, weight, settings, gradient=None):
    x, weight = (t.double().contiguous().requires_grad_() for t in (x, weight))
    y = getattr(F, f"conv{x.ndim - 2}d")(x, weight, None, *settings)
    return y.detach() if gradient is None else (y, *torch.autograd.grad(y, (x, weight), gradient))


def quickest(settings):
    return *settings, ("sparse", "winograd")


def ours(x, weight, settings, gradient):
    settings = quickest(settings)
    return (
        symbols.convolution.function(x, weight, settings),
        symbols.convolution.function(gradient, weight, settings, tuple(x.shape[2:])),
        symbols.weight_gradient.function(
            gradient, x, settings, tuple(weight.shape), weight.stride()
        ),
    )


def check(x, weight, settings, layout="last"):
    gradient = image(reference(x, weight, settings).shape, layout, x.dtype)
    expected = reference(x, weight, settings, gradient.double())
    for actual, wanted in zip(ours(x, weight, settings, gradient), expected, strict=True):
        # Only Winograd's transforms round.
        room = 4e-6 * wanted.abs().max().item() if weight.shape[-2:] == (3, 3) else 0
        rounding = torch.finfo(x.dtype).eps if room and x.dtype != torch.float32 else 0
        torch.testing.assert_close(actual, wanted.to(x.dtype), rtol=rounding, atol=room)


def random_case(seed, dtype=torch.float32, rank=2):
    choose = random.Random(seed).choice
    groups = choose([1, 1, 1, 2, 3, 5, 24, 67])
    widths = [1, 2, 3, 8, 16, 21, 32, 72] if groups < 5 else [1, 1, 1, 2, 4]
    summed = choose(widths)
    results = choose([summed, choose(widths)])
    taps = choose([(1, 1), (1, 1), (3, 3), (3, 3), (5, 5), (2, 2), (1, 7), (3, 1), (4, 3)])
    stride = choose([(1, 1), (1, 1), (1, 1), (2, 2), (2, 2), (1, 3), (4, 2)])
    dilation = choose([(1, 1), (1, 1), (1, 1), (1, 1), (2, 2), (1, 3)])
    if rank != 2:
        deep = choose([1, 2, 3, 3, 4]), choose([1, 1, 2, 3]), choose([1, 1, 2, 3])
        pairs = zip(deep, (taps, stride, dilation), strict=True)
        taps, stride, dilation = ((first, *rest)[-rank:] for first, rest in pairs)
    room = [0, 1, 4, 7, 13, 22] if rank < 3 else [0, 1, 2, 4, 9]
    padding = tuple(choose([0, n // 2, n // 2, n]) for n in taps)
    sizes = [
        max(gap * (n - 1) + 1 - 2 * pad, 1) + choose(room)
        for n, gap, pad in zip(taps, dilation, padding, strict=True)
    ]
    x = image(
        (choose([1, 2, 5]), groups * summed, *sizes), choose(["last", "gaps", "first"]), dtype
    )
    weight = image((groups * results, summed, *taps), choose(["first", "last"]), dtype)
    return x, weight, (stride, padding, dilation, groups), choose(["last", "gaps"])


@pytest.mark.parametrize("seed", range(40))
def test_random_convolutions(seed):
    check(*random_case(seed))


@pytest.mark.parametrize("seed", range(400, 430))
def test_random_signals_and_volumes(seed):
    check(*random_case(seed, rank=3 if seed % 4 else 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    for seed in range(6):
        check(*random_case(seed, dtype, rank=1 + seed % 3))
    check(image((2, 64, 16, 16), dtype=dtype), image((64, 64, 3, 3), "first", dtype), PLAIN)


def test_pairs_of_bfloat16():
    with using_pairs():
        for seed in range(200, 210):
            check(*random_case(seed, torch.bfloat16, rank=2 + seed % 2))


@pytest.mark.parametrize("rank", [2, 3])
def test_three_channels_get_a_fourth_to_make_pairs(rank):
    def stem(x, weight):
        return getattr(F, f"conv{rank}d")(x, weight, stride=2, padding=3)

    x = image((2, 3, *[11] * rank), "first", torch.bfloat16).requires_grad_()
    weight = image((64, 3, *[7] * rank), "first", torch.bfloat16)
    with using_pairs():
        jitted = thunder_like.jit(stem, fullgraph=True)
        for _ in range(2):
            assert torch.equal(jitted(x, weight), stem(x.double(), weight.double()).bfloat16())
    assert "bf16[2, 4, 11, 11" in str(thunder_like.last_traces(jitted)[-1])


LARGE = [
    ((2, 64, 18, 15), (48, 64, 3, 3), PLAIN),  # Winograd, with the weight transformed ahead
    ((2, 128, 11, 12), (136, 128, 3, 3), PLAIN),  # and with the input transformed ahead
    ((1, 32, 60, 200), (40, 32, 3, 3), ((1, 1), (0, 2), (1, 1), 1)),
    ((2, 1100, 5, 5), (300, 1100, 1, 1), ((1, 1), (0, 0), (1, 1), 1)),
    ((2, 200, 9, 9), (210, 200, 3, 3), ((2, 2), (1, 1), (1, 1), 1)),
    ((1, 3, 70, 420), (16, 3, 7, 7), ((2, 2), (3, 3), (1, 1), 1)),
    ((2, 40, 30, 300), (40, 1, 3, 3), ((1, 1), (1, 1), (1, 1), 40)),
    ((2, 500, 9, 9), (500, 1, 7, 7), ((1, 1), (3, 3), (1, 1), 500)),
    ((2, 32, 5, 14, 15), (16, 32, 3, 3, 3), PLAIN_VOLUME),  # Winograd, over several slices
    ((1, 48, 7, 7, 8), (72, 48, 3, 3, 3), ((2, 1, 1), (2, 1, 1), (3, 1, 1), 1)),
    ((2, 24, 9, 30, 41), (40, 24, 3, 3, 3), ((2, 2, 2), (1, 1, 1), (1, 1, 1), 1)),
    ((1, 16, 8, 9, 10), (16, 1, 7, 7, 7), ((1, 1, 1), (3, 3, 3), (1, 1, 1), 16)),
]


@pytest.mark.parametrize(("shape", "weight_shape", "settings"), LARGE)
@pytest.mark.parametrize("threads", [1, 3])
def test_work_in_many_blocks(shape, weight_shape, settings, threads):
    with using_threads(threads):
        check(image(shape), image(weight_shape, "first"), settings)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("small_weight", [0, 1 << 20], ids=["in rounds", "by patches"])
def test_a_winograd_gradient_in_many_parts(small_weight, dtype, monkeypatch):
    limits = {"_SMALL_WEIGHT": small_weight, "_SPLIT_PATCHES": 100, "_ROUND_WORDS": 0}
    for name, value in limits.items():
        monkeypatch.setattr(winograd_gradient, name, value)
    _shared_function.cache_clear()
    x, weight = image((1, 48, 5, 30, 33), "gaps", dtype), image((58, 48, 3, 3, 3), "last", dtype)
    with using_threads(2):
        check(x, weight, PLAIN_VOLUME, "gaps")


@pytest.mark.parametrize("vector_bytes", sorted({16, 32, 64} - {current_target().vector_bytes}))
def test_other_vector_widths(vector_bytes):
    with using_target(with_vector_bytes(vector_bytes)):
        for seed in range(300, 305):
            check(*random_case(seed, rank=2 + seed % 2))
        for shape, weight_shape, settings in (LARGE[n] for n in (0, 1, 2, 8)):
            check(image(shape), image(weight_shape, "first"), settings)


@pytest.mark.parametrize(("shape", "weight_shape", "settings"), [LARGE[n] for n in (0, 1, 4, 7, 8)])
def test_epilogues(shape, weight_shape, settings):
    x, weight = image(shape), image(weight_shape, "first")
    sums = reference(x, weight, settings).float()
    scale, shift = torch.randn(2, sums.shape[1]) / 16
    residual = image(sums.shape)
    affine = (sums.movedim(1, -1) * scale + shift).movedim(-1, 1)
    for fields, expected in [
        ({"residual": residual, "low": 0.0, "high": 6.0}, F.relu6(affine + residual)),
        ({"curve": "silu"}, F.silu(affine)),
    ]:
        frozen = FrozenWeight(weight)
        for held in (weight, frozen, frozen):
            actual = symbols.convolution.function(
                x, held, quickest(settings), scale=scale, shift=shift, **fields
            )
            torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("special", [math.inf, math.nan])
@pytest.mark.parametrize("case", [0, 1, 2, 4, 7, 8])
def test_special_values_spread_no_further_than_in_eager(case, special):
    shape, weight_shape, settings = LARGE[case]
    x, weight = image(shape), image(weight_shape, "first")
    gradient = image(reference(x, weight, settings).shape)
    x[0, 1, 4, 4] = gradient[-1, 2, 3, 3] = special
    expected = reference(x, weight, settings, gradient.double())
    for actual, wanted in zip(ours(x, weight, settings, gradient), expected, strict=True):
        torch.testing.assert_close(actual, wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("case", [0, 1, 2, 8])
def test_winograd_rounds_about_as_little_as_eager(case):
    shape, weight_shape, settings = LARGE[case]
    x, weight = image(shape).normal_().relu(), torch.randn(weight_shape)
    gradient = image(reference(x, weight, settings).shape).normal_()
    exact = reference(x, weight, settings, gradient.double())
    first, second = (ours(x, weight, settings, gradient) for _ in range(2))
    for actual, again, wanted in zip(first, second, exact, strict=True):
        assert (actual - wanted).norm() < 10 * torch.finfo(torch.float32).eps * wanted.norm()
        assert torch.equal(actual, again)


@pytest.mark.parametrize(
    ("other", "instruction"), [(processors.AVX512_BFLOAT16, "vdpbf16ps"), (processors.NEON, "fmla")]
)
def test_code_for_other_processors(other, instruction, monkeypatch):
    listings = []

    def compile_only(kernel, **scheduling):
        listings.append(assembly(str(kernel), other))
        return lambda *arguments: None

    for module in (direct, sliding, weight_gradient, weights):
        monkeypatch.setattr(module, "compile_kernel", compile_only)
    with using_target(replace(other, absent=frozenset({"xop"}))):  # unlike any real one, in caches
        x = image((2, 32, 4, 4), dtype=torch.bfloat16)
        for shape, groups in [((32, 32, 1, 1), 1), ((32, 2, 3, 3), 16)]:
            ours(x, image(shape, dtype=x.dtype), ((1, 1), (shape[2] // 2,) * 2, (1, 1), groups), x)
    assert sum(instruction in listing for listing in listings) >= 2


SPARSE = [
    ((3, 96, 21, 23), (128, 96, 1, 1), ((1, 1), (0, 0), (1, 1), 1)),
    ((2, 288, 13, 12), (640, 288, 3, 2), ((2, 2), (1, 2), (1, 2), 1)),
    ((2, 64, 7, 6, 9), (128, 64, 3, 2, 2), ((2, 1, 1), (1, 0, 1), (1, 1, 2), 1)),
]


@pytest.fixture
def dense_plans(monkeypatch):
    """Lets any processor skip zeros, and counts how often the ordinary kernels take over."""
    calls = []
    monkeypatch.setattr(sparsity, "_has_quick_loads", lambda *_: True)
    for name in ("plan_direct", "plan_weight_gradient"):
        plan = getattr(planning, name)
        monkeypatch.setattr(planning, name, lambda *a, plan=plan: calls.append(a) or plan(*a))
    _shared_function.cache_clear()
    return calls


def check_sparse(x, weight, settings, gradient):
    y, _, expected = reference(x, weight, settings, gradient.double())
    settings = quickest(settings)
    actual = symbols.weight_gradient.function(
        gradient, x, settings, tuple(weight.shape), weight.stride()
    )
    pairs = [(symbols.convolution.function(x, weight, settings), y), (actual, expected)]
    for result, wanted in pairs:
        torch.testing.assert_close(result, wanted.to(x.dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("shape", "weight_shape", "settings"), SPARSE)
@pytest.mark.parametrize(("vector_bytes", "dtype"), [(32, torch.float32), (64, torch.float16)])
def test_zeros_are_skipped(shape, weight_shape, settings, vector_bytes, dtype, dense_plans):
    x, weight = image(shape, "gaps", dtype).relu_(), image(weight_shape, "first", dtype)
    x[0, :, :4], x[1, 5, 2, 2], x[:, 7] = 0, math.inf, 0
    with using_target(with_vector_bytes(vector_bytes)):
        check_sparse(
            x, weight, settings, image(reference(x, weight, settings).shape, "gaps", dtype)
        )
    assert not dense_plans


@pytest.mark.parametrize("obstacle", ["few zeros", "infinities"])
def test_when_zeros_are_not_skipped(obstacle, dense_plans):
    shape, weight_shape, settings = SPARSE[0]
    x, weight = image(shape), image(weight_shape, "first")
    gradient = image(reference(x, weight, settings).shape)
    if obstacle == "infinities":
        x.relu_()[:, 3] = 0
        weight[9, 3] = gradient[1, 70, 5, 5] = math.inf
    check_sparse(x, weight, settings, gradient)
    assert len(dense_plans) == 2
