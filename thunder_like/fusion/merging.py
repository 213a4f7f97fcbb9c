"""Merges stages into kernels, so that what one stores or loads the next finds in a register."""

from collections.abc import Sequence
from dataclasses import replace

from thunder_like.fusion.domains import coalesced, merged_stage
from thunder_like.fusion.expressions import (
    Buffer,
)
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.stages import Stage

_MOST_CANDIDATES = 6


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
        self.users: dict[Buffer, list[int]] = {}
        self.merged_into: list[int] = []

    def add(self, stage: Stage) -> None:
        number = len(self.merged_into)
        self.merged_into.append(number)
        self.kernels[number], self.needs[number] = stage, set()
        gains: dict[int, int] = {}
        for buffer in stage.buffers:
            users = self.users.setdefault(buffer, [])
            users[:] = dict.fromkeys(map(self._find, users))
            for other in users:
                kernel = self.kernels[other]
                # Stages that overwrite come last, and every load is of an input's old values.
                is_made = buffer in kernel.stored and buffer not in kernel.overwrites
                if (is_made and buffer in stage.loads) or buffer in stage.overwrites:
                    self.needs[number].add(other)
                gains[other] = gains.get(other, 0) + buffer.elements_hint * (1 + is_made)
            users.append(number)
        for other in sorted(gains, key=lambda other: (-gains[other], -other))[:_MOST_CANDIDATES]:
            number = self._try_to_merge(other, number)

    def _find(self, number: int) -> int:
        while self.merged_into[number] != number:
            number = self.merged_into[number]
        return number

    def _direct_needs(self, number: int) -> set[int]:
        return set(map(self._find, self.needs[number])) - {number}

    def _is_separated(self, early: int, late: int) -> bool:
        """Whether a third kernel must run between the two."""
        pending = list(self._direct_needs(late) - {early})
        seen = set(pending)
        while pending:
            found = self._direct_needs(pending.pop()) - seen
            if early in found:
                return True
            seen |= found
            pending += found
        return False

    def _try_to_merge(self, other: int, number: int) -> int:
        early, late = (number, other) if number in self._direct_needs(other) else (other, number)
        if self._is_separated(early, late) or self._is_separated(late, early):
            return number
        merged = merged_stage(self.kernels[early], self.kernels[late])
        if merged is None or not self.policy.allows(merged):
            return number
        kept, gone = sorted((other, number))
        self.kernels[kept], self.merged_into[gone] = merged, kept
        self.needs[kept] |= self.needs.pop(gone)
        del self.kernels[gone]
        return kept

    def in_order(self) -> list[Stage]:
        """As near to the program's as can be, which keeps temporaries short-lived."""
        ordered: dict[int, Stage] = {}
        pending = sorted(self.kernels, reverse=True)
        while pending:
            if missing := [n for n in self._direct_needs(pending[-1]) if n not in ordered]:
                pending += sorted(missing, reverse=True)
            else:
                number = pending.pop()
                ordered[number] = self.kernels[number]
        return list(ordered.values())
