"""A torch that lacks private names: see Note [Missing names]."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import thunder_like
from thunder_like import private_names
from thunder_like.extend import aten

PACKAGE = Path(thunder_like.__file__).parent

# Torch needs the names itself, so they are gone only while the package is imported.
PROGRAM = """
import contextlib, json, sys, warnings, torch
from unittest import mock
{setup}
with warnings.catch_warnings(action="error"), contextlib.ExitStack() as undo:
    {hide}
    import thunder_like

def train(wrap):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh())
    functions = wrap(model), wrap(lambda y: y.sin().sum())
    for _ in range(2):
        loss = functions[1](functions[0](torch.randn(5, 3)))
        loss.backward()
    return functions, (loss, model[0].weight.grad)

with warnings.catch_warnings(record=True, action="always") as caught:
    functions, results = train(thunder_like.jit)
torch.testing.assert_close(results, train(lambda f: f)[1])
lines = [x for f in functions for trace in thunder_like.last_traces(f) for x in trace.lines]
executors = sorted({{x.executor for x in lines if x.executor}})
print(json.dumps([[str(x.message) for x in caught], executors]))
"""


def run_without(hide, setup=""):
    """The warnings, and the executors that ran."""
    command = [sys.executable, "-c", PROGRAM.format(hide=hide, setup=setup)]
    return json.loads(subprocess.check_output(command, cwd=PACKAGE.parent))


@pytest.mark.parametrize(
    ("name", "feature", "executors"),
    [
        ("torch._C._dynamo.guards.TensorGuards", "compiling", []),
        ("torch._C._dynamo.guards._empty_strided_cpu", "its CPU kernels", ["torch"]),
        ("torch._C._group_tensors_by_device_and_dtype", "tracing optimizers' steps", ["cpu"]),
    ],
)
def test_a_missing_name_switches_off_its_feature_with_one_warning(name, feature, executors):
    owner, _, attribute = name.rpartition(".")
    hide = f"undo.callback(setattr, {owner}, {attribute!r}, {name}); del {name}"
    (warning,), ran = run_without(hide)
    assert f"without {feature}, because" in warning and name in warning
    assert ran[:1] == executors


def test_the_import_survives_the_loss_of_every_private_name():
    setup = """
import builtins
def without_private(owner, name, *default, usual=getattr):
    is_ours = sys._getframe(1).f_globals.get("__name__") == "thunder_like.private_names"
    if is_ours and name.startswith("_"):
        raise AttributeError(name)
    return usual(owner, name, *default)

def only_public(namespace, name):
    if name.startswith("_") and not name.startswith("__") and name != "_dir":
        raise AttributeError(name)
    return object.__getattribute__(namespace, name)

patches = [
    mock.patch.object(builtins, "getattr", without_private),
    mock.patch.multiple(
        type(torch.ops.aten), create=True, __getattribute__=only_public,
        __getattr__=lambda *given, usual=type(torch.ops.aten).__getattr__: (
            only_public if given[1].startswith("_") else usual
        )(*given),
    ),
]
"""
    hide = "[*map(undo.enter_context, patches)]"
    (warning,), ran = run_without(hide, setup)
    assert "without compiling" in warning and "torch._C._set_conj" in warning and not ran


def test_this_torch_has_every_name():
    assert not private_names.missing


def test_a_slip_in_an_operators_name_still_raises():
    with pytest.raises(AttributeError, match="_sofmax"):
        aten._sofmax  # noqa: B018


def test_no_module_reads_a_private_name_of_torch_while_it_is_imported():
    def reads(node):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
            if ast.unparse(node).startswith(("torch.", "_C.")):
                yield ast.unparse(node)
        elif not isinstance(node, ast.FunctionDef | ast.Lambda):
            for child in ast.iter_child_nodes(node):
                yield from reads(child)

    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]
    found = {name for tree in trees for name in reads(tree)}
    assert found == {"torch._C", "torch.ops._c10d_functional"}  # a namespace is always found
