"""What one element of a tensor is, as a function of loop axes.

Nodes and indices are interned, so equal ones are one object and `is` compares them. That merges
repeated work, and it never asks a symbolic size a question that would need a guard.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from thunder_like.ir import IntegerProxy, NumberProxy, Size
from thunder_like.ir.numbers import bounds, current, hint, polynomials, same
from thunder_like.ir.numbers.values import terms_of
from thunder_like.launch.plan import Buffer
from thunder_like.ops.dtypes import HALVES

_local = threading.local()


@contextlib.contextmanager
def interning() -> Iterator[None]:
    """Nodes and indices can be made only inside this, and are not comparable with any others."""
    _local.table = {}
    try:
        yield
    finally:
        del _local.table


class Node:
    """A scalar. `operation` is an elementwise prim, or one of these:

    axis      a loop counter below `data`, its extent
    quotient  `index // data`, rounded down
    checked   its operand, which must lie in `range(data)`
    inside    whether `index` lies in `range(data)`. As an atom it is 0, and masks the load
    index     the value of `index`
    number    the Python number or proxy `data`
    load      element `index` of the buffer `data`
    reduce    its operand over the kernel's reduced axes, combined by the prim named `data`

    The first four are the *atoms* that indices are sums of.
    """

    __slots__ = (
        "axes", "data", "dtype", "index", "level", "name", "operands", "operation", "serial",
    )  # fmt: skip

    operation: str
    dtype: torch.dtype
    operands: tuple[Node, ...]  # the atoms of `index` are among them
    index: Index
    data: Any
    name: Any  # tells apart axes of one extent
    serial: int  # operands have lower ones
    axes: frozenset[Any]  # what it varies with
    level: int  # how many passes over the reduced axes must come before it

    @property
    def extent(self) -> Size:
        extent: Size = self.data
        return extent


# What a reduction's result varies with: all the axes that the kernel does not reduce.
ROW = "row"


def number_key(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, NumberProxy):
        return value.text
    return (repr(value),) if isinstance(value, float | bool) else value


def node(
    operation: str,
    dtype: torch.dtype,
    operands: tuple[Node, ...] = (),
    data: Any = None,
    index: Any = None,
    name: Any = None,
) -> Node:
    table = _local.table
    key = (operation, dtype, operands, number_key(data), index, name)
    made: Node | None = table.get(key)
    if made is None:
        made = table[key] = Node()
        if index is not None:
            operands = tuple(index.terms)
        made.operation, made.dtype, made.operands = operation, dtype, operands
        made.data, made.index, made.name, made.serial = data, index, name, len(table)
        made.axes = frozenset().union(*[operand.axes for operand in operands])
        made.level = max([operand.level for operand in operands], default=0)
        if operation == "axis":
            made.axes = frozenset([made])
        elif operation == "reduce":
            made.axes, made.level = frozenset([ROW]), made.level + 1
    return made


def axis(name: Any, extent: Size) -> Node:
    return node("axis", torch.int64, (), current(extent), name=name)


def load(buffer: Buffer, index: Index) -> Node:
    return node("load", buffer.dtype, (), buffer, index)


def number(value: Any, dtype: torch.dtype) -> Node:
    return node("number", dtype, (), value)


def reduce(combine: str, value: Node) -> Node:
    return node("reduce", value.dtype, (value,), combine)


def convert(value: Node, dtype: torch.dtype) -> Node:
    if value.dtype == dtype:
        return value
    if value.operation == "index" and (value.dtype, dtype) == (torch.int64, torch.int32):
        return node("index", dtype, index=value.index)
    if value.operation == "convert" and value.dtype == torch.float32:
        (source,) = value.operands
        if source.dtype == dtype and dtype in HALVES:
            return source
    return node("convert", dtype, (value,))


COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def apply(operation: str, *operands: Node) -> Node:
    """An elementwise prim, with the simplifications that change no result."""
    first, last = operands[0], operands[-1]
    if operation in ("mul", "div", "pow") and _is_number(last, 1):
        return first
    if operation == "mul" and _is_number(first, 1):
        return last
    if operation == "pow" and _is_number(last, 2):
        return apply("mul", first, first)
    if first.operation == "index" and (folded := _index_arithmetic(operation, first, last)):
        return folded
    return node(operation, torch.bool if operation in COMPARISONS else last.dtype, operands)


def _is_number(value: Node, wanted: int) -> bool:
    return value.operation == "number" and type(value.data) in (int, float) and value.data == wanted


def _index_arithmetic(operation: str, left: Node, right: Node) -> Node | None:
    """Keeping counters affine lets their loops merge. They wrap around just the same."""
    is_size = right.operation == "number" and type(right.data) in (int, IntegerProxy)
    if operation in ("add", "sub") and (is_size or right.operation == "index"):
        other = constant(right.data) if is_size else right.index
        result = combine([(left.index, 1), (other, 1 if operation == "add" else -1)])
    elif operation == "mul" and is_size:
        result = combine([(left.index, right.data)])
    else:
        return None
    is_small = all(abs(hint(size)) < 2**40 for size in (result.constant, *result.terms.values()))
    return node("index", left.dtype, index=result) if is_small else None


def walk(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node that the roots need, operands first."""
    pending = list(dict.fromkeys(roots))
    found = set(pending)
    while pending:
        member = pending.pop()
        for operand in () if is_leaf and is_leaf(member) else member.operands:
            if operand not in found:
                found.add(operand)
                pending.append(operand)
    return sorted(found, key=lambda member: member.serial)


class Index:
    """`constant + sum(atom * coefficient)`."""

    __slots__ = ("constant", "terms")

    terms: dict[Node, Size]
    constant: Size

    @property
    def range(self) -> tuple[Size, Size] | None:
        """The lowest and highest value, if they can be told."""
        low = high = self.constant
        for atom, coefficient in self.terms.items():
            ends = _atom_range(atom)
            is_rising = at_most(0, coefficient)
            if ends is None or not (is_rising or at_most(coefficient, 0)):
                return None
            low += coefficient * ends[not is_rising]
            high += coefficient * ends[is_rising]
        return low, high


def is_within(index: Index, length: Size) -> bool:
    """Whether it is known to lie in `range(length)`."""
    ends = index.range
    return ends is not None and at_most(0, ends[0]) and at_most(ends[1] + 1, length)


def _atom_range(atom: Node) -> tuple[Size, Size] | None:
    if atom.operation == "inside":
        return 0, 0
    if atom.operation != "quotient":
        return 0, atom.extent - 1
    ends = atom.index.range
    if ends is None or type(atom.data) is not int:
        return None
    return ends[0] // atom.data, ends[1] // atom.data


def make_index(terms: Mapping[Node, Size], constant: Size = 0) -> Index:
    kept = [(atom, step) for atom, step in terms.items() if type(step) is not int or step]
    key = (frozenset([(atom, number_key(step)) for atom, step in kept]), number_key(constant))
    made: Index | None = _local.table.get(key)
    if made is None:
        made = _local.table[key] = Index()
        made.terms, made.constant = dict(kept), constant
    return made


def constant(value: Size) -> Index:
    return make_index({}, value)


def along(atom: Node) -> Index:
    return constant(0) if same(atom.extent, 1) else make_index({atom: 1})


def combine(parts: Iterable[tuple[Index, Size]], shift: Size = 0) -> Index:
    """`shift + sum(index * factor)`."""
    terms: dict[Node, Size] = {}
    for index, factor in parts:
        shift = shift + index.constant * factor
        for atom, coefficient in index.terms.items():
            terms[atom] = terms.get(atom, 0) + coefficient * factor
    return make_index(terms, shift)


def offset(position: Sequence[Index], strides: Sequence[Size], shift: Size = 0) -> Index:
    return combine(zip(position, strides, strict=True), shift)


def at_most(left: Size, right: Size) -> bool:
    """Whether `left <= right` is known."""
    return bounds(right - left)[0] >= 0


def _divide_sizes(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    proxies = [size for size in (dividend, divisor) if isinstance(size, IntegerProxy)]
    if not proxies:
        return divmod(hint(dividend), hint(divisor))
    terms = terms_of(dividend), terms_of(divisor)
    whole, rest = map(proxies[0].environment.polynomial, polynomials.divide(*terms))
    return whole, rest


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if the divisor is known to go in evenly."""
    whole, rest = _divide_sizes(dividend, divisor)
    return whole if same(rest, 0) else None


def divide(index: Index, divisor: Size) -> Index:
    """`index // divisor`. A remainder is `index - quotient * divisor`, so the two recombine."""
    if same(divisor, 1):
        return index
    whole: dict[Node, Size] = {}
    others: dict[Node, Size] = {}
    for atom, coefficient in index.terms.items():
        quotient = exact_quotient(coefficient, divisor)
        if quotient is None:
            others[atom] = coefficient
        else:
            whole[atom] = quotient
    ends = make_index(others, index.constant).range
    carry = _divide_sizes(ends[0], divisor)[0] if ends else 0
    start = carry * divisor
    if not (ends and at_most(start, ends[0]) and at_most(ends[1] + 1, start + divisor)):
        rest = make_index(others, index.constant - start)
        atom = node("quotient", torch.int64, (), divisor, rest)
        whole[atom] = whole.get(atom, 0) + 1
    return make_index(whole, carry)


def count(axes: Iterable[Node]) -> Size:
    return math.prod([member.extent for member in axes])


class Rewriter:
    """Replaces axes with indices, loads with the values that they would find, and nodes."""

    def __init__(
        self,
        axes: Mapping[Node, Index],
        known: Mapping[tuple[Buffer, Index], Node] | None = None,
        nodes: Mapping[Node, Node] | None = None,
    ) -> None:
        self._axes, self._known, self._nodes = axes, known or {}, dict(nodes or {})
        self._indices: dict[Index, Index] = {}

    def index(self, index: Index) -> Index:
        if index not in self._indices:
            parts = [(self._atom(atom), step) for atom, step in index.terms.items()]
            self._indices[index] = combine(parts, index.constant)
        return self._indices[index]

    def _atom(self, atom: Node) -> Index:
        if atom.operation == "quotient":
            return divide(self.index(atom.index), atom.data)
        if atom in self._axes:
            return self._axes[atom]
        return make_index({self.node(atom): 1})

    def node(self, old: Node) -> Node:
        new = self._nodes.get(old)
        if new is None:
            new = self._nodes[old] = self._rebuild(old)
        return new

    def _rebuild(self, old: Node) -> Node:
        if old.index is not None:
            index = self.index(old.index)
            found = self._known.get((old.data, index)) if old.operation == "load" else None
            return found or node(old.operation, old.dtype, (), old.data, index)
        operands = tuple([self.node(operand) for operand in old.operands])
        return (
            old if operands == old.operands else node(old.operation, old.dtype, operands, old.data)
        )
