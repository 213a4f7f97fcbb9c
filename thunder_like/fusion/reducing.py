"""The stages of one reduction. See Note [Two kinds of reduction]."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from thunder_like.fusion import expressions
from thunder_like.fusion.evaluation import REDUCTIONS
from thunder_like.fusion.expressions import (
    Index,
    Node,
    Rewriter,
    along,
    apply,
    convert,
    count,
    load,
    number,
    reduce,
)
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.stages import Stage, Store, temporary_over
from thunder_like.ir import Size, Symbol
from thunder_like.launch.plan import Buffer
from thunder_like.ops import prims
from thunder_like.ops.dtypes import wide_dtype


def reduction_stages(
    prim: Symbol, x: Node, domain: Stage, targets: Sequence[tuple[Buffer, Index]], policy: Policy
) -> list[Stage]:
    """`domain` is a stage without stores, and `targets` says where each result goes."""
    wide = convert(x, wide_dtype(x.dtype))
    shares = policy.shares(domain) if expressions.at_most(1, count(domain.reduced)) else None
    length = count(domain.reduced)
    if prim is not prims.var_mean and type(length) is int and 1 < length <= policy.longest_unrolled:
        stages = [Stage([member for member in domain.axes if member not in domain.reduced], [])]
        values = [
            _unrolled(REDUCTIONS[prim], wide, [n for n in domain.axes if n in domain.reduced])
        ]
    elif shares is None:
        stages, values = [domain], _reduce_at_once(prim, wide, domain.reduced)
    else:
        stages, values = _reduce_in_shares(prim, wide, domain, *shares, policy)
    stores = [Store(*t, convert(v, x.dtype)) for t, v in zip(targets, values, strict=True)]
    return [*stages[:-1], replace(stages[-1], stores=stores)]


def _unrolled(combining: str, x: Node, axes: Sequence[Node]) -> Node:
    points = itertools.product(*(range(member.extent) for member in axes))
    terms = [
        Rewriter(dict(zip(axes, map(expressions.constant, point), strict=True))).node(x)
        for point in points
    ]
    start = [number(0, x.dtype)] if combining == "add" else []  # a sum of -0.0 is 0.0
    return functools.reduce(functools.partial(apply, combining), start + terms)


def _reduce_in_shares(
    prim: Symbol, x: Node, domain: Stage, shared: frozenset[Node], shares: Size, policy: Policy
) -> tuple[list[Stage], list[Node]]:
    """The last stage combines the shares, and has yet to store the values."""
    combining, share = REDUCTIONS[prim], expressions.axis("share", shares)
    stages, terms = [], [x]
    if prim is prims.var_mean:
        pivot = _typical_value(x, domain.reduced)
        if policy.has_cheap_launches:
            rows = [member for member in domain.axes if member not in domain.reduced]
            place = temporary_over(rows, x.dtype)
            stages.append(Stage(rows, [Store(*place, pivot)]))
            pivot = load(*place)
        distance = apply("sub", x, pivot)
        terms = [distance, apply("mul", distance, distance)]
    axes = [share, *(member for member in domain.axes if member not in shared)]
    pairs = [(temporary_over(axes, x.dtype), term) for term in terms]
    if domain.axes[-1] in shared:
        stores = [Store(*place, reduce(combining, term)) for place, term in pairs]
        stages.append(Stage(domain.axes, stores, shared, shared, share))
    else:
        stores = [Store(*place, term, combining) for place, term in pairs]
        stages.append(Stage(domain.axes, stores, shared=shared, share=share))
    stages.append(Stage(axes, [], (domain.reduced - shared) | {share}))
    parts = [load(*place) for place, _ in pairs]
    if prim is not prims.var_mean:
        return stages, [reduce(combining, *parts)]
    distances, squares = (reduce(combining, convert(part, torch.float64)) for part in parts)
    return stages, _moments(
        convert(pivot, torch.float64), distances, squares, count(domain.reduced)
    )


def _typical_value(x: Node, reduced: frozenset[Node]) -> Node:
    """The median of three samples from the inside of each row, which is hardly an outlier."""
    a, b, c = (
        Rewriter({n: expressions.constant(n.extent * eleventh // 11) for n in reduced}).node(x)
        for eleventh in (3, 5, 9)
    )
    low, high = apply("minimum", a, b), apply("maximum", a, b)
    return _finite_or_zero(apply("maximum", low, apply("minimum", high, c)))


def _finite_or_zero(x: Node) -> Node:
    is_finite = apply("lt", apply("abs", x), number(math.inf, x.dtype))
    return apply("where", is_finite, x, number(0, x.dtype))


def _reduce_at_once(prim: Symbol, x: Node, reduced: frozenset[Node]) -> list[Node]:
    def total(value: Node) -> Node:
        return reduce(REDUCTIONS[prim], value) if reduced else value

    if prim is not prims.var_mean:
        return [(_sum_of_one_hot(x, reduced) if prim is prims.sum else None) or total(x)]
    length = count(reduced)
    pivot = _finite_or_zero(apply("div", total(x), number(length, x.dtype)))
    distance = apply("sub", x, pivot)
    return _moments(pivot, total(distance), total(apply("mul", distance, distance)), length)


def _sum_of_one_hot(x: Node, reduced: frozenset[Node]) -> Node | None:
    """That of `where(position == label, value, 0)` needs no loop, as in a loss's gradient."""
    if x.operation != "where" or x.operands[0].operation != "eq" or len(reduced) != 1:
        return None
    (axis,), (condition, value, other) = reduced, x.operands
    position, label = condition.operands
    if position is not expressions.node("index", torch.int64, index=along(axis)):
        return None
    if other is not number(0, x.dtype) or axis in label.axes | value.axes:
        return None
    ends = (
        apply("ge", label, number(0, label.dtype)),
        apply("lt", label, number(axis.extent, label.dtype)),
    )
    return apply("where", apply("bitwise_and", *ends), apply("add", value, other), other)


def _moments(pivot: Node, distances: Node, squares: Node, length: Size) -> list[Node]:
    """The variance and the mean, from sums measured from a value near the mean."""
    divisor = number(length, pivot.dtype)
    shift = apply("div", distances, divisor)
    variance = apply("sub", apply("div", squares, divisor), apply("mul", shift, shift))
    return [apply("maximum", variance, number(0, pivot.dtype)), apply("add", pivot, shift)]
