"""What the chain does for a fusion executor: partitioning, repairs and falling back."""

import sys
import types
import warnings

import pytest
import torch

from tests.ops.comparing import assert_call_like_eager
from thunder_like import Executor, cache_misses, explain, jit, last_traces
from thunder_like.executors.nvfuser import NvFuserExecutor, library
from thunder_like.ir import Tag


class Wrapping(Executor):
    """Fuses pointwise lines, and calls `launch(region, inputs)` for each region."""

    def __init__(self, launch, name="wrapping", tags=Tag.POINTWISE):
        super().__init__(name)
        self.launch, self.tags = launch, tags

    def can_fuse(self, line):
        return line.has(self.tags)

    def compile(self, region):
        return lambda *inputs: self.launch(region, inputs)


class Refusing(Wrapping):
    def compile(self, region):
        return self.launch(region, ())


def fail(region, inputs):
    raise RuntimeError("no such device\nand pages of advice")


def succeed(region, inputs):
    return region(*inputs)


def layers(x, weight):
    return ((x.sin() + 1) @ weight).tanh() * 2


def operands():
    return [torch.randn(3, 3, requires_grad=True) for _ in range(2)]


def complaints(jitted, f, args):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_call_like_eager(jitted, f, args)
    return [str(warning.message) for warning in caught]


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("kind", "verb"), [(Refusing, "compile"), (Wrapping, "run")])
def test_a_region_that_fails_goes_to_the_next_executor(kind, verb, dynamic):
    attempts, rescues = [], []
    broken = kind(lambda *call: attempts.append(call) or fail(*call), "broken")
    second = Wrapping(lambda *call: rescues.append(call) or succeed(*call))
    jitted = jit(layers, executors=[broken, second], fullgraph=True, dynamic=dynamic)
    (message,) = complaints(jitted, layers, operands())
    assert f"broken could not {verb} a region: RuntimeError: no such device." in message
    assert "test_chain.py" in message
    assert (len(attempts), len(rescues)) == (4, 8)
    assert "broken" in explain(jitted).fallbacks[0].reason


@pytest.mark.usefixtures("lenient")
def test_a_failure_can_pass_through_several_executors_to_the_cpu_fuser():
    chain = [Wrapping(fail, "first"), Refusing(fail, "second"), Wrapping(fail, "third"), "cpu"]
    assert len(complaints(jit(layers, executors=chain, fullgraph=True), layers, operands())) == 1


@pytest.mark.parametrize("kind", [Refusing, Wrapping])
def test_in_strict_mode_a_failure_is_an_error(kind):
    with pytest.raises(RuntimeError, match="no such device"):
        jit(layers, executors=[kind(fail)])(*operands())


def test_declining_a_region_is_not_a_failure():
    jitted = jit(layers, executors=[Refusing(lambda *call: None), "cpu"], fullgraph=True)
    assert complaints(jitted, layers, operands()) == explain(jitted).fallbacks == []
    assert "cpu_fusion" in str(last_traces(jitted)[-1])


@pytest.mark.usefixtures("lenient")
def test_the_programs_own_error_does_not_count_against_an_executor():
    launches = []
    executor = Wrapping(lambda *call: launches.append(call) or succeed(*call), tags=Tag.MAY_RAISE)
    jitted, x = jit(lambda x, i: x.index_select(0, i), executors=[executor]), torch.arange(3.0)
    with pytest.raises(IndexError):
        jitted(x, torch.tensor([7]))
    assert jitted(x, torch.tensor([2])) == 2
    assert len(launches) == 2 and explain(jitted).fallbacks == []


@pytest.mark.usefixtures("lenient")
def test_a_region_that_has_written_is_not_run_again():
    executor = Wrapping(
        lambda *call: succeed(*call) and fail(*call), tags=Tag.POINTWISE | Tag.WRITES
    )
    x = torch.zeros(3)
    with pytest.raises(RuntimeError, match="no such device"):
        jit(lambda x: x.add_(1), executors=[executor])(x)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda y, inputs: inputs[0],
        lambda y, inputs: y.T.contiguous().T,
        lambda y, inputs: y[:1].expand(3, 3),
        lambda y, inputs: torch.stack([y, y])[1],
        lambda y, inputs: y.flatten().clone().view(3, 3),
    ],
    ids=["an input", "transposed", "expanded", "a part", "a view"],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_get_their_strides_and_memory_of_their_own(disguise, dynamic):
    def f(x):
        return x.abs(), x.relu()

    def launch(region, inputs):
        results = region(*inputs)
        return [disguise(results[0], inputs)] * 2

    jitted = jit(f, executors=[Wrapping(launch)], fullgraph=True, dynamic=dynamic)
    x = torch.ones(3, 3)
    assert complaints(jitted, f, [x]) == []
    assert not any(y._is_view() or y.storage_offset() for y in jitted(x))
    assert cache_misses(jitted) == 1


@pytest.mark.usefixtures("lenient")
@pytest.mark.parametrize(
    "spoil", [lambda y: [y[1:]], lambda y: [y.double()], lambda y: y, lambda y: []]
)
def test_a_wrong_result_is_a_failure(spoil):
    executor = Wrapping(lambda *call: spoil(succeed(*call)[0]))
    (message,) = complaints(jit(torch.sin, executors=[executor]), torch.sin, [torch.ones(3)])
    assert "TypeError" in message


@pytest.fixture
def installed(monkeypatch):
    """Call it with the version of nvFuser to pretend, or with None."""

    def pretend(version):
        module = version and types.SimpleNamespace(version=lambda: version, __spec__=object())
        monkeypatch.setitem(sys.modules, "nvfuser_direct", module)

    for name in ("load", "is_available"):
        monkeypatch.setattr(library, name, getattr(library, name).__wrapped__)
    return pretend


def test_a_missing_nvfuser_says_what_to_install(installed):
    installed(None)
    with pytest.raises(ImportError, match="pip install nvfuser-cu128-torch210"):
        NvFuserExecutor()
    assert not library.is_available()


def test_versions_of_nvfuser_are_compared_as_numbers(installed):
    installed("0.2.9+git1234")
    with pytest.warns(UserWarning, match=r"0\.2\.9 is older.*pip install"):
        assert not library.is_available()
    installed("0.2.100")
    assert library.is_available()
