"""Operations, their uses, and the recording of those uses into a list."""

from __future__ import annotations

import builtins
import contextlib
import enum
import functools
import keyword
import linecache
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from thunder_like.ir.lazy import lazy
from thunder_like.ir.numbers import NumberProxy
from thunder_like.ir.obstacles import Obstacle
from thunder_like.ir.proxies import Proxy, TensorProxy, leaves, proxies_in, substitute, tensors_in


class Location(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.line).strip()
        text = f"{os.path.basename(self.file)}:{self.line}" + (f": {code}" if code else "")
        return printable(text)


def printable(text: str) -> str:
    """Users' text must not be able to leave a comment of generated code, or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


class Unsupported(Exception):
    """Something cannot be put in a trace, and must run natively. The message tells users why."""

    def __init__(self, reason: str, obstacle: Obstacle = Obstacle.OTHER) -> None:
        super().__init__(reason)
        self.obstacle = obstacle


class Tag(enum.Flag):
    NONE = 0
    PRIM = enum.auto()  # fusers translate it directly
    VIEW = enum.auto()  # its results share the memory of its first argument
    POINTWISE = enum.auto()  # each result element needs only the matching operand elements
    CHEAP = enum.auto()  # the backward may recompute it instead of saving it (as for the above two)
    RANDOM = enum.auto()  # never merged, recomputed or reordered with other random operations
    WRITES = enum.auto()  # overwrites its first argument, and returns it under a new name
    UNDOABLE = enum.auto()  # a write that is taken back if the trace raises
    MAY_RAISE = enum.auto()  # can fail for some tensor values, as an index out of range does
    EFFECT = enum.auto()  # must run, in order, even if its results are unused
    EXACT_LAYOUT = enum.auto()  # `function` is sure to return the strides that `infer` gives
    UNFINISHED = enum.auto()  # a pass spells it out, and until then it runs only under autograd
    CONSTANT = enum.auto()  # gives one tensor on every call, which must not be written or escape

    # A flag's own versions are Python, and passes combine tags for every line.
    __hash__ = object.__hash__
    __or__ = functools.cache(enum.Flag.__or__)
    __and__ = functools.cache(enum.Flag.__and__)


@dataclass(eq=False)
class Symbol:
    """An operation. Calling it on proxies records a `BoundSymbol` and returns new proxies.

    `infer`, `decompose` and `function` all take the operation's own arguments.
    """

    name: str  # as printed; a dotted name becomes attributes of a namespace
    function: Callable[..., Any]  # computes it on real tensors
    infer: Callable[..., Any] | None = None  # gives the results' proxies, or raises on bad input
    decompose: Callable[..., Any] | None = None  # calls simpler symbols, or is NotImplemented
    gradient: Callable[..., Any] | None = None  # see `thunder_like.ops.registry.gradient`
    tags: Tag = Tag.NONE
    operator: Any = None  # the torch operator or function that it stands for, if any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.infer is None:
            raise TypeError(f"{self.name} has no shape rule, so it cannot be called on proxies")
        output = self.infer(*args, **kwargs)
        builder().add(BoundSymbol(self, args, kwargs, output))
        return output

    @property
    def is_aten(self) -> bool:
        return getattr(self.operator, "namespace", None) == "aten"

    @property
    def is_foreign(self) -> bool:
        """Whether it is another library's operator, which is not trusted to be pure."""
        return hasattr(self.operator, "namespace") and not self.is_aten

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False)
class BoundSymbol:
    """One line of a trace. It is not changed once it is in one: passes build new lines."""

    symbol: Symbol
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any
    children: tuple[BoundSymbol, ...] = ()  # what a torch call or a fused region consists of
    location: Location | None = None
    tracked: bool = True  # whether gradients flow through it, which they do not under `no_grad`
    recompute: int = 0  # the activation checkpoint that it is in, whose results are not saved
    check_layout: bool = False  # results are copied at run time if their strides are not as traced
    executor: str = ""  # the one that claimed it

    def has(self, tags: Tag) -> bool:
        return self.symbol.tags._value_ & tags._value_ != 0

    @property
    def is_plain_view(self) -> bool:
        """Unlike `as_strided`, it shows the same elements whatever its operand's strides are."""
        is_single = type(self.output) is TensorProxy
        return self.has(Tag.VIEW) and self.symbol.decompose is not None and is_single

    @lazy
    def inputs(self) -> list[TensorProxy]:
        return tensors_in((self.args, self.kwargs) if self.kwargs else self.args)

    @lazy
    def outputs(self) -> list[TensorProxy]:
        return tensors_in(self.output)

    @lazy
    def defines(self) -> list[Proxy]:
        if type(self.output) is TensorProxy:
            return self.outputs  # type: ignore[return-value]
        return [leaf for leaf in leaves(self.output) if isinstance(leaf, TensorProxy | NumberProxy)]

    @lazy
    def uses(self) -> list[Proxy]:
        """Its tensor arguments, and each number variable in its arguments or in any layout."""
        values = (*self.args, *self.kwargs.values()) if self.kwargs else self.args
        for tensor in self.outputs:
            values += tensor.variables
        found = proxies_in(values)
        if self.has(Tag.EFFECT) or isinstance(self.output, NumberProxy):  # it may define a size
            own = set(self.defines)
            return [proxy for proxy in found if proxy not in own]
        return self.inputs if len(found) == len(self.inputs) else found  # type: ignore[return-value]

    def substitute(self, replacements: Mapping[Any, Any]) -> BoundSymbol:
        """The same line, reading other tensors that have the same layouts."""
        if not replacements or replacements.keys().isdisjoint(self.inputs):
            return self
        children = tuple([child.substitute(replacements) for child in self.children])
        return self._rebuilt(replacements, self.output, children)

    def with_tensors(
        self, tensors: Mapping[TensorProxy, TensorProxy], children: tuple[BoundSymbol, ...] = ()
    ) -> BoundSymbol:
        """A line of the same kind that reads and makes other tensors, of the same layouts."""
        return self._rebuilt(tensors, substitute(self.output, tensors), children)

    def _rebuilt(
        self, tensors: Mapping[Any, Any], output: Any, children: tuple[BoundSymbol, ...]
    ) -> BoundSymbol:
        args, kwargs = substitute(self.args, tensors), substitute(self.kwargs, tensors)
        return BoundSymbol(
            self.symbol, args, kwargs, output, children, self.location, self.tracked,
            self.recompute, self.check_layout, self.executor,
        )  # fmt: skip


class Names:
    """Hands out the variable names of one compilation, so that they agree across its stages."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._taken = {"torch", "aten", "prims", "math", "saved", "numbers", "cotangents"}

    def reserve(self, *names: str) -> None:
        self._taken.update(names)

    def numbered(self, prefix: str) -> str:
        while True:
            count = self._counts.get(prefix, 0)
            self._counts[prefix] = count + 1
            if (name := f"{prefix}{count}") not in self._taken:
                self._taken.add(name)
                return name

    def like(self, wish: str) -> str:
        """A safe identifier that resembles any string of the user's."""
        name = "_".join(_WORDS.findall(wish))[-60:].lstrip("_")
        if not name[:1].isalpha():
            name = f"v_{name}"
        if name in self._taken or name in _RESERVED:
            return self.numbered(f"{name}_")
        self._taken.add(name)
        return name


_WORDS = re.compile("[A-Za-z0-9]+")
_RESERVED = frozenset([*keyword.kwlist, *vars(builtins)])


@dataclass
class Builder:
    """Collects the lines that calls of symbols make."""

    names: Names
    lines: list[BoundSymbol] = field(default_factory=list)
    location: Location | None = None
    tracked: bool = True
    recompute: int = 0
    draws_like_eager: bool = False  # whether random numbers must come from eager's own stream
    evaluations: int = 0  # how often it has mattered whether a tensor's values are known already

    def add(self, line: BoundSymbol) -> None:
        for tensor in line.outputs:
            tensor.name = tensor.name or self.names.numbered("t")
        line.location, line.tracked, line.recompute = self.location, self.tracked, self.recompute
        self.lines.append(line)

    def follow(self, line: BoundSymbol) -> None:
        """Let the next lines inherit where `line` came from."""
        self.location, self.tracked, self.recompute = line.location, line.tracked, line.recompute


_active = threading.local()


def builder() -> Builder:
    active: Builder | None = getattr(_active, "builder", None)
    if active is None:
        raise RuntimeError("a symbol was called while no trace is being built")
    return active


@contextlib.contextmanager
def building(names: Names) -> Iterator[Builder]:
    outer = getattr(_active, "builder", None)
    _active.builder = Builder(names)
    try:
        yield _active.builder
    finally:
        _active.builder = outer
