"""What an executor is. The built-in ones and users' own share this interface."""

import enum
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from thunder_like.ir import BoundSymbol, Symbol, TensorProxy, Trace


@dataclass(frozen=True)
class Context:
    """What an executor may know about a compilation beyond its trace."""

    # Under `freeze=True`, the inputs that may be folded or prepacked, with their values.
    frozen: Mapping[TensorProxy, Any] = field(default_factory=dict)
    # The autograd node of each cotangent of a joint trace. The nodes' backwards run one by one, so
    # no line may depend on the cotangents of two of them.
    cotangents: dict[TensorProxy, int] = field(default_factory=dict)
    # Under `exact=True`, use no method that rounds very differently from eager's, as Winograd's
    # does, and choose between methods by rule, never by timing them.
    exact: bool = False
    # Whether random numbers must be eager's own: under `exact`, and see Note [Drawing twice].
    draws_like_eager: bool = False
    # In the body of a loop, the inputs that are the same at every step. What is computed from these
    # alone is moved out of the loop afterwards.
    repeated: frozenset[TensorProxy] = frozenset()


class Phase(enum.Enum):
    BEFORE_GRAD = enum.auto()  # see `Executor.before_grad`
    AFTER_GRAD = enum.auto()  # see `Executor.after_grad`


@dataclass(frozen=True)
class Pass:
    """A rewrite of a whole trace. `run` returns the very same trace if it has nothing to do."""

    name: str
    phase: Phase
    run: Callable[[Trace, Context], Trace]
    reorders: bool = False  # whether it rounds very differently, so that `exact=True` skips it


class Executor:
    """Claims lines of a trace and runs them. Override the methods you need.

    Each line goes to the first executor in the chain that implements or can fuse it.
    """

    name: str
    # Whether the results of compiled regions are checked and given the right strides and memory
    # of their own, and whether a region that raises passes to the executors further down. Turning
    # this off saves microseconds, and lets results take the memory of the inputs in `region.spent`.
    supervised = True
    # Whether each region's first launch is compared with eager. It takes the place of supervision.
    is_on_probation = False

    def __init__(self, name: str) -> None:
        if not (name.isascii() and name.isidentifier()):
            raise ValueError(f"an executor's name must be an identifier, not {name!r}")
        self.name = name

    def anticipate(self, trace: Trace, context: Context) -> None:
        """See the captured trace before any pass, to begin slow work on another thread."""

    def passes(self) -> Sequence[Pass]:
        """Asked once for each compilation. Those of one phase run in the order of the chain."""
        return [
            Pass(f"{self.name}.before_grad", Phase.BEFORE_GRAD, self.before_grad),
            Pass(f"{self.name}.after_grad", Phase.AFTER_GRAD, self.after_grad),
        ]

    def before_grad(self, trace: Trace, context: Context) -> Trace:
        """Rewrite the captured trace. What it adds must be differentiable, by torch too."""
        return trace

    def after_grad(self, trace: Trace, context: Context) -> Trace:
        """Rewrite the joint forward and backward trace, or the forward if there is no backward.

        Inputs must stay as they are. Outputs may change layout: they are restored afterwards.
        """
        return trace

    def before_claim(self, trace: Trace) -> Trace:
        """Rewrite a forward or backward just before this executor takes its lines."""
        return trace

    def implement(self, line: BoundSymbol) -> Symbol | None:
        """Return a symbol to run instead of the line's own, on the same arguments."""
        return None

    def can_fuse(self, line: BoundSymbol) -> bool:
        """Whether the line may join a region that `compile` is given."""
        return False

    def compile(self, region: Trace) -> Callable[..., Any] | Future[Any] | None:
        """Return a function from the region's inputs to the tuple of its outputs.

        The inputs are tensors, then every number variable that the region mentions. Each output
        is a new tensor with its proxy's strides, and never a view; only the result of a
        `prims.write` is the tensor that it overwrote. Returning None leaves the region's lines to
        the executors further down. So does raising, with a warning. A future of the function
        lets the regions of a trace compile side by side.
        """
        raise NotImplementedError(f"{self.name} fuses lines but does not compile them")

    def wait_for(self, function: Callable[..., Any]) -> None:
        """Called with each function once all regions are begun. It may raise as `compile` may."""

    def after_claim(self, trace: Trace) -> Trace:
        """Rewrite a forward or backward once this executor has taken its lines."""
        return trace

    def __repr__(self) -> str:
        return f"<executor {self.name}>"
