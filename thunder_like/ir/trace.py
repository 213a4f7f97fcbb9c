"""A straight-line program over proxies."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from thunder_like.ir.numbers import NumberProxy
from thunder_like.ir.printing import Listing, print_trace
from thunder_like.ir.proxies import Proxy, TensorProxy
from thunder_like.ir.symbols import BoundSymbol, Names, Tag

_ABOUT_LINES = ("producers", "consumers", "positions", "_storages")


@dataclass(eq=False, repr=False)
class Trace:
    """`str(trace)` is the Python that `trace(*inputs)` runs. Passes build new traces."""

    name: str
    inputs: list[Proxy]
    lines: list[BoundSymbol]
    output: Any  # proxies and constants in nested tuples
    names: Names
    stage: str = ""  # what the pass that built it did
    # If given, the inputs arrive in these lists, which the function empties so that each tensor
    # dies at its last use.
    groups: dict[str, list[Proxy]] = field(default_factory=dict)
    differentiable: bool = False  # whether autograd may watch it run, so that `tracked` matters
    frees: bool = False  # whether `del` follows each tensor's last use
    spent: frozenset[TensorProxy] = frozenset()  # inputs whose memory it may reuse for its results

    def derive(self, stage: str, lines: list[BoundSymbol], **changes: Any) -> Trace:
        derived = replace(self, stage=stage, lines=lines, **changes)
        if lines == self.lines:  # as most passes leave most traces
            known = vars(self)
            vars(derived).update({name: known[name] for name in _ABOUT_LINES if name in known})
        return derived

    @cached_property
    def listing(self) -> Listing:
        return print_trace(self)

    @cached_property
    def code(self) -> Listing:
        """The listing without its comments, which take far longer to write than the rest."""
        return print_trace(self, comments=False)

    @cached_property
    def function(self) -> Callable[..., Any]:
        return self.code.function

    @cached_property
    def producers(self) -> dict[Proxy, BoundSymbol]:
        return {proxy: line for line in self.lines for proxy in line.defines}

    @cached_property
    def found_numbers(self) -> list[NumberProxy]:
        """Those that its lines define. See Note [Found numbers]."""
        finding = [line for line in self.lines if line.has(Tag.EFFECT)]
        return [x for line in finding for x in line.defines if isinstance(x, NumberProxy)]

    @property
    def numbers(self) -> list[NumberProxy]:
        return [*(x for x in self.inputs if isinstance(x, NumberProxy)), *self.found_numbers]

    @cached_property
    def consumers(self) -> dict[TensorProxy, list[BoundSymbol]]:
        """The lines that read each tensor. A tensor that no line reads is absent."""
        found: dict[TensorProxy, list[BoundSymbol]] = {}
        for line in self.lines:
            for tensor in line.inputs:
                if tensor not in found:
                    found[tensor] = [line]
                elif found[tensor][-1] is not line:
                    found[tensor].append(line)
        return found

    @cached_property
    def positions(self) -> dict[BoundSymbol, int]:
        return {line: position for position, line in enumerate(self.lines)}

    @cached_property
    def random_lines(self) -> list[BoundSymbol]:
        return [line for line in self.lines if line.has(Tag.RANDOM)]

    @cached_property
    def _storages(self) -> dict[TensorProxy, TensorProxy]:
        owners: dict[TensorProxy, TensorProxy] = {}
        shares = Tag.VIEW | Tag.WRITES
        for line in self.lines:
            if line.has(shares):
                base = line.inputs[0]
                for x in line.outputs:
                    owners[x] = owners.get(base, base)
        return owners

    def storage(self, tensor: TensorProxy) -> TensorProxy:
        """The input or fresh result whose memory `tensor` shares."""
        return self._storages.get(tensor, tensor)

    def cone(self, wanted: Iterable[Proxy], given: Container[Proxy]) -> list[BoundSymbol]:
        """Like `dataflow.cone`, in a time that depends on the result and not on the whole trace."""
        found: set[BoundSymbol] = set()
        pending, producers = list(wanted), self.producers
        while pending:
            line = None if (proxy := pending.pop()) in given else producers.get(proxy)
            if line is not None and line not in found:
                found.add(line)
                pending += line.uses
        return sorted(found, key=self.positions.__getitem__)

    def __call__(self, *inputs: Any) -> Any:
        return self.function(*inputs)

    def __repr__(self) -> str:
        return self.listing.text

    def _repr_html_(self) -> str:
        return self.listing._repr_html_()


def evaluator(numbers: Sequence[Proxy], value: Any) -> Callable[..., Any]:
    """A function from the variables `numbers` to a nested value, such as some tensors' layouts."""
    return Trace("evaluate", list(numbers), [], value, Names()).function
