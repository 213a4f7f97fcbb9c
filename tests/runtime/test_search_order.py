"""The segment that keeps being used is tried first, if no other could take its calls."""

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
