"""The verifier of memory plans, on planners that are broken on purpose."""

import math

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import unrolled_gru
from thunder_like.executors import chain
from thunder_like.executors.cpu.fuser import plans, reuse
from thunder_like.launch.plan import Buffer
from thunder_like.launch.verification import MalformedPlanError, Span, Step, verify_steps

FIRST, SECOND, APART = Span("a", 0, 0, 64), Span("b", 0, 60, 100), Span("c", 0, 64, 100)


@pytest.fixture(autouse=True)
def _without_stored_plans(tmp_path, monkeypatch):
    monkeypatch.setenv("THUNDER_LIKE_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("steps", "problem"),
    [
        ([Step(writes=[FIRST]), Step(writes=[SECOND]), Step([FIRST])], "overlaps"),
        ([Step(writes=[FIRST]), Step([FIRST], [SECOND])], "overlaps"),
        ([Step(writes=[FIRST, SECOND])], "overlaps"),
        ([Step([FIRST])], "before it is written"),
        ([Step(writes=[FIRST]), Step([FIRST]), Step(writes=[FIRST])], "before it is written"),
        ([Step(writes=[FIRST]), Step([FIRST._replace(end=68)])], "beyond what was written"),
        ([Step(writes=[FIRST._replace(end=104)])], "beyond its memory"),
    ],
)
def test_wrong_plans(steps, problem):
    with pytest.raises(MalformedPlanError, match=problem):
        verify_steps(steps, {0: 100})


def test_memory_may_be_taken_once_its_tensor_is_done_with():
    steps = [Step(writes=[FIRST]), Step([FIRST], [APART]), Step(writes=[SECOND], consumes=[APART])]
    verify_steps([*steps, Step([SECOND])], {0: 100})


def test_a_sequence_that_leaves_no_room_for_gaps(monkeypatch):
    monkeypatch.setattr(Buffer, "bytes", property(lambda x: math.prod(x.shape) * x.dtype.itemsize))
    f = thunder_like.jit(unrolled_gru, fullgraph=True)
    with pytest.raises(MalformedPlanError, match="overlaps"):
        f(nn.GRU(8, 16), torch.randn(6, 4, 8))[0].sum().backward()


def test_a_region_that_overwrites_what_a_later_line_reads(monkeypatch):
    def program(x):
        y = x @ x
        return y.sin() @ y

    def all_dying(*arguments, partition=chain.partition):
        steps = partition(*arguments)
        return [n._replace(dying=n.inputs) if isinstance(n, chain.Region) else n for n in steps]

    monkeypatch.setattr(chain, "partition", all_dying)
    with pytest.raises(MalformedPlanError, match="overlaps"):
        thunder_like.jit(program, fullgraph=True)(torch.randn(32, 32))


def test_a_kernel_that_overwrites_what_it_reads_elsewhere(monkeypatch):
    def careless(stages, spent, lanes):
        stages, _ = reuse.reuse_memory(stages, spent, lanes)
        return stages, dict(zip(stages[0].stored, stages[0].loads, strict=True))

    monkeypatch.setattr(plans, "reuse_memory", careless)
    with pytest.raises(MalformedPlanError, match="overlaps"):
        thunder_like.jit(lambda x: (x @ x).flip(0), fullgraph=True)(torch.randn(32, 32))
