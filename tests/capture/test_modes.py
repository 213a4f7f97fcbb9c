"""Torch's ambient modes, set around a call and inside it."""

import pytest
import torch
import torch.nn.functional as F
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
                y.sum().item()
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
