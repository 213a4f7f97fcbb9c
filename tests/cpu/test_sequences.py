"""Runs of small kernels that become one call."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import leaf
from tests.cpu.fusing import Fused, compare
from tests.cpu.processors import using_threads
from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors.cpu import sequences as joining

STEPS = 12


def sequences(trace):
    return [line for line in trace.lines if line.symbol.name.startswith("cpu_sequence")]


def recurrent(xs, state, weight):
    states = []
    for x in xs:
        gate, update = (torch.cat([x, state], 1) @ weight).chunk(2, 1)
        state = gate.sigmoid() * state + update.tanh()
        states.append(state)
    return state, states[3].t()[2:], torch.stack(states)


@pytest.fixture(scope="module")
def operands():
    return leaf(STEPS, 40, 48), leaf(40, 48), (torch.randn(96, 96) / 16).requires_grad_()


@pytest.fixture(scope="module")
def fused(operands):
    return Fused(lambda *xs: recurrent(*xs)[:1], *operands)


def test_a_loop_is_one_call_in_each_direction(fused, operands):
    for _ in range(2):
        assert_call_like_eager(fused, lambda *xs: recurrent(*xs)[:1], operands)
    assert [len(sequences(trace)) for trace in fused.traces] == [1, 1]
    assert "= cpu_fusion" in str(fused.traces[0])


def test_results_and_views_that_leave(operands):
    assert sequences(compare(recurrent, *operands).traces[0])


def test_symbolic_sizes_are_one_call_from_the_first(operands, monkeypatch):
    def varying(xs, state, weight):
        state = recurrent(xs, state, weight)[0]
        return (state[state.shape[0] // 2 :] / state.shape[0],)

    fused = Fused(varying, *operands, symbolic=[40])
    launches, launcher = [], joining.sequence_launcher
    monkeypatch.setattr(joining, "sequence_launcher", lambda x: launches.append(x) or launcher(x))
    for rows in [40, 7, 13] * 2:
        assert_call_like_eager(fused, varying, (leaf(STEPS, rows, 48), leaf(rows, 48), operands[2]))
    count = sum(len(sequences(trace)) for trace in fused.traces)
    assert count and len(launches) == 3 * count
    assert len({tables.calls for tables in launches}) == count


def test_sizes_that_grow_by_one_are_planned_ahead(operands, monkeypatch):
    def last(*xs):
        return recurrent(*xs)[:1]

    fused, counts = Fused(last, *operands, symbolic=[40]), []
    launches, launcher = [], joining.sequence_launcher
    monkeypatch.setattr(joining, "sequence_launcher", lambda x: launches.append(x) or launcher(x))
    for rows in range(2, 14):
        assert_call_like_eager(fused, last, (leaf(STEPS, rows, 48), leaf(rows, 48), operands[2]))
        counts.append(len(launches))
    assert len(set(counts)) == 3


def test_sizes_that_outgrow_a_sequence_run_line_by_line(operands, monkeypatch):
    def last(*xs):
        return recurrent(*xs)[:1]

    fused = Fused(last, *operands, symbolic=[40])
    assert sequences(fused.traces[0])
    monkeypatch.setattr(joining, "_MOST_BYTES", 1000)
    monkeypatch.setattr(joining, "sequence_launcher", None)
    for rows in [50, 60]:
        assert_call_like_eager(fused, last, (leaf(STEPS, rows, 48), leaf(rows, 48), operands[2]))


@pytest.mark.parametrize("threads", [1, 3])
def test_another_number_of_threads(fused, operands, threads):
    expected = fused(*operands)
    with using_threads(threads):
        assert torch.equal(*fused(*operands), *expected)


def test_frozen_weights():
    model = torch.nn.Sequential(*(torch.nn.Linear(300, 300) for _ in range(STEPS)))
    frozen = thunder_like.jit(model.requires_grad_(False), freeze=True, fullgraph=True)
    for x in torch.randn(2, 9, 300):
        torch.testing.assert_close(frozen(x), model(x))
    assert len(sequences(thunder_like.last_traces(frozen)[-1])) == 1


def test_calls_at_the_same_time(fused, operands):
    calls = [(operands[0] * n, *operands[1:]) for n in range(8)]
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(lambda args: fused(*args), calls))
    for args, actual in zip(calls, results, strict=True):
        assert torch.equal(*actual, *fused(*args))


def test_attention_on_slices_and_an_index_out_of_range():
    def layers(indices, table, weight):
        x = table[:30]
        for step in range(STEPS):
            parts = (x @ weight).view(1, 30, 3, 2, 16).permute(2, 0, 3, 1, 4)
            x = F.scaled_dot_product_attention(*parts, is_causal=True)[0].transpose(0, 1)
            x = x.flatten(1) + F.embedding(indices[step], table)
        return (x,)

    args = torch.randint(50, (STEPS, 30)), torch.randn(50, 32), torch.randn(32, 96) / 8
    fused = Fused(layers, *args)
    assert len(fused.traces[0].lines) == len(sequences(fused.traces[0])) == 1
    wrong = args[0].clone()
    wrong[5, 5] = 50
    with pytest.raises(IndexError):
        fused(wrong, *args[1:])
    assert_call_like_eager(fused, layers, args)
