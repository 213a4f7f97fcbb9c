"""Frozen weights, checkpoints and torch's other tools, as they meet a jitted object."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import thunder_like
from tests.checking import assert_like_eager, assert_same, compiled_lines, small_network
from thunder_like import cache_hits, cache_misses, jit
from thunder_like.ir import Tag


def constants(jitted):
    lines = [part for trace in thunder_like.last_traces(jitted) for part in trace.lines]
    return [line.symbol.function() for line in lines if line.has(Tag.CONSTANT) and not line.args]


class Folded(nn.Module):
    """Freezing folds the product of its weights, and takes a view of one."""

    def __init__(self):
        super().__init__()
        self.layer, self.gain = nn.Linear(32, 32), nn.Parameter(torch.randn(32))
        self.requires_grad_(False)

    def forward(self, x):
        return self.layer(x) + x @ (self.layer.weight * self.gain) + self.layer.weight.t()[0]


# Frozen weights


def test_frozen_inference_tensor_is_written():
    def scenario(jit):
        with torch.inference_mode():
            model, x = Folded(), torch.randn(16, 32)
            f = jit(model)
            f(x)
            model.layer.weight[5, 5] = 9
            return f(x)

    assert cache_misses(assert_like_eager(scenario, fullgraph=True, freeze=True)) == 1


@pytest.mark.parametrize("rows", [slice(-1, None), slice(8, 16), slice(1, None)])
def test_frozen_weight_is_partly_written_through_data(rows):
    def scenario(jit):
        model, x = Folded(), torch.randn(16, 32)
        f = jit(model)
        f(x)
        model.layer.weight.data[rows] = 0
        return f(x)

    f = assert_like_eager(scenario, fullgraph=True, freeze=True)
    (cause,) = thunder_like.explain(f).recompilations
    assert cause.reason == "layer.weight is frozen, and has changed"


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_frozen_parameter_can_be_swapped(name):
    def scenario(jit):
        model, x = Folded(), torch.randn(2, 32)
        f, old = jit(model), getattr(model.layer, name)
        before = f(x)
        torch.utils.swap_tensors(old, nn.Parameter(torch.randn_like(old), requires_grad=False))
        return before, f(x), f(x)

    assert constants(assert_like_eager(scenario, fullgraph=True, freeze=True))


RELOADS = {
    "written": lambda model: model.layer.weight.mul_(0.9),
    "new data": lambda model: setattr(model.layer.weight, "data", torch.randn(32, 32)),
    "replaced": lambda model: model.load_state_dict(Folded().state_dict(), assign=True),
}


@pytest.mark.usefixtures("without_cycle_collector")
@pytest.mark.parametrize("name", RELOADS)
def test_old_frozen_weights_are_released(name):
    model, x = Folded(), torch.randn(16, 32)
    f = jit(model, fullgraph=True, freeze=True)
    f(x), f(x[:1])
    copies = [StorageWeakRef(value.untyped_storage()) for value in constants(f)]
    RELOADS[name](model)
    for _ in range(2):
        torch.testing.assert_close(f(x), model(x))
    assert copies and all(storage.expired() for storage in copies)
    report = thunder_like.explain(f)
    assert (len(report.segments), len(report.recompilations)) == (1, 2)


def test_two_frozen_models_keep_their_code():
    f, x = jit(lambda model, x: model(x), fullgraph=True, freeze=True), torch.randn(2, 32)
    for model in [Folded(), Folded()] * 2:
        torch.testing.assert_close(f(model, x), model(x))
    assert cache_misses(f) == 2


def test_weights_that_keep_changing_are_no_longer_frozen():
    model, x = Folded(), torch.randn(2, 32)
    f = jit(model, fullgraph=True, freeze=True, max_compilations=2)
    with pytest.warns(UserWarning, match="no longer freezes the weights of Folded.forward"):
        for _ in range(6):
            model.gain.mul_(0.9)
            torch.testing.assert_close(f(x), model(x))
    assert cache_misses(f) == 3 and compiled_lines(f) and not constants(f)


# Checkpoints and saved-tensor hooks


@pytest.mark.filterwarnings("ignore:thunder_like runs")
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("limit", [2, 3])
def test_recomputed_dropout_has_the_same_mask(reentrant, limit):
    """At some step the forward gets the last compilation, and its recomputation gets none."""

    def scenario(jit):
        f, results = jit(lambda x, p: F.dropout(x, p)), []
        for step in range(4):
            x = torch.ones(8, 8).t().requires_grad_()
            y = checkpoint(f, x, 0.5 - step / 100, use_reentrant=reentrant)
            y.sum().backward()
            torch.testing.assert_close(x.grad, y)
            results.append(y)
        return results

    f = assert_like_eager(scenario, dynamic=False, max_compilations=limit)
    assert cache_misses(f) == limit


def test_code_from_outside_a_checkpoint_does_not_draw_inside_one(monkeypatch):
    f, x = jit(nn.Dropout(), fullgraph=True), torch.ones(64, requires_grad=True)
    with torch.no_grad():
        f(x)
    y = checkpoint(f, x, use_reentrant=True)
    assert compiled_lines(f)
    monkeypatch.setenv("THUNDER_LIKE_DISABLE", "1")
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


def offloading():
    return torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.tolist(), x.dtype), lambda packed: torch.tensor(packed[0], dtype=packed[1])
    )


@pytest.mark.parametrize("function", [torch.sin, torch.exp, lambda x: x * 2])
@pytest.mark.parametrize("order", [1, 2])
def test_offloading_frees_the_inputs(function, order):
    def scenario(jit):
        f, results = jit(function), []
        for _ in range(2):
            leaf = torch.randn(3, 4, requires_grad=True)
            x = leaf.t() + 1
            storage = StorageWeakRef(x.untyped_storage())
            with offloading():
                y = f(x)
            del x
            results.append(storage.expired())
            (gradient,) = torch.autograd.grad(y.square().sum(), leaf, create_graph=order == 2)
            results.append(torch.autograd.grad(gradient.sum(), leaf) if order == 2 else gradient)
        return results

    assert_like_eager(scenario, fullgraph=True)


def test_a_write_to_an_input_that_hooks_kept_is_noticed():
    leaf = torch.randn(3, requires_grad=True)
    x = leaf + 1
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
        y = jit(torch.exp, fullgraph=True)(x)
    x.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y.sum(), leaf, create_graph=True)


# Tools that change a module's class


@pytest.mark.parametrize("on_original", [False, True])
def test_parametrization_of_a_jitted_module(on_original):
    def scenario(jit):
        layer, x = nn.Linear(4, 4), torch.ones(2, 4)
        f = jit(layer)
        results, target = [f(x)], layer if on_original else f
        parametrizations.weight_norm(target)
        with torch.no_grad():
            f.parametrizations.weight.original0.mul_(2)
        results += [f(x), f.forward(x), layer(x), f.weight, copy.deepcopy(f)(x), [*f.state_dict()]]
        parametrize.remove_parametrizations(target, "weight")
        return *results, f(x), f(x), f.weight, f.__class__.__name__

    assert compiled_lines(assert_like_eager(scenario, fullgraph=True))


@pytest.mark.parametrize("class_of", [type, lambda module: module.__class__])
def test_a_subclass_of_its_class_is_compiled(class_of):
    def scenario(jit):
        f, x = jit(nn.Linear(4, 4)), torch.ones(2, 4)
        before = f(x)

        class Doubled(class_of(f)):
            def forward(self, x):
                return super().forward(x) * 2

        f.__class__ = Doubled
        return before, f(x), f.forward(x), isinstance(f, Doubled), Doubled(2, 2).in_features

    assert cache_misses(assert_like_eager(scenario, fullgraph=True)) == 3


def test_a_lazy_module_becomes_its_class():
    def scenario(jit):
        f, x = jit(nn.LazyLinear(3)), torch.ones(2, 4)
        return f(x), f(x), f(x), isinstance(f, nn.Linear), repr(f)

    assert compiled_lines(assert_like_eager(scenario))


def test_a_module_with_slots_can_be_jitted():
    class Slotted(nn.Module):
        __slots__ = ("gain",)

        def forward(self, x):
            return x * self.gain

    model = Slotted()
    model.gain = 3
    f = jit(model, fullgraph=True)
    assert f.gain == 3 and f(torch.ones(1)) == 3


def test_a_jitted_child_has_its_class_inside_a_trace():
    def scenario(jit):
        child = jit(nn.Linear(4, 4))
        f = jit(lambda x: child(x) * isinstance(child, (int, nn.Linear)) + child.bias)
        return [f(torch.ones(4)) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)


# Other tracers


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.shift = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return self.layer(x) + self.shift.sin()


def with_a_jitted_forward(jit):
    model = Shifted()
    model.layer.forward = jit(model.layer.forward)
    return model


MODELS = {
    "whole": lambda jit: jit(Shifted()),
    "leaf": lambda jit: nn.Sequential(jit(nn.Linear(4, 4)), nn.ReLU()),
    "child": lambda jit: nn.Sequential(jit(Shifted()), nn.ReLU()),
    "forward": with_a_jitted_forward,
}


def traced_like_eager(make, trace, fullgraph=True):
    def scenario(jit):
        model, x = make(jit), torch.randn(2, 4)
        model(x)  # what is cached must not be run in place of the module
        traced = trace(model, x)
        with torch.no_grad():
            for parameter in traced.parameters():
                parameter.add_(1)
        return traced(torch.randn(2, 4)), sorted(traced.state_dict())

    assert cache_misses(assert_like_eager(scenario, fullgraph=fullgraph))


@pytest.mark.parametrize("name", MODELS)
def test_fx_traces_a_model_with_a_jitted_child(name):
    traced_like_eager(MODELS[name], lambda model, x: torch.fx.symbolic_trace(model))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_torch_export_sees_the_plain_module(name, strict):
    def export(model, x):
        return torch.export.export(model, (x,), strict=strict).module()

    traced_like_eager(MODELS[name], export)


@pytest.mark.parametrize("name", MODELS)
def test_torch_compile_sees_the_plain_module(name):
    traced_like_eager(
        MODELS[name], lambda model, x: torch.compile(model, backend="eager", fullgraph=True)
    )
    torch.compiler.reset()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="newer releases have removed it")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", MODELS)
def test_torch_jit_traces_the_plain_module(name):
    traced_like_eager(MODELS[name], torch.jit.trace, fullgraph=False)


def test_data_parallel_can_replicate_it():
    f, x = jit(nn.Linear(3, 3), fullgraph=True), torch.randn(2, 3)
    for _ in range(2):
        replica = f._replicate_for_data_parallel()
        replica.weight, replica.bias = f.weight * 2, f.bias * 2  # as `replicate` does
        torch.testing.assert_close(replica(x), F.linear(x, f.weight, f.bias) * 2)
    assert (cache_misses(f), cache_hits(f)) == (1, 1)


# Libraries that take a method apart


def test_jitted_method_survives_rewrapping():
    torch.compile(torch.sin, backend="eager")(torch.ones(1))  # which patches the optimizers

    def scenario(jit):
        parameter = nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([parameter], 0.1)
        optimizer.step = jit(optimizer.step)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        parameter.grad = torch.ones(3)
        optimizer.step(), optimizer.step()
        return parameter

    step = assert_like_eager(scenario, fullgraph=True)
    assert (cache_misses(step), cache_hits(step)) == (1, 1) and compiled_lines(step)


def test_the_function_of_a_jitted_method_serves_other_instances():
    first, second, x = small_network(), small_network(), torch.randn(2, 3)
    forward = jit(first.forward, fullgraph=True)
    assert forward.__func__ is forward.__func__ and not hasattr(jit(torch.sin), "__func__")
    for model in (first, second):
        assert_same(forward.__func__(model, x), model(x))
    assert (cache_misses(forward), cache_hits(forward)) == (1, 1)
