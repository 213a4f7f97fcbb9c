"""The objects that `jit` returns, and its options."""

import copy
import inspect
import io
import multiprocessing
import pickle
import subprocess
import sys
import traceback
import warnings

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, compiled_lines
from thunder_like import cache_hits, cache_misses, jit
from thunder_like.ir.proxies import leaves
from thunder_like.runtime import compiler


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.scale = nn.Linear(3, 3), 2.0

    def forward(self, x, shift=0.0):
        """Its own documentation."""
        return self.layer(x).tanh() * self.scale + shift

    def twice(self, x):
        return self(self(x))


@jit(fullgraph=True)
def decorated(x):
    return x.sin() + 1


def test_jitted_module_is_still_the_module():
    model, x = Scaled(), torch.randn(2, 3)
    f = jit(model, fullgraph=True)
    assert isinstance(f, Scaled) and repr(f) == repr(model) and f.layer is model.layer
    assert inspect.signature(f.forward) == inspect.signature(model.forward)
    f.scale = 3.0
    assert model.scale == 3.0
    for result in (f(x), f.forward(x), f(x, shift=0.0)):
        torch.testing.assert_close(result, model(x))
    torch.testing.assert_close(f.twice(x), model.twice(x))
    assert cache_hits(f) == 1
    assert f.double() is f
    torch.testing.assert_close(f(x.double()), model(x.double()))


def test_slice_of_a_jitted_sequential_is_a_module():
    f, x = jit(nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.ReLU())), torch.randn(3)
    torch.testing.assert_close(f[:2](x), x.tanh().sigmoid())


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_file])
@pytest.mark.parametrize("whole", [True, False])
def test_copies_are_jitted_and_independent(duplicate, whole):
    model, x = Scaled(), torch.randn(2, 3)
    if whole:
        model = jit(model, fullgraph=True, executors=["cpu"])
    else:
        model.forward = jit(model.forward, fullgraph=True)
    before = model(x)
    twin = duplicate(model)
    twin.scale = 4.0
    for _ in range(2):
        torch.testing.assert_close(twin(x), before * 2)
    torch.testing.assert_close(model(x), before)
    assert (cache_misses(twin), cache_hits(twin), cache_misses(model)) == (1, 1, 1)


@pytest.mark.parametrize("exact", [False, True])
def test_executors_are_told_whether_to_be_exact(exact):
    told = []

    class Listener(thunder_like.Executor):
        def after_grad(self, trace, context):
            told.append(context.exact)
            return trace

    jit(torch.sin, executors=[Listener("listener")], exact=exact)(torch.ones(2))
    assert told == [exact]


def test_every_option_is_saved():
    f = jit(Scaled(), dynamic=True, freeze=True, exact=True, cuda_graphs=True, max_compilations=3)
    assert through_file(f)._jit_compiler.options == f._jit_compiler.options


def test_decorated_function_keeps_its_name_and_pickles():
    assert decorated.__name__ == "decorated" and pickle.loads(pickle.dumps(decorated)) is decorated
    x = torch.randn(3)
    for _ in range(2):
        torch.testing.assert_close(decorated(x), x.sin() + 1)


def test_decorated_method_serves_every_instance():
    def scenario(jit):
        class Gain(nn.Module):
            def __init__(self):
                super().__init__()
                self.gain = nn.Parameter(torch.randn(3))

            @jit
            def forward(self, x):
                return x * self.gain

        return [Gain()(torch.ones(3)) for _ in range(3)]

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) == 1


def test_nested_jit_is_inlined():
    def scenario(jit):
        model, helper = jit(Scaled()), jit(lambda x: x.exp())
        f = jit(lambda x: helper(model(x)) + model.forward(x))
        return [f(torch.randn(2, 3)) for _ in range(2)]

    model, helper, f = assert_like_eager(scenario, fullgraph=True)
    assert (cache_misses(model), cache_misses(helper), cache_misses(f)) == (0, 0, 1)


def test_each_jitted_object_has_its_own_cache():
    first, second = jit(torch.sin, fullgraph=True), jit(torch.sin, fullgraph=True)
    first(torch.ones(2))
    assert (cache_misses(first), cache_misses(second)) == (1, 0)


def test_rank_and_strides_are_part_of_the_key():
    def scenario(jit):
        f, a = jit(lambda a: (a * 2).sum(-1).flatten()), torch.randn(3, 3)
        return [f(t) for t in (a, a, a.mT, a[None], a.double())]

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) == 4


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jit(abs, executors=["gpu"]), ValueError, "'gpu'.*cpu.*torch_compile"),
        (lambda: jit(abs, backend="x"), TypeError, "'backend'.*executors, transforms, dynamic"),
        (lambda: jit(abs, dynamic="yes"), TypeError, "None, True or False"),
        (lambda: jit(abs, transforms=abs), TypeError, "list of functions"),
        (lambda: jit(abs, max_compilations=2.0), TypeError, "an integer, not 2.0"),
        (lambda: jit(abs, max_compilations=0), ValueError, "at least 1"),
        (lambda: jit(3), TypeError, "function, method or module"),
        (lambda: thunder_like.last_traces(abs), TypeError, "`jit` returned"),
        (lambda: thunder_like.mark_dynamic(torch.ones(2), 1), IndexError, "no dimension 1"),
    ],
)
def test_bad_arguments_are_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("other", [torch.ones(4, 4), torch.ones(3, 3, dtype=torch.float64)])
def test_mistake_raises_eagers_error_at_the_users_line(fullgraph, other):
    def multiply(x, y):
        return x.sin() @ y

    f, x = jit(multiply, fullgraph=fullgraph), torch.ones(3, 3)
    for _ in range(2):
        with pytest.raises(RuntimeError) as raised:
            f(x, other)
        assert type(raised.value) is RuntimeError
        assert traceback.extract_tb(raised.value.__traceback__)[-1].line == "return x.sin() @ y"
    torch.testing.assert_close(f(x, x), multiply(x, x))
    assert f._jit_compiler.latest[0].stop is None


def fail_deep_inside(x, after_a_break):
    if after_a_break and x.sum() > 0:
        x = x + 1
    return sorted([x], key=lambda y: y.view(7))


@pytest.mark.parametrize("after_a_break", [False, True])
def test_a_traceback_shows_the_users_lines(after_a_break):
    def lines(function):
        with pytest.raises(RuntimeError, match="invalid for input") as caught:
            function(torch.ones(3), after_a_break)
        entries = traceback.extract_tb(caught.value.__traceback__)
        assert entries[-1].filename == __file__
        return [(entry.name, entry.lineno) for entry in entries if entry.filename == __file__]

    jitted = thunder_like.jit(fail_deep_inside)
    assert lines(jitted) == lines(jitted) == lines(fail_deep_inside)


def test_fullgraph_names_the_line_that_breaks():
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(thunder_like.GraphBreakError, match=r"test_jit.py:\d+: return x if x.sum"):
        jit(branching, fullgraph=True)(torch.ones(2))


def test_printed_trace_is_the_function_that_runs():
    f, x = jit(lambda x: (x.sin() * 2).sum(0), fullgraph=True), torch.randn(4, 3)
    want = f(x)
    for trace in thunder_like.last_traces(f):
        namespace = dict(trace.listing.namespace)
        exec(str(trace), namespace)
        torch.testing.assert_close(leaves(namespace[trace.name](x)), [want])


def test_hostile_names_stay_text():
    model = nn.ModuleDict({"a'\n\"); raise SystemExit #": nn.Linear(2, 2), "class": nn.Tanh()})

    def scenario(jit):
        @jit
        def f(torch, miss):
            for layer in model.values():
                torch = layer(torch) + miss
            return torch

        return [f(torch.ones(2), torch.ones(2)) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)


def test_an_unknown_python_warns_once_and_runs_natively(monkeypatch):
    monkeypatch.setattr(compiler, "IS_SUPPORTED", False)
    first, second = jit(lambda x: x + 1), jit(nn.ReLU())
    x = torch.tensor([1.0, 2.0, 3.0])
    with warnings.catch_warnings(record=True, action="default") as caught:
        results = first(x), first(x), second(x)
    assert ["version of Python" in str(warning.message) for warning in caught] == [True]
    assert [result.tolist() for result in results] == [[2, 3, 4], [2, 3, 4], [1, 2, 3]]
    assert thunder_like.last_traces(first) == []
    with pytest.raises(thunder_like.GraphBreakError, match="version of Python"):
        jit(lambda x: x, fullgraph=True)(x)


def test_import_is_light():
    script = (
        "import sys, threading, thunder_like;"
        "print(threading.active_count(), {'torch._dynamo', 'llvmlite', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1 set()"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_compiles():
    f, x = jit(lambda x: x.cos() * 3, fullgraph=True), torch.randn(5)
    f(x)

    def child():
        torch.set_num_threads(1)
        for t in (x, x.double(), x.double()):
            torch.testing.assert_close(f(t), t.cos() * 3)
        assert compiled_lines(f)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(120)
    assert process.exitcode == 0
