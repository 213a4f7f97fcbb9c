"""Merges stages into kernels, so that what one stores or loads the next finds in a register."""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from thunder_like.fusion.domains import coalesced, merged_stage
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.stages import Stage
from thunder_like.launch.plan import Buffer

# These keep the work for one stage from growing with the length of the program.
_MOST_CANDIDATES = 6
_LATEST_USERS = 24  # of a buffer that every step of a loop reads
_LONGEST_SEARCH = 128  # kernels


def merge_stages(stages: Sequence[Stage], policy: Policy) -> list[Stage]:
    """Fewer stages with the same effect, in a valid order and with as few axes as possible."""
    graph = _Graph(policy)
    for stage in stages:
        graph.add(stage)
    kept: list[Stage] = []
    loaded: set[Buffer] = set()
    for stage in reversed(graph.in_order()):
        stores = [s for s in stage.stores if s.buffer in loaded or not s.buffer.is_temporary]
        if stores:
            kept.append(coalesced(replace(stage, stores=stores)))
            loaded.update(kept[-1].loads)
    return kept[::-1]


class _Graph:
    """Kernels, each under the number of its first stage, and what each must follow."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.kernels: dict[int, Stage] = {}
        self.needs: dict[int, set[int]] = {}
        self.followers: dict[int, set[int]] = {}
        self.depths: dict[int, int] = {}  # each is greater than those of the kernel's needs
        self.makers: dict[Buffer, list[int]] = {}
        self.users: dict[Buffer, list[int]] = {}
        self.merged_into: list[int] = []

    def add(self, stage: Stage) -> None:
        number = len(self.merged_into)
        self.merged_into.append(number)
        needs: set[int] = set()
        gains: dict[int, int] = {}
        for buffer in stage.buffers:
            users, makers = self.users.setdefault(buffer, []), self.makers.setdefault(buffer, [])
            made = set(
                map(self._find, makers if buffer in stage.loads else makers[-_LATEST_USERS:])
            )
            for other in made.union(map(self._find, users[-_LATEST_USERS:])):
                gains[other] = gains.get(other, 0) + buffer.elements_hint * (1 + (other in made))
            # Stages that overwrite come last, and every load is of an input's old values.
            if buffer in stage.overwrites:
                needs.update(map(self._find, users))
            elif buffer in stage.loads:
                needs |= made
            else:
                makers.append(number)
            users.append(number)
        self.kernels[number], self.needs[number], self.followers[number] = stage, needs, set()
        self.depths[number] = 1 + max(map(self.depths.__getitem__, needs), default=0)
        for other in needs:
            self.followers[other].add(number)
        for other in sorted(gains, key=lambda other: (-gains[other], -other))[:_MOST_CANDIDATES]:
            number = self._try_to_merge(other, number)

    def _find(self, number: int) -> int:
        while self.merged_into[number] != number:
            number = self.merged_into[number]
        return number

    def _may_be_separated(self, first: int, second: int) -> bool:
        """Whether a third kernel must run between the two, or the search for one grew too long."""
        early, late = sorted((first, second), key=self.depths.__getitem__)
        pending, seen = [late], {late}
        while pending and len(seen) <= _LONGEST_SEARCH:
            needs = self.needs[member := pending.pop()]
            if member != late and early in needs:
                return True
            found = {n for n in needs if self.depths[n] > self.depths[early]} - seen
            seen |= found
            pending += found
        return bool(pending)

    def _try_to_merge(self, other: int, number: int) -> int:
        early, late = (number, other) if number in self.needs[other] else (other, number)
        if self._may_be_separated(early, late):
            return number
        merged = merged_stage(self.kernels[early], self.kernels[late])
        if merged is None or not self.policy.allows(merged):
            return number
        kept, gone = sorted((other, number))
        self.kernels[kept], self.merged_into[gone] = merged, kept
        for edges, opposite in ((self.needs, self.followers), (self.followers, self.needs)):
            for neighbour in edges[gone] - {kept}:
                opposite[neighbour].remove(gone)
                opposite[neighbour].add(kept)
            edges[kept] |= edges[gone]
            edges[kept] -= {kept, gone}
        del self.kernels[gone], self.needs[gone], self.followers[gone]
        self._deepen(kept, max(self.depths[kept], self.depths.pop(gone)))
        return kept

    def _deepen(self, number: int, depth: int) -> None:
        """Followers move down too, the shallowest first so that each is visited once."""
        self.depths[number], pending, seen = depth, [(0, number)], {number}
        while pending:
            _, member = heapq.heappop(pending)
            for follower in self.followers[member]:
                if self.depths[follower] <= self.depths[member]:
                    if follower not in seen:
                        seen.add(follower)
                        heapq.heappush(pending, (self.depths[follower], follower))
                    self.depths[follower] = self.depths[member] + 1

    def in_order(self) -> list[Stage]:
        """As near to the program's as can be, which keeps temporaries short-lived."""
        ordered: dict[int, Stage] = {}
        pending = sorted(self.kernels, reverse=True)
        while pending:
            if missing := [n for n in self.needs[pending[-1]] if n not in ordered]:
                pending += sorted(missing, reverse=True)
            else:
                number = pending.pop()
                ordered[number] = self.kernels[number]
        return list(ordered.values())
