"""Inference: epilogues, folded constants and packed weights."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.cpu.convolving import calls, compare, compare_call, forward_text, tensors
from tests.cpu.processors import LIBRARY_ROUTES, OUR_ROUTES, current_target, using_target
from thunder_like.executors.cpu import onednn
from thunder_like.executors.cpu.convolution import library, routes


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self, finish, groups=1):
        super().__init__()
        self.convolution = nn.Conv2d(20, 20, 3, padding=1, groups=groups)
        self.norm, self.finish = nn.BatchNorm2d(20).eval(), finish
        self.gain = nn.Parameter(torch.randn(20, 1, 1))
        for vector in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            vector.data.normal_()
        self.norm.running_var.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.finish(self.norm(self.convolution(x)), x, self.gain)


def images(batch=2):
    return torch.randn(batch, 20, 7, 9).contiguous(memory_format=torch.channels_last)


FUSED = {
    "residual": lambda y, x, gain: (y + x).relu_(),
    "scaled": lambda y, x, gain: F.relu6(gain * y + gain),
    "clamped": lambda y, x, gain: y.clamp(max=0.5),
    "hardswish": lambda y, x, gain: F.hardswish(y),
    "gelu": lambda y, x, gain: F.gelu(x + y),
}
PARTLY_FUSED = {
    "residual after the clamp": lambda y, x, gain: y.relu() + x,
    "scale after the residual": lambda y, x, gain: (y + x) * gain,
    "two clamps": lambda y, x, gain: y.relu().clamp(-2, -1),
    "weighted residual": lambda y, x, gain: torch.add(y, x, alpha=2),
    "doubled": lambda y, x, gain: y + y,
    "by column": lambda y, x, gain: y * gain[:9, 0, 0],
    "read twice": lambda y, x, gain: (y.relu(), y),
    "approximate": lambda y, x, gain: F.gelu(y, approximate="tanh"),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_epilogues_take(name):
    model, x = Block(FUSED[name], groups=20 if name == "gelu" else 1), images()
    x[0, 0, 0, 0] = torch.nan
    compare(model, x)
    text = forward_text(compare(model, x, freeze=True))
    assert len(calls(text, "cpu_convolution")) == 1
    assert "aten." not in text


@pytest.mark.parametrize("kind", ["Conv1d", "ConvTranspose1d", "Conv3d", "ConvTranspose3d"])
def test_signals_and_volumes_have_epilogues_too(kind):
    rank, model = int(kind[-2]), Block(lambda y, x, gain: F.gelu(gain * y + x))
    model.convolution = getattr(nn, kind)(20, 20, 3, padding=1)
    model.norm = getattr(nn, f"BatchNorm{rank}d")(20).eval()
    model.gain = nn.Parameter(torch.randn(20, *[1] * rank))
    text = forward_text(compare(model, torch.randn(2, *[5] * rank, 20).movedim(-1, 1), freeze=True))
    assert "residual=" in text and "curve='gelu'" in text and "aten.mul" not in text


@pytest.mark.parametrize("name", PARTLY_FUSED)
def test_what_epilogues_leave(name):
    text = forward_text(compare(Block(PARTLY_FUSED[name]), images()))
    assert "cpu_convolution" in text and "batch_norm_legit" not in text


@using_target(OUR_ROUTES)
def test_half_precision_keeps_eagers_roundings_unless_frozen():
    model, x = Block(FUSED["residual"]).bfloat16(), images().bfloat16()
    model.convolution.weight.random_(-2, 3), x.random_(-2, 3)
    assert "batch_norm_legit" in forward_text(compare(model, x, close={}))
    frozen = thunder_like.jit(model, fullgraph=True, freeze=True)
    actual = frozen(x)
    torch.testing.assert_close(actual, model.float()(x.float()).bfloat16())
    assert "batch_norm_legit" not in forward_text(frozen)


@using_target(LIBRARY_ROUTES)
def test_bfloat16_on_a_matrix_unit_rounds_no_more_than_in_eager():
    """oneDNN takes it only with AVX-512, and elsewhere the convolution stays torch's."""
    model, x = Block(FUSED["residual"]).bfloat16(), images().bfloat16()
    frozen = thunder_like.jit(model, fullgraph=True, freeze=True)
    actual, again, eager = frozen(x), frozen(x), model(x)
    is_packed = onednn.takes(torch.bfloat16)
    assert calls(forward_text(frozen), "onednn_convolution" if is_packed else "aten.convolution")
    exact = model.double()(x.double())
    assert torch.equal(actual, again) and (actual - exact).norm() < 1.25 * (eager - exact).norm()


@pytest.fixture
def matrix_unit(monkeypatch):
    """Sends float32 where bfloat16 goes with AMX, since any x86 processor can run that."""
    if not (current_target().is_x86 and onednn.takes(torch.float32)):
        pytest.skip("needs oneDNN on x86")
    monkeypatch.setattr(routes, "has_matrix_unit", lambda target, dtype: True)


ON_A_MATRIX_UNIT = FUSED | PARTLY_FUSED | {
    "silu": lambda y, x, gain: F.silu(y),
    "plain gelu": lambda y, x, gain: F.gelu(y),
    "clamped above zero": lambda y, x, gain: y.clamp(1, 2),
    "changing scale": lambda y, x, gain: (y * x[0, :, 3:4, 3:4] + x).relu(),
    "changing shift": lambda y, x, gain: F.silu(y + x[0, :, 3:4, 3:4]),
}  # fmt: skip


@pytest.mark.parametrize("name", ON_A_MATRIX_UNIT)
def test_a_matrix_unit_gets_packed_weights_and_epilogues(name, matrix_unit):
    model, x = Block(ON_A_MATRIX_UNIT[name], groups=2 if name == "scaled" else 1), images()
    jitted = compare(model, x, freeze=True)
    x[0, 0, 0, 0] = torch.nan
    compare_call(jitted, model, [x])
    text = forward_text(jitted)
    assert len(calls(text, "onednn_convolution")) == 1 and "batch_norm_legit" not in text
    if name in ("residual", "scaled", "hardswish", "silu", "plain gelu"):
        assert "aten." not in text


@pytest.mark.parametrize("name", ["residual", "gelu", "changing scale"])
def test_what_a_matrix_unit_is_given_in_bfloat16(name, matrix_unit, monkeypatch):
    """The library's part is done in float32, and rounded."""
    pack, convolve = onednn.pack_filters, onednn.convolution

    def widened(x):
        assert x is None or x.dtype == torch.bfloat16
        return None if x is None else x.float()

    def stand_in(x, residual, weight, bias, *rest):
        return convolve(widened(x), widened(residual), weight, widened(bias), *rest).bfloat16()

    monkeypatch.setattr(onednn, "takes", lambda dtype: True)
    monkeypatch.setattr(onednn, "pack_filters", lambda w, *a: pack(widened(w), *a))
    monkeypatch.setattr(onednn, "convolution", stand_in)
    model, x = Block(ON_A_MATRIX_UNIT[name]).bfloat16(), images().bfloat16()
    frozen = thunder_like.jit(model, fullgraph=True, freeze=True)
    actual, again, eager = frozen(x), frozen(x), model(x)
    assert calls(forward_text(frozen), "onednn_convolution") and actual.dtype == eager.dtype
    exact = model.double()(x.double())
    assert torch.equal(actual, again) and (actual - exact).norm() < 1.25 * (eager - exact).norm()


@pytest.mark.parametrize("special", [torch.nan, torch.inf, 3e38])
def test_a_matrix_unit_hides_no_nan_and_seldom_looks_for_one(special, matrix_unit, monkeypatch):
    model = nn.Sequential(*(Block(FUSED["residual"]) for _ in range(4)))
    model[0].convolution.weight.mul_(100 if special == 3e38 else 1)
    jitted, x = thunder_like.jit(model, fullgraph=True, freeze=True, dynamic=True), images(3)
    jitted(images())
    measured, measure = [], library._magnitude
    monkeypatch.setattr(library, "_magnitude", lambda x: measured.append(x) or measure(x))
    compare_call(jitted, model, [x], {"rtol": 1e-4, "atol": 1e-2})
    assert len(measured) == 2  # the first block's input, which is also its residual
    x[0, 0, 0, 0] = special
    actual, expected = jitted(x), model(x)
    assert expected[0, :, :3, :3].isnan().all() and torch.equal(actual.isnan(), expected.isnan())


@pytest.mark.parametrize("rank", [2, 3])
def test_a_matrix_unit_takes_any_settings_and_weights_that_change(rank, matrix_unit):
    layer = getattr(nn, f"Conv{rank}d")(20, 24, (3, 2, 1)[:rank], (2, 1, 3)[:rank], 1, 2)

    def program(x, weight):
        return getattr(F, f"conv{rank}d")(layer(x).relu(), weight, layer.bias).relu()

    inputs = tensors((2, 20, *[6] * rank), (24, 24, *[2] * rank), grad=False)
    text = forward_text(compare(program, *inputs, freeze=True))
    assert [len(calls(text, name)) for name in ("onednn_convolution", "aten.convolution")] == [1, 1]


@pytest.mark.parametrize("freeze", [False, True])
def test_a_long_network_runs_as_one_sequence(freeze):
    model = nn.Sequential(*(Block(FUSED["scaled"], groups) for groups in (1, 20, 5) * 6))
    jitted = compare(model, images(), freeze=freeze, dynamic=not freeze)
    compare_call(jitted, model, [images(3)])
    assert "cpu_sequence" in forward_text(jitted)


def test_without_freezing_a_write_through_data_is_seen():
    model, x = Block(FUSED["residual"]), images()
    jitted = compare(model, x)
    model.convolution.weight.data.neg_(), model.norm.running_mean.data.add_(1)
    compare_call(jitted, model, [x])
    assert thunder_like.cache_misses(jitted) == 1


def test_frozen_weights_follow_updates_that_move_no_version_counter():
    model, x = Block(FUSED["residual"]), images()
    jitted, weight = compare(model, x, freeze=True), model.convolution.weight
    weight.grad = torch.randn_like(weight)
    for update in (torch.optim.SGD([weight], 0.1, fused=True).step, weight.data.neg_):
        update()
        compare_call(jitted, model, [x])
    assert thunder_like.cache_misses(jitted) == 3


def test_frozen_weights_with_varying_sizes():
    model = Block(FUSED["residual"])
    jitted = thunder_like.jit(model, fullgraph=True, freeze=True, dynamic=True)
    for batch in (2, 5, 3):
        compare_call(jitted, model, [images(batch)])
    assert thunder_like.cache_misses(jitted) == 1
    assert "aten.rsqrt" not in forward_text(jitted)


class Derived(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.weight, self.work = nn.Parameter(torch.randn(6, 6)), work

    def forward(self, x):
        return self.work(x, self.weight)


def test_a_folded_result_is_new_on_every_call():
    model = Derived(lambda x, weight: (x * weight.softmax(0).t(), weight.exp()))
    jitted = compare(model, *tensors((6, 6), grad=False), freeze=True)
    jitted(torch.ones(6, 6))[1].zero_()
    compare_call(jitted, model, [torch.ones(6, 6)])
    assert not calls(forward_text(jitted), "aten.exp")


def test_random_numbers_and_large_broadcasts_are_not_folded():
    def work(x, weight):
        return torch.rand_like(weight), x + weight.expand(10_000, 6, 6).sin()

    jitted, x = thunder_like.jit(Derived(work), fullgraph=True, freeze=True), torch.ones(6)
    assert not torch.equal(jitted(x)[0], jitted(x)[0])
    assert calls(forward_text(jitted), "aten.sin")


def test_gradients_pass_through_a_frozen_network():
    with torch.enable_grad():
        compare(
            Block(FUSED["hardswish"]).requires_grad_(False), images().requires_grad_(), freeze=True
        )


def test_constants_are_folded_whatever_the_executors():
    model, x = Block(lambda y, x, gain: y * gain.exp()), images()
    jitted = thunder_like.jit(model, executors=["torch"], freeze=True, fullgraph=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), model(x))
    assert not calls(forward_text(jitted), "aten.exp")


def test_a_weight_that_nothing_was_folded_from_may_change():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).requires_grad_(False)
    frozen, x = thunder_like.jit(model, freeze=True, fullgraph=True), torch.randn(1, 8)
    for _ in range(2):
        torch.testing.assert_close(frozen(x), model(x))
        model[0].weight.mul_(2)
    assert thunder_like.cache_misses(frozen) == 1
