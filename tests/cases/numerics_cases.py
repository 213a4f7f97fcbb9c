"""Numbers, layouts, copies and errors: each case takes `jit`, and returns what is compared."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

from tests.checking import gradients, leaf, small_network
from tests.interpreter.corpus import attempt

# Random numbers


def dropout_mask_is_fresh_and_shared_with_backward(jit):
    """Each call draws a new mask at the right rate, and its own backward uses it."""
    f = jit(lambda x: F.dropout(x, 0.2))
    xs = [torch.ones(1000, requires_grad=True) for _ in range(3)]
    ys = [f(x) for x in xs]
    for y in ys:
        y.sum().backward()
    return (
        [torch.allclose(x.grad, y) for x, y in zip(xs, ys, strict=True)],
        [720 < int(y.count_nonzero()) < 880 for y in ys],
        [y.max() for y in ys],
        torch.equal(ys[1], ys[2]),
    )


def identical_draws_differ_and_reseeding_repeats_them(jit):
    """Two identical random calls are not merged, and a seed fixes both from the first call."""
    f = jit(lambda x: (torch.rand_like(x), torch.rand_like(x)))
    x, draws = torch.zeros(32), []
    for seed in (5, 5, 6, 5):
        torch.manual_seed(seed)
        draws.append(torch.stack(f(x)))
    return [(torch.equal(d, draws[0]), torch.equal(d[0], d[1])) for d in draws]


# Type promotion


def equal_scalars_of_different_types_promote_differently(jit):
    """The arguments 1, 1.0 and True compare equal but give different dtypes."""
    f = jit(lambda t, scalar: t * scalar)
    tensors = torch.tensor([True, False]), torch.tensor([3, -4], dtype=torch.int16)
    return [f(t, scalar) for t in tensors for scalar in (1, 1.0, True)]


def zero_dim_operand_does_not_widen_its_category(jit):
    """A 0-dim double leaves floats narrow, widens integers, and gets a double gradient."""
    f, out = jit(lambda t, s: torch.maximum(t * s, s)), []
    for dtype in (torch.float32, torch.float32, torch.bfloat16, torch.int32):
        s = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
        y = f(torch.tensor([-2, 4, 6], dtype=dtype), s)
        out.append((y, torch.autograd.grad(y.sum(), s)))
    return out


# Integer arithmetic


def division_of_negatives_rounds_as_specified(jit):
    """Floor and truncating division and their remainders agree for every sign pair."""
    f = jit(lambda a, b: (a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), -11 // b))
    a, b = torch.tensor([11, -11, 11, -11, -12, 0]), torch.tensor([4, 4, -4, -4, 4, -4])
    return f(a, b), f(a * (2**55 + 1), b), f(a + 0.5, b.float())


def narrow_integers_wrap_before_widening(jit):
    """An 8-bit intermediate overflows before it is converted or compared."""
    f = jit(lambda t: ((t + t).float() / 2, (t * 3) > 100, (5 - t).long(), t.sum()))
    values = torch.tensor([0, 6, 90, 127])
    return [f(values.to(dtype)) for dtype in (torch.uint8, torch.uint8, torch.int8)]


# NaN and infinity


def nan_wins_in_extrema(jit):
    """NaN propagates through reductions, arg-reductions and clamps, but not fmax."""

    def extrema(x):
        zero = torch.zeros_like(x)
        reduced = x.amax(1), tuple(x.min(1)), x.argmax(1)
        return reduced, x.relu(), x.clamp(-1, 1), torch.maximum(zero, x), torch.fmax(zero, x)

    f, clean = jit(extrema), torch.randn(3, 19)
    dirty = clean.clone()
    dirty[0, 2], dirty[1, 18], dirty[2, 0], dirty[2, 7] = (
        torch.nan,
        torch.nan,
        torch.inf,
        -torch.inf,
    )
    return f(clean), f(dirty), f(dirty.flip(1))


def where_gradient_keeps_nan_from_the_unselected_branch(jit):
    """An unguarded root poisons the gradient as in eager, and a guarded one does not."""

    def roots(a, b):
        unguarded = torch.where(a > 0, a.sqrt(), 0.0)
        guarded = torch.where(b > 0, torch.where(b > 0, b, 1.0).sqrt(), 0.0)
        return unguarded + guarded

    f, out = jit(roots), []
    for values in ([1.0, 4.0, 9.0], [-1.0, 0.0, 4.0], [0.0, torch.inf, -torch.inf]):
        a, b = (torch.tensor(values, requires_grad=True) for _ in range(2))
        y = f(a, b)
        out.append((y, torch.autograd.grad(y.sum(), (a, b))))
    return out


# Empty and 0-dim tensors


def empty_batch_flows_forward_and_backward(jit):
    """A batch with no rows gives empty outputs, a NaN mean and zero gradients."""
    model, out = small_network(), []
    f = jit(lambda x: (y := model(x), y.sum(0), y.mean(), y.argmax(1)))
    for rows in (2, 0, 0, 1):
        results = f(torch.randn(rows, 3))
        results[1].sum().backward()
        out.append((results, gradients(model)))
    return out


def zero_dim_tensor_accepts_dim_arguments(jit):
    """Operations that take a dim also work on a tensor that has none."""
    f = jit(lambda s: (s.sum(-1), s.softmax(0), s.cumprod(0), s.argmin(), s.flatten(), s[None]))
    return f(torch.tensor(1.5)), f(torch.tensor(-2.0)), f(torch.tensor([3.0]))


# Memory layout


def channels_last_is_kept_through_a_conv_block(jit):
    """Output and input-gradient strides follow the memory format of the input."""
    model = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.SiLU(), nn.AvgPool2d(2))
    f, out = jit(model), []
    for layout in (torch.contiguous_format, torch.channels_last, torch.channels_last):
        x = torch.randn(2, 2, 4, 4).contiguous(memory_format=layout).requires_grad_()
        y = f(x)
        y.sum().backward()
        out.append((y, y.stride(), x.grad, x.grad.stride()))
    return out


def output_strides_match_for_permuted_inputs(jit):
    """Pointwise results keep the input's dimension order, and views keep their strides."""
    f = jit(lambda a: (a.cos() + 1, a // 0.3, a.double(), a.contiguous(), a[:, ::2]))
    inputs = [torch.randn(4, 2, 3).permute(1, 2, 0) for _ in range(2)] + [torch.randn(2, 3, 4)]
    return [[(y, y.stride()) for y in f(a)] for a in inputs]


# Low precision


def explicit_bfloat16_round_trip_rounds(jit):
    """Casting down and up again is not a no-op, so the residual is not zero."""
    f = jit(lambda x: (x - x.bfloat16().float()) * 256)
    return [f(torch.randn(8)) for _ in range(3)]


def bfloat16_reductions_accumulate_in_higher_precision(jit):
    """Sums of many bfloat16 values do not stall once the total outgrows the terms."""
    f = jit(lambda x: (x.sum(), x.mean(), x.cumsum(0)[-1], x.softmax(0)[0]))
    return [f(torch.full((2048,), value, dtype=torch.bfloat16)) for value in (1.0, 0.375, -3.0)]


# Memory


def inputs_and_outputs_die_without_the_cycle_collector(jit):
    """Dropping the last reference to a call's tensors frees them at once."""
    f, alive = jit(lambda x: x.exp() + 1), []
    gc.disable()
    try:
        for _ in range(3):
            x = torch.randn(8)
            y = f(x)
            refs = weakref.ref(x), weakref.ref(y)
            del x, y
            alive.append([ref() is not None for ref in refs])
    finally:
        gc.enable()
    return alive


def dropped_module_is_collected(jit):
    """No global cache keeps a module or its parameters after the wrapper is gone."""

    def train_briefly():
        model = small_network()
        f = jit(model)
        for _ in range(2):
            f(torch.randn(2, 3)).sum().backward()
        return weakref.ref(model), weakref.ref(model[0].weight)

    refs = train_briefly()
    gc.collect()
    return [ref() is None for ref in refs]


# Varying shapes and numbers


def many_sequence_lengths_stay_correct(jit):
    """Dozens of lengths, used as numbers too, outlast any limit on recompilation."""

    def causal_mean(x):
        length = x.shape[0]
        return torch.ones(length, length).tril() @ x / length, length // 2

    f = jit(causal_mean)
    return [f(torch.randn(length, 2)) for length in (*range(2, 36), 1, 0, 2)]


def scheduled_float_reaches_operator_options(jit):
    """A float that changes on every call is both an operand and an operator's option."""
    f = jit(lambda x, rate: F.softplus(x * rate, beta=rate + 1) + F.elu(x, alpha=rate))
    x = torch.randn(5)
    return [f(x, 0.9**step) for step in range(30)]


# Copying and saving


def state_dict_is_interchangeable_with_the_original(jit):
    """The wrapper has the plain module's keys and loads its checkpoints."""
    f, donor, x = jit(small_network()), small_network(), torch.randn(2, 3)
    before = f(x), f(x), list(f.state_dict())
    report = f.load_state_dict(donor.state_dict(), strict=False)
    return before, report.missing_keys, report.unexpected_keys, f(x)


def deep_copy_has_its_own_parameters(jit):
    """A copy made after two calls computes with, and trains, only its own weights."""
    f, x = jit(small_network()), torch.randn(2, 3)
    before = f(x), f(x)
    twin = copy.deepcopy(f)
    with torch.no_grad():
        for p in twin.parameters():
            p.mul_(0.5)
    twin(x).sum().backward()
    return before, f(x), twin(x), [p.grad for m in (f, twin) for p in m.parameters()]


# Threads


def concurrent_first_calls_do_not_mix(jit):
    """Four threads enter a cold function together with their own shapes and data."""
    f, start = jit(lambda x: (x.sin() * x).sum(0)), threading.Barrier(4)

    def work(batches):
        start.wait(timeout=60)
        return [f(batch) for batch in batches]

    jobs = [[torch.randn(2 + i % 2, 3) for _ in range(5)] for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, jobs))


# Errors


def bad_index_raises_on_a_warm_call(jit):
    """Out-of-range ids raise eager's error after valid calls of the same shape."""
    table = torch.randn(4, 2)
    f = jit(lambda ids: F.embedding(ids, table) * 2)
    good = torch.tensor([0, 3])
    out = [f(good), f(good)]
    return out, attempt(f, torch.tensor([0, 4])), attempt(f, torch.tensor([-1, 0])), f(good)


def writes_that_autograd_forbids_raise(jit):
    """Writing to a leaf raises at once, and overwriting a saved input raises in backward."""
    halve, wave = jit(lambda t: t.div_(2)), jit(lambda t: t.sin().sum())
    out = [halve(torch.ones(3)), halve(torch.ones(3)), attempt(halve, leaf(3))]
    for _ in range(2):
        hidden = leaf(3) * 2
        loss = wave(hidden)
        hidden.add_(1)
        out.append(attempt(loss.backward))
    return out
