"""Computes beforehand what a kernel would repeat for every row, such as channels' scales.

A table can also spell out a broadcast that keeps a short inner axis apart from the one around it,
so that vectors can span the two.
"""

from thunder_like.fusion.expressions import Node, Rewriter, count, load, walk
from thunder_like.fusion.materialization import MEMORY_COST, total_cost
from thunder_like.fusion.stages import Stage, Store, temporary_over
from thunder_like.ir.numbers import hint

_FEWEST_ELEMENTS = 1 << 15  # of a kernel, for another launch to pay
_FEWEST_REPEATS = 16
_SHORT_AXIS = 32
_WORTH_A_TABLE = 2 * MEMORY_COST + 2


def with_tables(stage: Stage) -> list[Stage]:
    """The stages that fill the tables, and then the one that reads them."""
    if stage.reduced or len(stage.axes) < 2 or hint(count(stage.axes)) < _FEWEST_ELEMENTS:
        return [stage]
    *outer, lane = stage.axes
    rows = max(outer, key=lambda member: hint(member.extent))
    if hint(rows.extent) < _FEWEST_REPEATS:
        return [stage]
    varying = [member for member in stage.nodes if rows in member.axes]
    operands = [x for member in varying if member.index is None for x in member.operands]
    repeated = [x for x in dict.fromkeys(operands) if rows not in x.axes]
    spanned = {lane}
    is_short = hint(lane.extent) < _SHORT_AXIS and outer[-1] is not rows
    if is_short and stage.continues(outer[-1], lane, stage.indices(varying)):
        spanned.add(outer[-1])
    else:
        repeated = [x for x in repeated if total_cost(walk([x])) > _WORTH_A_TABLE]
    tables: dict[tuple[Node, ...], list[Store]] = {}
    lookups = {}
    for x in repeated:
        if not spanned.isdisjoint(x.axes):
            axes = tuple([member for member in stage.axes if member in x.axes | spanned])
            place = temporary_over(axes, x.dtype)
            tables.setdefault(axes, []).append(Store(*place, x))
            lookups[x] = load(*place)
    filling = [Stage(list(axes), stores) for axes, stores in tables.items()]
    return [*filling, stage.rewritten(Rewriter({}, nodes=lookups)) if lookups else stage]
