"""Random programs for the fusers, since the faults of fusion lie between operators."""

import math
import random

import torch
import torch.nn.functional as F

from tests.checking import leaf
from tests.cpu.fusing import Fused
from tests.ops.comparing import assert_call_like_eager, copied
from thunder_like.ir.strides import dimension_order

_SIZES = (1, 2, 3, 4, 6, 8, 16, 17, 24, 37, 64, 130, 700, 2500)


def _divisor(size, pick):
    divisors = [n for n in range(1, min(size, 9) + 1) if size % n == 0]
    return divisors[pick % len(divisors)]


def _times_identity(x):
    """Not with `@`, which older releases of torch cannot record on symbolic sizes by themselves."""
    identity = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    return x.reshape(-1, x.shape[-1]).mm(identity).view(x.shape)


def _step(chance, x, y, may_write):
    """A function of two tensors like these, which stays smooth and of order one."""
    dim, other = chance.randrange(x.ndim), chance.randrange(x.ndim)
    dims = chance.sample(range(x.ndim), chance.randint(1, x.ndim))
    order = chance.sample(range(x.ndim), x.ndim)
    pick = chance.randrange(1, 5)
    start, parts = min(pick, x.shape[dim] - 1), _divisor(x.shape[dim], pick)
    steps = [
        lambda x, y: x.tanh() * 2,
        lambda x, y: (x * 0.5).sin() + x,
        lambda x, y: x.permute(order),
        lambda x, y: x.transpose(dim, other).contiguous(),
        lambda x, y: x.flatten(min(dim, other), max(dim, other)),
        lambda x, y: x.unflatten(dim, (parts, -1)),
        lambda x, y: x.unflatten(dim, (-1, parts)),
        lambda x, y: x.reshape(x.shape[::-1]),
        lambda x, y: x.flip(dims),
        lambda x, y: x.narrow(dim, start, x.shape[dim] - start),
        lambda x, y: x.transpose(dim, -1)[..., ::pick],
        lambda x, y: x.unsqueeze(dim).select(dim + 1, start),
        lambda x, y: x.unsqueeze(dim).expand(*x.shape[:dim], pick, *x.shape[dim:]),
        lambda x, y: torch.cat([x, -x.flip(other)], dim),
        lambda x, y: torch.stack([x, x * x.sigmoid()], dim),
        lambda x, y: x.roll(pick, dim),
        lambda x, y: F.pad(x, (pick, 1), value=0.5),
        lambda x, y: x.index_select(dim, torch.arange(x.shape[dim], device=x.device).flip(0)),
        lambda x, y: x.mean(dims, keepdim=True),
        lambda x, y: x.mean(dim).unsqueeze(0),
        lambda x, y: x - x.mean(dims, keepdim=True),
        lambda x, y: x * (x.var(dims, correction=0, keepdim=True) + 1).rsqrt(),
        lambda x, y: x.logsumexp(dims, keepdim=True) * 0.1 + x,
        lambda x, y: x.softmax(dim) + x,
        lambda x, y: F.layer_norm(x, x.shape[dim:], eps=1.0),
        lambda x, y: x + y.mean(),
        *[lambda x, y: _times_identity(x) if x.shape[-1] <= 700 else -x] * 4,
    ]
    if x.ndim == y.ndim and all(
        a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True)
    ):
        steps += [lambda x, y: x + y * 0.5, lambda x, y: x * y.cos()] * 6
    if may_write and 0 not in x.stride():
        steps += [
            lambda x, y: x.add_(y.mean()),
            lambda x, y: x.copy_(x.flip(dims)),
            lambda x, y: x.sub_(x.mean(dims, keepdim=True)),
            lambda x, y: x.select(dim, start).unsqueeze(0).tanh_(),
        ] * 3
    return chance.choice(steps)


def _draw(chance, may_write, most_elements):
    shape = [chance.choice(_SIZES) for _ in range(chance.randint(1, 4))]
    while math.prod(shape) > most_elements:
        shape[chance.randrange(len(shape))] = chance.choice(_SIZES[:8])
    shapes = [shape, shape, [chance.choice((size, 1)) for size in shape]]
    orders = [chance.choice([None, chance.sample(range(len(shape)), len(shape))]) for _ in shapes]
    dtype = chance.choice((torch.float32, torch.float64, torch.float64))
    args = [leaf(*s, dtype=dtype, order=o) for s, o in zip(shapes, orders, strict=True)]
    args = [x.requires_grad_(not may_write) for x in args]
    values, steps = [x.detach().clone() for x in args], []
    for _ in range(chance.randint(2, 9)):
        operands = (
            chance.choice([len(values) - 1, chance.randrange(len(values))]),
            chance.randrange(len(values)),
        )
        step = _step(chance, *(values[n] for n in operands), may_write)
        result = step(*(values[n] for n in operands))
        if result.numel() <= 2 * most_elements and result.ndim <= 5:
            values.append(result)
            steps.append((step, operands))
    kept = [len(values) - 1, *chance.sample(range(len(values)), 2)]

    def program(*values):
        for step, operands in steps:
            values += (step(*(values[n] for n in operands)),)
        return tuple(values[n] * 0.75 for n in kept)

    return program, args


def check_random_program(seed, executor, most_elements, device="cpu"):
    chance = random.Random(seed)
    program, args = _draw(chance, seed % 3 == 0, most_elements)
    symbolic = {size for size in args[0].shape if size > 1 and seed % 2 and chance.random() < 0.7}
    args = copied(args, device)
    fused = Fused(program, *args, symbolic=symbolic, executor=executor)
    assert_call_like_eager(fused, program, args)
    assert fused.regions
    for _ in range(3 if symbolic else 0):
        sizes = {n: chance.choice((2, 3, 7, n + 1, 2 * n, n + 12)) for n in symbolic}
        others = [
            leaf(
                *(sizes.get(n, n) for n in x.shape),
                dtype=x.dtype,
                order=dimension_order(x.stride()),
            ).requires_grad_(x.requires_grad)
            for x in args
        ]
        if fused.accepts(*others):
            assert_call_like_eager(fused, program, copied(others, device))
