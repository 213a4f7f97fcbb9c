"""`autograd.grad`, `backward()` and hooks inside a jitted function."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, gradients, leaf, small_network


def slope(y, x, **options):
    return torch.autograd.grad(y.sum(), x, create_graph=True, **options)[0]


def error_of(function, *args):
    with pytest.raises(RuntimeError) as raised:
        function(*args)
    return str(raised.value)[:30]


def trained(f, module, *shapes):
    results = []
    for _ in range(2):
        operands = [leaf(*shape) for shape in shapes]
        out = f(*operands)
        out.sum().backward()
        results.append((out, [x.grad for x in operands], gradients(module)))
    return results


NETWORKS = {
    "tanh": small_network,
    "saved results": lambda: nn.Sequential(nn.Linear(3, 4), nn.Sigmoid(), nn.Softmax(1)),
    "norms": lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.BatchNorm1d(4), nn.GELU()),
    "in place": lambda: nn.Sequential(nn.Linear(3, 4), nn.ELU(inplace=True), nn.Linear(4, 4)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_gradient_penalty(name, dynamic):
    def scenario(jit):
        net = NETWORKS[name]().double()

        def penalty(real, fake):
            mixed = (0.3 * real + 0.7 * fake).detach().double().requires_grad_()
            return (slope(net(mixed).sin(), mixed).norm(dim=1) - 1).square().mean().float() * real

        return trained(jit(penalty), net, (6, 3), (6, 3)), net.state_dict()

    assert_like_eager(scenario, fullgraph=True, dynamic=dynamic)


def test_second_derivatives_of_an_input_are_differentiated_again():
    def scenario(jit):
        net = small_network()

        def residual(points):
            first = slope(net(points), points)
            return slope(first[:, 0], points)[:, 0] - 4 * slope(first[:, 1], points)[:, 1]

        return trained(jit(residual), net, (5, 3))

    assert_like_eager(scenario, fullgraph=True)


def test_what_is_unused_has_no_gradient():
    def f(x, y):
        plain = torch.autograd.grad((x * y.detach()).sum(), (x, y), allow_unused=True)
        filled = torch.autograd.grad(x.sum(), (x, y), materialize_grads=True)
        return plain, [g.detach() for g in filled], filled[0].stride()

    assert_like_eager(lambda jit: [*map(jit(f), [leaf(3)] * 2, [leaf(3)] * 2)], fullgraph=True)


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW])
def test_a_whole_training_step(make):
    def scenario(jit):
        net, unused = nn.Sequential(nn.BatchNorm1d(3), *small_network()), leaf(2)
        optimizer = make([*net.parameters(), unused], 0.01, weight_decay=0.1)

        def step(x):
            optimizer.zero_grad()
            for part in x.chunk(2):
                loss = (net(part) + torch.zeros_like(unused).sum()).square().mean()
                loss.backward()
            optimizer.step()
            return loss

        f = jit(step)
        losses = [f(torch.randn(8, 3)) for _ in range(4)]
        return losses, net.state_dict(), unused, unused.grad, error_of(losses[-1].backward)

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert not thunder_like.last_backward_traces(jitted)


def test_a_backward_inside_gets_the_fused_attention():
    def step(query, key):
        ((query @ key.mT / 4).softmax(-1) @ key).square().sum().backward()

    def scenario(jit):
        f, operands = jit(step), (leaf(2, 2, 16, 16), leaf(2, 2, 16, 16))
        return f(*operands), f(*operands), [x.grad / 10 for x in operands]

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert "cpu_attention_backward" in str(thunder_like.last_traces(jitted)[-1])


def test_a_backward_through_repeated_layers_and_a_custom_function():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(context, x, ignored):
            return x + ignored

        @staticmethod
        def backward(context, gradient):
            return -gradient, None

    def scenario(jit):
        net = nn.Sequential(*(nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range(6)))
        ignored = leaf(3)
        f = jit(lambda x: Reversed.apply(net(x), ignored).sum().backward())
        return [(f(torch.randn(2, 3)), gradients(net), ignored.grad) for _ in range(2)]

    assert_like_eager(scenario, fullgraph=True)


def test_an_inner_loop_descends_on_a_new_leaf():
    def refine(x, weight):
        z = torch.zeros(3, requires_grad=True)
        for _ in range(3):
            F.mse_loss(z.tanh() @ weight.detach(), x).backward()
            with torch.no_grad():
                z -= z.grad
            z.grad = None
        return z.detach()

    assert_like_eager(
        lambda jit: [*map(jit(refine), torch.randn(2, 4), leaf(2, 3, 4))], fullgraph=True
    )


def test_steps_that_assign_to_data():
    def scenario(jit):
        weight = leaf(3)

        def steps(x):
            for _ in range(2):
                (weight * x).tanh().sum().backward()
                weight.data = weight.data - weight.grad
                weight.grad.zero_()

        f = jit(steps)
        return [f(torch.randn(3)) for _ in range(3)], weight

    assert_like_eager(scenario)


def test_a_retained_graph_can_be_used_again_outside():
    def f(x):
        y = x.exp().sum()
        y.backward(retain_graph=True)
        return y

    assert_like_eager(lambda jit: trained(jit(f), nn.Identity(), (3,)), fullgraph=True)


@pytest.mark.parametrize("is_inside", [False, True])
def test_hooks_on_an_intermediate(is_inside):
    def scenario(jit):
        seen = []

        def f(x):
            h = x.exp()
            early = h * 2
            h.register_hook(seen.append)
            h.register_hook(lambda gradient: gradient.clamp(max=2.5))
            h.register_hook(lambda gradient: gradient * 100).remove()
            h.retain_grad()
            y = (early + h.square()).sum()
            if not is_inside:
                return y
            y.backward()
            return h.grad * x

        return trained(jit(f), nn.Identity(), (4,)), seen

    assert_like_eager(scenario, fullgraph=True)


def _with_a_history(jit):
    x = leaf(3)
    f = jit(lambda h, x: (h * x).sum().backward())
    return [(f(h, x), x.grad.clone()) for h in (leaf(3), x.exp(), x.sin())]


def _one_input_made_of_another(jit):
    x = leaf(3)
    f = jit(lambda h, x: torch.autograd.grad((h * x).sum(), x))
    return [f(h, x) for h in (leaf(3), x.exp())]


def _a_hook_added_later(jit):
    x, f = leaf(3), jit(lambda x: x.exp().sum().backward())
    f(x)
    x.register_hook(lambda gradient: gradient * 0 + 7)
    return f(x), x.grad


def _a_hook_on_the_accumulator(jit):
    x, seen = leaf(3), []
    node = torch.autograd.graph.get_gradient_edge(x).node
    node.register_hook(lambda *gradients: seen.append(1))
    return jit(lambda x: x.exp().sum().backward())(x), seen


def _a_new_leaf_that_is_returned(jit):
    def f(x):
        z = (x * 2).requires_grad_()
        return z, z.exp().sum()

    z, y = jit(f)(torch.randn(3))
    return y.backward(), z.grad


def _a_result_of_a_new_leaf_alone(jit):
    return jit(lambda x: (x * 2).requires_grad_().exp())(torch.randn(3))


def _a_second_backward(jit):
    def f(x):
        y = x.exp().sum()
        y.backward()
        y.backward()

    x = leaf(3)
    return error_of(jit(f), x), x.grad


def _a_write_after_a_hook(jit):
    def f(x):
        h = x * 2
        h.register_hook(lambda gradient: gradient.square())
        return h.mul_(3)

    return trained(jit(f), nn.Identity(), (3,))


@pytest.mark.parametrize(
    "scenario",
    [
        _with_a_history, _one_input_made_of_another, _a_hook_added_later,
        _a_hook_on_the_accumulator, _a_new_leaf_that_is_returned, _a_result_of_a_new_leaf_alone,
        _a_second_backward, _a_write_after_a_hook,
    ],
)  # fmt: skip
def test_what_a_trace_cannot_hold_is_a_break(scenario):
    jitted = assert_like_eager(scenario)
    assert any(segment.stop for segment in jitted._jit_compiler.entry.segments)
