"""The interpreter's corpus through `jit`: whole, and with breaks forced everywhere."""

import itertools
import random
import sys
import types

import pytest
import torch

import thunder_like
from tests.capture import test_effects, test_guards
from tests.capture.scenarios import compare
from tests.interpreter.corpus import PROGRAMS, attempt, snapshot
from thunder_like.capture import Break, segment


def check(function, jitted, arguments):
    for n in arguments:
        assert snapshot(jitted(n)) == snapshot(function(n))


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_what_cpython_gives(name):
    """The argument is a constant at first, and then symbolic."""
    function = PROGRAMS[name]
    function(3)  # what libraries do only once, such as importing, would be a recompilation
    jitted = thunder_like.jit(function, fullgraph=function.is_one_trace)
    check(function, jitted, [3, 3])
    assert thunder_like.cache_misses(jitted) == 1 or not function.is_one_trace
    check(function, jitted, [4, 5, 3, 4])


@pytest.fixture
def force_breaks(monkeypatch):
    """Takes the number of steps after which each segment is to end. Gives a list of the breaks."""
    run = segment._run

    def force(lengths):
        forced = []

        def run_briefly(tracer, blocks, limit):
            stop = run(tracer, blocks, limit or (next(lengths), Break("forced", None)))
            if stop is not None and stop.reason == "forced":
                forced.append(stop)
            return stop

        monkeypatch.setattr(segment, "_run", run_briefly)
        return forced

    return force


def random_lengths(seed, shortest, longest):
    """The first is so short that it ends inside even the shortest program."""
    draws = random.Random(seed)
    yield draws.randrange(5, 9)
    while True:
        yield draws.randrange(shortest, longest)


@pytest.mark.filterwarnings("ignore:thunder_like runs")
# A break inside `zip` itself would leave the interpreter's own kind of iterator.
@pytest.mark.parametrize("name", [x for x in PROGRAMS if x != "iterators_that_are_returned"])
def test_breaks_at_random_instructions(name, force_breaks):
    forced = force_breaks(random_lengths(name, 15, 150))
    jitted = thunder_like.jit(PROGRAMS[name])
    check(PROGRAMS[name], jitted, [4, 3])
    assert forced and len(thunder_like.last_prologue_traces(jitted)) > 1


SCENARIOS = {
    name: test.scenario
    for name, test in (vars(test_guards) | vars(test_effects)).items()
    if hasattr(test, "scenario") and name != "test_iterators_that_are_kept"
}


@pytest.mark.filterwarnings("ignore:thunder_like runs")
@pytest.mark.parametrize("name", SCENARIOS)
def test_changing_state_with_breaks_at_random_instructions(name, force_breaks):
    forced = force_breaks(random_lengths(name, 8, 60))
    compare(SCENARIOS[name])
    assert forced


@pytest.mark.parametrize("name", ["closures", "a_failed_comprehension_restores_its_variable"])
def test_a_break_at_every_instruction(name, force_breaks):
    for step in itertools.count():
        force_breaks(itertools.chain([step], itertools.repeat(10**9)))
        jitted = thunder_like.jit(PROGRAMS[name])
        check(PROGRAMS[name], jitted, [3, 3])
        if len(thunder_like.last_prologue_traces(jitted)) == 1:
            break
    assert step > 30


def test_a_built_in_function_is_called_wrongly(monkeypatch):
    monkeypatch.setattr(segment, "is_strict", lambda: False)

    def f(n):
        return attempt(len, [n], [n]), attempt(lambda: {}.get(n, default=1)), n + 1

    check(f, thunder_like.jit(f), [3, 3])


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs newer syntax")
def test_lazy_imports_are_traced():
    module = types.ModuleType("lazy")
    exec("lazy from torch import sin, cos\ndef wave(x): return sin(x)", vars(module))
    jitted = thunder_like.jit(lambda x: module.wave(x) + module.cos(x), fullgraph=True)
    for x in torch.randn(2, 5):
        torch.testing.assert_close(jitted(x), x.sin() + x.cos())
    assert thunder_like.cache_misses(jitted) == 1
