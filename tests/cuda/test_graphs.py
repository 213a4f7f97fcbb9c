"""`cuda_graphs=True`, on a GPU if there is one, and otherwise in the simulation."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import thunder_like
from tests.cuda import simulation
from tests.cuda.recording import SimulatedDriver
from thunder_like.runtime import graphs

IS_REAL = torch.cuda.is_available()
on_a_real_gpu = pytest.mark.skipif(not IS_REAL, reason="there is no GPU")


@pytest.fixture(autouse=True)
def counts(request, monkeypatch):
    """How often graphs were recorded and replayed."""
    if not IS_REAL:
        request.getfixturevalue("simulated_gpu")
        monkeypatch.setattr(graphs, "Driver", SimulatedDriver)
        monkeypatch.setattr(graphs, "_address", lambda x: x.host.data_ptr())
    counts, record = {"recorded": 0, "replayed": 0}, graphs.Driver.record

    def counting(self, work):
        replay, results = record(self, work)
        counts["recorded"] += 1
        return lambda: (counts.update(replayed=counts["replayed"] + 1), replay()), results

    monkeypatch.setattr(graphs.Driver, "record", counting)
    return counts


def jit(target, **options):
    executors = None if IS_REAL else ["torch"]
    return thunder_like.jit(target, executors=executors, cuda_graphs=True, **options)


def moved(x):
    return x.cuda() if IS_REAL else simulation.on_gpu(x)


def random(*shape, requires_grad=False):
    return moved(torch.randn(shape)).requires_grad_(requires_grad)


def gradients(result, leaves):
    cotangent = moved(torch.linspace(-1, 1, result.numel()).view(result.shape))
    if IS_REAL:
        return torch.autograd.grad(result, leaves, cotangent)
    return simulation.gradients(result, cotangent, leaves)


def on_host(tensors):
    return [x.detach().cpu() if IS_REAL else x.host for x in tensors]


def assert_alike(actual, expected):
    assert_close(on_host(actual), on_host(expected), rtol=1e-4, atol=1e-5)


def reasons(jitted):
    return " ".join(finding.reason for finding in thunder_like.explain(jitted).without_graphs)


def test_results_that_are_held_keep_their_values(counts):
    def f(x, weight):
        return (x @ weight).tanh()

    jitted, weight, inputs = jit(f), random(4, 4), [random(3, 4) for _ in range(5)]
    results = [jitted(x, weight) for x in inputs]
    assert_alike(results, [f(x, weight) for x in inputs])
    assert counts == {"recorded": 1, "replayed": 4}


def test_a_backward_is_recorded_though_a_graph_now_has_a_freed_inputs_address(counts, monkeypatch):
    jitted, x = jit(lambda x: (x @ x).sin(), fullgraph=True), random(4, 4, requires_grad=True)
    freed = 8
    y = jitted(x)
    with monkeypatch.context() as patch:  # every input of the first backward lies at `freed`
        patch.setattr(graphs, "_address", lambda x: freed)
        gradients(y, [x])
    for _ in range(3):
        y = jitted(x)
        for pool in graphs._pools.values():
            pool.lenders.update([(freed, graph) for graph in pool.lenders.values()])
        assert_alike(gradients(y, [x]), gradients((x @ x).sin(), [x]))
        del y  # and with it what the graph has lent
    assert counts == {"recorded": 2, "replayed": 6}


def test_training_sees_new_weights_and_updates_its_buffers(counts):
    model = nn.Sequential(
        nn.Linear(4, 6, False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2, False)
    )
    jitted, model = jit(moved(copy.deepcopy(model)), fullgraph=True), moved(model)
    kept = {jitted: [], model: []}
    for x in [random(5, 4) for _ in range(6)]:
        for network, history in kept.items():
            y = network(x)
            found = gradients(y, list(network.parameters()))
            history += [y.detach(), *found]
            with torch.no_grad():
                for weight, gradient in zip(network.parameters(), found, strict=True):
                    weight -= 0.1 * gradient
    assert_alike([*kept[jitted], *jitted.buffers()], [*kept[model], *model.buffers()])
    assert counts["replayed"] == 10


def test_forwards_that_await_their_backwards_keep_what_they_saved(counts):
    def f(x, weight):
        return ((x @ weight).sin() @ weight).cos()

    jitted, weight = jit(f), random(4, 4, requires_grad=True)
    for _ in range(4):
        inputs = [random(3, 4) for _ in range(3)]
        found = [gradients(y, [weight])[0] for y in [jitted(x, weight) for x in inputs]]
        assert_alike(found, [gradients(f(x, weight), [weight])[0] for x in inputs])
    assert counts["replayed"] >= 6


def test_an_earlier_graph_waits_for_what_a_later_one_has_lent(counts):
    """In one pool, the first one's temporaries may be where the second keeps what it saved."""
    first = jit(lambda x: (x @ x @ x).sum())
    second = jit(lambda x: ((x @ x).sin() @ x).sum())
    x, leaf = random(8, 8), random(8, 8, requires_grad=True)
    for function, operand in [(first, x)] * 3 + [(second, leaf)] * 3:
        y = function(operand)
        y = None
    y, before = second(leaf), counts["replayed"]
    first(x)
    assert counts["replayed"] == before
    assert_alike(gradients(y, [leaf]), gradients(((leaf @ leaf).sin() @ leaf).sum(), [leaf]))
    del y
    first(x)
    assert counts["replayed"] == before + 1


def test_inputs_that_move_or_are_written(counts):
    def f(total, x):
        total += x.sin()
        return total * 2

    jitted, totals = jit(f), [random(6) for _ in range(2)]
    expected = [total.clone() for total in totals]
    for which in (0, 0, 0, 1, 0, 1, 1):
        x, version = random(1).expand(6), totals[which]._version
        assert_alike([jitted(totals[which], x), *totals], [f(expected[which], x), *expected])
        assert totals[which]._version > version
    assert counts["replayed"] == 6 and counts["recorded"] <= 3


def test_random_numbers_advance_and_follow_the_seed(counts):
    jitted, x = jit(lambda x: F.dropout(x, 0.5)), random(256)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(on_host([jitted(x) for _ in range(4)]))
    assert_close(*runs)
    assert len({tuple(y.tolist()) for y in runs[0]}) == 4 and counts["replayed"] == 7


def test_the_number_of_graphs_is_bounded(counts):
    jitted = jit(lambda x: x.sin().sum(), dynamic=True)
    for size in range(2, graphs.MOST_GRAPHS + 5):
        x = random(size)
        assert_alike([jitted(x) for _ in range(3)], [x.sin().sum()] * 3)
    assert counts["recorded"] == graphs.MOST_GRAPHS
    assert f"{graphs.MOST_GRAPHS} other sets of sizes" in reasons(jitted)


def test_a_number_that_changes_is_not_built_in(counts):
    jitted, x = jit(lambda x, scale: x * scale, dynamic=True), random(4)
    for scale in (0.5, 0.5, 0.5, 1.5, 1.5, 0.5):
        assert_alike([jitted(x, scale)], [x * scale])
    assert counts["recorded"] == 2


def test_work_on_the_host_runs_without_a_graph(counts):
    jitted, x = jit(lambda x, scale: x * scale.exp()), random(4)
    for value in range(4):
        scale = torch.tensor(value / 4)
        assert_alike([jitted(x, scale)], [x * scale.exp()])
    assert not counts["recorded"] and "a tensor on cpu" in reasons(jitted)
    assert "a tensor on cpu" in str(thunder_like.explain(jitted))


def test_a_branch_on_data_runs_without_a_graph(counts):
    jitted = jit(lambda x: torch.cond(x.sum() > 0, x.sin, x.cos), fullgraph=True)
    for sign in (1, 1, 1, -1):
        x = random(4).abs() * sign
        assert_alike([jitted(x)], [x.sin() if sign > 0 else x.cos()])
    assert not counts["recorded"] and "prims.cond chooses on the host" in reasons(jitted)


def test_a_graph_recorded_in_inference_mode_does_not_spoil_training(counts):
    jitted, x = jit(lambda x: F.dropout(x, 0.5).sin()), random(8, requires_grad=True)
    with torch.inference_mode(IS_REAL), torch.no_grad():
        for _ in range(3):
            jitted(x)
    for _ in range(3):
        assert gradients(jitted(x), [x])[0].shape == x.shape
    assert counts["replayed"] == 6


def test_graphs_go_with_their_function(counts):
    jitted, x = jit(lambda x: x.sin()), random(4)
    for _ in range(3):
        jitted(x)
    pool = weakref.ref(next(iter(graphs._pools.values())))
    del jitted
    gc.collect()
    assert counts["recorded"] and pool() is None


@on_a_real_gpu
def test_an_operator_that_waits_for_the_gpu_runs_without_a_graph(counts):
    jitted, x = jit(lambda x: torch.linalg.inv(x) + torch.rand_like(x) * 0), random(4, 4)
    for _ in range(4):
        assert_alike([jitted(x)], [torch.linalg.inv(x)])
    assert not counts["replayed"] and "recording it failed" in reasons(jitted)
    other = jit(lambda x: x + 1)
    assert_alike([other(x) for _ in range(3)], [x + 1] * 3)
    assert counts["replayed"] == 2


@on_a_real_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_with_dropout(dtype, counts):
    jitted = jit(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), fullgraph=True)
    x = torch.randn(2, 2, 64, 64, device="cuda", dtype=dtype, requires_grad=True)
    for seed in range(4):
        found = []
        for f in (jitted, lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)):
            torch.manual_seed(seed)
            y = f(x)
            found.append([y, *gradients(y.float(), [x])])
        assert_close(*found, rtol=2e-2, atol=2e-2)
    assert counts["replayed"] >= 5 or "efficient_attention has dropout" in reasons(jitted)


@on_a_real_gpu
def test_a_jitted_call_inside_the_users_own_graph(counts):
    jitted, x, graph = jit(lambda x: x.sin() * 2), random(64), torch.cuda.CUDAGraph()
    jitted(x)
    with torch.cuda.graph(graph):
        y = jitted(x)
    x.add_(1)
    graph.replay()
    assert_alike([y], [x.sin() * 2])
    assert not counts["recorded"]
