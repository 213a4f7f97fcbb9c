"""Symbolic integers and floats.

Note [Comparing numbers]
Proxies behave like the numbers they stand for. `==`, `<`, `bool()` and `int()` answer from the
value seen while tracing (the hint) and leave a guard, unless bounds already settle the question.
Once the guards are written the environment is sealed, and an unsettled question raises
`SealedError`. Code that only wants to optimise asks `same` or `bounds`, which never guard.
Equal expressions are one object, so proxies can be dictionary keys.
"""

from thunder_like.ir.numbers.arithmetic import apply, maximum, minimum
from thunder_like.ir.numbers.environment import Environment, SealedError, usual_sizes
from thunder_like.ir.numbers.values import (
    COMPARISONS,
    FUNCTIONS,
    Atom,
    FloatProxy,
    IntegerProxy,
    Number,
    NumberProxy,
    Size,
    bounds,
    current,
    hint,
    is_found,
    is_loose,
    same,
    source,
    specialize,
    variables_in,
)

__all__ = [
    "COMPARISONS",
    "FUNCTIONS",
    "Atom",
    "Environment",
    "FloatProxy",
    "IntegerProxy",
    "Number",
    "NumberProxy",
    "SealedError",
    "Size",
    "apply",
    "bounds",
    "current",
    "hint",
    "is_found",
    "is_loose",
    "maximum",
    "minimum",
    "same",
    "source",
    "specialize",
    "usual_sizes",
    "variables_in",
]
