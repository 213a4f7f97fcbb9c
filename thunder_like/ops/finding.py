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
FINDING = frozenset({values, nonzero, unique, unique_consecutive, *VECTORS.values()})
