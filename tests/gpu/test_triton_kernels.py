"""Each form of kernel and each pass of the Triton executor, against eager."""

import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import thunder_like
from tests.checking import leaf
from tests.gpu.launching import DEVICE, assert_fuses, forms, jit, kernels, lines_of, on_a_real_gpu
from tests.ops.comparing import assert_call_like_eager, copied
from thunder_like.executors.triton import kernels as scheduling

LAST = (0, 2, 3, 1)
both_ways = pytest.mark.parametrize("dynamic", [False, True], ids=["static", "symbolic"])


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (lambda x, y: (x + y).tanh(), [(37, 5), (5,)], ["pointwise"]),
        (lambda x, y: (x + y).tanh(), [(1100, 64), (64,)], ["tiled"]),
        (lambda x, y: x + y.T, [(300, 257), (257, 300)], ["tiled"]),
        (lambda x: x.softmax(-1), [(9, 1000)], ["rows"]),
        (lambda x: x.sum(0), [(7, 300)], ["rows"]),
        (lambda x: x.softmax(0), [(300, 70)], ["looped"]),
        (lambda x: x.softmax(-1), [(300 if DEVICE == "cuda" else 5, 9000)], ["looped"]),
        (lambda x: x.amax(), [(3, 20_000)], ["looped", "rows"]),
        (lambda x: x.var(0), [(3000, 20)], ["looped", "looped" if DEVICE == "cuda" else "rows"]),
        (lambda x: (x.sum(1), x.sum(0)), [(600, 48)], ["two_way"]),
    ],
)
def test_forms(function, shapes, expected):
    jitted = assert_fuses(function, *(torch.randn(shape) for shape in shapes))
    assert forms(jitted)[: len(expected)] == expected


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_norms_and_softmax_in_both_directions(dtype, dynamic):
    def f(x, weight, bias):
        return F.rms_norm(F.layer_norm(x, (40,), weight, bias), (40,), weight).log_softmax(-1)

    rows = 600 if dtype.itemsize > 2 else 12  # eager adds up a CPU's gradients in half precision
    operands = (leaf(*shape, dtype=dtype) for shape in [(rows, 40), (40,), (40,)])
    assert_fuses(f, *operands, dynamic=dynamic)


def test_a_layer_norms_backward_reads_its_operands_once():
    jitted = assert_fuses(
        lambda x, *p: F.layer_norm(x, (96,), *p), leaf(600, 96), leaf(96), leaf(96)
    )
    assert forms(jitted).count("two_way") == 1 and len(forms(jitted)) == 3


@pytest.mark.parametrize("order", [None, LAST])
def test_batch_norm_far_from_zero(order):
    def f(x, weight, bias, mean, variance):
        return F.batch_norm(x + 100, mean, variance, weight, bias, training=True).relu()

    operands = leaf(4, 6, 13, 13, order=order), leaf(6), leaf(6), torch.zeros(6), torch.ones(6)
    assert_fuses(f, *(x.detach().double().requires_grad_(x.requires_grad) for x in operands))


def test_cross_entropy_saves_no_probabilities():
    labels = torch.tensor([3, -100, 8999, 0, 17])
    jitted = assert_fuses(lambda x, y: F.cross_entropy(x * x, y), leaf(5, 9000), labels)
    saved = thunder_like.last_backward_traces(jitted)[-1].groups["saved"]
    assert sum(x.numel > 5 for x in saved) == 1


@both_ways
def test_concatenation_and_padding_are_masks(dynamic):
    def f(x, y):
        first, second = x.chunk(2, -1)
        return F.pad(torch.cat([torch.cat([-second, first], -1) * x, y], 1), (1, 2, 3, 0), value=2)

    operands = torch.randn(3, 5, 16), torch.randn(3, 7, 16)
    assert len(kernels(assert_fuses(f, *operands, dynamic=dynamic))) == 1
    assert_fuses(f, *(x.requires_grad_() for x in operands), dynamic=dynamic)


def test_an_index_behind_a_mask_is_not_checked():
    def f(table, index):
        return F.pad(table[index - 7], (0, 0, 2, 2))

    assert_fuses(f, torch.randn(4, 3), torch.tensor([7, 10, 8]))


@both_ways
@pytest.mark.parametrize(
    "pool",
    [
        lambda x: F.max_pool2d(x, 3, 2, 1),
        lambda x: F.max_pool2d(x.clamp(max=0.1), (2, 3), (2, 1), ceil_mode=True),
        lambda x: F.max_pool2d(x.masked_fill(x < 1, -math.inf), 3, 1, 1).exp(),
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False),
        lambda x: F.avg_pool2d(x, 2, 3, divisor_override=5),
    ],
)
def test_pooling(pool, dynamic):
    assert_fuses(pool, leaf(2, 3, 9, 8), dynamic=dynamic)


def test_pooling_that_returns_its_indices_is_left_to_torch():
    left = ["aten.max_pool2d_with_indices", "aten.max_pool2d_with_indices_backward"]
    assert_fuses(
        lambda x: F.max_pool2d(x.sin(), 2, return_indices=True), leaf(2, 3, 6, 6), left=left
    )


def test_convolutions_are_channels_last_and_their_bias_is_fused():
    def f(x, weight, bias):
        return F.conv2d(F.conv2d(x, weight, bias).tanh(), weight, bias)

    operands = (leaf(*s, dtype=torch.bfloat16) for s in [(2, 8, 7, 7), (8, 8, 3, 3), (8,)])
    jitted = assert_fuses(f, *operands, left=["aten.convolution", "aten.convolution_backward"])
    for line in lines_of(jitted):
        if "convolution" in line.symbol.name:
            assert all(x.ndim == 4 and x.strides[1] == 1 for x in line.inputs)


def test_large_products_get_aligned_rows():
    operands = (leaf(*shape, dtype=torch.bfloat16) for shape in [(256, 259), (257, 259), (257,)])
    jitted = assert_fuses(
        lambda x, w, b: F.linear(x / 16, w, b), *operands, left=["aten.addmm", "aten.mm"]
    )
    products = [line for line in lines_of(jitted) if line.symbol.name.endswith("mm")]
    assert all(max(x.strides) % 8 == 0 for n in products for x in (*n.inputs[-2:], n.output))


def test_an_optimizers_step_takes_few_launches():
    def trained(wrap):
        torch.manual_seed(0)
        weights = [torch.randn(n + 2, 3, device=DEVICE, requires_grad=True) for n in range(18)]
        optimizer = torch.optim.AdamW(weights, 0.1)
        step = wrap(optimizer.step)
        for _ in range(4):
            for weight in weights:
                weight.grad = weight.detach().sin()
            step()
        return step, weights

    (jitted, actual), (_, expected) = trained(jit), trained(lambda f: f)
    assert_close(actual, expected)
    assert 1 <= len(kernels(jitted)) <= 4  # in the interpreter, the step counts take two


def test_layers_of_different_sizes_share_their_kernels():
    first, second = (
        assert_fuses(lambda x, y: (x * y).mean(-1), torch.randn(rows, width), torch.randn(width))
        for rows, width in [(20, 100), (33, 120)]
    )
    assert kernels(first) == kernels(second)


def test_dropout_fuses_follows_the_seed_and_keeps_its_mask():
    def f(x):
        return torch.native_dropout(torch.native_dropout(x, 0.25, True)[0], 0.5, True)[0]

    jitted, x = jit(f), torch.ones(100, 200, device=DEVICE, requires_grad=True)
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(jitted(x))
    assert torch.equal(*results[:2]) and not torch.equal(*results[1:])
    assert abs((results[0] != 0).float().mean() - 0.375) < 0.015
    for create_graph, y in zip((False, True), results, strict=False):
        assert_close(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], y)
    assert len(kernels(jitted)) == 2


def test_exact_dropout_is_eagers():
    x = leaf(50, 20)
    assert_fuses(
        lambda x: torch.native_dropout(x.sin(), 0.3, True)[0],
        x,
        left=["aten.native_dropout"],
        exact=True,
    )


def test_frozen_weights_are_cast_once():
    layer, x = torch.nn.Linear(8, 8).to(DEVICE).requires_grad_(False), torch.randn(3, 8).to(DEVICE)
    jitted = jit(layer, freeze=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(2):
            assert_close(jitted(x), layer(x))
    assert [kernel.members for kernel in kernels(jitted)] == [1]


def test_arithmetic_is_eagers_to_the_bit():
    def f(x, y, whole):
        half = x.bfloat16() * y.bfloat16() + y.bfloat16()
        return (
            x / y,
            x.abs().sqrt(),
            x * y + y,
            -x,
            half,
            x.maximum(y),
            whole // 7,
            whole % -3 * 2**62,
        )

    special = torch.tensor([0.0, -0.0, math.nan, math.inf, 1e-40, 6, 3e38])
    x, y = torch.cat([special, torch.randn(999)]), torch.cat([special.flip(0), torch.randn(999)])
    operands = copied((x, y, torch.arange(-503, 503)), DEVICE)
    jitted = jit(f)
    for _ in range(2):
        actual, expected = jitted(*operands), [*f(*operands)]
        expected[1] = operands[0].abs().double().sqrt().float()  # a CPU's is not always the nearest
        assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(actual[3][:2].signbit(), expected[3][:2].signbit())
    assert kernels(jitted)


def test_inputs_at_any_address():
    jitted, memory = jit(lambda x: x.sin()), torch.randn(5000, device=DEVICE)
    for start in (0, 1, 4, 3):
        assert_close(jitted(memory[start : start + 4096]), memory[start : start + 4096].sin())
    assert kernels(jitted)


def test_one_compilation_serves_sizes_that_need_other_tiles():
    def f(x):
        return (x - x.mean(0)).softmax(-1)

    jitted = jit(f, dynamic=True)
    for shape in [(6, 16), (700, 13), (3, 5000), (64, 8)]:
        assert_call_like_eager(jitted, f, copied([leaf(*shape)], DEVICE))
    assert thunder_like.cache_misses(jitted) == 1


def test_wide_offsets(monkeypatch):
    monkeypatch.setattr(scheduling, "_NARROW", 0)

    def f(x, index):
        y = F.pad(x[index].flip(1), (1, 1))
        return y.sum(0), y.sum(1), y.softmax(0), y.T.reshape(-1, 7).contiguous()

    assert_fuses(f, torch.randn(30, 40), torch.randint(30, (601,)))


@on_a_real_gpu
def test_more_elements_than_32_bits_count():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("the GPU has too little memory")
    x = torch.zeros(2**16 + 1, 2**15, dtype=torch.uint8, device="cuda")
    x[-1, -1], x[-1, 0] = 7, 2
    jitted = jit(lambda x: (x + 1, x.amax(1), x.amax(0)))
    for _ in range(2):
        y, rows, columns = jitted(x)
        assert [v.item() for v in (y[-1, -1], y.min(), rows[-1], columns[0])] == [8, 1, 7, 2]
        del y


def test_a_bad_index_fails_as_in_eager():
    program = f"""
import torch, thunder_like
f = thunder_like.jit(lambda x, i: x[i].sin(), executors=["triton"], fullgraph=True)
x = torch.ones(4, device="{DEVICE}")
f(x, torch.tensor([3, -4], device=x.device)).tolist()
print("triton" in {{line.executor for line in thunder_like.last_traces(f)[-1].lines}}, flush=True)
f(x, torch.tensor([3, 4], device=x.device)).tolist()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.startswith("True")
    assert ("device-side assert" if DEVICE == "cuda" else "IndexError: index 4") in done.stderr


def test_a_kernel_that_cannot_be_written_falls_back_with_a_warning(monkeypatch, lenient):
    monkeypatch.setattr("thunder_like.executors.triton.plans.write_stage", lambda stage: 1 / 0)
    x = torch.randn(5, device=DEVICE)
    with pytest.warns(UserWarning, match="triton could not compile"):
        assert_close(jit(lambda x: x.sin() + 1)(x), x.sin() + 1)


def test_the_source_of_a_region_is_shown():
    jitted = assert_fuses(lambda x: x.softmax(-1), torch.randn(4, 10))
    region = thunder_like.regions(thunder_like.last_traces(jitted)[-1])["triton_fusion0"]
    (kernel,) = kernels(jitted)
    assert f"def {kernel.name}(" in region.code and kernel.name in region.loop_ir
    compile(region.code, "region", "exec")


def test_the_casts_of_all_layers_share_their_launches():
    layers = [torch.nn.Linear(8, 8, bias=False) for _ in range(6)]
    model, x = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(3, 8).to(DEVICE).bfloat16()
    jitted, found = jit(model), []
    for network in (jitted, jitted, model):
        with torch.autocast(DEVICE, torch.bfloat16):
            y = network(x)
        found.append((y, torch.autograd.grad(y, list(model.parameters()), x)))
    assert_close(found[:2], found[2:] * 2)
    assert [kernel.members for kernel in kernels(jitted)] == [16, 16]


def test_a_chore_does_not_move_past_a_write_to_what_it_reads():
    def f(x, total, count):
        before = total + x @ x
        total.copy_((x @ x.sin()).softmax(0))
        count += 1
        return before, (total @ x).cos()

    assert_fuses(f, torch.randn(4, 4), torch.randn(4, 4), torch.zeros(()), left=["aten.mm"])


def test_a_short_reduction_is_pointwise():
    jitted = assert_fuses(lambda x: (x.sum(1) + x.amax(1)).tanh(), torch.randn(5, 3, 40))
    assert forms(jitted) == ["pointwise"]
