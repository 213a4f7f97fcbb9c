"""What happens to products in a trace: merging, shrinking and packing ahead of time."""

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import leaf
from tests.cpu.fusing import compare
from tests.cpu.processors import LOOKALIKES, using_pairs, using_target
from tests.ops.comparing import assert_call_like_eager, assert_same_values
from thunder_like.executors.cpu.products import planning, prepacking


@pytest.fixture(autouse=True)
def _on_any_processor(monkeypatch):
    for module in (planning, prepacking):
        monkeypatch.setattr(module, "prefers_library", lambda *_: False)


def lines_named(name, trace):
    lines = [part for line in trace.lines for part in (line, *line.children)]
    return [line for line in lines if line.symbol.name == name]


def loop(xs, state, weight, bias):
    for x in xs:
        state = torch.addmm(bias, torch.cat([x, state], 1), weight / 8).tanh()
    return (state,)


def loop_operands(rows, order=None):
    return torch.randn(6, rows, 30), torch.randn(rows, 50), leaf(80, 50, order=order), leaf(50)


@pytest.mark.parametrize(("rows", "order"), [(8, (0, 1)), (13, (1, 0))])
def test_a_weight_that_a_loop_shares(rows, order):
    forward, backward = compare(loop, *loop_operands(rows, order)).traces
    assert len(lines_named("cpu_pack", forward)) == 1
    assert len(lines_named("cpu_packed_mm", forward)) == 6
    # Only the state needs a gradient, and the weight's is one product over all the steps.
    assert [n.output.shape for n in lines_named("cpu_packed_mm", backward)] == [(rows, 50)] * 5


def test_one_product_gives_a_shared_weights_gradient():
    def repeated(xs, weight):
        return (sum((x @ weight).tanh() for x in xs),)

    backward = compare(repeated, torch.randn(5, 3, 40), leaf(40, 50)).traces[1]
    assert [line.args[0].shape for line in lines_named("cpu_mm", backward)] == [(40, 15)]


def test_packed_weights_with_symbolic_rows():
    fused = compare(loop, *loop_operands(9), symbolic=[9])
    assert lines_named("cpu_pack", fused.traces[0])
    for rows in (2, 16, 1500):
        assert_call_like_eager(fused, loop, loop_operands(rows))


def test_sums_of_products_accumulate():
    def siblings(x, *weights):
        return (sum(F.linear(x, weight).sin() for weight in weights),)

    backward = compare(siblings, leaf(70, 20), *(leaf(30, 20) for _ in range(3))).traces[1]
    assert len(lines_named("cpu_addmm", backward)) == 2


@pytest.mark.parametrize("on", LOOKALIKES)
def test_frozen_weights_are_packed_once(on):
    model = torch.nn.Sequential(torch.nn.Linear(600, 77), torch.nn.Linear(77, 9, bias=False))
    frozen, x = thunder_like.jit(model, freeze=True, fullgraph=True), torch.randn(2, 19, 600)
    with torch.no_grad(), using_target(on):
        for _ in range(2):
            assert_same_values(frozen(x), model(x))
    trace = thunder_like.last_traces(frozen)[-1]
    assert len(lines_named("cpu_packed_mm", trace)) == 2
    assert not lines_named("cpu_pack", trace)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows, is_packed", [(256, False), (257, True)])
def test_weights_beyond_the_caches_are_packed_only_for_many_rows(
    dtype, rows, is_packed, monkeypatch
):
    monkeypatch.setattr(prepacking, "_MOST_CACHED_BYTES", 1000)
    model, x = torch.nn.Linear(90, 77), torch.randn(rows, 90)
    frozen = thunder_like.jit(model, freeze=True, fullgraph=True)
    with torch.no_grad(), using_pairs(), torch.autocast("cpu", enabled=dtype != torch.float32):
        for _ in range(2):
            assert_same_values(frozen(x), model(x))
    assert bool(lines_named("cpu_packed_mm", thunder_like.last_traces(frozen)[-1])) == is_packed


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "after, activation",
    [
        (F.gelu, "gelu"),
        (F.silu, "silu"),
        (F.relu, "relu"),
        (F.hardswish, "hardswish"),
        (lambda y: F.gelu(y, approximate="tanh"), None),
        (lambda y: F.silu(y) + y, None),
        (lambda y: F.silu(y[..., :9]), None),
    ],
)
def test_a_frozen_layer_applies_the_activation_that_alone_reads_it(after, activation, dtype):
    layer, x = torch.nn.Linear(90, 85, dtype=dtype), torch.randn(3, 7, 90, dtype=dtype)
    x[0, 0, 0] = torch.nan
    frozen = thunder_like.jit(lambda x: after(layer(x)), freeze=True, fullgraph=True)
    with torch.no_grad(), using_pairs():
        for _ in range(2):
            assert_same_values(frozen(x), after(layer(x)))
    (line,) = lines_named("cpu_packed_mm", thunder_like.last_traces(frozen)[-1])
    assert line.kwargs.get("activation") == activation


@pytest.mark.parametrize("activation", [torch.nn.ReLU(), torch.nn.GELU()])
def test_gradients_pass_through_a_frozen_layer_and_its_activation(activation):
    model = torch.nn.Sequential(torch.nn.Linear(90, 85), activation).requires_grad_(False)
    frozen = thunder_like.jit(lambda x: (model(x),), freeze=True, fullgraph=True)
    for _ in range(2):
        assert_call_like_eager(frozen, lambda x: (model(x),), [leaf(21, 90)])
    assert lines_named("cpu_packed_mm", thunder_like.last_traces(frozen)[-1])


def test_traces_share_a_packed_weight_while_it_is_the_same():
    model = torch.nn.Linear(600, 128, bias=False)

    def panels_after(frozen, rows):
        x = torch.randn(rows, 600)
        for _ in range(2):
            assert_same_values(frozen(x), model(x))
        (line,) = lines_named("constant", thunder_like.last_traces(frozen)[-1])
        return line.symbol.function()

    first, second = (thunder_like.jit(model, freeze=True, fullgraph=True) for _ in range(2))
    with torch.no_grad():
        panels = panels_after(first, 256)
        assert panels_after(first, 8) is panels
        model.weight.data[5, 5] += 1
        assert panels_after(second, 256) is not panels


def test_outer_products_are_never_stored():
    def clipped(x, y, weight):
        first = x.tanh()[:, :, None] @ y[:, None]
        second = (x.tanh() @ weight).sin()[:, :, None] @ y[:, None]
        scale = (first.square() + second.square()).sum((1, 2), keepdim=True).rsqrt()
        return (first * scale).sum(0), (second * scale).sum(0)

    operands = torch.randn(64, 48), torch.randn(64, 40), torch.randn(48, 48) / 7
    forward = compare(clipped, *operands).traces[0]
    assert max(x.numel for line in forward.lines for x in line.outputs) <= 64 * 48


def test_a_layer_with_one_input_or_one_output():
    def layers(x, first, bias, last):
        return (F.linear(F.linear(x, first, bias).tanh(), last),)

    forward, backward = compare(layers, leaf(9, 1), leaf(20, 1), leaf(20), leaf(1, 20)).traces
    assert not lines_named("cpu_addmm", forward) and lines_named("aten.mul.Tensor", backward)


def test_a_broadcast_product_sees_its_operand_before_a_write():
    def outer_then_write(x, y, weight):
        outer = x[:, None] * y
        x.add_(1)
        return ((outer * (x @ weight).sin()).sum(1),)

    compare(outer_then_write, torch.randn(300), torch.randn(300), torch.randn(300, 300) / 17)
