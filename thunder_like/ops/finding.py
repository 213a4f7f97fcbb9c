"""Lines that find a number in a tensor's values, and lines that check one.

Note [Found numbers]
`item` and `nonzero` define a variable in the middle of a trace. No guard can read it, so whatever
is assumed about it becomes a *check*, which the line that finds it makes before anything uses it.
A check that fails runs the segment natively, so an assumption can cost time but never a result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like.ir import Symbol, Tag
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import leaves
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.ops.registry import aten

_TAGS = Tag.EFFECT | Tag.MAY_RAISE | Tag.EXACT_LAYOUT


class CheckFailed(Exception):
    """A tensor's values are not as the trace assumes."""


def _run_check(x: torch.Tensor, expected: bool) -> None:
    if bool(x) is not expected:
        raise CheckFailed(f"a condition is {not expected}")


check = Symbol("prims.check", _run_check, lambda x, expected: None, tags=_TAGS)


@functools.lru_cache(4096)
def _condition(text: str) -> Any:
    return eval(text, {"math": math})


def _finding(name: str, function: Callable[..., tuple[Any, Sequence[Any]]]) -> Symbol:
    """`function` returns tensors and numbers.

    The line's `assuming` is the text of a function of those numbers, and of the ones `given`.
    """

    def run(*args: Any, assuming: str = "", given: Sequence[Any] = (), **kwargs: Any) -> Any:
        tensors, numbers = function(*args, **kwargs)
        try:
            holds = not assuming or _condition(assuming)(*numbers, *given)
        except (ArithmeticError, ValueError):
            holds = False
        if not holds:
            raise CheckFailed(f"`{assuming.partition(': ')[2]}` does not hold for {[*numbers]}")
        return *tensors, *numbers

    return Symbol(f"finding.{name}", run, tags=_TAGS)


def _nonzero(x: torch.Tensor) -> Any:
    found = x.nonzero()
    count = found.shape[0]
    return [with_strides(found, (1, count))], [count]


def _vector(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    found = operator(*args, **kwargs)
    return [found.contiguous()], found.shape


def _distinct(operator: Any, /, x: torch.Tensor, *options: Any) -> Any:
    """Always with the inverse and the counts."""
    values, inverse, counts = operator(x, *options, True, True)
    return [values.contiguous(), inverse.reshape(x.shape).contiguous(), counts], values.shape


def _shaped(operator: Any, /, *args: Any, layouts: Sequence[Any], **kwargs: Any) -> Any:
    """A layout is a shape, with None for the size that is found, and an example's strides."""
    results, sizes = [], []
    for x, (shape, strides) in zip(leaves(operator(*args, **kwargs)), layouts, strict=True):
        if x.ndim != len(shape) or any(a not in (None, b) for a, b in zip(shape, x.shape)):  # noqa: B905
            raise CheckFailed(f"{operator} gave the shape {[*x.shape]}")
        if None in shape:
            sizes.append(x.shape[shape.index(None)])
            strides = strides_in_order(x.shape, dimension_order(strides))
        results.append(with_strides(x, strides))
    return results, sizes[:1]


def _answering(operator: Any, /, *args: Any, answer: bool, **kwargs: Any) -> Any:
    if operator(*args, **kwargs) is not answer:
        raise CheckFailed(f"{operator} is {not answer}")
    return (), ()


def _for_each(function: Callable[..., Any], *operators: Any) -> dict[Any, Symbol]:
    return {
        operator: _finding(
            operator.__name__.strip("_").partition(".")[0], functools.partial(function, operator)
        )
        for operator in operators
    }


values = _finding("values", lambda x: ((), x.reshape(-1).tolist() if x.ndim else [x.item()]))
nonzero = _finding("nonzero", _nonzero)
VECTORS = {
    symbol.operator: _finding(name, functools.partial(_vector, symbol.operator))
    for name, symbol in [
        ("repeats", aten.repeat_interleave.Tensor),
        ("bincount", aten.bincount.default),
    ]
}
unique = _finding("unique", functools.partial(_distinct, aten._unique2.default.operator))
unique_consecutive = _finding(
    "unique_consecutive", functools.partial(_distinct, aten.unique_consecutive.default.operator)
)
_ops = torch.ops.aten
# For each, the dimension of every result that has the size which is found.
FOUND_DIMS: dict[Any, Callable[[dict[str, Any]], Sequence[int | None]]] = {
    _ops.nonzero.default: lambda given: [0],
    aten._ctc_loss.Tensor.operator: lambda given: [None, 2],
    _ops.linalg_lstsq.default: lambda given: [None] * 4,
    **dict.fromkeys(
        [aten._unique2.default.operator, _ops.unique_dim.default, _ops.unique_consecutive.default],
        lambda given: [given.get("dim"), None, None if given.get("dim") is None else 0],
    ),
}
SHAPED = _for_each(_shaped, *FOUND_DIMS)
ANSWERING = _for_each(_answering, _ops.equal.default, _ops.allclose.default)
FINDING = frozenset({values, nonzero, unique, unique_consecutive}).union(
    VECTORS.values(), SHAPED.values(), ANSWERING.values()
)
