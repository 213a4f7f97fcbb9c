"""Branches and loops in a trace. Torch's own need Dynamo, so plain Python is the reference."""

import functools
import inspect
import subprocess
import sys
import types

import pytest
import torch
from torch.utils import _pytree as pytree

import thunder_like
from tests.cases import control_flow_cases
from tests.checking import assert_same, compiled_lines, leaf
from thunder_like.ops.rules.control_flow import bodies_of
from thunder_like.torch_internals import SCAN as scan

pytestmark = pytest.mark.filterwarnings("error:thunder_like")
CASES = {
    name: case
    for name, case in vars(control_flow_cases).items()
    if inspect.isfunction(case) and name.startswith(("cond", "while", "scan"))
}


def plain_cond(pred, true_fn, false_fn, operands=()):
    return (true_fn if pred else false_fn)(*operands)


def plain_while(cond_fn, body_fn, state):
    while cond_fn(*state):
        state = body_fn(*state)
    return state


def plain_scan(step, state, xs, reverse=False):
    outputs, order = [], -1 if reverse else 1
    for n in range(len(pytree.tree_leaves(xs)[0]))[::order]:
        state, output = step(state, pytree.tree_map(lambda x, n=n: x[n], xs))
        outputs.append(output)
    return state, pytree.tree_map(lambda *column: torch.stack(column), *outputs[::order])


PLAIN = types.SimpleNamespace(cond=plain_cond, while_loop=plain_while, scan=plain_scan)
TORCH = types.SimpleNamespace(cond=torch.cond, while_loop=torch.while_loop, scan=scan)
whole = functools.partial(thunder_like.jit, fullgraph=True)


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    torch.manual_seed(0)
    want = CASES[name](lambda f: f, PLAIN)
    torch.manual_seed(0)
    assert_same(CASES[name](whole, TORCH), want)


def decayed(flow, xs, rate):
    def step(h, x):
        h = (h * rate.sigmoid() + x).tanh()
        return h, h.clone()

    return flow.scan(step, torch.zeros(3), xs)[1]


def test_bodies_are_printed_and_claimed():
    f = whole(lambda x: torch.cond(x.sum() > 0, lambda: x.sin() + 1, lambda: x.cos() * 2))
    for x in (torch.rand(4), -torch.rand(4)):
        assert_same(f(x), x.sin() + 1 if x.sum() > 0 else x.cos() * 2)
    (bodies,) = filter(None, map(bodies_of, compiled_lines(f)))
    assert [[line.executor for line in body.lines] for body in bodies] == [["cpu"], ["cpu"]]
    text = str(thunder_like.last_traces(f)[-1])
    assert "def if_true(x):" in text and "aten.cos(x)" in text


def test_a_small_step_loops_natively_and_runs_once_for_its_backward():
    f, rate = whole(decayed), leaf(3)
    for length in (4, 5, 6, 7):
        xs = leaf(length, 3)
        got, want = f(TORCH, xs, rate), decayed(PLAIN, xs, rate)
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(y.square().sum(), (xs, rate)) for y in (got, want)))
    assert thunder_like.cache_misses(f) == 2
    (loop,) = filter(bodies_of, compiled_lines(f))
    assert loop.symbol.name == "cpu_scan" and "aten.sigmoid" not in str(bodies_of(loop)[0])


def test_second_derivatives():
    def slopes(f, flow):
        (first,) = torch.autograd.grad(f(flow, xs, rate).square().sum(), xs, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), (xs, rate))

    xs, rate, f = leaf(4, 3), leaf(3), whole(decayed)
    for _ in range(2):
        assert_same(slopes(f, TORCH), slopes(decayed, PLAIN))


def test_each_step_draws_its_own_numbers():
    def walk(flow, xs):
        return flow.scan(lambda h, x: (h + x * torch.randn(3), torch.rand(2)), torch.zeros(3), xs)

    def twice(f, flow):
        torch.manual_seed(0)
        return [f(flow, torch.ones(4, 3)) for _ in range(2)]

    assert_same(twice(whole(walk, exact=True), TORCH), twice(walk, PLAIN))


def test_a_loop_that_never_runs_returns_new_tensors():
    f = whole(lambda x: torch.while_loop(lambda y: y.sum() < 0, lambda y: (y + 1,), (x,))[0].neg_())
    for _ in range(2):
        x = torch.ones(3)
        assert_same((f(x), x), (-torch.ones(3), torch.ones(3)))


def appends(x):
    seen = []
    return torch.cond(x.sum() > 0, lambda: (seen.append(x + 1), x * 2)[1], lambda: x * 3), seen


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (appends, "outlives"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x.add_(1) * 2, lambda: x * 3), "outlives"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x[:], lambda: x * 3), "shares memory"),
        (lambda x: torch.cond(x.sum() > 0, lambda: x[:2] * 2, lambda: x * 3), "differ in shape"),
        (lambda x: torch.while_loop(lambda n: n < 2, lambda n: (n + 1,), (0,)), "other than"),
        (lambda x: scan(lambda h, y: (h + y, h * 2), x, x[:0]), "empty"),
    ],
)
def test_what_cannot_be_kept_is_left_to_torch(f, reason):
    with pytest.raises(thunder_like.GraphBreakError, match=reason):
        whole(f)(torch.ones(3))


@pytest.mark.slow
def test_dynamo_is_not_imported():
    program = (
        "import sys, torch, thunder_like\n"
        "f = thunder_like.jit(lambda x: torch.cond(x.sum() > 0, x.sin, x.cos), fullgraph=True)\n"
        "f(torch.ones(2, requires_grad=True)).sum().backward()\n"
        "assert 'torch._dynamo' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cond_takes_either_branch", "scan_shares_weights_between_steps"])
def test_torch_agrees_with_the_reference(name):
    torch.manual_seed(0)
    want = CASES[name](lambda f: f, TORCH)
    torch.manual_seed(0)
    assert_same(CASES[name](whole, TORCH), want)
