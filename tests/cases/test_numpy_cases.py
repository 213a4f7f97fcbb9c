"""Ordinary NumPy programs: those that are one trace, and those that must break to stay right."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import thunder_like
from tests.capture.numpy_programs import assert_same_arrays
from tests.checking import assert_like_eager, compiled_lines, leaf


def arrays(seed, *shapes):
    values = np.random.default_rng(seed)
    return [values.standard_normal(shape) for shape in shapes]


def assert_like_numpy(function, *calls, **options):
    """Each call is a function that makes the arguments. Returns what it jitted."""
    jitted = thunder_like.jit(function, **{"fullgraph": True, **options})
    for make in calls:
        ours, theirs = make(), make()
        got, want = jitted(*ours), function(*theirs)
        assert type(got) is type(want)
        got, want = (got, want) if type(want) is tuple else ([got], [want])
        assert_same_arrays([*got, *ours], [*want, *theirs])
    return jitted


def drawing(*shapes):
    return [lambda seed=seed: arrays(seed, *shapes) for seed in range(2)]


def test_arrays_in_and_out():
    def distances(a, b):
        return np.sqrt(np.sum((a[:, None] - b[None]) ** 2, axis=-1)).min(axis=1)

    def scenario(jit):
        f = jit(distances)
        outs = [f(torch.randn(5, 3).numpy(), torch.randn(4, 3).numpy()) for _ in range(2)]
        return [(type(out).__name__, torch.from_numpy(out)) for out in outs]

    assert compiled_lines(assert_like_eager(scenario, fullgraph=True))


def k_means(points, centers):
    labels = np.linalg.norm(points[:, None] - centers, axis=2).argmin(1)
    members = labels[:, None] == np.arange(len(centers))
    with np.errstate(invalid="ignore"):
        return members.T @ points / members.sum(0)[:, None], labels, centers[labels[0]] * 2


def diffusion(grid, source):
    for _ in range(2):
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        grid[1:-1, 1:-1] += 0.1 * (around - 4 * grid[1:-1, 1:-1]) + source.mean()
    return grid, np.abs(grid).max()


def filled_row_by_row(a, b):
    table = np.empty((len(a), 2))
    first_column = table[:, 0]
    for position, (row, other) in enumerate(zip(a, b, strict=False)):
        table[position] = row @ other, sum(row)
    first_column[3:] = 0
    table[3:, 1] = 1
    return table, first_column, np.array([row.max() for row in table])


def ranked(a, b):
    order = np.argsort(a[:, 0], kind="stable")[::-1]
    counts = np.zeros(2, np.float32)
    counts[(a[:, 1] > 0).astype(int)] = a[:, 2]  # the last of each stays
    return a[order[:2]], counts, np.ndim(b), isinstance(a.sum(), float), hasattr(b.T, "shape")


def about_types(a, b):
    twice = a * 2
    answers = twice is a, np.asarray(twice) is twice, np.isscalar(a.sum()), a.dtype == np.float64
    return *answers, twice.astype(np.result_type(a > 0, np.float32)), torch.FloatTensor(b).numpy()


@pytest.mark.parametrize("function", [k_means, diffusion, filled_row_by_row, ranked, about_types])
def test_program(function):
    assert compiled_lines(assert_like_numpy(function, *drawing((6, 3), (3, 3))))


def test_sizes_and_numbers_become_symbolic():
    def function(a, rate, count):
        total = np.zeros((a.shape[0], 2)) + np.arange(len(a))[:, None]
        total[1:] += a[1:, :2] * rate / np.sqrt(a.size)
        return total + np.ones(2) * rate, (a > 0).astype(np.int8) + count

    calls = [lambda n=n: (*arrays(n, (n, 3)), n / 8, n) for n in range(4, 9)]
    jitted = assert_like_numpy(function, *calls)
    assert thunder_like.cache_misses(jitted) == 2
    with pytest.raises(OverflowError):
        jitted(np.ones((9, 3)), 0.5, 300)


def test_integers_wrap_and_divide_as_in_numpy():
    def function(a, b):
        return a // b, a % b, a * b, -a, abs(a), a / b, a < 300, a.sum()

    def extremes(dtype):
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
        return np.array([[least, least, most, -7, 7, 0], [-1, 0, 2, 2, -2, 0]], dtype)

    with np.errstate(all="ignore"):
        for dtype in (np.int8, np.int64):
            assert_like_numpy(function, *[lambda dtype=dtype: list(extremes(dtype))] * 2)


def test_nans_infinities_and_signed_zeros():
    def function(a, b):
        a[0], a[1, :2] = [np.nan, np.inf, -np.inf], [-0.0, np.nan]
        extremes = a.max(0), a.argmax(1), np.nanmin(a, 0), np.median(a, 1), np.sort(a), a.clip(0, 1)
        return *extremes, np.sign(a), a // b, b % a, np.signbit(b * 0 % b), np.isclose(a, a)

    with np.errstate(all="ignore"):
        assert_like_numpy(function, *drawing((3, 3), (3, 3)), executors=["torch"])


def test_state_in_attributes_is_read_and_written_on_each_call():
    class Normalizer(nn.Module):
        def __init__(self):
            super().__init__()
            self.mean, self.order = np.zeros(3, np.float32), np.array([2, 0, 1])
            self.linear = nn.Linear(3, 3)

        def forward(self, x):
            self.mean += 0.5 * (x.detach().numpy().mean(0) - self.mean)
            self.spread = np.asarray(x.detach()).std()
            return self.linear(x - torch.from_numpy(self.mean))[:, self.order] / self.spread

    def scenario(jit):
        layers = [Normalizer() for _ in range(5)]
        model, results = jit(nn.Sequential(*layers)), []
        for _ in range(3):
            results.append(torch.autograd.grad(model(x := leaf(4, 3)).square().sum(), x))
            layers[-1].order[:2] = layers[-1].order[1::-1]
        return results, [(torch.tensor(x.mean), type(x.spread).__name__) for x in layers]

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) == 1


def test_tensors_and_arrays_share_memory():
    def function(x, a):
        x.numpy()[0] = 5
        torch.from_numpy(a).mul_(2)
        y = x * 2
        view = np.asarray(y)[1:]
        view += a[1:]
        return y, view, torch.as_tensor(a), torch.tensor(a), torch.Tensor(a), np.float32(a[0]) * x

    def scenario(jit):
        f, results = jit(function), []
        for _ in range(2):
            x, a = torch.randn(3), torch.randn(3).numpy()
            y, view, shared, copied, floats, scaled = f(x, a)
            view += 1
            a += 1
            results.append((x, x._version, y, shared, copied, floats, scaled))
        return results

    assert_like_eager(scenario, fullgraph=True)


def test_a_custom_function_in_numpy():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return torch.from_numpy(np.sin(x.detach().numpy()))

        @staticmethod
        def backward(context, grad):
            (x,) = context.saved_tensors
            return torch.from_numpy(grad.numpy() * np.cos(x.detach().numpy()))

    def scenario(jit):
        f = jit(lambda x: Sine.apply(x * 2).sum())
        return [torch.autograd.grad(f(x), x) for x in (leaf(3), leaf(3))]

    assert_like_eager(scenario, fullgraph=True)


def test_modes_of_torch_do_not_reach_numpy():
    with torch.autocast("cpu"), torch.device("meta"):
        singles = [lambda: [x.astype(np.float32) for x in arrays(0, (3, 3), (3, 3))]] * 2
        assert_like_numpy(lambda a, b: a @ b + [1, 2, 3], *singles)


def written_in_reverse(a, b):
    backwards = a[::-1]
    backwards[0] = b[0]
    return backwards * 1


def read_in_reverse_after_a_write(a, b):
    backwards = a[::-1]
    a += 1
    return backwards * 1


def broken_inside_errstate(a, b):
    with np.errstate(divide="ignore"):
        return np.unique(a * 2) / 0, len(str(np.geterr()))


def filled_and_then_native(a, b):
    table = np.zeros(6)
    rows = table.reshape(2, 3)
    rows[0] = a[0]
    return np.unique(table), rows, copy.deepcopy(table), len({a.sum(), a.sum()})


@pytest.mark.parametrize(
    "function",
    [
        written_in_reverse,
        read_in_reverse_after_a_write,
        broken_inside_errstate,
        filled_and_then_native,
        lambda a, b: (a * 2)[::-1],
        lambda a, b: np.diagonal(a * 2),
        lambda a, b: ((a > 0).astype(np.uint8).sum(), (a * 1j).imag, a.astype(np.float16).sum()),
        lambda a, b: np.sum(a * 2, where=b > 0, initial=1),
        lambda a, b: (a * 2).view(np.recarray) * b,
        lambda a, b: len([1, 2] * (a > 0).sum()),
    ],
)
def test_what_torch_cannot_keep_runs_natively(function):
    jitted = assert_like_numpy(function, *drawing((3, 3), (3, 3)), fullgraph=False)
    assert thunder_like.explain(jitted).breaks


def discounted(rewards, _):
    total = 0.0
    for step in range(len(rewards)):
        rewards[step] = total = rewards[step] + 0.5 * total
    return rewards


def largest(values, _):
    best = 0.0
    for step in range(len(values)):
        if values[step] > best:
            best = values[step]
    return best


@pytest.mark.parametrize("function", [discounted, largest])
def test_a_long_loop_over_elements_is_left_to_python(function):
    jitted = assert_like_numpy(function, *drawing(600, 1), fullgraph=False, executors=["torch"])
    assert not compiled_lines(jitted)


def test_inputs_that_no_tensor_can_stand_for():
    def function(a, b):
        a += 1
        return a * b

    def overlapping():
        whole = np.arange(4.0)
        return whole[1:], whole[:-1]

    calls = [
        lambda: (np.ones(3), np.arange(3.0)),
        lambda: (np.ones(3), np.arange(3.0)[::-1]),
        lambda: (np.ones(3), np.arange(3, dtype=">f8")),
        lambda: (np.ones(3), np.broadcast_to(2.0, 3)),
        lambda: (np.ones(3), np.ma.masked_equal([0.0, 1.0, 2.0], 1)),
        overlapping,
    ]
    assert_like_numpy(function, *calls, *calls, fullgraph=False, executors=["torch"])


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda a: a + np.ones(2), ValueError),
        (lambda a: a.sum(axis=2), np.exceptions.AxisError),
        (lambda a: a[(a * 9).astype(int)], IndexError),
        (lambda a: 2 ** -a.astype(int), ValueError),
        (lambda a: a.astype(int).__iadd__(a), TypeError),
        (lambda a: np.zeros(3, int).__setitem__(0, (a * np.nan)[0]), ValueError),
        (lambda a: torch.from_numpy(a[::-1]) * 2, ValueError),
        (lambda a: (torch.from_numpy(a) * torch.ones(3).requires_grad_()).numpy(), RuntimeError),
    ],
)
def test_errors_are_numpys(function, error):
    for call in (function, *[thunder_like.jit(function)] * 2):
        with pytest.raises(error):
            call(np.ones(3))


def test_floating_point_errors_raise_where_they_are_asked_to():
    jitted = assert_like_numpy(lambda a, b: a / b, *drawing(3, 3))
    lenient = thunder_like.jit(thunder_like.unwrap(jitted))
    lenient(np.ones(3), np.ones(3))
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        lenient(np.ones(3), np.zeros(3))
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning):
        lenient(np.ones(3), np.zeros(3))
