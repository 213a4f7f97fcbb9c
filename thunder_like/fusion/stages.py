"""A stage fills tensors, or boxes of them, over a domain that is not yet arranged as loops."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from thunder_like.fusion.expressions import Index, Node, Rewriter, make_index, offset, walk
from thunder_like.fusion.materialization import MEMORY_COST, total_cost
from thunder_like.ir.numbers import same
from thunder_like.launch.plan import Buffer


@dataclass(frozen=True, slots=True)
class Store:
    buffer: Buffer
    index: Index
    value: Node
    combine: str = ""  # the prim that merges the value with what the rows before it left there

    def rewritten(self, rewriter: Rewriter) -> "Store":
        return replace(self, index=rewriter.index(self.index), value=rewriter.node(self.value))


@dataclass(eq=False, frozen=True)
class Stage:
    """Stores for each point of a domain. The last axis becomes the lanes of vectors.

    Note [Two kinds of reduction]
    One thread does all of the `reduced` axes, so it can use the result at once, in another pass.
    That needs enough other work to keep the threads busy, and is slow down long columns. Then the
    `shared` axes are dealt out instead, in one range for each value of the axis `share`, and a
    later stage combines the shares' results.
    """

    axes: list[Node]  # from the outermost in memory to the innermost
    stores: list[Store]
    reduced: frozenset[Node] = frozenset()
    shared: frozenset[Node] = frozenset()
    share: Node | None = None
    # What it stores to in place of values that it may load.
    overwrites: frozenset[Buffer] = frozenset()

    @cached_property
    def nodes(self) -> list[Node]:
        return walk([store.value for store in self.stores])

    @cached_property
    def loads(self) -> dict[Buffer, set[Index]]:
        return _by_buffer((n.data, n.index) for n in self.nodes if n.operation == "load")

    @cached_property
    def stored(self) -> dict[Buffer, set[Index]]:
        return _by_buffer((store.buffer, store.index) for store in self.stores)

    @cached_property
    def cost(self) -> int:
        return total_cost(self.nodes) + MEMORY_COST * len(self.stores)

    @property
    def buffers(self) -> Iterable[Buffer]:
        return self.loads | self.stored

    def indices(self, nodes: Iterable[Node]) -> set[Index]:
        """Those of its stores and of some of its nodes."""
        indices = {member.index for member in nodes if member.index is not None}
        return indices.union(store.index for store in self.stores)

    def continues(self, outer: Node, inner: Node, indices: Iterable[Index]) -> bool:
        """Whether the two axes could be one, as far as some indices go."""
        if any((outer in role) != (inner in role) for role in (self.reduced, self.shared)):
            return False
        steps = [(index.terms.get(outer, 0), index.terms.get(inner, 0)) for index in indices]
        return all(same(long, short * inner.extent) for long, short in steps)

    def rewritten(self, rewriter: Rewriter) -> "Stage":
        for member in self.nodes:  # operands first, so that it does not recurse deeply
            rewriter.node(member)
        return replace(self, stores=[store.rewritten(rewriter) for store in self.stores])


def _by_buffer(places: Iterable[tuple[Buffer, Index]]) -> dict[Buffer, set[Index]]:
    found: dict[Buffer, set[Index]] = {}
    for buffer, index in places:
        found.setdefault(buffer, set()).add(index)
    return found


def temporary_over(axes: Sequence[Node], dtype: torch.dtype) -> tuple[Buffer, Index]:
    """A buffer with an element for each point, and that element's index."""
    shape = tuple([member.extent for member in axes])
    buffer = Buffer.contiguous(shape, dtype, is_temporary=True)
    return buffer, offset([make_index({member: 1}) for member in axes], buffer.strides)
