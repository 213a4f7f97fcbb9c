"""`grad` and `vjp`: functions whose one trace holds a forward and its backward."""

import collections
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from thunder_like.capture.torch.pullback import run_and_pull_back
from thunder_like.jitting import jit


def vjp(f: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Return a jitted `g(primals, cotangents)` that gives `f(*primals)` and the primals' gradients.

    `cotangents` holds a tensor for each tensor that `f` returns. Tensors may be nested in tuples,
    lists and dictionaries. The gradients are laid out like `primals`, with None for all that is
    not a floating-point tensor. `options` are those of `jit`.
    """
    _require_callable(f)

    def vjp_of_function(primals: Sequence[Any], cotangents: Any) -> Any:
        if not isinstance(primals, tuple | list):
            raise TypeError("`primals` is a tuple of the function's arguments")
        return _differentiate(f, primals, lambda outputs: _checked(outputs, _tensors(cotangents)))

    return jit(vjp_of_function, **options)


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, **options: Any
) -> Callable[..., Any]:
    """Return a jitted function that gives the gradient of `f`, which returns one real number.

    The gradient is that of the positional argument `argnums`, or a tuple if that is a sequence.
    `options` are those of `jit`.
    """
    _require_callable(f)
    is_single = isinstance(argnums, int)
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)
    if len(set(positions)) != len(positions) or any(position < 0 for position in positions):
        raise ValueError(f"`argnums` must be distinct positions, not {argnums!r}")

    def grad_of_function(*args: Any, **kwargs: Any) -> Any:
        def restricted(*chosen: Any) -> Any:
            arguments = list(args)
            for position, value in zip(positions, chosen, strict=True):
                arguments[position] = value
            loss = f(*arguments, **kwargs)
            if not (isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.is_floating_point()):
                raise TypeError("grad needs a function that returns one real number; see vjp")
            return loss

        if max(positions, default=-1) >= len(args):
            raise TypeError(f"`argnums` is {argnums}, but {len(args)} arguments were given")
        primals = tuple([args[position] for position in positions])
        _, gradients = _differentiate(restricted, primals, lambda y: [torch.ones_like(y[0])])
        return gradients[0] if is_single else gradients

    return jit(grad_of_function, **options)


def _require_callable(f: Any) -> None:
    if not callable(f):
        raise TypeError(f"expected a function or a module, not a {type(f).__name__}")


def _differentiate(f: Any, primals: Sequence[Any], seed: Callable[[Any], Any]) -> Any:
    def run(copies: list[torch.Tensor]) -> Any:
        result = f(*_refilled(primals, _is_differentiable, iter(copies), lambda other: other))
        outputs = _tensors(result)
        return result, outputs, seed(outputs)

    wanted = [x for x in _tensors(primals) if _is_differentiable(x)]
    result, outputs, gradients = run_and_pull_back(run, wanted)
    return (
        _refilled(result, torch.is_tensor, iter(outputs), lambda other: other),
        _refilled(primals, _is_differentiable, iter(gradients), lambda other: None),
    )


def _checked(outputs: list[torch.Tensor], cotangents: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(outputs) != len(cotangents):
        raise ValueError(f"{len(outputs)} tensors were returned, for {len(cotangents)} cotangents")
    for x, cotangent in zip(outputs, cotangents, strict=True):
        if (x.shape, x.dtype, x.device) != (cotangent.shape, cotangent.dtype, cotangent.device):
            raise ValueError("a cotangent must have the shape, dtype and device of its result")
    return cotangents


def _is_differentiable(value: Any) -> bool:
    return torch.is_tensor(value) and (value.is_floating_point() or value.is_complex())


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, tuple | list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [x for item in items for x in _tensors(item)]
    return [value] if torch.is_tensor(value) else []


def _refilled(value: Any, is_replaced: Any, new: Iterator[Any], otherwise: Any) -> Any:
    if isinstance(value, dict):
        # `copy` would take an `OrderedDict` apart in native code, which is a break.
        twin = value.copy() if type(value) is collections.OrderedDict else copy.copy(value)
        for key, item in value.items():
            twin[key] = _refilled(item, is_replaced, new, otherwise)
        return twin
    if not isinstance(value, tuple | list):
        return next(new) if is_replaced(value) else otherwise(value)
    items = [_refilled(item, is_replaced, new, otherwise) for item in value]
    kind: Any = type(value)
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
