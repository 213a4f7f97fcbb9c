"""The activations that products and convolutions can apply as they store their results."""

import math
from collections.abc import Callable

from thunder_like.executors.cpu.native import Value
from thunder_like.executors.cpu.toolkit import mathematics
from thunder_like.ir import BoundSymbol


def _hardswish(x: Value) -> Value:
    return x * x.function.minimum(6.0, x.function.maximum(0.0, x + 3.0)) * (1 / 6)


# By the names of their operators. Each is too long to be in every kernel.
CURVES: dict[str, Callable[[Value], Value]] = {
    "hardswish": _hardswish,
    "silu": lambda x: x * mathematics.sigmoid(x),
    "gelu": lambda x: x * 0.5 * (mathematics.erf(x * math.sqrt(0.5)) + 1.0),
}
ACTIVATIONS = CURVES | {"relu": lambda x: x.function.maximum(0.0, x)}


def activation_of(line: BoundSymbol) -> str | None:
    """The name of the one that a line applies."""
    name = line.symbol.name.removeprefix("aten.")
    is_plain = line.symbol.is_aten and line.kwargs.get("approximate", "none") == "none"
    return name if is_plain and name in ACTIVATIONS else None
