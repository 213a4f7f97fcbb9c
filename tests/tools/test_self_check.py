"""`python -m thunder_like check`."""

import re
import runpy
import sys
from unittest import mock

import pytest
import torch

from tests.cpu.processors import OUR_ROUTES, using_target
from thunder_like.executors import selection
from thunder_like.executors.cpu.convolution import compacting, planning
from thunder_like.executors.cpu.native import compiler, proof
from thunder_like.executors.cpu.toolkit import elements
from thunder_like.tools.self_check import comparing
from thunder_like.tools.self_check.families import FAMILIES


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["thunder_like", *arguments])
        with mock.patch("faulthandler.enable"), pytest.raises(SystemExit) as ending:
            runpy.run_module("thunder_like", run_name="__main__")
        return ending.value.code, capsys.readouterr().out

    return run


def test_it_passes_and_reaches_every_family_of_kernels(command, monkeypatch):
    monkeypatch.setattr(comparing, "_TIMING_SECONDS", 1e-9)
    monkeypatch.setattr(compacting, "_can_compress", lambda tile: True)
    methods = ["direct", "sliding", "sliding_gradient", "winograd", "winograd_gradient"]
    methods += ["weight_gradient", "compacting", *["sparse", "sparse_gradient"] * OUR_ROUTES.is_x86]
    spies = {f"plan_{x}": mock.Mock(wraps=getattr(planning, f"plan_{x}")) for x in methods}
    with using_target(OUR_ROUTES), mock.patch.multiple(planning, **spies):
        status, report = command("check")
    assert status == 0 and report.endswith("No faults.\n"), report
    assert torch.__version__ in report and "Executors  cpu, torch" in report
    for family in FAMILIES:
        timing = r" +[\d.]+ ms, eager +[\d.]+ ms" * family.is_timed
        assert re.search(rf"  {family.name} +\S+  {family.kernel}{timing}\n", report), family.name
    assert [name for name, spy in spies.items() if not spy.called] == []


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_kernel_is_a_fault(command, monkeypatch, factor):
    family = FAMILIES[0]._replace(function=lambda x, y: (x * y).abs().sqrt(), is_trained=False)
    monkeypatch.setattr(comparing, "FAMILIES", [family._replace(shapes=[(3, 41)] * 2)])
    monkeypatch.setitem(elements._FLOAT, "sqrt", lambda x: x.function.intrinsic("sqrt", x) * factor)
    monkeypatch.setattr("thunder_like.launch.cache.read", lambda key: None)
    monkeypatch.setattr("thunder_like.launch.cache.write", lambda key, data: None)
    status, report = command("check", "--no-timing")
    assert status == 1 and "FAULT: ArithmeticError: a result differs from eager's" in report


def test_kernels_that_cannot_run_are_a_fault(command, monkeypatch, lenient):
    monkeypatch.setattr(comparing, "FAMILIES", FAMILIES[:1])
    monkeypatch.setattr(compiler, "load", mock.Mock(side_effect=RuntimeError("no linker")))
    monkeypatch.setattr(selection, "can_launch", proof._works.__wrapped__)
    status, report = command("check", "--no-timing")
    assert status == 1 and "left to torch" in report and "no linker" in report
