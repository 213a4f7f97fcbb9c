"""The ways to limit, undo and switch off compiling, and the warnings when it fails."""

import gc
import os
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, leaf, small_network
from thunder_like import cache_hits, cache_misses, explain, jit, reset, unwrap
from thunder_like.capture import handlers
from thunder_like.interpreter import Raised
from thunder_like.ir import Tag
from thunder_like.runtime.lock import compiler_lock

DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.3) + F.dropout(x.sin(), inplace=True),
    "channels": lambda x: F.dropout2d(x, 0.3) + F.alpha_dropout(x, 0.2, training=True),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.2),
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.sin()), x, use_reentrant=False),
    "gaps": lambda x: x[:, ::2] * torch.ones_like(x)[:, ::2].normal_(),
    "default chance": lambda x: x * torch.empty_like(x).bernoulli_(),
}


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("name", DRAWS)
def test_exact_draws_eagers_random_numbers(name, order):
    def scenario(jit):
        f, x = jit(DRAWS[name]), leaf(2, 4, 6, 6, order=order)
        results = [f(x), f(x)]
        return results, torch.autograd.grad(results[0].sum(), x), torch.rand(3)

    f = assert_like_eager(scenario, fullgraph=True, exact=True)
    assert not explain(f).native_runs


class Moody(nn.Module):
    """One line of it needs a value as a constant, or reads one that stays constant."""

    def __init__(self):
        super().__init__()
        self.step, self.table = 0, dict(enumerate(range(100)))

    def forward(self, x):
        x = x.tanh()
        gain = self.step
        return x * sum(range(gain))


def operators(jitted):
    lines = compiled_lines(jitted)
    return [part.symbol.name for line in lines for part in line.children or (line,)]


@pytest.mark.parametrize("dynamic", [None, False])
def test_past_the_limit_the_rest_of_the_model_stays_compiled(dynamic):
    model, x = nn.Sequential(nn.Sigmoid(), Moody(), nn.Softplus()), torch.randn(4)
    f = jit(model, dynamic=dynamic, max_compilations=3, executors=["torch"])
    misses = []
    with pytest.warns(UserWarning) as caught:
        for model[1].step in range(2, 16):
            torch.testing.assert_close(f(x), model(x))
            misses.append(cache_misses(f))
    (warning,) = caught
    assert "Moody.forward" in str(warning.message) and "step was" in str(warning.message)
    assert "gain" in str(warning.message).partition("test_controls.py:")[2].splitlines()[0]
    assert misses[-1] == misses[-4]
    assert {"aten.sigmoid", "aten.tanh", "aten.softplus"} <= set(operators(f))


def test_past_the_limit_what_comes_before_a_changing_tensor_stays_compiled():
    def scaled(x, weights):
        return x.tanh() * weights.sum()

    f, x = jit(scaled, dynamic=False, max_compilations=2, executors=["torch"]), torch.randn(4)
    with pytest.warns(UserWarning, match="scaled natively at test_controls.py"):
        for size in range(2, 9):
            torch.testing.assert_close(f(x, torch.ones(size)), x.tanh() * size)
    assert "aten.tanh" in operators(f)


def test_past_the_limit_what_was_compiled_is_still_used():
    model = small_network()
    f = jit(model, dynamic=False, max_compilations=2, executors=["torch"])
    with pytest.warns(UserWarning, match=r"(?s)Sequential.forward natively at .*2 times") as caught:
        for rows in (2, 3, 4, 5, 3):
            x = torch.randn(rows, 3)
            torch.testing.assert_close(f(x), model(x))
            assert bool(compiled_lines(f)) == (rows < 4)
    assert len(caught) == 1 and cache_misses(f) == 2


def test_the_limit_is_an_error_under_fullgraph():
    f = jit(torch.sin, fullgraph=True, max_compilations=1)
    f(torch.ones(2))
    for _ in range(2):
        with pytest.raises(thunder_like.GraphBreakError, match=r"compiled once.*dtype"):
            f(torch.ones(2).double())


class Decorated(nn.Module):
    @jit
    def forward(self, x):
        return x.sin()


def test_unwrap_gives_the_original():
    model, decorated = small_network(), Decorated()
    assert unwrap(jit(model)) is model and unwrap(jit(jit(torch.sin))) is torch.sin
    assert unwrap(jit(model).forward) == unwrap(jit(model.forward)) == model.forward
    assert unwrap(decorated.forward)(torch.zeros(1)) == 0 and cache_misses(decorated) == 0


@pytest.mark.parametrize("control", [unwrap, reset])
def test_controls_need_a_jitted_object(control):
    with pytest.raises(TypeError, match="something that `jit` returned, not a Sequential"):
        control(small_network())


@pytest.mark.usefixtures("without_cycle_collector")
def test_reset_forgets_and_frees():
    model, x = nn.BatchNorm1d(3).eval().requires_grad_(False), torch.randn(2, 3)
    f = jit(lambda x: x * model.weight.exp(), freeze=True, fullgraph=True, max_compilations=1)
    f(x)
    (storage,) = [
        StorageWeakRef(line.symbol.function().untyped_storage())
        for line in thunder_like.last_traces(f)[-1].lines
        if line.has(Tag.CONSTANT)
    ]
    reset(f)
    assert storage.expired() and not thunder_like.last_traces(f) and cache_misses(f) == 0
    for _ in range(2):
        torch.testing.assert_close(f(x[:1]), x[:1] * torch.e)
    assert (cache_misses(f), cache_hits(f)) == (1, 1)


def test_a_backward_outlives_a_reset():
    f, x = jit(torch.sin, fullgraph=True), leaf(3)
    y = f(x)
    reset(f)
    y.sum().backward()
    torch.testing.assert_close(x.grad, x.cos())


def _disable(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("THUNDER_LIKE_DISABLE", "1")
        yield "THUNDER_LIKE_DISABLE is set"


def _force_eager(monkeypatch):
    with torch.compiler.set_stance("force_eager"):
        yield "force_eager"


@pytest.mark.parametrize("switch", [_disable, _force_eager])
def test_switching_off_makes_every_call_native(switch, monkeypatch):
    class Telling(nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_compiling()

    module, x = jit(Telling(), fullgraph=True), torch.zeros(())
    callables = [module, module.forward, jit(Telling().forward, fullgraph=True)]
    monkeypatch.setenv("THUNDER_LIKE_DISABLE", "0")
    assert [f(x) for f in callables] == [1, 1, 1]
    for reason in switch(monkeypatch):
        assert [f(x) for f in callables] == [0, 0, 0]
        report = explain(module)
        assert reason in report.native_runs[0].reason and report.shares == {"native": 1}
    assert [f(x) for f in callables] == [1, 1, 1]


class Failing(thunder_like.Executor):
    """Its kernels are trusted, as ours are, and fail when they are launched."""

    supervised = False

    def can_fuse(self, line):
        return True

    def compile(self, region):
        def launch(*inputs):
            raise RuntimeError(f"no launch with {inputs[0]}")

        return launch


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "function", [torch.sin, lambda x: x[x.long() * 0], lambda x: x.cos() * int(x.sum() < 99)]
)
def test_compiled_code_that_fails_is_warned_about(function):
    f = jit(function, executors=[Failing("failing")])
    with pytest.warns(UserWarning, match="RuntimeError, and eager did not: no launch") as caught:
        for x in torch.randn(3, 4):
            torch.testing.assert_close(f(x), function(x))
    assert len(caught) == len(explain(f).native_runs) <= 2
    assert "fault of the compiler" in explain(f).native_runs[0].way_out


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("error", [TypeError, Raised(KeyError("not in eager"))])
def test_a_fault_of_the_tracer_is_warned_about(error, monkeypatch):
    def helper():
        return 2

    def fail(tracer):
        raise error

    monkeypatch.setitem(handlers.HANDLERS, id(helper), (helper, fail))
    f, x = jit(lambda x: x * helper()), torch.randn(3)
    with pytest.warns(UserWarning, match="the tracer failed|only while tracing") as caught:
        torch.testing.assert_close([f(x), f(x)], [x * 2] * 2)
    assert len(caught) == 1


@pytest.mark.usefixtures("lenient")
def test_the_programs_own_errors_are_not_warned_about():
    def pick(x, index):
        return x[index]

    def pick_or_sum(x, index):
        try:
            with torch.no_grad():
                return pick(x, index)
        except IndexError:
            return x.sum()

    raising, catching, arguments = jit(pick), jit(pick_or_sum), (torch.ones(3), torch.tensor([7]))
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert catching(*arguments) == 3
            with pytest.raises(IndexError):
                raising(*arguments)
    assert "inside a `try`" in explain(catching).native_runs[0].reason
    assert not explain(raising).native_runs


@pytest.mark.parametrize("is_frozen", [False, True])
def test_compiling_frees_its_cycles_and_leaves_frozen_objects_alone(is_frozen, monkeypatch):
    monkeypatch.setattr(compiler_lock, "_uncounted", 0)
    own = []
    (gc.freeze if is_frozen else gc.unfreeze)()
    try:
        with compiler_lock.held():
            kept, cycle = [[] for _ in range(30_000)], nn.Module()
            cycle.itself, reference = [cycle], weakref.ref(cycle)
            del cycle
        watched = set(map(id, gc.get_objects()))
        assert reference() is None and id(kept) in watched and (id(own) in watched) != is_frozen
    finally:
        gc.unfreeze()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("was_collecting", [True, False])
def test_a_fork_while_another_thread_compiles_restores_the_collector(was_collecting):
    entered, forked = threading.Event(), threading.Event()

    def compile_slowly():
        with compiler_lock.held():
            entered.set()
            forked.wait(60)

    thread = threading.Thread(target=compile_slowly)
    (gc.enable if was_collecting else gc.disable)()
    try:
        thread.start()
        entered.wait(60)
        if (child := os.fork()) == 0:
            os._exit(gc.isenabled() != was_collecting)
    finally:
        forked.set()
        thread.join()
        gc.enable()
    assert os.waitpid(child, 0)[1] == 0
