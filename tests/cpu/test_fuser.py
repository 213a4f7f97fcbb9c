"""What the fuser makes of the patterns that models are built from."""

import math
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import leaf
from tests.cpu import processors
from tests.cpu.fusing import Fused, assert_fuses
from tests.cpu.processors import (
    assembly,
    current_target,
    using_target,
    using_threads,
    with_vector_bytes,
)
from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors import cpu
from thunder_like.executors.cpu.fuser import arrangement, fusion, plans
from thunder_like.executors.cpu.machine import host_machine

CHANNELS_LAST = (0, 2, 3, 1)


@pytest.fixture(params=[16, 32, 64], ids="{}-byte".format)
def any_width(request):
    with using_target(with_vector_bytes(request.param)):
        yield


def gated_norm(x, residual, weight, gate):
    h = x + residual
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * weight
    return (F.silu(gate) * h,)


def gated_norm_operands(rows, width, dtype=torch.float32):
    shapes = [(rows, width), (rows, width), (width,), (rows, width)]
    return [leaf(*shape, dtype=dtype) for shape in shapes]


def batch_norm(activation):
    def block(x, weight, bias, mean, variance):
        return (activation(F.batch_norm(x, mean, variance, weight, bias, training=True)),)

    return block


def batch_norm_operands(shape, order, dtype=torch.float32):
    channels = shape[1]
    x = leaf(*shape, dtype=dtype, order=order)
    return x, leaf(channels), leaf(channels), torch.randn(channels), torch.rand(channels)


def test_a_norm_and_its_gate_are_one_pass_over_memory_each_way(any_width):
    fused = assert_fuses(gated_norm, *gated_norm_operands(300, 100))
    assert fused.kernel_counts == [1, 2]  # the last adds up the threads' shares of one gradient


def test_layer_norm(any_width):
    fused = assert_fuses(
        lambda x, w, b: (F.layer_norm(x, (77,), w, b),), leaf(5, 60, 77), leaf(77), leaf(77)
    )
    assert fused.kernel_counts[0] == 1


@pytest.mark.parametrize("order", [None, CHANNELS_LAST], ids=["contiguous", "channels-last"])
@pytest.mark.parametrize("shape", [(4, 24, 15, 15), (2, 3, 150, 150), (2, 5, 3, 3)], ids=str)
def test_batch_norm(shape, order):
    assert_fuses(batch_norm(F.silu), *batch_norm_operands(shape, order))


@pytest.mark.parametrize("activation", [F.relu, F.hardswish])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_backward_of_a_batch_norm_reads_only_its_input(activation, dtype):
    operands = batch_norm_operands((4, 16, 9, 9), CHANNELS_LAST, dtype)
    fused = assert_fuses(batch_norm(activation), *operands)
    assert [x.ndim for x in fused.traces[1].groups["saved"]].count(4) == 1


@pytest.mark.parametrize("groups", [1, 8, 24])
def test_group_norm_of_channels_last_images_fills_its_vectors(groups):
    def block(x, weight, bias, gate):
        return (F.group_norm(x, groups, weight, bias) * gate.sigmoid(),)

    x = leaf(3, 48, 20, 21, order=CHANNELS_LAST)
    with using_target(with_vector_bytes(32)):
        fused = assert_fuses(block, x, leaf(48), leaf(48), leaf(3, 48, 1, 1))
    assert "16 lanes" in fused.regions[0].loop_ir.split("\n\nkernel")[-1]


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax_with_masked_entries(dim, any_width):
    x = leaf(9, 70, 53)
    x.data[x > 1.5] = -math.inf
    fused = assert_fuses(lambda x: (x.softmax(dim),), x)
    assert dim == 1 or fused.kernel_counts == [1, 1]


def test_cross_entropy_keeps_one_tensor_of_full_size():
    labels = torch.randint(1001, (70,)).index_fill(0, torch.tensor([3, 69]), -100)
    fused = assert_fuses(lambda x, y: (F.cross_entropy(x, y),), leaf(70, 1001), labels)
    assert sum(region.loop_ir.count("pooled((70, 1001)") for region in fused.regions) == 2


def test_the_cell_of_an_lstm_is_one_kernel_each_way():
    def cell(gates, c, x):
        i, f, g, o = gates.chunk(4, dim=1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return (torch.cat([x, o.sigmoid() * c.tanh()], 1),)

    fused = assert_fuses(cell, leaf(7, 80), leaf(7, 20), torch.randn(7, 20))
    assert fused.kernel_counts == [1, 1]


def test_a_long_chain_computes_each_step_once():
    def chain(x):
        for _ in range(100):
            x = x * 0.9 + x.sin() * 0.1
        return (x,)

    assert assert_fuses(chain, torch.randn(50)).regions[0].loop_ir.count("sin(") == 100


def test_rotary_embedding_with_grouped_heads():
    def rotate(x, angles):
        x = x.view(2, 33, 4, 16).transpose(1, 2)
        x = x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()
        return (x[:, :, None].expand(2, 4, 3, 33, 16).reshape(2, 12, 33, 16),)

    assert_fuses(rotate, leaf(2, 33, 64), torch.randn(33, 16))


@pytest.mark.parametrize("shape", [(300, 257), (3, 1000), (1000, 3), (2, 70, 130)], ids=str)
def test_transposition(shape):
    assert_fuses(lambda x: (x.mT.contiguous(), x.mT.reshape(-1) * 2), leaf(*shape))


def test_triangles_and_comparisons_with_counters():
    def compare(x, labels):
        counter = torch.arange(x.shape[-1])
        return x.tril(3), x.triu(-2), *(f(counter, labels) for f in (torch.eq, torch.lt, torch.ge))

    labels = torch.tensor([-(2**63), -1, 0, 7, 36, 37, 2**32 + 1, 2**63 - 1])[:, None]
    assert_fuses(compare, leaf(41, 37), labels)


# Reductions


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.int64, torch.bool], ids=str)
def test_long_reductions_of_other_types(dims, dtype):
    x = torch.randint(-100, 100, (600, 131)).to(dtype)
    assert_fuses(lambda x: (x.sum(dims), x.amax(dims), x.amin(dims)), x)


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)], ids=str)
def test_one_nan_or_infinity_reaches_the_result(dims):
    x = torch.randn(600, 131)
    x[599, 130], x[0, 0], x[77, 5] = math.nan, math.inf, -math.inf
    assert_fuses(lambda x: (x.sum(dims), x.amax(dims), x.amin(dims)), x)


@pytest.mark.parametrize("shape", [(2_000_003,), (200_000, 8), (8, 200_000)], ids=str)
def test_long_sums_do_not_drift(shape):
    x, dim = torch.full(shape, 0.1), shape.index(max(shape))
    (total,) = Fused(lambda x: (x.sum(dim),), x)(x)
    torch.testing.assert_close(total.double(), x.double().sum(dim), rtol=2e-6, atol=0)


@pytest.mark.parametrize("shape", [(100_000,), (20_000, 8), (40, 2000)], ids=str)
def test_variance_is_accurate_beside_a_large_mean_and_an_outlier(shape):
    x, dim = torch.randn(shape) + 1e4, shape.index(max(shape))
    x.select(dim, 0).zero_()
    (variance,) = Fused(lambda x: (x.var(dim),), x)(x)
    torch.testing.assert_close(variance.double(), x.double().var(dim), rtol=1e-5, atol=0)


def test_results_do_not_depend_on_the_number_of_threads_at_run_time():
    operands = [x.detach() for x in gated_norm_operands(500, 200)]
    fused = Fused(lambda *xs: (gated_norm(*xs)[0].sum(0), xs[0].sum()), *operands)
    results = []
    for count in (1, 3):
        with using_threads(count):
            results.append(fused(*operands))
    torch.testing.assert_close(*results, rtol=0, atol=0)


# Rounding


@pytest.mark.parametrize(
    "name",
    ["exp", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tanh", "sigmoid", "erf"],
)
def test_mathematics_is_good_to_a_few_last_places(name):
    function = getattr(torch, name)
    any_bits = torch.randint(-(2**31), 2**31, (100_000,), dtype=torch.int32).view(torch.float32)
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1])
    x = torch.cat([any_bits, torch.linspace(-110, 110, 50_001), torch.randn(50_000) * 2, special])
    x = torch.cat([x, (torch.arange(130_000, dtype=torch.float64) * math.pi / 2).float()])
    (actual,), expected = Fused(lambda x: (function(x),), x)(x), function(x.double()).float()
    torch.testing.assert_close(actual, expected, rtol=4e-7, atol=1e-38, equal_nan=True)
    assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_operator_rounds_as_in_eager(dtype):
    def chain(a, b):
        return ((a * b + a) / b - a * b, -(a * 0), (a + 256) - 256)

    a, b = torch.randn(2, 1003).to(dtype)
    for actual, expected in zip(Fused(chain, a, b)(a, b), chain(a, b), strict=True):
        assert torch.equal(actual, expected)
        assert torch.equal(actual.signbit(), expected.signbit())


# Indices and writes


@pytest.mark.parametrize("bad", [-1, 50, 2**40])
def test_an_index_out_of_range_raises(bad):
    weight, index = torch.randn(50, 33), torch.randint(50, (4000,))
    fused = assert_fuses(
        lambda w, i: (F.embedding(i, w) * 2, w[0].gather(0, i % 33)),
        weight,
        index,
        unfused={"aten.remainder.Scalar"},
    )
    index[3999] = bad
    with pytest.raises(IndexError):
        fused(weight, index)


def test_an_optimizer_step_is_one_kernel_for_each_parameter(any_width):
    def step(*tensors):
        for p, g, m, v in zip(*[iter(tensors)] * 4, strict=True):
            m.lerp_(g, 0.1)
            v.mul_(0.99).addcmul_(g, g, value=0.01)
            p.mul_(0.999).addcdiv_(m, v.sqrt() + 1e-8, value=-0.01)
        return ()

    tensors = [torch.rand(shape) for shape in [(301, 203), (5,)] for _ in range(4)]
    fused = assert_fuses(step, *tensors)
    assert fused.kernel_counts == [2]
    assert "empty" not in fused.regions[0].loop_ir and "pooled" not in fused.regions[0].loop_ir
    version = tensors[0]._version
    fused(*tensors)
    assert tensors[0]._version > version


@pytest.mark.parametrize(
    "update",
    [
        lambda x, y: x.copy_(x.t() + y),
        lambda x, y: x.copy_(x.flip(1) * 2),
        lambda x, y: x.sub_(x.mean(0)),
        lambda x, y: x.div_(x.norm(dim=1, keepdim=True)),
        lambda x, y: x.add_(x[0].clone()),
        lambda x, y: x.add_(x.diagonal() * 2),
        lambda x, y: x.add_(x.unfold(0, 1, 1)[..., 0].t() * 2),
        lambda x, y: (y.add_(x.t()), x.mul_(y)),
        lambda x, y: (z := x.clone(), x.copy_(y), y.copy_(z)),
    ],
)
def test_a_write_waits_for_the_readers_of_what_it_overwrites(update):
    def function(x, y):
        before = x.sum(1)
        update(x, y)
        return before, x + y

    assert_fuses(function, torch.randn(131, 131), torch.randn(131, 131))


def test_an_overwritten_input_gets_whole_vectors():
    jitted = thunder_like.jit(lambda x: x.relu_(), fullgraph=True)
    for x in torch.randn(2, 1001):
        want = x.relu()
        assert torch.equal(jitted(x), want) and torch.equal(x, want)
    (region,) = thunder_like.regions(thunder_like.last_traces(jitted)[-1]).values()
    assert "store volatile" in region.code


def test_a_result_takes_the_place_of_an_operand_only_if_that_is_spent():
    def function(x, w):
        first, second, third = x @ w, x @ w.t(), w @ x
        return (first.relu() @ w).view(4, 16, 64).tanh(), second.sin(), second, third + third.t()

    fused = assert_fuses(function, torch.randn(64, 64), torch.randn(64, 64))
    calls = "".join(region.loop_ir.split("\n\n")[0] for region in fused.regions)
    assert (len(re.findall(r"out\d = in", calls)), calls.count("reinterpret(")) == (1, 1)


def test_a_loop_fills_a_new_tensor_without_copying_it():
    def fill(x):
        filled, kept = torch.zeros_like(x), []
        for row in range(12):
            filled[row] = (filled[row - 1] + x[row]).tanh()
            filled[row, 5, 1:] = x[row, 0, 1:] * 2
            if row == 4:
                kept.append(filled.clone())
                filled[9] = filled[2]
        return filled, *kept

    x = leaf(12, 30, 40)
    for operand in (x, x.detach()):
        fused = assert_fuses(fill, operand, unfused={"prims.write_part"})
        assert str(fused.traces[0]).count("= prims.write_part") >= 10


def test_dropout_keeps_the_right_share_and_the_backward_drops_the_same():
    x = torch.ones(300, 301, requires_grad=True)
    fused = Fused(lambda x: (F.dropout(x, 0.25),), x)
    (first,), (second,) = fused(x), fused(x)
    assert fused.unfused == {"aten.randint.low"}
    assert abs((first == 0).float().mean() - 0.25) < 0.01
    assert not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)


# Sizes


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (gated_norm, gated_norm_operands),
        (lambda x: (x.softmax(0), x.log_softmax(1), x.var()), lambda n, m: [leaf(n, m)]),
        (batch_norm(F.silu), lambda n, m: batch_norm_operands((n, 12, m, 5), CHANNELS_LAST)),
    ],
)
def test_symbolic_sizes_stay_vectorised_and_threaded(function, operands):
    fused = assert_fuses(function, *operands(200, 100), symbolic=(200, 100))
    assert all("lanes" in r.loop_ir and "in parallel" in r.loop_ir for r in fused.regions)
    for sizes in [(2, 3), (3, 2500), (1100, 17)]:
        assert_call_like_eager(fused, function, operands(*sizes))


def test_empty_tensors():
    def function(x, y):
        return torch.cat([x, y]) * 2, torch.zeros(0, 3), x.sum(0) + y

    assert_fuses(
        function,
        leaf(0, 3),
        leaf(2, 3),
        unfused={"aten.sum.dim_IntList", "aten.zeros", "prims.relayout"},
    )


def test_layers_of_different_sizes_share_their_code():
    first = Fused(gated_norm, *gated_norm_operands(300, 128)).regions
    second = Fused(gated_norm, *gated_norm_operands(500, 192)).regions
    assert [region.code for region in first] == [region.code for region in second]


def test_a_static_region_is_planned_once(tmp_path, monkeypatch):
    planned = []
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        fusion, "plan_region", lambda *r: planned.append(r) or plans.plan_region(*r)
    )
    x = torch.randint(9, (6, 6))
    for scale, operand in [(0.0, x), (0.0, x), (-0.0, x), (0, x), (0.0, x.t()), (0.0, x.int())]:
        assert_fuses(lambda x, scale=scale: (1 / (x * scale) + x.sum(0),), operand)
    assert len(planned) == 5
    monkeypatch.setattr(fusion, "_SOURCES", "those of another release")
    assert_fuses(lambda x: (1 / (x * 0.0) + x.sum(0),), x)
    assert len(planned) == 6


def test_a_symbolic_region_is_planned_again_only_if_less_is_known(tmp_path, monkeypatch):
    planned = []
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        fusion, "plan_region", lambda *r: planned.append(r) or plans.plan_region(*r)
    )

    def any_width(x, scale):
        return (x * scale).softmax(1).sum(0)

    def whole_vectors(x, scale):
        return any_width(x, scale) if x.shape[1] % 16 == 0 else x

    cases = [(whole_vectors, 0.5, 32), (whole_vectors, 1.5, 48), (any_width, 0.5, 33)]
    for function, scale, width in cases:
        jitted = thunder_like.jit(function, dynamic=True, fullgraph=True)
        for x in (torch.randn(40, 64), torch.randn(40, width)):
            torch.testing.assert_close(jitted(x, scale), function(x, scale))
        assert thunder_like.cache_misses(jitted) == 1
    assert len(planned) == 2


def test_a_number_may_have_any_name():
    def function(x, pooled, kernel0, in0):
        return (x * pooled + kernel0).sum(0) - in0

    jitted, x = thunder_like.jit(function, dynamic=True, fullgraph=True), torch.randn(5, 7)
    for numbers in [(2.5, 3, -1.0), (0.5, 2**40, 7.0)]:
        torch.testing.assert_close(jitted(x, *numbers), function(x, *numbers))
    assert thunder_like.cache_misses(jitted) == 1
    assert "cpu_fusion0" in str(thunder_like.last_traces(jitted)[-1])


# Processors


def test_streaming_and_prefetching_change_no_result(monkeypatch):
    monkeypatch.setattr(fusion, "_SOURCES", "")
    monkeypatch.setattr(arrangement, "_STREAMED_BYTES", 0)
    monkeypatch.setattr(arrangement, "_PREFETCHED_BYTES", 0)
    streaming = host_machine()._replace(streams_quickly=current_target().is_x86)
    monkeypatch.setattr(cpu, "host_machine", lambda: streaming)
    forward = assert_fuses(gated_norm, *gated_norm_operands(300, 128)).regions[0].loop_ir
    assert "prefetch(" in forward
    assert ("stream(" in forward) == current_target().is_x86
    assert (
        "stream(" not in assert_fuses(gated_norm, *gated_norm_operands(300, 129)).regions[0].loop_ir
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("name", ["SSE", "AVX2", "AVX512"])
def test_older_processors(name, dtype):
    older = getattr(processors, name)
    if not (current_target().is_x86 and older.features <= current_target().features):
        pytest.skip(f"this processor lacks {name}")
    with using_target(older):
        assert_fuses(lambda x: (F.gelu(x).softmax(1),), leaf(40, 75, dtype=dtype))


@pytest.mark.parametrize(("name", "register"), [("AVX512", "%zmm"), ("NEON", ".4s")])
def test_code_for_other_processors_compiles_to_their_vectors(name, register, monkeypatch):
    listings = []

    def assemble(code, target):
        listings.append(assembly(code, target))
        return SimpleNamespace(address=1)

    monkeypatch.setattr(fusion, "load_kernel", assemble)
    with using_target(getattr(processors, name)):
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            assert Fused(gated_norm, *gated_norm_operands(300, 100, dtype)).regions
    assert listings
    assert all(register in listing for listing in listings)
