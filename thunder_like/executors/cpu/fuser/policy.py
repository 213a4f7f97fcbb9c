"""What the CPU fuser takes, and how it deals reductions out to threads."""

import itertools
from dataclasses import replace

from thunder_like.executors.cpu.toolkit import elements
from thunder_like.fusion.evaluation import is_elementwise, operation_name
from thunder_like.fusion.expressions import Node, count
from thunder_like.fusion.policy import Policy
from thunder_like.fusion.stages import Stage
from thunder_like.ir import BoundSymbol, Size
from thunder_like.ir.numbers import hint

_SMALL_REDUCTION = 1 << 14  # elements
_SHORT = 32
# A share of a column is added up one row after another, so its length bounds the rounding error.
_SHORTEST_SHARE, _LONGEST_SHARE = 16, 128


def is_translatable(prim: BoundSymbol) -> bool:
    tensors = (*prim.inputs, *prim.outputs)
    if any(x.device.type != "cpu" or not elements.is_supported(x.dtype) for x in tensors):
        return False
    if not is_elementwise(prim):
        return True
    return operation_name(prim.symbol) in elements.operations(prim.inputs[-1].dtype)


class CpuPolicy(Policy):
    has_masks = False
    has_cheap_launches = True

    def __init__(self, threads: int) -> None:
        self._threads = threads

    def shares(self, domain: Stage) -> tuple[frozenset[Node], Size] | None:
        dealt = _dealt_out(domain)
        shares = _share_count(dealt, self._threads)
        return None if shares is None else (dealt.reduced, shares)

    def allows(self, merged: Stage) -> bool:
        return True


def _dealt_out(domain: Stage) -> Stage:
    """Short runs between long columns, as in a group norm of channels-last images, go last."""
    runs = set(itertools.takewhile(domain.reduced.__contains__, reversed(domain.axes)))
    columns = domain.reduced - runs
    is_short = hint(count(runs)) <= _SHORT < hint(count(columns))
    return replace(domain, reduced=columns) if is_short else domain


def _share_count(domain: Stage, threads: int) -> Size | None:
    """None stands for the first kind of reduction."""
    length, total = count(domain.reduced), hint(count(domain.axes))
    may_grow = not isinstance(length, int)
    if (total <= _SMALL_REDUCTION and not may_grow) or hint(length) <= _SHORT:
        return None
    tasks = max(8, 2 * threads)
    if domain.axes[-1] in domain.reduced:
        rows = total // hint(length)
        wanted = tasks if may_grow else min(tasks, hint(length) // _SMALL_REDUCTION)
        return None if 2 * rows >= tasks or wanted < 2 else wanted
    inner = itertools.takewhile(lambda member: member not in domain.reduced, reversed(domain.axes))
    rows = total // max(hint(count(inner)), 1)
    rows_each = min(max(rows // tasks, _SHORTEST_SHARE), _LONGEST_SHARE)
    shares: Size = (length + rows_each - 1) // rows_each
    return shares
