"""Symbolic sizes stay symbolic in a file."""

import functools
import itertools
import math

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import small_network
from tests.exporting.test_exported_programs import check
from thunder_like.exporting import compiling
from thunder_like.runtime.program import Program


def marked(*shape, dims=(0,)):
    x = torch.randn(shape)
    for dim in dims:
        thunder_like.mark_dynamic(x, dim)
    return x


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("dynamic", [None, True])
def test_any_batch_fits_whatever_the_example_has(exported, batch, dynamic):
    model = small_network()
    loaded = exported(model, marked(batch, 3), dynamic=dynamic)
    for size in (1, 2, 3, 4, 50):
        check(loaded, model, torch.randn(size, 3))
    assert thunder_like.cache_misses(loaded) == 2
    with pytest.raises(ValueError, match=r"input has the shape \[2, 5\], but input.size\(1\) == 3"):
        loaded(torch.randn(2, 5))


def test_dynamic_false_ignores_marks(exported):
    with pytest.raises(ValueError, match=r"size\(0\) == 4"):
        exported(small_network(), marked(4, 3), dynamic=False)(torch.randn(5, 3))


def test_sizes_that_must_agree_move_together(exported):
    def f(x, y):
        return torch.cat([x, x[:, :1]], 1) * y

    loaded = exported(f, torch.randn(1, 6), torch.randn(1, 7), dynamic=True)
    for batch, length in itertools.product((1, 3), (1, 2, 9)):
        check(loaded, f, torch.randn(batch, length), torch.randn(batch, length + 1))
    with pytest.raises(ValueError, match=r"x has the shape \[3, 4\].*y.size\(1\)"):
        loaded(torch.randn(3, 4), torch.randn(3, 4))


def test_sizes_that_only_happen_to_agree_may_each_be_one(exported):
    def f(x, y):
        return x @ y.T

    loaded = exported(f, marked(4, 3), marked(4, 3))
    for rows, columns in itertools.product((1, 5), (1, 6)):
        check(loaded, f, torch.randn(rows, 3), torch.randn(columns, 3))


def test_both_sides_of_a_branch_on_a_size_are_stored(exported):
    def f(x):
        assert len(x) <= 30
        return x * 2 if len(x) > 10 else x + 1 if len(x) % 2 else x - 1

    loaded = exported(f, marked(4))
    for size in (1, 2, 3, 10, 11, 30):
        check(loaded, f, torch.randn(size))
    with pytest.raises(ValueError, match=r"x has the shape \[31\], but .*30"):
        loaded(torch.randn(31))


def test_expressions_in_sizes_are_computed_by_each_call(exported):
    convolution = nn.Conv1d(2, 2, 3, stride=2, padding=1)

    def f(x):
        y, n = convolution(x), x.shape[2]
        return y[..., :3] / math.sqrt(n), y.shape, n // 2 + abs(5 - n), n**-0.5, -min(n, 9) / 4

    loaded = exported(f, marked(1, 2, 20, dims=[2]))
    for size in (1, 2, 5, 6, 7, 8, 33):
        check(loaded, f, torch.randn(1, 2, size))


def test_numbers_among_the_arguments_are_symbolic_too(exported):
    def f(x, scale, shift, dim):
        return (x * scale + shift).sum(dim), scale * 2

    loaded = exported(f, torch.randn(2, 3), 0.5, 3, 1, dynamic=True)
    check(loaded, f, torch.randn(4, 5), -2.25, 11, 1)
    with pytest.raises(ValueError, match="dim is 0, but dim == 1 was expected"):
        loaded(torch.randn(4, 5), 0.5, 3, 0)
    with pytest.raises(TypeError, match="scale is a int, but a float"):
        loaded(torch.randn(4, 5), 1, 3, 1)


def test_what_the_passes_assume_of_a_size_does_not_narrow_the_file(exported, monkeypatch):
    def assuming(trace, compilation):
        assumptions.append(trace.inputs[-1] < 10)
        return Program(trace, compilation)

    assumptions = []
    monkeypatch.setattr(compiling, "Program", assuming)
    loaded = exported(torch.sin, marked(4))
    for size in (5, 20, 6, 30):
        check(loaded, torch.sin, torch.randn(size))
    assert assumptions == [True, True, False]


TABLE = {4: 10.0, 5: 20.0}


@functools.cache
def ramp(n):
    return torch.arange(n) * n


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * TABLE[len(x)],
        lambda x: x + ramp(len(x)),
        lambda x: x * math.gcd(len(x), 6),
        lambda x: (x + 1, f"{len(x)} rows"),
        lambda x: sum(row for row in x),
    ],
)
def test_a_size_that_python_computes_with_is_a_constant(exported, f):
    with pytest.warns(UserWarning, match=r"x.size\(0\) is marked as dynamic, but must be 4"):
        loaded = exported(f, marked(4))
    check(loaded, f, torch.randn(4))
    with pytest.raises(ValueError, match=r"x.size\(0\) == 4"):
        loaded(torch.randn(5))
