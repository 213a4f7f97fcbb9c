"""Torch's ambient modes, set around a call and inside it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import thunder_like
from tests.checking import assert_like_eager, compiled_lines

MODES = {
    "no_grad": torch.no_grad,
    "enable_grad": torch.enable_grad,
    "inference": torch.inference_mode,
    "bfloat16": lambda: torch.autocast("cpu", dtype=torch.bfloat16),
    "float16": lambda: torch.autocast("cpu", dtype=torch.float16),
    "autocast off": lambda: torch.autocast("cpu", enabled=False),
    "default device": lambda: torch.device("cpu"),
}


def operands():
    x, w = torch.randint(-3, 4, (2, 4, 4)).float()
    return x, w.requires_grad_()


def facts(y):
    return y, y.is_inference(), torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")


def test_modes_around_a_call():
    def scenario(jit):
        f, results = jit(lambda x, w: F.linear(x, w).relu() + torch.ones(4)), []
        x, w = operands()
        for mode in [*MODES.values()] * 2:
            with mode():
                results.append(facts(f(x, w)))
        return results

    assert thunder_like.cache_hits(assert_like_eager(scenario, fullgraph=True)) >= len(MODES)


@pytest.mark.parametrize("outer", ["no_grad", "enable_grad", "bfloat16"])
@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("breaking", [False, True])
def test_modes_inside_a_call(outer, inner, breaking):
    def function(x, w):
        with MODES[inner]():
            y = F.linear(x, w)
            if breaking:
                bool(y.sum())
            z = F.linear(y.float(), x).sign()
        return y, z, F.linear(x, w)

    def scenario(jit):
        f = jit(function)
        with MODES[outer]():
            return [[facts(y) for y in f(*operands())] for _ in range(2)]

    is_whole = not breaking and inner not in ("inference", "default device")
    assert compiled_lines(assert_like_eager(scenario, fullgraph=is_whole))


def test_a_mode_that_is_left_set_stays_set():
    f = thunder_like.jit(lambda x: (torch.set_grad_enabled(False), x * 2)[1], fullgraph=True)
    for _ in range(2):
        with torch.enable_grad():
            assert not f(torch.ones(2, requires_grad=True)).requires_grad
            assert not torch.is_grad_enabled()


def test_dispatch_mode_sees_eagers_operators():
    def scenario(jit):
        f, x = jit(lambda x: (x @ x).relu()), torch.randn(8, 8)
        f(x)
        with FlopCounterMode(display=False) as counter:
            f(x)
        return counter.get_total_flops(), f(x)

    assert compiled_lines(assert_like_eager(scenario))


def test_choice_of_attention_kernel_is_seen():
    f = thunder_like.jit(lambda q: F.scaled_dot_product_attention(q, q, q), fullgraph=True)
    q = torch.randn(1, 2, 4, 8)
    f(q)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(f(q), F.scaled_dot_product_attention(q, q, q))
    assert "flash" not in str(thunder_like.last_traces(f)[0])


def test_subclass_and_sparse_tensors_are_right():
    class Doubling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return result * 2 if function is torch.sin else result

    def scenario(jit):
        f, x = jit(lambda x, y: (torch.sin(x) * 2, y.cos())), torch.eye(3)
        results = [f(t, x) for t in (x.to_sparse(), x, x.as_subclass(Doubling)) * 2]
        return [(type(a).__name__, a.to_dense().as_subclass(torch.Tensor), b) for a, b in results]

    assert compiled_lines(assert_like_eager(scenario))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("is_inference", [False, True])
def test_an_encoder_treats_padding_as_eager_does(is_inference):
    lengths = torch.arange(4) >= torch.tensor([[2], [4], [1]])
    masks = [lengths, lengths.flip(1), lengths.float().masked_fill(lengths, -torch.inf)]
    masks += [lengths | torch.tensor([[True], [False], [False]])] * is_inference

    def scenario(jit):
        layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
        nn.init.normal_(encoder.norm.bias)
        f = jit(encoder)
        with torch.set_grad_enabled(not is_inference):
            return [f(torch.randn(3, 4, 8), src_key_padding_mask=mask) for mask in masks]

    assert_like_eager(scenario, fullgraph=True)


def test_the_choice_of_attention_kernel_is_traced_and_put_back():
    def attend(x):
        with sdpa_kernel([SDPBackend.MATH]):
            inside = torch.backends.cuda.flash_sdp_enabled()
            y = F.scaled_dot_product_attention(x, x, x)
        return y, inside, torch.backends.cuda.flash_sdp_enabled()

    def scenario(jit):
        f, results = jit(attend), []
        for outer in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH) * 2:
            with sdpa_kernel(outer):
                results += [f(torch.randn(1, 2, 4, 8)), torch.backends.cuda.math_sdp_enabled()]
        return results

    assert_like_eager(scenario, fullgraph=True)


def test_an_observer_resizes_its_statistics_on_its_first_call():
    def scenario(jit):
        switch, zero = torch.ones(1, dtype=torch.long), torch.zeros(1, dtype=torch.int32)
        state = torch.empty(0), torch.empty(0), torch.ones(1), zero
        settings = 0.5, -128, 127, 0, True, True
        quantize = torch.fused_moving_avg_obs_fake_quant
        f = jit(lambda x: quantize(x, switch, switch, *state, *settings) + 1)
        return [f(torch.randn(3, 4)) for _ in range(3)], state

    jitted = assert_like_eager(scenario)
    assert any("fq_helper" in line.symbol.name for line in compiled_lines(jitted))
