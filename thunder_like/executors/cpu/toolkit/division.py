"""Divides sizes into parts, both in plans and in generated code."""

import math
from typing import Any, TypeAlias

Number: TypeAlias = Any  # an int in a plan, and a `Value` in a kernel


def parts(size: Number, part: Number) -> Number:
    """How many parts of that size it takes to cover `size`."""
    return (size + part - 1) // part


def round_up(size: Number, unit: Number) -> Number:
    return parts(size, unit) * unit


def even_part(size: int, most: int, unit: int = 1) -> int:
    """A multiple of `unit`, at most about `most`, that splits `size` into nearly equal parts."""
    part: int = round_up(parts(size, parts(size, max(most, 1))), unit)
    return part


def balanced(splits: int, pieces: int, threads: int) -> int:
    """At least so many splits of each piece of work that a few tasks divide among the threads."""
    is_few = pieces * splits < 8 * threads
    return int(round_up(splits, threads // math.gcd(pieces, threads))) if is_few else splits
