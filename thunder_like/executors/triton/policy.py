"""When a GPU splits a reduction, and which stages it can run as one kernel."""

from dataclasses import dataclass

from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.tiling import COALESCED, LONGEST_HELD, ceiling, is_two_way
from thunder_like.fusion.expressions import Node, count
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.stages import Stage
from thunder_like.ir import Size
from thunder_like.ir.numbers import hint, minimum

_PROGRAMS_EACH = 4  # for a processor to hide the latency of memory
_SHORTEST_ROW_SHARE = 4096
_SHORTEST_COLUMN_SHARE = 64
_LONGEST_WHOLE_COLUMN = 512
_SHORTEST_TWO_WAY_SHARE = 8
_LONGEST_TWO_WAY_ROW = 4096  # its sums down the columns stay in registers too


@dataclass
class GpuPolicy(Policy):
    machine: Machine
    # A kernel that also reduces along its rows has one program for each share, so it needs more.
    expects_two_ways: bool = False

    has_masks = True
    has_cheap_launches = False
    longest_unrolled = 4

    def shares(self, domain: Stage) -> tuple[frozenset[Node], Size] | None:
        if not domain.reduced:
            return None
        length = count(domain.reduced)
        results = hint(count(member for member in domain.axes if member not in domain.reduced))
        wanted = _PROGRAMS_EACH * self.machine.processors
        if domain.axes[-1] in domain.reduced:
            may_grow = results == 1 and not isinstance(length, int)
            if 2 * results > wanted or (hint(length) <= LONGEST_HELD and not may_grow):
                return None
            most, shortest = ceiling(2 * wanted, max(results, 1)), _SHORTEST_ROW_SHARE
        else:
            blocks = ceiling(max(results, 1), COALESCED)
            if blocks >= wanted or hint(length) <= _LONGEST_WHOLE_COLUMN:
                return None
            most, shortest = ceiling(2 * wanted, blocks), _SHORTEST_COLUMN_SHARE
            if self.expects_two_ways and results <= _LONGEST_TWO_WAY_ROW:
                most, shortest = max(most, wanted), _SHORTEST_TWO_WAY_SHARE
        return domain.reduced, minimum((length + shortest - 1) // shortest, most)

    def allows(self, merged: Stage) -> bool:
        length = count(merged.reduced)
        return not is_two_way(merged) or (type(length) is int and length <= _LONGEST_TWO_WAY_ROW)
