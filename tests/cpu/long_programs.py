"""Draws unrolled loops with shared weights, views and writes. The late passes start only on those.

A program's loop has a few steps, each of which takes the state `h` to one of the same shape and of
order one. Steps are smooth where they can be, so that a rounding does not flip a gradient.
"""

import random
import re
import textwrap
from typing import NamedTuple

import torch
import torch.nn.functional as F

# `h` is a matrix, `t` counts the rounds, and the other names are those of `_operands`.
_ON_ROWS = [
    "h = (h @ square + bias).tanh()",
    "h = (torch.cat([xs[t], h], 1) @ joined).tanh()",
    """a, b, c = F.linear(h, gates).unsafe_chunk(3, 1)
    x, y, z = F.linear(xs[t], gates).unsafe_chunk(3, 1)
    reset, keep = a.add_(x).sigmoid_(), b.add_(y).sigmoid_()
    new = z.add(c.mul_(reset) + reset @ square).tanh_()
    h = (h - new).mul_(keep).add_(new)""",
    """a, b, c = F.linear(h, gates).chunk(3, 1)
    h = a.sigmoid() * h + b.tanh() * c.cos()""",
    "h = F.layer_norm(h + xs[t] @ square, h.shape[1:], bias + 1, bias, 0.1)",
    """codes = (torch.arange(h.shape[1] ** 2) % 7 - 3).char().view(h.shape[1], -1)
    h = h @ (codes.to(h.dtype) * 0.02) + F.embedding(labels[t], table) / 2""",
    """q = h.view(1, -1, 2, h.shape[1] // 2).transpose(1, 2)
    attended = F.scaled_dot_product_attention(q, q.flip(2), q, is_causal=True)
    h = h / 2 + attended[0].transpose(0, 1).flatten(1)""",
    """q = h[None, None]
    h = ((q @ q.mT / 8).softmax(-1) @ xs[None, None, t])[0, 0] + h / 2""",
    """q = h[None, None]
    h = h / 2 + F.scaled_dot_product_attention(q[:, :, :1], q, q.sin())[0, 0]""",
    """two = h[:2]
    h = h / 2 + F.linear(two, square).sum(0).tanh() + F.linear(two, gates)[0, ::3].sin() / 4""",
    "h = h / 2 + (h[:1] @ wide).view(-1, h.shape[1]).mean(0)",
    """if t == 1:
        h = ((h @ wide).sin() @ wide.T / 16).tanh()""",
    """history[t] = h
    h = h / 2 + history[t // 2].cos() / 2""",
    """cache[t, :, 1:] = h.detach()[:, :-1]
    total.mul_(0.5).add_(h.detach().mean(0))
    h = h / 2 + cache[t - 1] * total / 4""",
    """h = h * 0.75
    h[:, ::2].add_(xs[t, :, 1::2] / 2)
    h.t()[3].neg_()""",
    "h = (h.roll(1, 0) + F.pad(h[:, 2:], (1, 1))).t().contiguous().t() / 2",
    """a, b = (h @ square).unsafe_split(h.shape[1] // 2, 1)
    h = b.tanh_() @ square[::2] + a.sin().repeat(1, 2) / 2""",
    "h = h + (h @ square).log_softmax(0).exp().cumsum(1) / 8",
    """if t == 0:
        xs = F.conv2d(xs[None], mixing)[0]
    h = h.sin() + xs[t] / 2""",
]
# Here `h` is a batch of images with 64 channels.
_ON_IMAGES = [
    "h = F.silu(F.batch_norm(F.conv2d(h, filters, padding=1), None, None, bias + 1, bias, True))",
    "h = F.conv2d(h * mask, filters, padding=2, dilation=2).tanh()",
    """h = F.gelu(F.conv2d(h, pointwise, bias)) + h / 2
    h = h / 2 + F.conv2d((h.detach() + 1).relu(), filters, padding=1).sin()""",
    "h = F.batch_norm(F.conv2d(h, depthwise, padding=1, groups=64), total, total.exp()).sin()",
    """small = F.conv2d(F.avg_pool2d(h, 2), pointwise[:16])
    h = h / 2 + F.conv_transpose2d(small, filters[:16], None, 2, 1, 1)""",
    "h = h / 2 + F.max_pool2d(F.conv2d(h[:, :, :2, :4], pointwise), 2).mean(3, keepdim=True) / 4",
    """h = F.group_norm(h, 4, bias + 1, bias)
    h[:, :8] = F.conv2d(h[:, 8:], pointwise[:8, 8:])""",
]
_DEALT, _DRAWN = 3, 1


class LongProgram(NamedTuple):
    source: str
    names: list[str]  # of its operands

    @property
    def function(self):
        namespace = {"torch": torch, "F": F}
        exec(self.source, namespace)
        return namespace["program"]


def draw_program(seed, on_images):
    """Consecutive seeds deal out all the steps, so that a few programs have each of them."""
    chance, steps = random.Random(seed), _ON_IMAGES if on_images else _ON_ROWS
    chosen = [steps[(seed * _DEALT + n) % len(steps)] for n in range(_DEALT)]
    chosen += chance.sample([step for step in steps if step not in chosen], _DRAWN)
    chance.shuffle(chosen)
    body = "\n".join(textwrap.dedent("    " + step) for step in chosen)
    rounds = chance.randint(2, 3) if on_images else chance.randint(5, 8)
    results = chance.choice(["h", "torch.stack(states)", "h, states[1].mT[1:]"])
    known = _operands(on_images, 2, 2)
    names = [name for name in known if re.search(rf"\b{name}\b", body)]
    start = "states = []"
    if "history" in body:
        start, results = f"{start}\n    history = h.new_zeros(64, *h.shape)", f"{results}, history"
    loop = textwrap.indent(f"{body}\nstates.append(h)", " " * 8)
    header = f"def program({', '.join(names)}):\n    {start}\n    for t in range({rounds}):"
    return LongProgram(f"{header}\n{loop}\n    return {results},\n", names)


def _operands(on_images, rows, width):
    """The shapes of activations, and with a leading 0 those of weights."""
    if on_images:
        image = rows, 64, 16, 16
        return {
            "h": image,
            "mask": image,
            "total": (64,),
            "bias": (0, 64),
            "filters": (0, 64, 64, 3, 3),
            "pointwise": (0, 64, 64, 1, 1),
            "depthwise": (0, 64, 1, 3, 3),
        }
    return {
        "h": (rows, width),
        "xs": (8, rows, width),
        "cache": (8, rows, width),
        "labels": (8, rows),
        "total": (width,),
        "bias": (0, width),
        "square": (0, width, width),
        "joined": (0, 2 * width, width),
        "gates": (0, 3 * width, width),
        "table": (0, 50, width),
        "wide": (0, width, 300 * width),
        "mixing": (0, 8, 8, 1, 1),
    }


def make_operands(program, on_images, rows, width, needs_gradients):
    """The activations and the weights, by name."""
    activations, weights = {}, {}
    for name in program.names:
        shape = _operands(on_images, rows, width)[name]
        if shape[0] == 0:
            terms = shape[1] if name in ("wide", "joined") else torch.Size(shape[2:]).numel()
            x = torch.randn(shape[1:]) / (8 if name == "bias" else terms**0.5)
            weights[name] = x.requires_grad_(needs_gradients)
        elif name in ("labels", "mask"):
            activations[name] = torch.randint(50 if name == "labels" else 2, shape)
        else:
            activations[name] = torch.randn(shape).requires_grad_(needs_gradients and name == "h")
    return activations, weights
