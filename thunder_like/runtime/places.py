"""A point in a program, with what has been compiled from there."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from thunder_like.capture import Change, History, Miss, Site, why_missed
from thunder_like.runtime.segments import Segment

# Once one step runs natively, what it gives usually changes too, and need not prove that again.
_MOST_REPEATS = 2
_NEVER_GENERALISED = (Change.MODE, Change.TYPE, Change.ARGUMENTS)


@dataclass
class Place:
    """Its compilations come in rounds. One ends at the limit, and the next tries something else."""

    history: History
    freezes: bool
    segments: list[Segment] = field(default_factory=list)  # oldest first
    order: list[Segment] = field(default_factory=list)  # in which they are tried
    causes: list[Miss] = field(default_factory=list)  # of all compilations but the first
    is_native: bool = False  # whether compiling has been given up
    compilations: int = 0  # in this round
    additions: int = 0  # in all rounds
    _round: list[Segment] = field(default_factory=list)
    # For each segment, the older ones that may take some of its calls, and so must come before it.
    _rivals: dict[Segment, set[Segment]] = field(default_factory=dict)
    _remedied: set[Any] = field(default_factory=set)

    def find(self, values: Sequence[Any]) -> tuple[Segment, Any] | None:
        """The first segment whose prologue passes, and what that gave."""
        for segment in self.order:
            if (found := segment.prologue(*values)) is not None:
                return segment, found
        return None

    def why_missed(self, values: Sequence[Any]) -> Miss | None:
        return why_missed([segment.guards for segment in self._round], values)

    def promote(self, segment: Segment) -> None:
        """Try it as early as can be, without changing which segment takes any call."""
        first, known = {segment, *self._rivals.get(segment, ())}, None
        while known != self.segments:  # another thread may be compiling
            known = self.segments.copy()
            self.order = sorted(known, key=lambda x: x not in first)

    def add(self, segment: Segment, cause: Miss | None, values: Sequence[Any]) -> None:
        """`values` are those for which it was compiled."""
        if cause is not None:
            self.causes.append(cause._replace(location=cause.location or segment.location))
        if (weights := segment.weights) is not None:
            self._drop(
                [x for x in self.segments if x.weights and x.weights.is_superseded_by(weights)]
            )
        rivals = self._rivals[segment] = set()
        for older in self.segments:
            miss = why_missed([older.guards], values)
            # A later round runs some step natively, and so lacks the guards that came from it.
            if older not in self._round or not miss or miss.change not in _NEVER_GENERALISED:
                rivals.update([older], self._rivals[older])
                older.miss_early(segment)
        self.segments.append(segment)
        self.order = [*self.order, segment]
        self._round.append(segment)
        self.compilations += 1
        self.additions += 1

    def commonest(self, miss: Miss) -> tuple[Miss, int]:
        """The latest of the most frequent kind of miss in this round, and how many there were."""
        misses = [miss, *self.causes[::-1][: self.compilations - 1]]
        kinds = [_kind(x) for x in misses]
        kind, count = Counter(kinds).most_common(1)[0]
        return misses[kinds.index(kind)], count

    def repeats(self, miss: Miss) -> bool:
        """Whether it has come often enough to act before the limit, given earlier trouble."""
        common, count = self.commonest(miss)
        return common is miss and count >= _MOST_REPEATS and miss.change is not Change.MODE

    def can_avoid(self, site: Site | None) -> bool:
        return site is not None and site.step not in self._remedied

    def begin_round(self, avoided: Site | None) -> None:
        """The old segments stay, since a checkpoint must find the one that its forward ran."""
        self._remedied.add(avoided and avoided.step)
        self._round, self.compilations = [], 0

    def stop_freezing(self) -> None:
        self.freezes = False
        self._drop([segment for segment in self.segments if segment.weights])
        self.begin_round(None)

    def _drop(self, segments: list[Segment]) -> None:
        """Each holds a copy of a model's weights, in reference cycles."""
        if segments:
            self.segments = [x for x in self.segments if x not in segments]
            self.order = [x for x in self.order if x not in segments]
            self._round = [x for x in self._round if x not in segments]
            self._rivals = {x: self._rivals[x].difference(segments) for x in self.segments}
            segments.clear()
            gc.collect()


def _kind(miss: Miss) -> Any:
    return miss.site.step if miss.site else miss.change
