"""Compares a jitted model with eager, taking float64 as the truth."""

import copy

import torch

import thunder_like
from thunder_like.ir.proxies import leaves


def without_randomness(model):
    for module in model.modules():
        for name in ("p", "drop_prob", "drop_rate", "dropout", "attention_dropout"):
            if type(getattr(module, name, None)) is float:
                setattr(module, name, 0.0)
    return model


def flat(tensors):
    return torch.cat([x.detach().cpu().double().flatten() for x in tensors] or [torch.zeros(1)])


def step(model, args, kwargs, dtype=torch.float32, autocast=False):
    """The outputs, the gradients and the buffers, each as one vector."""
    args = [x.to(dtype) if x.is_floating_point() else x for x in args]
    kwargs = {k: x.to(dtype) if x.is_floating_point() else x for k, x in kwargs.items()}
    model.zero_grad()
    device = next(model.parameters()).device.type
    with torch.set_grad_enabled(model.training), torch.autocast(device, torch.bfloat16, autocast):
        result = model(*args, **kwargs)
    result = dict(result) if isinstance(result, dict) else result
    outputs = [x for x in leaves(result) if isinstance(x, torch.Tensor)]
    if model.training:
        seeded = torch.Generator().manual_seed(1)
        sum(
            (x * torch.randn(x.shape, generator=seeded).to(device)).sum() for x in outputs
        ).backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    return {
        "outputs": flat(outputs),
        "gradients": flat(gradients),
        "buffers": flat(model.buffers()),
    }


def assert_as_accurate(got, eager, exact):
    """Outputs and buffers within 3 times eager's own error; gradients, which jump, within 10."""
    for part, truth in exact.items():
        assert got[part].shape == truth.shape, part
        ours, theirs = ((x[part] - truth).norm() / (truth.norm() or 1) for x in (got, eager))
        assert ours <= (10 if part == "gradients" else 3) * theirs + 1e-6, (part, ours, theirs)


def assert_one_accurate_trace(model, args, kwargs, **options):
    jitted = thunder_like.jit(copy.deepcopy(without_randomness(model)), fullgraph=True, **options)
    exact = copy.deepcopy(model).double()
    for _ in range(3):
        results = step(jitted, args, kwargs), step(model, args, kwargs)
        assert_as_accurate(*results, step(exact, args, kwargs, torch.float64))
    assert thunder_like.cache_hits(jitted) >= 1
    return jitted
