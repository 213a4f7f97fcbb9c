"""Recurrent layers as loops in the trace."""

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, leaf
from thunder_like.ir.proxies import leaves
from thunder_like.ops.rules.control_flow import bodies_of

pytestmark = pytest.mark.filterwarnings("error:thunder_like")
LAYERS = {
    "gru": lambda: nn.GRU(3, 4, 2, batch_first=True),
    "gru without bias": lambda: nn.GRU(3, 4, bias=False, bidirectional=True),
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(3, 4, proj_size=2, batch_first=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
    "tanh with dropout": lambda: nn.RNN(3, 4, 2, dropout=0.5),
}


def trained(f, layer, x, *state):
    results = leaves(f(x, *state))
    sum((y * torch.rand(y.shape, dtype=y.dtype)).sum() for y in results).backward()
    given = [t.grad for t in leaves((x, state))]
    return results, [y.stride() for y in results], given, gradients(layer)


def loops(jitted):
    return [line.symbol.name for line in compiled_lines(jitted) if bodies_of(line)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name):
    def scenario(jit):
        layer = LAYERS[name]()
        f = jit(layer)
        return [trained(f, layer, leaf(5, 6, 3)) for _ in range(2)]

    assert set(loops(assert_like_eager(scenario, fullgraph=True, exact="dropout" in name))) == {
        "cpu_scan"
    }


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_any_length_and_batch_from_a_given_state(kind):
    def scenario(jit):
        layer, results = kind(3, 4), []
        f = jit(layer)
        for length, batch in [(3, 2), (4, 3), (9, 20), (2, 5), (7, 2)]:
            state = leaf(1, batch, 4) if kind is nn.GRU else (leaf(1, batch, 4), leaf(1, batch, 4))
            results.append(trained(f, layer, leaf(length, batch, 3), state))
        return results

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert thunder_like.cache_misses(jitted) == 2 and loops(jitted) == ["cpu_scan"]


def test_one_unbatched_step_in_double_precision_with_only_the_last_state_used():
    def scenario(jit):
        layer = nn.GRU(3, 4).double()
        f = jit(layer)
        for _ in range(2):
            f(leaf(1, 3, dtype=torch.float64))[1].square().sum().backward()
        return gradients(layer)

    assert loops(assert_like_eager(scenario, fullgraph=True))


def test_the_loop_leaves_packing_and_the_weights_gradients_outside():
    def scenario(jit):
        layer = nn.GRU(8, 64)
        f = jit(layer)
        for _ in range(2):
            f(torch.randn(5, 16, 8))[0].square().mean().backward()
        return gradients(layer)

    jitted = assert_like_eager(scenario, fullgraph=True)
    for trace in (
        thunder_like.last_traces(jitted)[-1],
        thunder_like.last_backward_traces(jitted)[-1],
    ):
        ((step,),) = filter(None, map(bodies_of, trace.lines))
        names = [line.symbol.name for line in step.lines if "fusion" not in line.symbol.name]
        assert [name for name in names if name.startswith("cpu")] == ["cpu_packed_mm"]


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_packed_sequences(kind):
    def scenario(jit):
        layer, results = kind(3, 4, 2, bidirectional=True), []
        f = jit(layer)
        for lengths in ([2, 5, 3], [4, 1, 4], [2, 6, 2]):
            x = leaf(max(lengths), 3, 3)
            packed, last = f(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
            sum((y * torch.rand(y.shape)).sum() for y in leaves((packed.data, last))).backward()
            results.append((tuple(packed), last, x.grad, gradients(layer)))
        return results

    assert loops(assert_like_eager(scenario)) == ["cpu_scan"] * 4


def test_a_wide_batch_in_inference_takes_any_length():
    def scenario(jit):
        f = jit(nn.LSTM(3, 4, bidirectional=True, batch_first=True))
        with torch.no_grad():
            return [f(torch.randn(64, length, 3)) for length in (3, 4, 5, 6)]

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert thunder_like.cache_misses(jitted) == 2
    assert bool(loops(jitted)) != torch.backends.mkldnn.is_available()


def test_frozen_weights():
    def scenario(jit):
        f = jit(nn.LSTM(3, 16).eval())
        with torch.inference_mode():
            return [f(torch.randn(5, 16, 3)) for _ in range(2)]

    jitted = assert_like_eager(scenario, fullgraph=True, freeze=True)
    assert "cpu_pack" not in [line.symbol.name for line in compiled_lines(jitted)]
