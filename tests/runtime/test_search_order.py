"""The segment that keeps being used is tried first, if no other could take its calls."""

import pytest
import torch

import thunder_like


def scaled(x, factor=None):
    return x.sin() if factor is None else x * factor


def positions(jitted):
    entry = jitted._jit_compiler.entry
    return [entry.segments.index(segment) for segment in entry.order]


def test_one_that_differs_in_a_switch_moves_up():
    jitted, x = thunder_like.jit(scaled, fullgraph=True), torch.randn(4)
    for factor, order in [(None, [0]), (x, [0, 1]), (x, [1, 0]), (None, [1, 0]), (None, [0, 1])]:
        torch.testing.assert_close(jitted(x, factor), scaled(x, factor))
        assert positions(jitted) == order


def test_a_symbolic_one_stays_behind_the_static_one():
    jitted = thunder_like.jit(scaled, fullgraph=True)
    for x in map(torch.randn, (4, 5, 6, 7)):
        torch.testing.assert_close(jitted(x), scaled(x))
    assert positions(jitted) == [0, 1]


def test_a_static_one_misses_before_it_has_checked_every_layer():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(60)))
    jitted = thunder_like.jit(model, fullgraph=True)
    for rows in (2, 3):
        jitted(torch.randn(rows, 4))
    static, symbolic = jitted._jit_compiler.entry.segments
    names, calls = static.guards.function.__globals__, []
    last_check = names["tensors_are_as_traced"]
    names["tensors_are_as_traced"] = lambda *xs: calls.append(None) or last_check(*xs)
    for rows, segment, count in [(5, symbolic, 0), (2, static, 1)]:
        x = torch.randn(rows, 4)
        torch.testing.assert_close(jitted(x), model(x))
        assert (jitted._jit_compiler.latest, len(calls)) == ((segment,), count)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_misses_every_segment():
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(60)))
    jitted = thunder_like.jit(model)
    for rows in (2, 3):
        jitted(torch.randn(rows, 4))
    x = torch.nested.nested_tensor([torch.randn(2, 4), torch.randn(3, 4)])
    torch.testing.assert_close(jitted(x).unbind(), model(x).unbind())
