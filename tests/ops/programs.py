"""Draws short programs as source text, with views, writes and arithmetic on sizes."""

import torch
import torch.nn.functional as F

# x, y and z are tensors, d and e are dimensions of x, and c is a small constant. Every program has
# an integer argument n and a float argument f.
_POINTWISE = """
{x} + {y}; {x} - {y}; {x} * {y}; {x} / ({y}.abs() + 1); {x} * f; {x} + n; f - {x}; {x} * {c}; -{x}
{x}.relu(); {x}.tanh(); {x}.sigmoid(); F.gelu({x}); F.silu({x}); {x}.clamp(-1, f); {x} ** 2
torch.where({x} > 0.3, {y}, {z}); {x}.masked_fill({y} < 0.1, f)
torch.addcmul({x}, {y}, {z}, value=f); {x}.lerp({y}, f); {x}.add({y}, alpha=f)
{x} / {x}.shape[{d}] ** 0.5; {x} * ({y} > 0.2); {x}.clone(); {x}.contiguous(); {x}.detach()
{x} + {y}.sum(); {x} * {y}.flatten()[0]
"""
_REDUCTIONS = """
{x}.sum({d}); {x}.sum({d}, keepdim=True); {x}.mean({d}, keepdim=True); {x}.mean(); {x}.amax({d})
{x}.sum(({d}, {e})); {x}.var({d}, correction=0, keepdim=True); {x}.softmax({d}); {x}.cumsum({d})
{x}.log_softmax({d}); {x}.logsumexp({d}); F.layer_norm({x}, {x}.shape[-1:]); F.mse_loss({x}, {y})
{x} - {x}.mean({d}, keepdim=True); {x} @ {y}.mT; {x}.mT @ {y}
F.rms_norm({x}, {x}.shape[-1:], eps=0.1); F.batch_norm({x}, None, None, training=True)
F.group_norm({x}, 1)
"""
_VIEWS = """
{x}.transpose({d}, {e}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.flatten(); {x}.flatten({d})
{x}.reshape(-1, {x}.shape[{d}]); {x}.reshape({x}.shape[0], 1, -1); {x}.view(-1); {x}[1:]; {x}[:-1]
{x}[..., ::2]; {x}[..., {c}:]; {x}[:n]; {x}[n]; {x}[..., -n]; {x}[{c}]; {x}[:, None]
{x}[n - 1 : n + 1]; {x}.select({d}, -1); {x}.narrow({d}, 1, n); {x}.chunk(2, {d})[-1]
{x}.unbind({d})[0]; {x}.diagonal(); {x}.unsafe_chunk(2, {d})[0]; {x}.expand(2, *{x}.shape)
{x}.expand_as({y}); {x}.unfold({d}, 2, 1); {x}.reshape(*{x}.shape[:-1], 2, -1); {x}.movedim({d}, 0)
{x}[..., : {x}.shape[-1] // 2]
"""
_REARRANGEMENTS = """
torch.cat([{x}, {y}], {d}); torch.stack([{x}, {y}], {d}); {x}.flip({d}); {x}.roll(n, {d})
F.pad({x}, ({c}, n)); {x}.tril({c}); {x}.triu(n); {x}.repeat_interleave(2, {d}); {x}.tile(2)
{x} + torch.arange({x}.shape[-1]); {x}.new_full({y}.shape, f); torch.zeros_like({x})
{x}.index_select({d}, torch.arange(n) % {x}.shape[{d}]); {x}[torch.arange({x}.shape[0]).flip(0)]
"""
_WRITES = """
{x}.add_({y}); {x}.mul_(f); {x}.relu_(); {x}.copy_({y}); {x}.zero_(); {x}.fill_(f); {x}.tanh_()
{x}.masked_fill_({y} > 0.4, {c}); {x}.addcmul_({y}, {z}); {x}[{c}].add_(n); {x}[:n].mul_(2)
{x}[..., n].copy_({y}.mean()); {x}.mT.sub_({y}.mT); {x}[1:].copy_({y}[:-1] * 2)
{x}.view(-1)[::2].neg_(); {x}.index_copy_(0, torch.arange(1), {y}[:1] + 1); {x}.detach().mul_(0.5)
{x}.clone().add_({y})
"""
# Their results have sizes, or use numbers, that depend on the data.
_FOUND = """
{x}[{x} > 0.2]; {x}[{y} > 1.5]; {x}[{x}.flatten(1).sum(1) > 0]; {x}.masked_select({y} < f)
{x}[torch.where({x} > 0)]; {x}[..., {y}.flatten(0, -2)[0] > 0]; ({x} > 0.5).nonzero().double()
{x} * {y}.sum().item(); {x}[: ({y} > 1).sum()]; {x}[{y}.argmax() % {x}.shape[0]]
{x}.flatten().repeat_interleave(({x}.flatten() > 0) * n); {x}.detach().round().unique()
torch.bincount(({x}.flatten().abs().clamp(max=4) * 2).long()).double(); {x} + ({y} > 0).sum().item()
{x}.index_put(({x} > 0,), {x}[{x} > 0].tanh()); {x}.flatten().split([n, {x}.numel() - n])[1]
"""


def _steps(*kinds):
    return [
        [step.strip() for line in kind.strip().splitlines() for step in line.split(";")]
        for kind in kinds
    ]


KINDS = _steps(_POINTWISE, _POINTWISE, _REDUCTIONS, _VIEWS, _VIEWS, _REARRANGEMENTS, _WRITES)
KINDS_WITH_FOUND_SIZES = KINDS + _steps(_FOUND, _FOUND, _FOUND)
_MOST_ELEMENTS = 3000
_MOST_STEPS = 8


def define(source):
    namespace = {"torch": torch, "F": F}
    exec(source, namespace)
    return namespace["program"]


def draw_inputs(draw):
    """A function from three sizes to tensors whose layouts do not depend on those sizes."""
    shapes = [(0, 1, 2), (0, 1, 2), (1, 2), (2,), (0, None, 2), (1, None), (2, 2)]
    plans = []
    for dims in [shapes[0], draw.choice(*shapes), draw.choice(*shapes)]:
        order = draw.permutation(len(dims)) if draw.integer(0, 3) == 3 else range(len(dims))
        plans.append((dims, list(order), draw.flag()))

    def make(sizes):
        made = []
        for dims, order, differentiable in plans:
            shape = [1 if dim is None else sizes[dim] for dim in dims]
            x = torch.empty_permuted(shape, order, dtype=torch.float64).normal_()
            made.append(x.requires_grad_(differentiable))
        return made

    return make


def draw_program(draw, is_valid, kinds=KINDS):
    """`is_valid` runs a program, and returns its results or None. Failing steps are left out."""
    lines, ranks = [], dict(zip("abc", (x.ndim for x in is_valid(EMPTY_PROGRAM)), strict=True))
    for _ in range(draw.integer(3, _MOST_STEPS) * 2):
        recent = [*ranks][::-1]
        x, y, z = (draw.choice(*recent[:2], *recent) for _ in range(3))
        d, e = (draw.integer(0, max(ranks[x] - 1, 0)) for _ in range(2))
        step = draw.choice(*draw.choice(*kinds)).format(
            x=x, y=y, z=z, d=d, e=e, c=draw.integer(0, 2)
        )
        name = f"t{len(lines)}"
        results = is_valid(_text([*lines, f"{name} = {step}"], [name]))
        if (
            results is not None
            and results[0].numel() <= _MOST_ELEMENTS
            and len(lines) < _MOST_STEPS
        ):
            lines.append(f"{name} = {step}")
            ranks[name] = results[0].ndim
    names = [*ranks]
    return _text(
        lines, [names[-1], *(draw.choice(*names[::-1]) for _ in range(draw.integer(0, 2)))]
    )


def _text(lines, results):
    body = "".join(f"    {line}\n" for line in lines)
    return f"def program(a, b, c, n, f):\n{body}    return {', '.join(results)},\n"


EMPTY_PROGRAM = _text([], "abc")
