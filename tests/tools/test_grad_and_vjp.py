"""`grad` and `vjp`, against `torch.func`."""

import collections

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from thunder_like import cache_misses, explain, grad, jit, last_traces, vjp


@torch.no_grad()
def unwatched_sin(x):
    return x.sin()


FUNCTIONS = {
    "saves its result": lambda x: (x.tanh() * x.exp()).sum(),
    "has another formula under grad mode": lambda x: (F.silu(x) * F.mish(x)).sum(),
    "normalises": lambda x: F.layer_norm(x, (4,)).softmax(0)[1, 2],
    "normalises a batch": lambda x: (F.batch_norm(x, None, None, training=True) ** 3).sum(),
    "has a formula that writes": lambda x: (
        x.max(1).values.pow(3).sum() + x.sort().values[0, 0] ** 3
    ),
    "multiplies": lambda x: (x @ x.T).sin().mean(),
    "stops a gradient": lambda x: (x * x.detach() * unwatched_sin(x) * x).sum(),
    "writes": lambda x: (x * 2).sigmoid_().add(x)[1:].mul_(x[0]).sum(),
}


def double(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_first_and_second_derivatives(name):
    f = FUNCTIONS[name]

    def penalty(differentiate, **options):
        first = differentiate(f, **options)
        return differentiate(lambda x: first(x).square().sum(), **options)

    first, second = grad(f, fullgraph=True), penalty(grad, fullgraph=True, executors=["torch"])
    for _ in range(2):
        x = double(3, 4)
        assert_close(first(x), torch.func.grad(f)(x))
        assert_close(second(x), penalty(torch.func.grad)(x))
        assert not first(x).requires_grad and not second(x).requires_grad
    assert cache_misses(first) == cache_misses(second) == 1
    assert "cpu_fusion" in str(last_traces(first)[-1])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_gradient_penalty_reaches_the_weights(breaks):
    layer, x = torch.nn.Linear(4, 2).double(), double(3, 4)

    def f(x):
        y = layer(x).tanh().sum()
        return y * 2 if breaks and y.item() < 100 else y

    gradient = grad(f, fullgraph=not breaks)
    found = [
        torch.autograd.grad(g(x).square().sum(), layer.weight)
        for g in (gradient, torch.func.grad(f))
    ]
    assert_close(*found)
    assert ("a branch" in str(explain(gradient))) == breaks
    with torch.no_grad():
        assert not gradient(x).requires_grad
    layer.requires_grad_(False)
    assert not gradient(x).requires_grad


@pytest.mark.parametrize("breaks", [False, True])
def test_vjp_keeps_structures(breaks):
    def f(pair, index, options):
        a, b, _ = pair
        scale = float(index.sum() > -1) if breaks else 1.0
        return {"picked": a[index] * options["scale"] * scale, "both": (a * b, 3)}

    a, unused, index = double(4), double(2), torch.tensor([0, 0, 2])
    cotangents = [double(3), double(4)]
    pulled = vjp(f, fullgraph=not breaks)
    for _ in range(2):
        result, gradients = pulled(([a, a, unused], index, {"scale": 2}), cotangents)
        assert_close(result, f([a, a, unused], index, {"scale": 2}))
        first = (cotangents[1] * a).index_add(0, index, 2 * cotangents[0])
        assert_close(gradients[0], [first, cotangents[1] * a, torch.zeros_like(unused)])
        assert gradients[1:] == (None, {"scale": None})
        assert not result["picked"].requires_grad


def test_argnums_and_symbolic_sizes():
    def f(a, b, c, *, power):
        return (a * b + c).pow(power).mean()

    gradient = grad(f, (2, 0), dynamic=True, fullgraph=True)
    for size in (3, 5):
        operands = double(size, 2), double(2), double(size, 1)
        assert_close(gradient(*operands, power=2), torch.func.grad(f, (2, 0))(*operands, power=2))
    assert cache_misses(gradient) == 1


def test_a_whole_training_step_is_one_trace():
    gradient = grad(lambda weight, x: (x @ weight).square().sum())

    def step(weight, x):
        weight.sub_(gradient(weight, x), alpha=0.1)

    jitted, weight, x = jit(step, fullgraph=True), double(3), double(2, 3)
    expected = weight.clone()
    for _ in range(2):
        jitted(weight, x)
        expected -= 0.2 * x.T @ (x @ expected)
    assert_close(weight, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: grad(torch.sin)(x), "one real number"),
        (lambda x: grad(torch.sum, 1)(x), "argnums"),
        (lambda x: grad(torch.sum, (0, 0)), "distinct"),
        (lambda x: grad(x), "function"),
        (lambda x: vjp(torch.sin)(x, x), "tuple"),
        (lambda x: vjp(torch.sin)((x,), x[1:]), "shape"),
        (lambda x: vjp(torch.sin)((x,), (x, x)), "2 cotangents"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.ones(3))


class Weights(dict):
    pass


@pytest.mark.parametrize("kind", [collections.OrderedDict, Weights])
def test_a_dictionary_keeps_its_class(kind):
    def scaled(weights):
        return kind(y=weights["a"].sin() * (2 if type(weights) is kind else 1))

    weights, pull_back = kind(a=double(3)), vjp(scaled, fullgraph=True)
    for _ in range(2):
        result, (gradients,) = pull_back((weights,), torch.ones(3, dtype=torch.float64))
        assert type(result) is type(gradients) is kind
        assert_close(
            (result["y"], gradients["a"]), (2 * weights["a"].sin(), 2 * weights["a"].cos())
        )
