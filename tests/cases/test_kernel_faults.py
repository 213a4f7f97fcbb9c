"""Programs on which the CPU executor once differed from eager: one for each kind of fault."""

import cProfile
import functools
import gc
import math
import os
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, assert_same, compiled_lines, unrolled_gru
from tests.cpu.convolving import forward_text
from tests.cpu.processors import OUR_ROUTES, using_target
from thunder_like import torch_internals
from thunder_like.executors.cpu.convolution import routes
from thunder_like.executors.cpu.fuser import fusion, plans
from thunder_like.executors.cpu.native import compiler, pool
from thunder_like.fusion.merging import merge_stages

posix_only = pytest.mark.skipif(os.name != "posix", reason="only there is memory pooled")


def test_recurrent_layer_gives_eager_gradients():
    """The gates are pieces of `unsafe_chunk`, so a sequence holds tensors that have gaps."""
    layer, x = nn.GRU(8, 16), torch.randn(6, 4, 8)
    jitted = thunder_like.jit(lambda x: unrolled_gru(layer, x), fullgraph=True)
    expected, *results = (
        torch.autograd.grad(run(x)[0].square().mean(), list(layer.parameters()))
        for run in (layer, jitted, jitted)
    )
    assert_same(results, [expected] * 2)
    assert "cpu_sequence" in str(thunder_like.last_backward_traces(jitted)[-1])


def test_convolved_mask_keeps_its_zeros():
    def scenario(jit):
        valid, ones = torch.ones(2, 32, 24, 24), torch.ones(32, 32, 3, 3)
        valid[:, :, 5:17, 6:19] = 0
        f = jit(lambda valid: F.conv2d(valid, ones, padding=1) > 0)
        return f(valid), f(valid)

    assert "cpu_convolution" in forward_text(assert_like_eager(scenario, fullgraph=True))


@pytest.mark.parametrize(
    "norm",
    [nn.Identity, lambda: nn.BatchNorm2d(64).eval(), lambda: nn.GroupNorm(2, 64)],
    ids=["alone", "with a norm that keeps zeros", "with a norm that keeps ties"],
)
def test_flat_background_keeps_its_gradients(norm):
    def scenario(jit):
        convolution = nn.Conv2d(32, 64, 3, padding=1, bias=False)
        f = jit(nn.Sequential(convolution, norm(), nn.ReLU(), nn.MaxPool2d(2)))
        x = torch.zeros(16, 32, 28, 28)
        x[:, :, 5:23, 11:16] = torch.rand(16, 32, 18, 5)
        gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x)[0] for _ in range(2)]
        return [gradient[..., :8] for gradient in gradients]

    assert "cpu_convolution" in forward_text(assert_like_eager(scenario, fullgraph=True))


@pytest.mark.parametrize("by_library", [False, True], ids=["our kernels", "the library"])
@pytest.mark.parametrize(("channels", "size"), [(1, 8), (5, 3)], ids=["one channel", "one pixel"])
def test_one_channel_result_has_eager_strides(channels, size, by_library, monkeypatch):
    def scenario(jit):
        f, x = jit(nn.Conv2d(3, channels, 3)), torch.randn(2, 3, size, size)
        return [(y, y.stride(), y.add_(1).sum()) for y in (f(x), f(x))]

    monkeypatch.setattr(routes, "has_matrix_unit", lambda *_: by_library)
    text = forward_text(assert_like_eager(scenario, fullgraph=True))
    assert ("cpu_convolution" in text) != by_library


@using_target(OUR_ROUTES)
@pytest.mark.parametrize("shape", [(), (1,), (3,)], ids=str)
def test_long_dot_product_rounds_as_little_as_eager(shape):
    def program(x):
        return x @ x.t()

    x = torch.rand(*shape, 16_000_000 // math.prod(shape)) + 1
    jitted, exact = thunder_like.jit(program, fullgraph=True), program(x.double())
    eagers, *own = ((run(x) / exact - 1).abs().max() for run in (program, jitted, jitted))
    assert max(own) <= (2e-6 if shape else eagers)
    assert compiled_lines(jitted)[-1].executor == "cpu"


@pytest.mark.parametrize("remaining", [0, 256])
def test_freed_storage_raises_in_the_backward(remaining):
    for jit in (lambda layer: layer, thunder_like.jit):
        layer = nn.Linear(64, 64)
        y = jit(layer)(torch.randn(8, 64, requires_grad=True))
        layer.weight.untyped_storage().resize_(remaining)
        with pytest.raises(RuntimeError, match="storage"):
            y.sum().backward()


@pytest.mark.parametrize("row", [0, 1])
def test_freed_storage_raises_in_the_forward(row):
    jitted, x = thunder_like.jit(lambda x: x.softmax(0), fullgraph=True), torch.ones(2, 64)[row]
    assert_same(jitted(x), x.softmax(0))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        jitted(x)


def test_thread_with_a_small_stack():
    def program(x):
        return (x.sin().exp() + x.cos().tanh()).softmax(-1).log().var(-1)

    jitted, x = thunder_like.jit(program, fullgraph=True), torch.randn(64, 8000).double()
    results = [jitted(x)]
    (region,) = thunder_like.regions(thunder_like.last_traces(jitted)[-1]).values()
    assert "scratch" in region.loop_ir
    assert sum(map(int, re.findall(r"alloca .*, i64 (\d+)", region.code))) < 1000
    usual = threading.stack_size(128 << 10)
    try:
        thread = threading.Thread(target=lambda: results.append(jitted(x)))
        thread.start()
    finally:
        threading.stack_size(usual)
    thread.join()
    assert_same(results, [program(x)] * 2)


@pytest.fixture
def arena(monkeypatch):
    fresh = pool._Arena(8 << 30, torch_internals.storage_words())
    monkeypatch.setattr(pool, "_arena", lambda: fresh)
    return fresh


@posix_only
@pytest.mark.parametrize("name", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_address_space_limit_is_left_to_the_user(name, arena):
    import resource

    jitted, x = thunder_like.jit(torch.sin, fullgraph=True), torch.randn(1000, 1000)
    kind = getattr(resource, name)
    usual = resource.getrlimit(kind)
    resource.setrlimit(kind, (1 << 50, usual[1]))
    try:
        assert_same(jitted(x), x.sin())
    finally:
        resource.setrlimit(kind, usual)
    assert not arena._ranges
    assert_same(jitted(x), x.sin())
    assert sum(map(len, arena._ranges.values())) == 256 << 20


@posix_only
def test_one_large_request_is_given_back(arena, monkeypatch):
    """Small results that are kept lie beyond the large one."""
    jitted, small = thunder_like.jit(lambda x: x * 2, fullgraph=True), torch.ones(100_000)
    result = jitted(torch.ones(10_000_000))
    kept, released = [jitted(small) for _ in range(3)], []
    start, end = result.data_ptr(), result.data_ptr() + result.nbytes
    del result, kept[1]
    monkeypatch.setattr(arena, "release", lambda spans: released.extend(spans))
    for _ in range(2):
        arena.review()
        assert_same(jitted(small), small * 2)
    spans = zip(released[::2], released[1::2], strict=True)
    assert any(low <= start + (1 << 20) and end <= high for low, high in spans)


def test_dropped_functions_free_their_code():
    x, functions = torch.randn(100), []
    gc.collect()
    before = set(compiler._loaded)
    for factor in (1.125, 2.125, 3.125):
        functions.append(eval(f"lambda x: x.sin() * {factor}"))
        functions[-1] = thunder_like.jit(functions[-1], fullgraph=True)
        assert_same(functions[-1](x), x.sin() * factor)
    libraries = [compiler._loaded[key]._library for key in set(compiler._loaded) - before]
    functions.clear()
    gc.collect()
    assert sum(library.closed for library in libraries) == 3


def test_computed_padding_compiles():
    def scenario(jit):
        def program(x):
            for _ in range(2):
                missing = [max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in x.shape[2:]]
                x = F.pad(x, [k for n in missing[::-1] for k in (n // 2, n - n // 2)])
                x = F.conv2d(x, weight, stride=2).relu()
            return x.mean((2, 3))

        f, weight = jit(program), torch.randn(8, 8, 3, 3) / 8
        return [f(torch.randn(1, 8, *size)) for size in [(16, 20), (24, 16), (24, 16)]]

    lines = compiled_lines(assert_like_eager(scenario, fullgraph=True))
    assert {line.executor for line in lines} == {"cpu"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool], ids=str)
def test_deterministic_mode_marks_what_was_never_written(dtype):
    def scenario(jit):
        def program(x):
            y = torch.empty_like(x, dtype=dtype)
            y[:2] = x[:2]
            return y

        f = jit(program)
        f(torch.zeros(5))
        torch.use_deterministic_algorithms(True)
        try:
            return f(torch.zeros(5)), f(torch.zeros(5))
        finally:
            torch.use_deterministic_algorithms(False)

    assert "cpu_fusion" in forward_text(assert_like_eager(scenario, fullgraph=True))


def test_the_profiler_sees_the_memory_of_large_results():
    jitted, x = thunder_like.jit(torch.sin, fullgraph=True), torch.randn(1000, 1000)
    jitted(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        y = jitted(x)
    assert_same(y, x.sin())
    assert [n.cpu_memory_usage for n in profile.events() if n.name == "cpu_fusion0"] == [y.nbytes]


def test_merging_a_stencil_takes_time_in_proportion_to_its_steps():
    """Every step reads `rate`, and needs all the steps before it."""

    def diffuse(u, rate, steps):
        for _ in range(steps):
            u = torch.cat([u[:1], u[1:-1] + rate * (u[2:] + u[:-2] - 2 * u[1:-1]), u[-1:]])
        return u

    def calls_while_merging(steps):
        jitted, profile = thunder_like.jit(diffuse, fullgraph=True), cProfile.Profile()
        args = torch.rand(50), torch.rand(48) / 4, steps
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(fusion, "_SOURCES", "")  # so that no stored plan is used
            patch.setattr(plans, "merge_stages", functools.partial(profile.runcall, merge_stages))
            assert_same([jitted(*args), jitted(*args)], [diffuse(*args)] * 2)
        return sum(entry.callcount for entry in profile.getstats())

    assert 0 < calls_while_merging(200) <= 12 * calls_while_merging(20)
