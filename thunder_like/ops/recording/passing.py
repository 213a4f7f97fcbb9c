"""Carries a symbolic number past torch's parser, to a parameter that takes only plain ones.

The function is called with the number's hint, and the operator gets the symbol back on arrival.
That is right only if the function does nothing with the number but hand it on, so each is listed.
"""

import contextvars
import functools
from dataclasses import dataclass
from typing import Any

from thunder_like import torch_internals
from thunder_like.ir import NumberProxy, Symbol
from thunder_like.ir.numbers import specialize
from thunder_like.ops.registry import SUBSTITUTES, bind
from thunder_like.ops.symbolic import from_torch


@dataclass
class _Passage:
    operator: Any
    numbers: dict[int, NumberProxy]  # by position
    has_arrived: bool = False


_passage: contextvars.ContextVar[_Passage | None] = contextvars.ContextVar("passage", default=None)


def passes(function: Any, symbol: Symbol, *names: str) -> None:
    """The function takes these parameters in the same positions as the operator that it calls."""
    parameters = enumerate(torch_internals.schema(symbol.operator).arguments)
    positions = {x.name: position for position, x in parameters if x.name in names}
    SUBSTITUTES[function] = functools.partial(_call, function, symbol.operator, positions)


def _call(
    function: Any, operator: Any, positions: dict[str, int], /, *args: Any, **kwargs: Any
) -> Any:
    given, passage = list(args), _Passage(operator, {})
    for name, position in positions.items():
        number = from_torch(args[position] if position < len(args) else kwargs.get(name))
        if isinstance(number, NumberProxy):
            passage.numbers[position] = number
            if position < len(args):
                given[position] = number.hint
            else:
                kwargs[name] = number.hint
    token = _passage.set(passage)
    try:
        return function(*given, **kwargs)
    finally:
        _passage.reset(token)
        if not passage.has_arrived:  # the call went another way, with the hints as constants
            for number in passage.numbers.values():
                specialize(number)


def with_passed_numbers(operator: Any, args: Any) -> Any:
    """The positional arguments of an operator that a call has reached."""
    passage = _passage.get()
    if passage is None or operator is not passage.operator or not passage.numbers:
        return args
    passage.has_arrived = True
    count = max(len(args), max(passage.numbers) + 1)  # torch leaves out default values
    values = [value for _, value in bind(operator, args, {})][:count]
    return tuple(passage.numbers.get(position, value) for position, value in enumerate(values))
