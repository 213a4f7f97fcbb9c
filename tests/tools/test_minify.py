import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

from thunder_like import Executor, Symbol, jit, minify
from thunder_like.extend import OperatorExecutor, aten
from thunder_like.tools.minifying import search


def skewed_tanh(x):
    return torch.tanh(x) * 1.01


class Replacing(Executor):
    """Runs one operator with another function."""

    def __init__(self, symbol, function):
        super().__init__("faulty")
        self.symbol, self.function = symbol, function

    def implement(self, line):
        return Symbol("faulty_kernel", self.function) if line.symbol is self.symbol else None


class Miscompiling(Executor):
    """Each operator is right alone, but a sine that is fused with a cosine is not."""

    def can_fuse(self, line):
        return line.symbol in (aten.sin.default, aten.cos.default, aten.mul.Tensor)

    def compile(self, region):
        symbols = {line.symbol for line in region.lines}
        error = 0.5 if {aten.sin.default, aten.cos.default} <= symbols else 0.0
        return lambda *inputs: tuple(x + error for x in region(*inputs))


def network():
    layers = [nn.Linear(8, 16), nn.LayerNorm(16), nn.Dropout(0.1), nn.Linear(16, 16), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 2))


def operators(fault):
    return [line.symbol.name.split(".")[3] for line in fault.trace.lines]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "reproducer.py"


@pytest.fixture
def run_here(monkeypatch):
    """Run the script in this process, to save importing torch again."""

    def run(script):
        try:
            exec(compile(script.read_text(), script, "exec"), {"__file__": str(script)})
        except Exception as error:
            return search._Symptom(type(error).__name__, str(error))

    monkeypatch.setattr(search, "_run_script", run)


def test_a_right_program_has_no_fault(path):
    assert minify(network(), torch.randn(4, 8), path=path) is None
    assert not path.exists()


def test_the_script_shows_the_fault_alone(path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # as a notebook does
    chain = [Replacing(aten.tanh.default, skewed_tanh), "cpu"]
    fault = minify(jit(network(), executors=chain), torch.randn(4, 8), path=path)
    assert (fault.executor, operators(fault), fault.is_confirmed) == ("faulty", ["tanh"], True)
    assert "result 0 differs in 64 of 64 elements" in fault.problem
    text = path.read_text()
    assert "test_minify" not in text.replace("# test_minify.py", "")
    assert "requires_grad" not in text and [*path.parent.iterdir()] == [path]


def test_the_script_passes_once_the_fault_is_mended(path, run_here, capsys):
    chain = [Replacing(aten.tanh.default, skewed_tanh)]
    assert minify(torch.tanh, torch.randn(4), executors=chain, path=path).is_confirmed
    exec(path.read_text().replace("* 1.01", "* 1"), {})
    assert capsys.readouterr().out == "The fault does not show.\n"


def test_a_fault_of_the_backward(path, run_here):
    chain = [Replacing(aten.tanh_backward.default, lambda cotangent, y: cotangent * (1 - y))]
    fault = minify(network(), torch.randn(4, 8), executors=chain, path=path)
    assert operators(fault) == ["tanh"] and fault.is_confirmed
    assert "the gradient of input 0" in fault.problem


def test_the_claims_of_an_operator_executor_are_in_the_script(path, run_here):
    mine = OperatorExecutor("mine")

    @mine.claim(torch.ops.aten.tanh.default, gradient=lambda grad, x: grad * (1 - x.tanh()))
    def tanh(x):
        return 2 * torch.sigmoid(2 * x) - 1

    fault = minify(network(), torch.randn(4, 8), executors=[mine], path=path)
    assert (fault.executor, operators(fault), fault.is_confirmed) == ("mine", ["tanh"], True)
    assert "the gradient of input 0" in fault.problem


def test_a_fault_that_takes_two_lines(path, run_here):
    def f(x, *, scale):
        return (x * scale).exp().sin().cos().relu().sum()

    chain = [Miscompiling("fuser")]
    fault = minify(f, torch.randn(9), scale=2, executors=chain, path=path)
    assert (fault.executor, operators(fault), fault.is_confirmed) == ("fuser", ["sin", "cos"], True)


def test_an_executor_that_raises_after_a_break(path, run_here):
    def broken(x):
        raise ZeroDivisionError("no kernel")

    def f(x):
        calls.append(x.sum().item())
        return x.exp().sin() + 1

    calls = []
    fault = minify(f, torch.randn(5), executors=[Replacing(aten.sin.default, broken)], path=path)
    assert (fault.problem, operators(fault)) == ("ZeroDivisionError: no kernel", ["sin"])
    assert fault.is_confirmed and len(calls) == 1


@pytest.mark.parametrize("size", [6, 400])
def test_values_and_strides_that_matter_are_kept(path, run_here, size):
    def sensitive(x):
        return x.abs() if x.is_contiguous() else x.abs().clamp(max=1000)

    x = torch.randn(size, 2)
    x[3, 1] = 5000
    chain = [Replacing(aten.abs.default, sensitive)]
    fault = minify(lambda x: (x * 2)[:, 1].abs() + 1, x, executors=chain, path=path)
    assert operators(fault) == ["abs"] and "at [3] it is 1000.0" in fault.problem
    assert fault.is_confirmed and path.with_suffix(".pt").exists() == (size == 400)


def test_an_optimizer_step_is_made_once_and_searched(path, run_here):
    weight = nn.Parameter(torch.randn(5))
    weight.grad = torch.randn(5)
    optimizer = torch.optim.Adam([weight])
    optimizer.step()
    chain = [Replacing(aten.sqrt.default, torch.abs)]
    fault = minify(optimizer.step, executors=chain, path=path)
    assert operators(fault) == ["sqrt"] and fault.is_confirmed
    assert optimizer.state[weight]["step"] == 2


def test_a_failure_of_the_passes_is_not_an_executors(path, run_here, monkeypatch):
    def broken(*args):
        raise KeyError("no rule")

    monkeypatch.setattr(aten.tanh.default, "gradient", broken)
    fault = minify(network(), torch.randn(4, 8), path=path)
    assert (fault.executor, operators(fault), fault.is_confirmed) == ("torch", ["tanh"], True)


def test_a_relu_that_rounds_the_other_way_is_no_fault(path):
    def f(x, y):
        return (x.exp() - y).relu()

    x, y = torch.randn(64, requires_grad=True), torch.randn(64)
    y[0] = x.detach().exp()[0] * (1 + 3e-7)
    chain = [Replacing(aten.exp.default, lambda x: x.exp() * (1 + 6e-7))]
    ours, eager = (torch.autograd.grad(g(x, y)[0], x)[0] for g in (jit(f, executors=chain), f))
    assert ours[0] > 0 and eager[0] == 0
    assert minify(f, x, y, executors=chain, path=path) is None


def test_autocast_is_judged_by_its_own_precision(path):
    model = network()

    def f(x):
        with torch.autocast("cpu"):
            return model(x).float()

    assert minify(f, torch.randn(4, 8), path=path) is None


def test_the_tolerance_can_be_chosen(path):
    chain = [Replacing(aten.tanh.default, skewed_tanh)]
    assert minify(torch.tanh, torch.randn(4), executors=chain, path=path, tolerance=0.05) is None


def test_a_faulty_program_raises_eagers_error(path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        minify(torch.mm, torch.ones(2, 3), torch.ones(2, 3), path=path)


@pytest.mark.parametrize("tolerance", [-1, "a", torch.nan])
def test_a_bad_tolerance_is_refused(tolerance, path):
    with pytest.raises(ValueError, match="`tolerance` is a number"):
        minify(torch.sin, torch.ones(2), path=path, tolerance=tolerance)


def test_a_bad_path_is_refused_before_the_search(tmp_path):
    with pytest.raises(ValueError, match="folder that exists"):
        minify(torch.sin, torch.ones(2), path=tmp_path / "absent" / "reproducer.py")


@pytest.mark.slow
def test_a_kernel_that_kills_the_process(path):
    def deadly(x):
        os.kill(os.getpid(), signal.SIGKILL)

    chain = [Replacing(aten.sin.default, deadly)]
    fault = minify(
        lambda x: x.exp().sin(), torch.ones(3), executors=chain, path=path, isolated=True
    )
    assert (operators(fault), fault.is_confirmed) == (["sin"], True)
    assert subprocess.run([sys.executable, path]).returncode == -signal.SIGKILL
