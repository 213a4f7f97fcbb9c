"""Compares jitted convolutional programs with eager."""

import re

import torch

import thunder_like

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def tensors(*shapes, grad=True):
    return [(torch.randn(shape) / 2).requires_grad_(grad) for shape in shapes]


def compare_call(jitted, function, inputs, close=CLOSE):
    """Results with their strides, and the gradients of the inputs that need one."""
    results = jitted(*inputs), function(*inputs)
    actual, expected = (list(y) if isinstance(y, tuple) else [y] for y in results)
    torch.testing.assert_close(actual, expected, check_stride=True, equal_nan=True, **close)
    if leaves := [x for x in inputs if x.requires_grad]:
        pairs = [pair for pair in zip(actual, expected, strict=True) if pair[1].requires_grad]
        cotangents = [torch.randint_like(y, -4, 5) / 4 for _, y in pairs]
        sides = zip(*pairs, strict=True)
        torch.testing.assert_close(
            *(torch.autograd.grad(y, leaves, cotangents) for y in sides), **close
        )


def compare(function, *inputs, close=CLOSE, **options):
    jitted = thunder_like.jit(function, fullgraph=True, **options)
    for _ in range(2):
        compare_call(jitted, function, inputs, close)
    return jitted


def forward_text(jitted):
    return str(thunder_like.last_traces(jitted)[-1])


def backward_text(jitted):
    return str(thunder_like.last_backward_traces(jitted)[-1])


def calls(text, name):
    """The calls of an operator in a trace's text, in fused regions too."""
    return re.findall(rf"= {re.escape(name)}(?:_\d+)?\(.*", text)
