"""Calls that are several segments."""

import collections.abc
import copy
import ctypes
import itertools
import pickle
import random
import warnings
import weakref

import pytest
import torch

import thunder_like
from tests.checking import assert_like_eager, compiled_lines
from thunder_like.capture import segment


def programs(jitted):
    return [part.program for part in jitted._jit_compiler.latest if part.program]


def test_a_deep_break_costs_one_break():
    def descend(x, depth):
        if depth == 0:
            return x * float(f"{x.sum()}")
        return descend(x.sin(), depth - 1).cos()

    def scenario(jit):
        f = jit(descend)
        return [f(torch.randn(3), 10) for _ in range(4)]

    f = assert_like_eager(scenario)
    assert len(f._jit_compiler.latest) == len(programs(f)) == 2
    assert thunder_like.cache_misses(f) == 2


def test_a_data_dependent_loop_closes():
    def shrink(x):
        steps = 0
        while x.norm() > 0.01:
            x = x * 0.7
            steps += 1
        return x, steps

    def scenario(jit):
        f = jit(shrink)
        return [f(torch.randn(4) * 10**power) for power in (1, 5, 9)]

    f = assert_like_eager(scenario)
    assert len(set(programs(f))) <= 4 < 40 < len(programs(f))


NUMBERS = list(range(30))
LOOPS = {
    "range": lambda: range(30),
    "list": lambda: NUMBERS,
    "tuple": lambda: tuple(NUMBERS),
    "reversed": lambda: reversed(NUMBERS),
    "enumerate": lambda: (i + n for i, n in enumerate(NUMBERS)),
    "zip": lambda: itertools.starmap(max, zip(NUMBERS, range(30), strict=True)),
    "strings": lambda: (len(key) + n for key, n in {f"key{n}": n for n in range(30)}.items()),
    "integer keys": lambda: dict(enumerate(NUMBERS)).values(),
    "tensor": lambda: torch.arange(30),
    "native": lambda: itertools.dropwhile(bool, NUMBERS),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_with_a_break_closes(name):
    def f(x):
        parts = []
        for item in LOOPS[name]():
            x = x + item
            if x.sum() > 50:
                x = x - 40
            parts.append(x)
        return torch.stack(parts)

    jitted, x = thunder_like.jit(f, executors=["torch"]), torch.tensor([1.0, 2.0, 3.0])
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert torch.equal(jitted(x), f(x))
    assert len(set(thunder_like.last_prologue_traces(jitted))) <= 14
    assert any("add" in str(trace) for trace in thunder_like.last_traces(jitted))


def test_effects_before_an_error_are_kept_and_later_ones_are_not():
    def scenario(jit):
        log, total, table = [], torch.zeros(()), torch.randn(3)

        @jit
        def f(index):
            log.append("before")
            total.add_(1)
            value = table[index].sum()
            log.append("after")
            total.add_(10)
            return value

        results = [f(torch.tensor([1])), f(torch.tensor([2]))]
        with pytest.raises(IndexError):
            f(torch.tensor([7]))
        return results, log, total

    assert compiled_lines(assert_like_eager(scenario, fullgraph=True))


def test_a_long_trace_is_cut_and_the_pieces_are_reused(monkeypatch):
    monkeypatch.setattr(segment, "MOST_OPERATORS", 20)

    def chain(x):
        for _ in range(300):
            x = x.sin() + 0.1
        return x

    def scenario(jit):
        f = jit(chain)
        return [f(torch.randn(3)) for _ in range(2)]

    f = assert_like_eager(scenario)
    assert len(set(programs(f))) <= 5 < 20 < len(programs(f))


def test_a_busy_python_loop_is_left_to_cpython(monkeypatch):
    monkeypatch.setattr(segment, "MOST_STEPS_WITHOUT_OPERATORS", 2000)

    def count(limit):
        total = 0
        for number in range(limit):
            total += number % 7
        return total

    def scenario(jit):
        f = jit(lambda x: x.sin() * count(100_000) + 1)
        return [f(torch.randn(3)) for _ in range(2)]

    f = assert_like_eager(scenario)
    assert len(programs(f)) == 2


def test_a_fault_of_the_compiler_warns_and_runs_natively(monkeypatch):
    def fail(*args):
        raise KeyError("a fault")

    monkeypatch.setattr("thunder_like.runtime.compiler.is_strict", lambda: False)
    monkeypatch.setattr("thunder_like.runtime.segments.Program", fail)
    f, x = thunder_like.jit(lambda x: x + 1), torch.randn(3)
    with pytest.warns(UserWarning, match="KeyError") as caught:
        torch.testing.assert_close([f(x), f(x)], [x + 1, x + 1])
    assert len(caught) == 1


def test_what_is_no_break():
    class Rows(collections.abc.Sequence):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return [2.0, 3.0, 5.0][index]

    class Settings:
        def __init__(self):
            self.sizes = self.same = [1, {"gain": 2.0}]

    def scenario(jit):
        settings = Settings()

        @jit
        def f(x):
            twin = copy.deepcopy(settings)
            twin.same[1]["gain"] *= 2
            for row, _ in zip(Rows(), range(2), strict=False):  # drops a generator inside a `try`
                x = x * row
            return x * twin.sizes[1]["gain"], twin.sizes

        results = [f(torch.ones(2)), f(torch.ones(2))]
        settings.sizes[1]["gain"] = 7.0
        return results, f(torch.ones(2)), settings.sizes

    assert_like_eager(scenario, fullgraph=True)


def test_a_warning_is_given_on_every_call_and_can_be_an_error():
    def noisy(x):
        warnings.warn(f"{x.shape[0]} rows", FutureWarning, stacklevel=1)
        return x + 1

    f = thunder_like.jit(noisy)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (2, 3, 4):
            assert f(torch.zeros(rows)).tolist() == [1.0] * rows
    assert [str(warning.message) for warning in caught] == ["2 rows", "3 rows", "4 rows"]
    assert caught[-1].filename == __file__ and len(f._jit_compiler.latest) == 1
    with warnings.catch_warnings(), pytest.raises(FutureWarning):
        warnings.simplefilter("error")
        f(torch.zeros(2))


def test_a_loop_of_breaks_without_tensors_is_left_to_cpython():
    def shuffle(source):
        total = 0
        for _ in range(2000):
            total += source.getrandbits(2)
        return total

    def scenario(jit):
        f, source = jit(lambda x, source: x.sin() * shuffle(source) + 1), random.Random(0)
        return [f(torch.randn(3), source) for _ in range(3)]

    f = assert_like_eager(scenario)
    assert len(f._jit_compiler.latest) == len(programs(f)) == 2


def test_a_variable_keeps_alive_what_a_native_step_has_the_address_of():
    def function(x):
        doubled, others = x * 2, [x * 3]
        address, reference = doubled[1:].data_ptr(), weakref.ref(others[0])
        result = torch.zeros(63)
        ctypes.memmove(result.data_ptr(), address, 4 * 63)
        return result, reference()

    def scenario(jit):
        f = jit(function)
        return [f(torch.randn(64)) for _ in range(3)]

    assert programs(assert_like_eager(scenario))


def test_a_new_generator_for_each_call_costs_few_compilations():
    def scenario(jit):
        f = jit(lambda x, source: (x.sin() + torch.randn(3, generator=source)).cos())
        return [f(torch.ones(3), torch.Generator().manual_seed(seed)) for seed in range(20)]

    jitted = assert_like_eager(scenario)
    assert thunder_like.cache_misses(jitted) <= 4 and programs(jitted)


def test_the_error_for_a_break_can_reach_another_process():
    with pytest.raises(thunder_like.GraphBreakError) as raised:
        thunder_like.jit(lambda x: x if x.sum() > 0 else -x, fullgraph=True)(torch.ones(2))
    error = pickle.loads(pickle.dumps(raised.value))
    assert type(error) is thunder_like.GraphBreakError and str(error) == str(raised.value)
