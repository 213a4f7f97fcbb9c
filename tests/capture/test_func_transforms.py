"""`torch.func` inside a jitted function."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    vjp,
    vmap,
)  # fmt: skip

import thunder_like
from tests.checking import assert_like_eager, gradients, leaf, small_network

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def energy(x):
    return (x.sin() * x.roll(1)).exp().sum()


def field(x):
    return (x.tanh() * x.sum()).softmax(0)


def filled(x):
    y = x * 2
    y[1:].mul_(x[:-1].clone())
    with torch.no_grad():
        scale = y.abs().sum()
    return (y / scale).sum()


def pulled_back_twice(x):
    y, pull = vjp(field, x)
    return pull(y)[0] + pull(x)[0]


MADE_OUTSIDE = vmap(grad(energy))
PROGRAMS = {
    "grad": lambda x: grad(energy)(x),
    "grad of grad": lambda x: grad(lambda x: grad(energy)(x).square().sum())(x),
    "with a value": lambda x: grad_and_value(lambda x: (energy(x), x * 2), has_aux=True)(x)[1][0],
    "writes": lambda x: grad(filled)(x),
    "vjp": pulled_back_twice,
    "jvp": lambda x: sum(jvp(field, (x,), (x.cos(),))),
    "an absent tangent": lambda x: jvp(lambda y: (y.detach() / 0 + y) * x.detach(), (x,), (x,))[1],
    "jacrev": lambda x: jacrev(field)(x),
    "jacfwd": lambda x: jacfwd(field)(x),
    "hessian": lambda x: hessian(energy)(x),
    "vmap": lambda x: vmap(torch.dot, (1, None))(x.outer(x), x),
    "numbers beside scalars": lambda x: vmap(lambda a: sum([a.sum() / 3, 0.1]))(x.outer(x)),
    "nested vmap": lambda x: vmap(lambda a: vmap(lambda b: (a - b).abs() * x.sum())(x))(x),
    "in chunks": lambda x: vmap(field, out_dims=1, chunk_size=3)(x.outer(x)),
    "made outside": lambda x: MADE_OUTSIDE(x.outer(x)),
    "nested results": lambda x: vmap(lambda d: {"y": d["a"].max(0)})({"a": x.outer(x)})["y"].values,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_transforms_and_their_gradients(name):
    def scenario(jit):
        f, results = jit(PROGRAMS[name]), []
        for x in (leaf(4).double(), leaf(4).double()):
            y = f(x)
            results += [y, torch.autograd.grad(y.square().sum(), x)]
        return results

    assert_like_eager(scenario, fullgraph=True)


@pytest.mark.parametrize("sizes", [(5, 5), (5, 6, 7, 9)])
def test_per_example_gradients(sizes):
    if len(set(sizes)) > 1 and torch.__version__ < "2.14":
        pytest.skip("this torch's batching rules need plain sizes")

    def scenario(jit):
        net = small_network()

        def loss(weights, x, y):
            return F.mse_loss(functional_call(net, weights, (x,)), y)

        f = jit(lambda weights, x, y: vmap(grad(loss), (None, 0, 0))(weights, x, y))
        weights = {name: p.detach() for name, p in net.named_parameters()}
        results = [f(weights, torch.randn(n, 3), torch.randn(n, 2)) for n in sizes]
        return results, [type(p) for p in net.parameters()]

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) <= 2


def test_a_transform_may_be_what_is_jitted_and_may_use_a_module():
    def scenario(jit):
        net = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.Linear(4, 2)).double()
        f, results = jit(vmap(jacrev(net))), []
        for x in torch.randn(2, 5, 3).double():
            f(x).square().sum().backward()
            results.append(gradients(net))
        return results

    assert_like_eager(scenario, fullgraph=True)


def test_what_a_transformed_function_reads_is_guarded():
    def scenario(jit):
        settings, seen = {"power": 2}, []

        def function(x, log):
            log.append(len(log))
            return x.pow(settings["power"]).sum()

        f, x = jit(lambda x, seen: vmap(function)(x, log=seen)), torch.rand(2, 3)
        first = f(x, seen)
        settings["power"] = 3
        return first, f(x, seen), seen, [jit(grad(g))(x) for g in (energy, torch.sum)]

    assert_like_eager(scenario, fullgraph=True)


def test_a_break_or_an_error_inside_runs_the_transform_natively(capsys):
    def loud(x):
        print("called")
        return energy(x)

    def scenario(jit):
        f = jit(lambda function, x: grad(function)(x * 2) + 1)
        with pytest.raises(RuntimeError, match="scalar"):
            f(field, torch.randn(3))
        return f(loud, torch.randn(3)), capsys.readouterr().out

    assert "natively" in str(thunder_like.explain(assert_like_eager(scenario)))
