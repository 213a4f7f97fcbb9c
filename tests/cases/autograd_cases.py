"""Autograd: each case takes `jit`, and returns what is compared."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.checking import gradients, leaf, small_network
from tests.interpreter.corpus import attempt

# Custom autograd functions


def custom_backward_replaces_the_true_derivative(jit):
    """A rounding function passes a scaled, windowed gradient straight through."""

    class Quantize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, strength):
            ctx.save_for_backward(x)
            ctx.strength = strength
            return x.round()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * (x.abs() < 1) * ctx.strength, None

    f, out = jit(lambda x, strength: Quantize.apply(x, strength) * x), []
    for strength in (2.0, 2.0, -3.0):
        x = leaf(6)
        out.append(torch.autograd.grad(f(x, strength).sum(), x))
    return out


def custom_function_that_writes_in_place_joins_the_graph(jit):
    """A function marks its argument dirty, and its return value is not used."""

    class ShiftAndFlipGrad(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t):
            ctx.mark_dirty(t)
            return t.add_(1)

        @staticmethod
        def backward(ctx, grad):
            return -grad

    def run(x):
        hidden = x.sin()
        ShiftAndFlipGrad.apply(hidden)
        return hidden.square().sum()

    f = jit(run)
    return [(y := f(x), torch.autograd.grad(y, x)) for x in (leaf(3), leaf(3), leaf(3))]


# Activation checkpointing


def checkpointed_block_gives_parameter_gradients(jit):
    """Parameters used only inside a checkpointed block get their gradients."""
    model, out = small_network(), []
    f = jit(lambda x: checkpoint(model, x * 2, use_reentrant=False).square().sum())
    for _ in range(3):
        x = leaf(2, 3)
        f(x).backward()
        out.append((x.grad, gradients(model)))
    return out


def checkpointed_dropout_recomputes_the_same_mask(jit):
    """The mask that backward recomputes is the one that forward used."""

    def block(x):
        return F.dropout(x, 0.5) * x

    f, out = jit(lambda x: checkpoint(block, x, use_reentrant=False)), []
    for _ in range(3):
        x = torch.ones(128, requires_grad=True)
        y = f(x)
        y.sum().backward()
        out.append((torch.allclose(x.grad, 2 * y), 25 < int(y.count_nonzero()) < 103))
    return out


# Hooks


def forward_hook_added_and_removed_later_is_seen(jit):
    """A hook is put on an inner layer after two calls and then taken off."""
    model, seen = small_network(), []
    f, x = jit(model), torch.randn(2, 3)

    def record_and_negate(module, args, output):
        seen.append(output.detach())
        return -output

    out = [f(x), f(x)]
    with model[1].register_forward_hook(record_and_negate):
        out += [f(x), f(x + 1)]
    return out, f(x), seen


def intermediate_hook_and_retain_grad_work(jit):
    """An intermediate has its gradient clipped by a hook and retained."""

    def run(x):
        hidden = x * 3
        hidden.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
        hidden.retain_grad()
        return hidden.square().sum(), hidden

    f, out = jit(run), []
    for _ in range(3):
        x = leaf(4)
        loss, hidden = f(x)
        loss.backward()
        out.append((x.grad, hidden.grad))
    return out


# Tied weights


def tied_embedding_trains_as_one_parameter(jit):
    """An embedding tied to the output layer gets both gradients and stays tied."""
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    f, losses = jit(model), []
    optimizer = torch.optim.SGD(f.parameters(), lr=0.1)
    tokens = torch.tensor([0, 3, 3, 1])
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(f(tokens), tokens.roll(1)))
        losses[-1].backward()
        optimizer.step()
    return losses, list(f.parameters()), model[1].weight is model[0].weight


# Double backward


def gradient_penalty_reaches_parameters(jit):
    """A loss built from an input gradient is differentiated again."""
    model, out = small_network(), []
    f = jit(model)
    for _ in range(3):
        x = leaf(2, 3)
        y = f(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        (y.mean() + slope.square().sum()).backward()
        out.append((slope, gradients(model)))
    return out


# Retained and freed graphs


def graph_can_be_retained_after_plain_steps(jit):
    """Two ordinary steps come before one that runs backward twice."""
    model = nn.Sequential(nn.Linear(3, 4), nn.GELU(), nn.LayerNorm(4), nn.Linear(4, 2))
    f, out = jit(model), []
    for retain in (False, False, True):
        y = f(torch.randn(2, 3))
        y[:, 0].mean().backward(retain_graph=retain)
        if retain:
            y[:, 1].mean().backward()
        out.append(gradients(model))
    return out


def backward_through_freed_graph_raises(jit):
    """A second backward without retain_graph raises and leaves the gradient alone."""
    f, out = jit(lambda x: x.tanh().square().sum()), []
    for _ in range(3):
        x = leaf(3)
        loss = f(x)
        loss.backward()
        out.append((attempt(loss.backward), x.grad))
    return out


# Unused outputs and missing gradients


def unused_head_keeps_grad_none(jit):
    """Parameters behind an output that the loss ignores get None, not zeros."""
    heads = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 1)])
    f, out = jit(lambda x: [head(x) for head in heads]), []
    for used in (0, 0, 1):
        f(torch.randn(2, 3))[used].sum().backward()
        out.append(gradients(heads))
    return out


def no_grad_block_and_detach_cut_the_graph(jit):
    """Only the outputs and inputs that eager connects take part in backward."""

    def run(student, teacher):
        with torch.no_grad():
            target = teacher.softmax(0)
        error = student - target
        return error.square().sum(), error.detach(), target

    f, out = jit(run), []
    for _ in range(3):
        student, teacher = leaf(3), leaf(3)
        results = f(student, teacher)
        results[0].backward()
        out.append((results, student.grad, teacher.grad))
    return out
