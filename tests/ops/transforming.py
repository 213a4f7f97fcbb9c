"""Derivatives and batching around any function, to be traced together with it."""

import torch


def _is_float(x):
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def _of_floats(function, args, kwargs):
    """The function of only its arguments that are tensors of floats, and those."""
    places = [place for place, x in enumerate(args) if _is_float(x)]

    def inner(*floats):
        given = dict(zip(places, floats, strict=True))
        results = function(*(given.get(place, x) for place, x in enumerate(args)), **kwargs)
        results = results if isinstance(results, (tuple, list)) else [results]
        return tuple(x for x in results if isinstance(x, torch.Tensor))

    return inner, tuple(args[place] for place in places)


def _loss(results):
    return sum(x.sin().sum() for x in results if x.is_floating_point())


def autograd_grad(function):
    def differentiated(*args, **kwargs):
        inner, floats = _of_floats(function, args, kwargs)
        own = [x.clone().requires_grad_() for x in floats]
        loss = _loss(inner(*(x.clone() for x in own)))
        found = torch.autograd.grad(loss, own, create_graph=True, materialize_grads=True)
        # A history that starts only at tensors which the trace made cannot leave it.
        return found if all(x.requires_grad for x in floats) else tuple(x.detach() for x in found)

    return differentiated


def grad(function):
    def differentiated(*args, **kwargs):
        inner, floats = _of_floats(function, args, kwargs)
        return torch.func.grad(lambda floats: _loss(inner(*(x.clone() for x in floats))))(floats)

    return differentiated


def jvp(function):
    def differentiated(*args, **kwargs):
        inner, floats = _of_floats(function, args, kwargs)
        floats = tuple(x.clone() for x in floats)
        return torch.func.jvp(inner, floats, tuple(x.cos() for x in floats))[1]

    return differentiated


def vmap(function):
    def batched(*args, **kwargs):
        inner, floats = _of_floats(function, args, kwargs)
        return torch.func.vmap(inner, -1)(*(torch.stack([x, x * 0.5], -1) for x in floats))

    return batched


TRANSFORMS = [autograd_grad, grad, jvp, vmap]
BY_NAME = {transform.__name__: transform for transform in TRANSFORMS}
