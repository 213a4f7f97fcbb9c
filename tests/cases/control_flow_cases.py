"""Programs with `cond`, `while_loop` and `scan`. Each takes a `jit` and the three functions."""

import collections

import torch
import torch.nn.functional as F
from torch import nn

from tests.checking import leaf

State = collections.namedtuple("State", "mean count")


def _trained(f, calls, *weights):
    """Each call's result, and the gradients of its arguments and of the weights."""
    results = []
    for args in calls:
        out = f(*args)
        leaves = [x for x in (*args, *weights) if isinstance(x, torch.Tensor) and x.requires_grad]
        loss = (out * torch.rand(out.shape, dtype=out.dtype)).sum()
        results.append((out, torch.autograd.grad(loss, leaves, materialize_grads=True)))
    return results


def cond_takes_either_branch(jit, flow):
    f = jit(lambda x: flow.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos() * 2, (x,)))
    return [f(torch.rand(4)), f(-torch.rand(4))]


def cond_closes_over_modules_and_sizes(jit, flow):
    one, other = nn.Linear(4, 3), nn.Linear(4, 3)

    def f(x, flag):
        scale = x.mean()
        left, right = lambda x: one(x).tanh() * scale, lambda x: other(x) / x.shape[0]
        return flow.cond(flag, left, right, (x,)).exp()

    calls = [(leaf(n, 4), torch.tensor(n % 2 == 0)) for n in (2, 3, 4, 5)]
    return _trained(jit(f), calls, *one.parameters(), *other.parameters())


def cond_nests_and_returns_a_dictionary(jit, flow):
    def inner(x, pair):
        y = flow.cond(x.max() > 1, lambda: x * pair[0], lambda: x - pair[1])
        return {"value": y.mul_(2), "sign": x > 0}

    def f(x):
        other = lambda x, pair: {"value": -x, "sign": x < 0}  # noqa: E731
        out = flow.cond(x.sum() > 0, inner, other, (x, [x.sin(), x.cos()]))
        return out["value"] * out["sign"]

    shifts = (0.0, 2.0, -2.0)
    return _trained(jit(f), [((torch.rand(4) + shift).requires_grad_(),) for shift in shifts])


def cond_does_not_run_the_other_branch(jit, flow):
    def f(table, index):
        return flow.cond(index.max() < 4, lambda: table[index].sqrt(), lambda: table[:2] * 0)

    table = (torch.rand(4) + 1).requires_grad_()
    return _trained(jit(f), [(table, torch.tensor([1, last])) for last in (3, 9)])


def cond_on_a_size_is_a_guard(jit, flow):
    f = jit(lambda x: flow.cond(x.shape[0] > 3, torch.sin, torch.cos, (x,)))
    return [f(torch.rand(n)) for n in (2, 3, 5)]


def while_loop_runs_any_number_of_steps(jit, flow):
    weight = leaf(3, 3)

    def f(x, limit):
        step = lambda n, x: (n + 1, (x @ weight.T).tanh())  # noqa: E731
        count, y = flow.while_loop(lambda n, x: n < limit, step, (torch.tensor(0), x))
        return y * (count + 1)

    calls = [(leaf(rows, 3), torch.tensor(n)) for rows, n in [(2, 3), (2, 0), (4, 1), (5, 4)]]
    return _trained(jit(f), calls, weight)


def while_loop_finds_a_root(jit, flow):
    def root(a):
        far = lambda x: (x * x - a).abs().max() > 1e-4  # noqa: E731
        return flow.while_loop(far, lambda x: ((x + a / x) / 2,), (torch.ones_like(a),))[0]

    return _trained(jit(root), [((torch.rand(5) * n + 1).requires_grad_(),) for n in (2, 20)])


def scan_shares_weights_between_steps(jit, flow):
    layer, gain = nn.Linear(7, 4), leaf(4)

    def step(h, x):
        h = layer(torch.cat([h, x], 1)).tanh() * gain
        return h, h.sum(1)

    def f(xs):
        last, sums = flow.scan(step, xs.new_zeros(xs.shape[1], 4), xs)
        return sums + last.mean()

    calls = [(leaf(*shape, 3),) for shape in [(4, 2), (5, 3), (6, 5)]]
    return _trained(jit(f), calls, *layer.parameters(), gain)


def scan_in_reverse_with_nested_values(jit, flow):
    def step(state, x):
        count = state.count + 1
        mean = state.mean + (x["value"] * x["weight"] - state.mean) / count
        return State(mean, count), [mean.sin(), count * 2]

    def f(values, weights):
        first, xs = State(torch.zeros(3), torch.tensor(0)), {"value": values, "weight": weights}
        last, (means, counts) = flow.scan(step, first, xs, reverse=True)
        return means * counts[:, None] + last.mean

    return _trained(jit(f), [(leaf(5, 3, order=(1, 0)), torch.rand(5)) for _ in range(2)])


def scan_passes_a_gradient_on_only_after_some_steps(jit, flow):
    def step(state, x):
        return (state[0] + x, state[0].clone().mul_(0.5), state[1].cos()), state[2] * 2

    f = jit(lambda xs: flow.scan(step, tuple(torch.ones(2) for _ in range(3)), xs)[1])
    return _trained(f, [(leaf(6, 2),) for _ in range(2)])


def scan_holds_a_branch_and_a_library_call(jit, flow):
    table = leaf(5, 3)

    def step(h, token):
        x = F.embedding(token, table).cumsum(1)
        h = flow.cond(token[0] > 1, lambda: h * 0.5 + x, lambda: h - x.sin())
        return h, h.T * 2

    f = jit(lambda tokens: flow.scan(step, torch.zeros(2, 3), tokens)[1])
    return _trained(f, [(torch.randint(5, (6, 2)),) for _ in range(2)], table)


def scan_respects_custom_and_stopped_gradients(jit, flow):
    class Rounded(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.round()

        @staticmethod
        def backward(ctx, g):
            return g * ctx.saved_tensors[0]

    weight, scale = leaf(3, 3), leaf()

    def step(h, x):
        with torch.no_grad():
            gate = h.abs() + weight.sum()
        h = F.layer_norm(Rounded.apply(h @ weight + x) * scale + gate * h.detach(), (3,))
        return h, h.max(1).values

    f = jit(lambda xs: flow.scan(step, torch.ones(2, 3), xs)[1])
    return _trained(f, [(leaf(3, 2, 3),) for _ in range(2)], weight, scale)


def scan_has_sizes_that_later_prove_equal(jit, flow):
    def f(x, y, rate):
        step = lambda h, row: (h * row * rate, h / y.shape[1])  # noqa: E731
        return flow.scan(step, y[0].clone(), y)[1] + x

    return _trained(jit(f), [(leaf(n, n + 1), leaf(n, n + 1), n / 3) for n in (2, 3, 4)])


def scan_inside_a_scan(jit, flow):
    decay = leaf(2)

    def across(h, x):
        h = (h * decay + x).tanh()
        return h, h.clone()

    def down(h, row):
        h, seen = flow.scan(across, h, row)
        return h, seen.square()

    f = jit(lambda grid: flow.scan(down, torch.zeros(2), grid)[1])
    return _trained(f, [(leaf(3, 4, 2),) for _ in range(2)], decay)
