"""What a program can see of tensors besides their values: aliasing, history, versions, lifetime."""

import weakref

import numpy as np
import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, leaf

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@scenario
def arrays_that_share_memory_without_sharing_a_storage(jit):
    f, results = jit(lambda a, b: (a.mul_(2), b + 1)[1]), []
    for shift in (4, 4, 1):
        array = np.arange(8.0)
        results.append(f(torch.from_numpy(array[:4]), torch.from_numpy(array[shift : shift + 4])))
    return results


@scenario
def a_buffer_and_an_argument_start_to_alias(jit):
    norm = nn.BatchNorm1d(3)
    f = jit(lambda x, shift: norm(x) + shift)
    return [f(torch.randn(4, 3), x) for x in (torch.ones(3), torch.ones(3), norm.running_mean[:])]


@scenario
def a_view_of_a_written_tensor_is_part_of_the_graph(jit):
    model, seen = nn.Sequential(nn.Linear(2, 4), nn.ReLU(inplace=True), nn.Linear(4, 1)), []
    model[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    f = jit(model)
    return [torch.autograd.grad(f(torch.randn(1, 3, 2)).sum(), seen[-1]) for _ in range(2)]


@scenario
def a_stored_view_follows_later_writes(jit):
    kept = {}

    def function(x):
        y = x * 2
        kept["row"] = y[0]
        y.add_(1)
        return y

    f, results = jit(function), []
    for _ in range(2):
        y = f(torch.randn(2, 3))
        y.mul_(5)
        results.append((y, kept["row"], kept["row"]._base is y))
    return results


@scenario
def equal_results_are_distinct_tensors(jit):
    f, results = jit(lambda x: (x + 1, x + 1, torch.zeros(2), torch.tensor([1.0, 2.0]))), []
    for _ in range(3):
        results.append(f(torch.ones(2)))
        results[-1][0].add_(1), results[-1][2].add_(2), results[-1][3].add_(3)
    return results


@scenario
def versions_advance_as_in_eager(jit):
    f = jit(lambda a, b, c: (a.add_(1), b.data.add_(1), c + 1)[2])
    tensors = [torch.zeros(2) for _ in range(3)]
    return [(f(*tensors), [x._version > 0 for x in tensors]) for _ in range(2)], tensors


@scenario
def gradients_are_read_and_written(jit):
    def function(w):
        if w.grad is None:
            w.grad = torch.ones_like(w)
        w.grad.mul_(2)
        with torch.no_grad():
            w -= w.grad
        return w.grad.sum()

    f, w = jit(function), leaf(3)
    return [f(w) for _ in range(3)], w, w.grad


@scenario
def data_is_rebound_inside(jit):
    def function(w):
        w.data = w.data * 2
        return w.sum()

    f, w = jit(function), leaf(3)
    return [f(w) for _ in range(3)], w


@scenario
def a_gradient_is_taken_inside(jit):
    def function(x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    f = jit(function)
    return [f(torch.randn(3).double()) for _ in range(2)]


@scenario
def a_gradient_is_taken_of_an_intermediate(jit):
    def function(x):
        hidden = x.tanh()
        return hidden, (hidden * x).sum()

    f, results = jit(function), []
    for _ in range(2):
        x = leaf(3)
        hidden, loss = f(x)
        results.append(torch.autograd.grad(loss, (hidden, x)))
    return results


@scenario
def two_forwards_precede_their_backwards(jit):
    model = jit(nn.Sequential(nn.Linear(64, 2048), nn.GELU(), nn.Linear(2048, 2)).double())
    results = []
    for _ in range(2):
        first, second = (model(torch.randn(32, 64).double()) for _ in range(2))
        for y in (first, second):
            y.square().sum().backward()
            results.append(gradients(model))
    return results


@scenario
def state_is_carried_through_time(jit):
    cell = nn.GRUCell(2, 3).double()
    f, state = jit(cell), torch.zeros(4, 3).double()
    for _ in range(4):
        state = f(torch.randn(4, 2).double(), state)
    state.sum().backward()
    return gradients(cell)


@scenario
def a_parameter_is_frozen_between_calls(jit):
    model, results = jit(nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))), []
    for trained in (True, False, True):
        model[0].requires_grad_(trained)
        model(torch.randn(2, 3)).sum().backward()
        results.append(gradients(model))
    return results


@scenario
def sparse_gradients_stay_sparse(jit):
    table = nn.Embedding(5, 2, sparse=True)
    f, results = jit(lambda ids: table(ids).sin().sum()), []
    for _ in range(2):
        f(torch.tensor([0, 3, 3])).backward()
        results.append((table.weight.grad.is_sparse, gradients(table)["weight"].to_dense()))
    return results


@scenario
def attributes_of_tensors_are_read_and_written(jit):
    def function(x):
        y = x * getattr(x, "gain", 1.0)
        y.tag, x.seen = "made", True
        return y

    f, x = jit(function), torch.ones(2)
    results = [f(x), f(x)]
    x.gain = 3.0
    return results, f(x), f(x).tag, x.seen


@scenario
def a_generator_object_gives_eagers_numbers(jit):
    source = torch.Generator().manual_seed(3)
    f = jit(lambda x, source: x + torch.rand(3, generator=source))
    other = torch.Generator().manual_seed(4)
    return [f(torch.zeros(3), one) for one in (source, source, other, source)]


@scenario
def seeding_inside_takes_effect(jit):
    def function(x):
        first = torch.rand_like(x)
        torch.manual_seed(7)
        return first * 0 + torch.randn_like(x)

    f = jit(function)
    return torch.equal(f(torch.ones(4)), f(torch.ones(4)))


@scenario
def offsets_and_shapes_change_in_place(jit):
    def function(x):
        y = x.clone().unsqueeze_(0)
        x.t_()
        return x.storage_offset(), x.as_strided((2,), (1,), 1) * 1, x.shape[0], y

    f, base = jit(function), torch.arange(12.0)
    return [f(base[start : start + 6].view(2, 3)) for start in (0, 0, 3)]


@scenario
def out_arguments_are_filled(jit):
    f, results = jit(lambda x, out: torch.add(x, 1, out=out) * 2), []
    for out in (torch.zeros(3), torch.zeros(3), torch.zeros(0), torch.zeros(3).double()):
        results.append((f(torch.randn(3), out), out))
    return results


@scenario
def a_method_of_tensor_is_patched(jit):
    f, x = jit(lambda x: x.sin() + torch.cos(x)), torch.randn(3)
    results = [f(x)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "sin", lambda x: x * 5, raising=False)
        results.append(f(x))
        patch.setattr(torch, "cos", torch.tanh)
        results.append(f(x))
    return results, f(x)


@scenario
def numpy_on_data_is_a_break(jit):
    def function(x):
        y = x * float(np.sqrt(x.shape[0]))
        np.multiply(y.numpy(), 2, out=y.numpy())
        return y + torch.from_numpy(np.arange(3, dtype=np.float32))

    f = jit(function)
    return [f(torch.randn(3)) for _ in range(2)]


@scenario
def a_cache_is_filled_at_a_moving_position(jit):
    def function(cache, position, x):
        cache[:, position] = x
        return cache[:, : position + 1].sum(1)

    f, cache = jit(function), torch.zeros(2, 9)
    return [f(cache, position, torch.randn(2)) for position in range(9)], cache


@scenario
def functional_call_swaps_the_parameters(jit):
    layer = nn.Linear(2, 2)
    f = jit(lambda weights, x: torch.func.functional_call(layer, weights, (x,)).tanh())
    results = [f({"weight": leaf(2, 2)}, torch.randn(2)) for _ in range(2)]
    return results, list(layer.parameters())


@scenario
def anomaly_mode_and_batched_gradients_work(jit):
    f, x = jit(lambda x: x.sin() * x), leaf(3)
    with torch.autograd.set_detect_anomaly(True):
        first = torch.autograd.grad(f(x).sum(), x)
    return first, torch.autograd.functional.jacobian(f, x, vectorize=True)


@pytest.mark.parametrize("function", SCENARIOS)
def test_like_eager(function):
    assert compiled_lines(assert_like_eager(function))


def test_equal_gradients_each_get_their_own_memory():
    def run(jit):
        tensors, function = (
            [leaf(3) for _ in range(4)],
            jit(lambda a, b, c, d: (a + b + c + d).sin().sum()),
        )
        for _ in range(2):
            function(*tensors).backward()
        return [x.grad for x in tensors]

    assert_like_eager(run, fullgraph=True)


@pytest.mark.parametrize("dynamic", [False, True])
def test_data_is_replaced_between_the_forward_and_the_backward(dynamic):
    def run(jit):
        x, weight, function = leaf(3, 4), leaf(3, 4), jit(lambda x, weight: (x * weight).sum())
        first, second = function(x, weight), function(x, weight)
        weight.data = weight.data.t().contiguous().t()
        first.backward()
        weight.data = torch.empty(0)
        with pytest.raises(RuntimeError):
            second.backward()
        return x.grad

    assert_like_eager(run, fullgraph=True, dynamic=dynamic)


@pytest.mark.usefixtures("without_cycle_collector")
def test_saved_tensors_die_with_the_backward_and_breaks_keep_nothing():
    def function(x):
        y = x.exp()
        return y.sin() if y.sum() > 0 else y

    f = thunder_like.jit(function)
    for _ in range(3):
        x = leaf(4)
        hidden = x * 2
        y = f(hidden)
        references = [weakref.ref(hidden), weakref.ref(y)]
        y.sum().backward()
        del hidden, y
        assert [reference() for reference in references] == [None, None]
