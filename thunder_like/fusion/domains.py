"""Lays the domains of two stages over one another, and joins the axes of one."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from thunder_like.fusion import expressions
from thunder_like.fusion.expressions import (
    Index,
    Node,
    Rewriter,
    along,
    combine,
    count,
    exact_quotient,
)
from thunder_like.fusion.stages import Stage
from thunder_like.ir import Size
from thunder_like.ir.numbers import hint, same

_HIGHEST_COST = 700  # memory is no longer what limits such a kernel
_MOST_BUFFERS = 32
_TINY = 4096  # elements, for which saving a launch is reason enough to merge


def merged_stage(early: Stage, late: Stage) -> Stage | None:
    if early.cost + late.cost > _HIGHEST_COST:
        return None
    if len({*early.buffers, *late.buffers}) > _MOST_BUFFERS:
        return None
    splits = _common_axes(early, late)
    if splits is None:
        return None
    early = _with_axes(early, splits[0])
    known = {(s.buffer, s.index): s.value for s in early.stores if not s.combine}
    known = {place: value for place, value in known.items() if place[0] not in early.overwrites}
    late = _with_axes(late, splits[1])
    if not _have_compatible_roles(early, late):
        return None
    is_related = False
    for buffer, indices in late.loads.items():
        if buffer in early.stored and buffer not in early.overwrites:
            if any((buffer, index) not in known for index in indices):
                return None
            is_related = True
        is_related = is_related or not indices.isdisjoint(early.loads.get(buffer, ()))
    axes = max(early.axes, late.axes, key=len)
    if not is_related and hint(count(axes)) > _TINY:
        return None
    if not early.stored.keys().isdisjoint(late.loads):
        late = late.rewritten(Rewriter({}, known))
    merged = Stage(
        axes,
        early.stores + late.stores,
        early.reduced | late.reduced,
        early.shared | late.shared,
        early.share or late.share,
        early.overwrites | late.overwrites,
    )
    return merged if _overwrites_safely(merged) else None


def _overwrites_safely(stage: Stage) -> bool:
    """Whether each element that it overwrites is read only at the point that does so."""
    return all(len(stage.stored[b].union(stage.loads.get(b, ()))) == 1 for b in stage.overwrites)


def _have_compatible_roles(first: Stage, second: Stage) -> bool:
    """See Note [Two kinds of reduction]."""
    if first.reduced and second.reduced:
        kinds = [(stage.reduced, stage.reduced == stage.shared) for stage in (first, second)]
        if kinds[0] != kinds[1]:
            return False
    if first.share and second.share:
        return first.share is second.share and first.shared == second.shared
    sharing, other = (first, second) if first.share else (second, first)
    if not sharing.share or not other.reduced or sharing.reduced:
        return True
    return sharing.axes[-1] in other.reduced and sharing.shared.isdisjoint(other.reduced)


Splits = dict[Node, list[Node]]  # the axes, outermost first, that each old one becomes


def _common_axes(first: Stage, second: Stage) -> tuple[Splits, Splits] | None:
    """Lay one's domain over the other's, or over just the rows of the other's reduction."""
    if same(count(first.axes), count(second.axes)):
        return _refine(first.axes, second.axes)
    for large, small in ((first, second), (second, first)):
        rows = [member for member in large.axes if member not in large.reduced]
        has_rows = large.reduced and large.reduced != large.shared
        if (
            has_rows
            and not (small.reduced or small.shared)
            and same(count(rows), count(small.axes))
        ):
            splits = _refine(rows, small.axes)
            return splits if splits is None or large is first else (splits[1], splits[0])
    return None


def _refine(first: list[Node], second: list[Node]) -> tuple[Splits, Splits] | None:
    """Split two lists of axes until they agree, reusing those of the first where possible."""
    splits: tuple[Splits, Splits] = ({a: [] for a in first}, {a: [] for a in second})
    pending = [[(member, member.extent) for member in axes] for axes in (first, second)]
    while all(pending):
        heads = [axes.pop() for axes in pending]
        extent: Size = min((left for _, left in heads), key=hint)
        old = heads[0][0]
        is_whole = same(extent, old.extent) and not splits[0][old]
        new = old if is_whole else expressions.axis((old, "part", len(splits[0][old])), extent)
        for (member, left), axes, split in zip(heads, pending, splits, strict=True):
            rest = exact_quotient(left, extent)
            if rest is None:
                return None
            split[member].insert(0, new)
            if not same(rest, 1):
                axes.append((member, rest))
    return None if any(pending) else splits


def _with_axes(stage: Stage, splits: Splits) -> Stage:
    changed = {old: new for old, new in splits.items() if new != [old]}
    if not changed:
        return stage

    def renamed(axes: Iterable[Node]) -> list[Node]:
        return [new for old in axes for new in changed.get(old, [old])]

    return replace(
        stage.rewritten(Rewriter({old: _flattened(new) for old, new in changed.items()})),
        axes=renamed(stage.axes),
        reduced=frozenset(renamed(stage.reduced)),
        shared=frozenset(renamed(stage.shared)),
    )


def _flattened(axes: Sequence[Node]) -> Index:
    return combine([(along(a), count(axes[place + 1 :])) for place, a in enumerate(axes)])


def coalesced(stage: Stage) -> Stage:
    """Make one axis of neighbours that every index steps through as one."""
    indices = stage.indices(stage.nodes)
    runs: list[list[Node]] = []
    for member in stage.axes:
        if runs and stage.continues(runs[-1][-1], member, indices):
            runs[-1].append(member)
        else:
            runs.append([member])
    splits: Splits = {}
    for *outer, inner in runs:
        if outer:
            splits |= {member: [] for member in outer}
            splits[inner] = [expressions.axis((inner, "run"), count([*outer, inner]))]
    return _with_axes(stage, splits)
