"""The choices on which targets differ before their stages are final."""

import abc

from thunder_like.fusion.expressions import Node
from thunder_like.fusion.stages import Stage
from thunder_like.ir import Size


class Policy(abc.ABC):
    # Whether a loop can cross the seam of a concatenation, with a mask on each side's loads.
    # Otherwise the loop is cut there.
    has_masks: bool
    # Whether a small value that many tasks need is worth a kernel of its own.
    has_cheap_launches: bool
    # A reduction of at most so many elements is spelt out, which makes it pointwise.
    longest_unrolled: int = 0

    @abc.abstractmethod
    def shares(self, domain: Stage) -> tuple[frozenset[Node], Size] | None:
        """The reduced axes to deal out, and in how many shares. See Note [Two kinds of reduction].

        None stands for the first kind.
        """

    @abc.abstractmethod
    def allows(self, merged: Stage) -> bool:
        """Whether the target can run a stage that was made of two, and would gain by it."""
