"""Numbers and shapes that depend on a tensor's values, and checks that only raise."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.utils.checkpoint import checkpoint

import thunder_like
from tests.checking import assert_like_eager, gradients, leaf

TABLE = torch.linspace(-1, 1, 24).view(6, 4)


def experts(x, keep):
    out = torch.zeros_like(x)
    for number in range(2):
        (rows,) = torch.where(keep == number)
        out = out.index_add(
            0, rows, F.gelu(F.linear(x[rows], TABLE[number : number + 4], TABLE[0]))
        )
    return out


def written_back(x, keep):
    y = x.clone()
    y[keep] = F.layer_norm(x[keep], (4,)).tanh()
    return y


def in_pieces(x, keep):
    count = int(keep.sum())
    first, second = x.split([count, 6 - count])
    return first.exp().sum(0) + second.sin().sum(0)


# Each gets six rows and a mask of them.
PROGRAMS = {
    "mask": lambda x, keep: x[keep].square() + 1,
    "mask of elements": lambda x, keep: x[keep[:, None] & (x > -9)].exp().sum(),
    "mask of columns": lambda x, keep: x.t()[:, keep].sigmoid().sum(1),
    "masked_select": lambda x, keep: x.masked_select(keep[:, None]).cos(),
    "mean": lambda x, keep: x[keep].exp().mean(0).nan_to_num(),
    "softmax": lambda x, keep: (x[keep] @ TABLE.t()).softmax(1),
    "two tensors by one mask": lambda x, keep: (x[keep] - TABLE[keep]).square().sum(),
    "loss": lambda x, keep: F.cross_entropy(x[keep], keep.long()[keep], reduction="sum"),
    "joined": lambda x, keep: torch.cat([x[keep], x[~keep] * 2]).cumsum(0),
    "written back": written_back,
    "experts": experts,
    "checkpoint": lambda x, keep: checkpoint(experts, x, keep, use_reentrant=False) * x,
    "a size as a number": lambda x, keep: x * len(x[keep]) / (keep.nonzero().shape[0] + 1),
    "a length": lambda x, keep: x[: keep.sum().item()].exp().sum(0),
    "a view of an input": lambda x, keep: x[: keep.sum()],
    "a scale": lambda x, keep: x / (x.detach().abs().max().item() + float(keep.sum())),
    "an index": lambda x, keep: x[keep.sum() % 6] * TABLE[keep.sum() // 2, 1],
    "a new tensor": lambda x, keep: torch.arange(keep.sum().item()).sum() * x,
    "pieces": in_pieces,
    "distinct rows": lambda x, keep: x.sum() * (keep[:, None] * TABLE).unique(dim=0).exp(),
    "counted classes": lambda x, keep: x.t() @ F.one_hot(keep.cumsum(0)).float(),
    "lengths of transcripts": lambda x, keep: F.ctc_loss(
        x[:, None].log_softmax(2),
        torch.tensor([[1, 2, 3]]),
        torch.tensor([6]),
        keep[:3].sum()[None],
    ),
    "tolist": lambda x, keep: x * sum(sum(row) for row in keep.view(2, 3).long().tolist()),
    "repeats": lambda x, keep: x.repeat_interleave(keep.long() * 2, 0).sin(),
    "unique": lambda x, keep: x[(keep.cumsum(0) % 6).unique()].sum(0),
    "counts": lambda x, keep: (
        x * keep.long().unique_consecutive(return_counts=True)[1].square().sum()
    ),
    "inverse": lambda x, keep: x[keep.long().unique(return_inverse=True)[1]],
    "bincount": lambda x, keep: x * keep.cumsum(0).bincount().square().sum(),
}


def checks_of(jitted):
    return [line.kwargs.get("assuming") for line in thunder_like.last_traces(jitted)[-1].lines]


@pytest.mark.parametrize("name", PROGRAMS)
def test_one_trace_serves_every_size(name):
    def scenario(jit):
        f, results = jit(PROGRAMS[name]), []
        for count in (3, 0, 1, 6, 2, 5):
            x = leaf(6, 4)
            y = f(x, torch.randperm(6) < count)
            results += [y, torch.autograd.grad(y.square().sum(), x)]
        return results

    jitted = assert_like_eager(scenario, fullgraph=True)
    assert thunder_like.cache_misses(jitted) == 1
    assert not jitted._jit_compiler.native, [*filter(None, checks_of(jitted))]


@pytest.mark.parametrize("count", [0, 1])
def test_a_first_call_with_a_rare_size_does_not_shape_the_trace(count):
    def scenario(jit):
        f = jit(experts)
        return [f(leaf(6, 4), torch.arange(6) < n) for n in (count, 3, 6)]

    assert not assert_like_eager(scenario, fullgraph=True, dynamic=True)._jit_compiler.native


def _wide(x, keep):
    rows = F.layer_norm(x[keep], x.shape[1:], x[0], x[1])
    return (
        rows.sum(0),
        rows.sum(),
        (rows @ x.t()).softmax(1).sum(1),
        torch.cat([rows.t(), x.t()], 1),
    )


def test_kernels_that_share_work_among_threads_take_every_size():
    def scenario(jit):
        f, results = jit(_wide), []
        for count in (300, 0, 1, 2, 17, 400):
            x = leaf(400, 200, dtype=torch.float64)
            found = f(x, torch.randperm(400) < count)
            results += [found, torch.autograd.grad(sum(y.sin().sum() for y in found), x)]
        return results

    assert not assert_like_eager(scenario, fullgraph=True)._jit_compiler.native


@pytest.mark.parametrize("dim", [0, 1])
def test_sizes_of_zero_and_one_stop_multiplying_compilations(dim):
    def scenario(jit):
        f, results = jit(lambda *bags: sum(x.softmax(1 - dim).square().sum(dim) for x in bags)), []
        for sizes in itertools.product((dim, 1, 3), repeat=4):
            bags = [leaf(*(4, size, 4)[1 - dim :][:2]) for size in sizes]
            results += [y := f(*bags), torch.autograd.grad(y.exp().sum(), bags)]
        return results

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) <= 10


def test_found_numbers_leave_the_trace():
    def scenario(jit):
        log = {"total": 0.5}

        def step(x):
            loss = x.square().mean()
            log["total"] += loss.item() * 2
            return loss.item(), x.argmax().item() + 1, x[x > 0].shape, x.tolist()

        f = jit(step)
        return [f(torch.randint(-4, 5, (4,)).float()) for _ in range(4)], log

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) <= 2


def test_finding_a_hint_draws_no_random_numbers_and_writes_nothing():
    def f(x, total):
        total += 1
        return x[torch.rand_like(x) < 0.5] * total.item()

    def scenario(jit):
        total = torch.zeros(())
        return [*map(jit(f), torch.randn(2, 20), [total] * 2)], total

    assert_like_eager(scenario, fullgraph=True, exact=True)


def _squeezed(x, keep):
    return x[keep].squeeze()


def _broadcast(x, keep):
    return x[keep] + x[:2]


def _skipped(x, keep):
    rows = x[keep]
    return x if rows.numel() == 0 else rows.amax(0)


@pytest.mark.parametrize("function", [_squeezed, _broadcast, _skipped])
def test_an_assumption_that_keeps_failing_becomes_a_break(function):
    def scenario(jit):
        f, masks = jit(function), torch.tensor([[1, 0, 1], [1, 0, 0], [0, 0, 0]]).bool()
        rare = 2 if function is _skipped else 1
        return [f(torch.randn(3, 2), masks[n]) for n in (0, rare, rare, rare, rare, 0)]

    jitted = assert_like_eager(scenario)
    assert jitted._jit_compiler.shared.native_steps
    assert "does not hold" in str(thunder_like.explain(jitted))


def test_an_empty_selection_raises_as_in_eager():
    for function in (lambda x: x[x > 0].max(), lambda x: x[x > 0].amax(0), lambda x: x[x > 0][0]):
        jitted = thunder_like.jit(function, fullgraph=True)
        assert jitted(torch.ones(3)) == 1
        with pytest.raises((RuntimeError, IndexError)):
            jitted(-torch.ones(3))


def _if_not(x, log):
    log.append(len(log))
    if not (x > 0).all():
        raise ValueError(f"needs positive values, not {[v for v in x.tolist() if v <= 0]}")
    return x.log_()


def _asserted(x, log):
    x.mul_(2)
    assert x.min() > 0, "negative"
    return x.sqrt()


def _either(x, log):
    if x.isnan().any() or (x < 0).any().item():
        raise KeyError("bad")
    return x + 1


def _on_a_number(x, log):
    least = x.min().item()
    if least <= 0:
        raise ValueError(least)
    return x / least


def _through_a_helper(x, log):
    def is_positive():
        return bool((x > 0).all())

    if not is_positive():
        raise ValueError("negative")
    return x.log()


@pytest.mark.parametrize("function", [_if_not, _asserted, _either, _on_a_number, _through_a_helper])
def test_a_check_that_only_raises_is_no_break(function):
    def scenario(jit):
        f, results, log = jit(function), [], []
        for x in torch.tensor([[1.0, 2], [-1, 2], [3, 4]]).unbind():
            x = x.clone()
            try:
                results.append(f(x, log))
            except Exception as error:
                results.append((type(error).__name__, str(error)[:12]))
            results.append(x)
        return results, log

    assert not assert_like_eager(scenario, fullgraph=True)._jit_compiler.native


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 1 if x.sum() > 0 else x, lambda x: x + 1 if x.sum().item() > 0 else x],
)
def test_any_other_branch_on_values_is_a_break(function):
    assert_like_eager(lambda jit: [*map(jit(function), torch.tensor([[1.0], [-1.0], [2.0]]))])
    with pytest.raises(thunder_like.GraphBreakError, match="needs a tensor's values"):
        thunder_like.jit(function, fullgraph=True)(torch.ones(2))


def test_python_that_needs_the_number_gets_it_after_a_break():
    def f(x, table):
        position = x.argmax().item()
        return x * table[position], f"{x.sum().item():.2f}", [x] * position, {position: 1}

    assert_like_eager(lambda jit: [*map(jit(f), torch.eye(3), [[2.0, 3.0, 4.0]] * 3)])


def test_distributions_keep_their_validation():
    def scenario(jit):
        mean = nn.Linear(3, 3)

        def loss(spread, x, choice):
            q, p = distributions.Normal(mean(x), spread), distributions.Normal(0.0, 1.0)
            chosen = distributions.Categorical(logits=x).log_prob(choice)
            return distributions.kl_divergence(q, p).sum() - q.log_prob(x).sum() + chosen.sum()

        f, results = jit(loss), []
        for _ in range(2):
            f(torch.rand(3) + 1, torch.randn(2, 3), torch.tensor([0, 2])).backward()
            results.append(gradients(mean))
        with pytest.raises(ValueError, match="scale"):
            f(-torch.ones(3), torch.randn(2, 3), torch.tensor([0, 2]))
        return results

    trace = thunder_like.last_traces(assert_like_eager(scenario, fullgraph=True))[-1]
    assert "_is_all_true" not in str(trace)  # which would not fuse


def test_a_test_of_equality_is_assumed_and_checked():
    def scenario(jit):
        f = jit(lambda x, y: x * 2 if torch.equal(x, y) and x.allclose(y) else x - y)
        x = torch.randn(3)
        return [f(x, y) for y in (x + 0, x + 0, x + 1, x + 0, x + torch.nan)]

    with pytest.warns(UserWarning, match="equal.default is False"):
        assert_like_eager(scenario, fullgraph=True)


def test_a_loop_that_waits_for_convergence_is_not_unrolled():
    def root(x):
        old, new = x, x / 2
        while not torch.allclose(old, new):
            old, new = new, (new + x / new) / 2
        return new

    jitted = thunder_like.jit(root)
    for x in torch.tensor([[1e30, 2.0], [9.0, 2.0], [1e10, 3.0], [1e20, 3.0], [1e30, 5.0]]):
        torch.testing.assert_close(jitted(x), root(x))
    segments = thunder_like.explain(jitted).segments
    assert 0 < max(sum(x.operators for x in segment.work.values()) for segment in segments) < 10


def test_least_squares_whose_rank_drops():
    def scenario(jit):
        f = jit(lambda a, b: tuple(torch.linalg.lstsq(a * 2, b, driver="gelsd")[:3]))
        a, b = torch.randn(5, 3).double(), torch.randn(5, 2).double()
        return [f(x, b) for x in (a, a + 1, a * torch.tensor([1, 1, 0]), a)]

    with pytest.warns(UserWarning, match=r"gave the shape \[0\]"):
        assert_like_eager(scenario, fullgraph=True)
