"""Programs that once compiled on call after call."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, leaf
from tests.ops.comparing import assert_call_like_eager

SIZES = [(8 + 2 * n, 31 - 3 * n) for n in range(6)]
SHARES = [n / 20 for n in range(1, 9)]


def assert_settles(function, calls, most=2, fullgraph=True, **options):
    """Each call is compared with eager, gradients included."""
    compiled = thunder_like.jit(function, fullgraph=fullgraph, **options)
    for args in calls:
        assert_call_like_eager(compiled, function, args)
    assert thunder_like.cache_misses(compiled) <= most and compiled_lines(compiled)
    return compiled


def images(order=None):
    return [(leaf(2, 4, *size, order=order),) for size in SIZES]


def test_resizing_takes_any_size():
    """With `dynamic=True` the factor is symbolic, although it never changes."""
    calls = [(x, 2.0) for (x,) in images()]
    assert_settles(lambda x, factor: F.interpolate(x, scale_factor=factor), calls, dynamic=True)


def test_resizing_under_autocast_takes_any_size():
    with torch.autocast("cpu"):
        assert_settles(lambda x: F.interpolate(x, scale_factor=2.0), images())


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    "resize",
    [
        lambda x: F.interpolate(x, scale_factor=0.7, mode="bilinear", recompute_scale_factor=True),
        lambda x: F.interpolate(x, scale_factor=(0.6, 1.5), mode="bicubic", antialias=True),
        lambda x: F.interpolate(x[..., 0], size=x.shape[3], mode="linear"),
        lambda x: F.upsample_bilinear(x, scale_factor=2),
    ],
)
def test_each_way_to_resize_takes_any_size(resize):
    assert_settles(resize, images(), most=3)


def test_global_pooling_takes_any_size():
    assert_settles(lambda x: F.avg_pool2d(x, x.shape[2:]), images())


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: nn.AvgPool2d((x.size(2), x.size(3)), stride=1)(x),
        lambda x: F.max_pool2d(x.round(), kernel_size=x.size()[2:]),
        lambda x: F.avg_pool2d(x, (x.shape[2], 1)),
        lambda x: F.max_pool1d(x[..., 0], x.size(2)),
        lambda x: F.avg_pool1d(x[..., 0], x.size(2)),
        lambda x: F.avg_pool3d(x, x.shape[1:]) + F.max_pool3d(x.contiguous(), x.shape[1:]),
    ],
)
@pytest.mark.parametrize("order", [None, (0, 2, 3, 1)])
def test_each_way_to_pool_globally_takes_any_size(pool, order):
    assert_settles(pool, images(order), most=3, executors=["torch"])


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_embedding_bag_takes_any_count(mode, is_trained):
    def bags(indices, offsets, weight):
        rows = F.embedding_bag(indices[:4].view(2, 2), weight, mode=mode, padding_idx=-1)
        return F.embedding_bag(indices, weight, offsets, mode=mode), rows

    weight = torch.randn(20, 4, requires_grad=is_trained)
    calls = [(torch.arange(n), torch.arange(0, n, 3), weight) for n in range(5, 20, 3)]
    assert_settles(bags, calls)


def test_sparse_gradients_of_an_embedding_bag_stay_sparse():
    bag = nn.EmbeddingBag(20, 4, sparse=True)
    thunder_like.jit(bag)(torch.arange(5), torch.tensor([0, 2])).sum().backward()
    assert bag.weight.grad.is_sparse


def test_recurrent_layer_takes_any_length():
    calls = [(leaf(n, 2, 3),) for n in range(3, 10)]
    layer = nn.LSTM(3, 4)
    assert_settles(lambda x: layer(x.sin())[0].cos(), calls, most=2)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_scheduled_rate_of_a_fused_optimizer(kind):
    def scenario(jit):
        p = nn.Parameter(torch.ones(3))
        p.grad = torch.ones(3)
        optimizer = kind([p], 0.1, fused=True)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = jit(lambda: (optimizer.step(), scheduler.step()))
        for _ in range(10):
            step()
        return p

    assert thunder_like.cache_misses(assert_like_eager(scenario)) <= 5


@pytest.mark.parametrize(
    "drop",
    [
        F.dropout,
        F.dropout2d,
        lambda x, p: F.dropout(x * 1, p, inplace=True),
        lambda x, p: F.dropout(x, p, training=False) * 2,
        lambda x, p: F.alpha_dropout(x, p, training=True),
        lambda x, p: F.feature_alpha_dropout(x, p, training=True),
        lambda x, p: x * x.new_empty(len(x), 1, 1, 1).bernoulli_(1 - p),
        lambda x, p: x + torch.empty_like(x).normal_(std=p) + torch.empty_like(x).uniform_(-p, p),
    ],
)
def test_scheduled_option_of_an_operator(drop):
    """A jitted function with a constant chance draws from the same stream."""
    x, f = leaf(4, 8, 2, 3), thunder_like.jit(drop, fullgraph=True, executors=["torch"])
    for p in (0.1, 0.5, 0.25, 0.9):
        constant = thunder_like.jit(drop, dynamic=False, executors=["torch"])
        assert_call_like_eager(f, constant, (x, p))
    assert thunder_like.cache_misses(f) == 2
    for p in (0.0, 1.0):
        assert_call_like_eager(f, thunder_like.jit(drop, executors=["torch"]), (x, p))


def test_a_scheduled_chance_is_kept_to_and_checked():
    f = thunder_like.jit(lambda x, p: F.dropout(x, p))
    for p in SHARES:
        y = f(torch.ones(20_000), p)
        assert abs((y == 0).float().mean() - p) < 0.02 and y.max() == pytest.approx(1 / (1 - p))
    assert thunder_like.cache_misses(f) == 2 and compiled_lines(f)
    with pytest.raises(ValueError, match="between 0 and 1"):
        f(torch.ones(20_000), 1.5)


def test_a_scheduled_momentum_stays_in_one_trace():
    norm = nn.BatchNorm1d(4)
    twin = copy.deepcopy(norm)
    f = thunder_like.jit(twin, fullgraph=True)
    for norm.momentum in SHARES:
        twin.momentum = norm.momentum
        assert_call_like_eager(f, norm, [leaf(6, 4)], state=True)
    assert thunder_like.cache_misses(f) == 2


def test_a_size_is_a_value_to_pad_with_and_a_count_of_steps():
    def program(x):
        return F.pad(x, (1, 2), value=x.shape[0]), x * torch.linspace(-1, 1, x.shape[0])

    assert_settles(program, [(leaf(n),) for n in range(3, 9)])


@pytest.mark.parametrize(
    "grown",
    [
        lambda seen, y: seen + [y],
        lambda seen, y: [*seen, y],
        lambda seen, y: (*seen, y),
        lambda seen, y: (*seen, 0.5),
        lambda seen, y: [*(old / 2 for old in seen), y],
        lambda seen, y: {**dict(seen), len(seen): y},
    ],
)
def test_growing_list_that_is_replaced_settles(grown):
    def scenario(jit):
        state = {"seen": []}

        @jit
        def record(x):
            state["seen"] = grown(state["seen"], x.mean())

        for step in range(13):
            record(torch.full((3,), float(step)))
        return state

    f = assert_like_eager(scenario)
    assert thunder_like.cache_misses(f) <= 10 and compiled_lines(f)


def test_lists_of_many_lengths_settle():
    calls = [([leaf(3) for _ in range(n)],) for n in (5, 2, 7, 3, 9, 4, 8, 6)]
    assert_settles(lambda rows: torch.stack(rows).sum(0).sin(), calls, most=5, fullgraph=False)


ARRAY = np.ones(4, np.float32)


@pytest.mark.parametrize(
    "make",
    [
        lambda share: share * ARRAY,
        lambda share: np.full(4, share) + np.ones(4) * (1 - share) ** 2 + share * ARRAY,
        lambda share: np.arange(4.0) * np.cos(share),
        lambda share: np.linspace(0, 1, int(share * 100)),
    ],
)
def test_changing_number_scales_an_array(make):
    calls = [(share,) for share in SHARES]
    assert_settles(lambda share: torch.from_numpy(make(share)).sin(), calls, 4, fullgraph=False)


def test_a_chain_of_steps_that_need_constants_settles_all_at_once():
    def program(x, share):
        for _ in range(3):
            x = F.layer_norm(x, (4,), eps=share).sin()
        x = torch.kron(x, x[:2]).cos()
        return torch.kron(x, x[:2]).tanh()

    calls = [(leaf(n, 4), share) for n, share in enumerate(SHARES, 5)]
    f = assert_settles(program, calls, most=4, fullgraph=False)
    assert "share keeps changing" in str(thunder_like.explain(f))


def test_two_values_are_constants_in_one_trace_each():
    def program(x, eps):
        return F.layer_norm(x, (4,), eps=eps)

    dtypes = torch.float32, torch.float64
    calls = [(leaf(3, 4, dtype=dtype), eps) for dtype in dtypes for eps in (0.1, 0.2)]
    f = assert_settles(program, calls, most=4, fullgraph=False)
    assert len(thunder_like.last_prologue_traces(f)) == 1


def test_a_derivative_formula_that_needs_plain_sizes_settles_in_one_trace():
    assert_settles(lambda x: F.hardshrink(x).cumprod(0), [(leaf(n, 3),) for n in range(3, 9)], 3)
