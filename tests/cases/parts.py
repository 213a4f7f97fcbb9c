"""What the cases have in common."""

import torch
from torch import nn

NAN, INF = float("nan"), float("inf")


def error_name(fn, *args):
    """Return the name of the exception that the call raises, or None."""
    try:
        fn(*args)
    except Exception as error:
        return type(error).__name__
    return None


def new_leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def new_mlp():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def take_grads(module):
    """Return the module's gradients by name and reset them to None."""
    grads = {name: p.grad for name, p in module.named_parameters()}
    module.zero_grad(set_to_none=True)
    return grads


def buffer_copies(module):
    return {name: b.clone() for name, b in module.named_buffers()}
