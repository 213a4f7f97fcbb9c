"""Choosing how products and convolutions run, by measurement. The clock here is a fake."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.convolving import backward_text, calls, compare, forward_text, tensors
from tests.cpu.processors import LIBRARY_ROUTES, OUR_ROUTES, using_target
from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors.cpu.products import choosing
from thunder_like.launch import tuning


@pytest.fixture(autouse=True)
def _nothing_is_known(monkeypatch, tmp_path):
    monkeypatch.setenv("THUNDER_LIKE_TUNING", "1")
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_answers", {})


def race(monkeypatch, margins=None, **times):
    """Each candidate gives its own time."""
    monkeypatch.setattr(tuning, "_seconds", lambda run: run())
    tuning._answers.clear()
    candidates = {name: itertools.cycle(x).__next__ for name, x in times.items()}
    return tuning.fastest("question", "usual", lambda: candidates, margins)


def test_a_clear_winner_is_kept_on_disk(monkeypatch):
    assert race(monkeypatch, usual=[10], other=[8], slow=[100]) == "other"
    assert race(monkeypatch, usual=[1], other=[8]) == "other"


def test_a_narrow_win_changes_nothing(monkeypatch):
    assert race(monkeypatch, usual=[100], other=[97]) == "usual"


def test_a_costly_candidate_must_win_by_its_margin(monkeypatch):
    assert race(monkeypatch, {"costly": 0.8}, usual=[100], costly=[85], other=[90]) == "other"


def test_a_busy_computer_decides_nothing(monkeypatch):
    assert race(monkeypatch, usual=[10, 30, 50], other=[2, 9, 20]) == "usual"
    assert race(monkeypatch, usual=[10], other=[5]) == "other"


def winning(monkeypatch, winner):
    """Every candidate runs, and must give the same result."""
    races = []

    def pretend(candidates, usual, margins):
        first, *others = (run() for run in candidates.values())
        torch.testing.assert_close(others, [first] * len(others))
        races.append([*candidates])
        return winner

    monkeypatch.setattr(tuning, "_race", pretend)
    return races


def routes(jitted):
    lines = thunder_like.last_traces(jitted)[-1].lines
    plans = [getattr(line.symbol.function, "plan", None) for line in lines]
    calls_torch = any(n.kernel is torch.addmm for plan in plans if plan for n in plan.launches)
    return (
        "torch"
        if calls_torch
        else next(n.symbol.name for n in lines if not n.is_plain_view and n.args)
    )


@pytest.mark.parametrize("target", [OUR_ROUTES, LIBRARY_ROUTES], ids=["ours", "library"])
@pytest.mark.parametrize(
    "winner, freeze, route",
    [
        (choosing.OURS, False, "cpu_addmm"),
        (choosing.OURS, True, "cpu_packed_mm"),
        (choosing.LIBRARY, False, "torch"),
        (choosing.LIBRARY, True, "torch"),
        (choosing.PACKED_LIBRARY, True, "onednn_linear"),
    ],
)
def test_the_winner_runs_whatever_the_rule_says(monkeypatch, target, winner, freeze, route):
    if winner == choosing.PACKED_LIBRARY and not torch.backends.mkldnn.is_available():
        pytest.skip("this torch has no oneDNN")
    races, layer = winning(monkeypatch, winner), torch.nn.Linear(260, 300).requires_grad_(False)
    jitted = thunder_like.jit(layer, fullgraph=True, freeze=freeze, dynamic=True)
    with using_target(target):
        for rows in (150, 150, 3, 700):
            x = torch.randn(rows, 260)
            torch.testing.assert_close(jitted(x), layer(x))
        assert routes(jitted).startswith(route) and len(races) == 1
        layer.weight.mul_(0.5)
        torch.testing.assert_close(jitted(x), layer(x))


@pytest.mark.parametrize("winner", [choosing.OURS, choosing.LIBRARY])
def test_each_layout_of_a_training_step_is_measured(monkeypatch, winner):
    def product(x, weight):
        return (x @ weight.T / 16,)

    races, jitted = winning(monkeypatch, winner), thunder_like.jit(product, fullgraph=True)
    for _ in range(2):
        operands = [torch.randn(n, 256, requires_grad=True) for n in (300, 270)]
        assert_call_like_eager(jitted, product, operands)
    assert len(races) == 3


def test_rows_that_become_symbolic_keep_the_answer(monkeypatch):
    races, layer = winning(monkeypatch, choosing.LIBRARY), torch.nn.Linear(260, 300)
    jitted = thunder_like.jit(layer.requires_grad_(False), fullgraph=True)
    for rows in (300, 9, 20):
        x = torch.randn(rows, 260)
        torch.testing.assert_close(jitted(x), layer(x))
    assert routes(jitted) == "torch" and len(races) == 1


def test_runs_that_must_repeat_go_by_rule(monkeypatch):
    races, x = winning(monkeypatch, choosing.LIBRARY), torch.randn(256, 256) / 16
    torch.testing.assert_close(thunder_like.jit(torch.mm, exact=True)(x, x), x @ x)
    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close(thunder_like.jit(torch.mm)(x, x), x @ x)
    finally:
        torch.use_deterministic_algorithms(False)
    assert not races
    thunder_like.jit(torch.mm)(x, x)
    assert races


def stem_and_block(x, first, pointwise, spatial):
    x = F.conv2d(F.conv2d(x, first).tanh(), pointwise).tanh()
    return F.conv2d(x, spatial, stride=2) / 8


LAYERS = (2, 3, 9, 9), (32, 3, 1, 1), (40, 32, 1, 1), (32, 40, 3, 3)


@pytest.mark.parametrize("winner, ours", [(choosing.OURS, 3), (choosing.LIBRARY, 1)])
def test_the_winner_of_a_kind_of_convolution_gets_its_gradients_too(monkeypatch, winner, ours):
    races = winning(monkeypatch, winner)
    jitted = compare(stem_and_block, *tensors(*LAYERS))
    assert len(races) == 2 and len(calls(forward_text(jitted), "cpu_convolution")) == ours
    assert len(calls(backward_text(jitted), "cpu_weight_gradient")) == ours


@pytest.mark.skipif(not OUR_ROUTES.is_x86, reason="only on x86 does oneDNN get packed weights")
@pytest.mark.parametrize("winner", [choosing.OURS, choosing.LIBRARY])
def test_a_frozen_convolution_races_a_packed_one(monkeypatch, winner):
    races, x = winning(monkeypatch, winner), torch.randn(2, 32, 9, 9)
    model = torch.nn.Sequential(torch.nn.Conv2d(32, 48, 1), torch.nn.ReLU()).requires_grad_(False)
    jitted = thunder_like.jit(model, fullgraph=True, freeze=True)
    for _ in range(2):
        torch.testing.assert_close(jitted(x), model(x))
    assert len(races) == 1
    assert ("onednn_convolution" in forward_text(jitted)) == (winner == choosing.LIBRARY)


def test_our_convolution_can_win_against_a_matrix_unit(monkeypatch):
    races = winning(monkeypatch, choosing.OURS)
    x, weight = (torch.randint(-2, 3, (32, 32, n, n)).bfloat16() for n in (5, 1))
    with using_target(LIBRARY_ROUTES):
        assert "cpu_convolution" not in forward_text(compare(F.conv2d, x, weight, exact=True))
        assert "cpu_convolution" in forward_text(compare(F.conv2d, x, weight)) and len(races) == 1


def test_autocast_does_not_reach_a_race(monkeypatch):
    def in_full_precision(x, weight):
        with torch.autocast("cpu", enabled=False):
            return F.conv2d(x, weight)

    races = winning(monkeypatch, choosing.OURS)
    with torch.autocast("cpu"):
        compare(in_full_precision, *tensors((2, 32, 5, 5), (32, 32, 1, 1), grad=False))
    assert len(races) == 1
