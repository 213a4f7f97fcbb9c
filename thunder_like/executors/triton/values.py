"""Writes the statements that compute a stage's values on one tile."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from thunder_like.executors.triton import elements
from thunder_like.executors.triton.tiling import Tiling
from thunder_like.fusion.expressions import COMPARISONS, ROW, Index, Node, at_most, count
from thunder_like.ir import FloatProxy, IntegerProxy, Size
from thunder_like.ir.numbers import same
from thunder_like.launch.plan import Buffer

_LARGEST_LITERAL = 8  # other sizes are arguments, so that they do not make another kernel
_INFIX = {"add", "sub", "mul", "div", "where", "quotient", "shift_right", "bitwise_and"}
_INFIX |= set(COMPARISONS)


class Values:
    """The kernel must define `row`, `column` and `point`, which count along the tiling's three
    groups of axes, the masks `has_row` and `has_column`, and `share`, before they are needed."""

    def __init__(self, tiling: Tiling, share: Node | None) -> None:
        self.lines: list[str] = []
        self.pointers: dict[Buffer, str] = {}
        self.sizes: list[Size] = []
        self.floats: dict[FloatProxy, str] = {}
        self.names: dict[Any, str] = {share: "share"}
        self._tiling = tiling
        self._counters = {"point": tiling.outer, "row": tiling.rows, "column": tiling.columns}
        self._indent = "    "
        self._serials = itertools.count()

    def add(self, statement: str) -> None:
        self.lines.append(self._indent + statement)

    def assign(self, expression: str, prefix: str = "v") -> str:
        if expression.isidentifier() and prefix != "total":
            return expression
        name = f"{prefix}{next(self._serials)}"
        self.add(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def loop(self, header: str) -> Iterator[None]:
        self.add(header)
        indent, names = self._indent, dict(self.names)
        self._indent += "    "
        yield
        self._indent, self.names = indent, names

    def size(self, value: Size) -> str:
        if type(value) is int and abs(value) <= _LARGEST_LITERAL:
            return str(value)
        self.sizes.append(value)
        return f"n{len(self.sizes) - 1}"

    def address(self, buffer: Buffer, index: Index) -> str:
        pointer = self.pointers.setdefault(buffer, f"p{len(self.pointers)}")
        offset = self.index(index)
        return pointer if offset == "0" else f"{pointer} + {offset}"

    def mask(self, axes: frozenset[Any]) -> list[str]:
        """The conditions under which what varies with these axes lies in the domain."""
        rows, columns = self._tiling.rows, self._tiling.columns
        masks = ["has_row"] * (ROW in axes or not axes.isdisjoint(rows))
        return masks + ["has_column"] * (not axes.isdisjoint(columns))

    def missing(self, roots: Iterable[Node]) -> list[Node]:
        """What the roots need and is not yet computed, operands first.

        The order follows the structure alone, so that stages which are alike read alike.
        """
        found: dict[Node, None] = {}
        pending = [(root, False) for root in roots][::-1]
        while pending:
            member, is_ready = pending.pop()
            if is_ready:
                found[member] = None
            elif not (member in found or member in self.names or member.operation == "axis"):
                pending += [(member, True), *((x, False) for x in reversed(member.operands))]
        return list(found)

    def compute(self, roots: Iterable[Node]) -> None:
        """Loads go first, so that they are all on their way while the first is awaited."""
        needed = self.missing(roots)
        loads = [member for member in needed if member.operation == "load" and not member.level]
        for member in self.missing([*loads, *needed]):
            if member.operation != "number":
                self.name(member)

    def name(self, member: Node) -> str:
        if member not in self.names:
            rule = getattr(self, f"_{member.operation}_node", self._elementwise)
            self.names[member] = self.assign(rule(member))
        return self.names[member]

    def masked(self, value: Node, combine: str, mask: str) -> str:
        """A value, with one that a reduction ignores in the lanes beyond the domain."""
        ignored = elements.identity(combine, value.dtype)
        other = elements.literal(ignored, value.dtype) or elements.constant(ignored, value.dtype)
        return f"tl.where({mask}, {self.name(value)}, {other})"

    # Indices

    def index(self, index: Index) -> str:
        if index not in self.names:
            text = self._sum(index, "")
            self.names[index] = text if text == "0" else self.assign(text, "i")
        return self.names[index]

    def _sum(self, index: Index, suffix: str) -> str:
        """Axes that an index steps through as one are never taken apart."""
        steps = {atom: step for atom, step in index.terms.items() if atom.operation != "inside"}
        terms: list[tuple[str, Size]] = []
        for counter, axes in self._counters.items():
            start = 0
            for end, member in enumerate(axes, 1):
                step, following = steps.pop(member, None), axes[end : end + 1]
                if step is None:
                    start = end
                elif not (following and same(step, steps.get(axes[end], 0) * axes[end].extent)):
                    terms.append((self._span(counter, start, end), step))
                    start = end
        terms += [(self.name(atom), step) for atom, step in steps.items()]
        parts = [
            name + suffix if same(step, 1) else f"{name}{suffix} * {self.size(step)}"
            for name, step in terms
        ]
        parts += [] if same(index.constant, 0) else [self.size(index.constant)]
        return " + ".join(parts) or "0"

    def _span(self, counter: str, start: int, end: int) -> str:
        """The position within some neighbouring axes of those that a counter runs over."""
        key, axes = (counter, start, end), self._counters[counter]
        if key not in self.names:
            text = counter if end == len(axes) else f"{counter} // {self.size(count(axes[end:]))}"
            text += f" % {self.size(count(axes[start:end]))}" if start else ""
            self.names[key] = self.assign(text, "i")
        return self.names[key]

    def _scalar_or_tile(self, index: Index, kind: str, suffix: str = "") -> str:
        if any(atom.operation != "inside" for atom in index.terms):
            return self._sum(index, suffix) if suffix else self.index(index)
        return self.assign(f"tl.full([], {self.size(index.constant)}, {kind})", "i")

    # Nodes. `name` finds each of these methods by the node's operation.

    def _quotient_node(self, member: Node) -> str:
        if member.index is None:  # the prim of that name
            return self._elementwise(member)
        dividend, divisor = self._scalar_or_tile(member.index, "OFFSET"), self.size(member.data)
        ends = member.index.range
        if ends and at_most(0, ends[0]):
            return f"{dividend} // {divisor}"
        return f"({dividend} - tl.where({dividend} < 0, {divisor} - 1, 0)) // {divisor}"

    def _inside_node(self, member: Node) -> str:
        place, ends = self._scalar_or_tile(member.index, "OFFSET"), member.index.range
        if ends and at_most(ends[1] + 1, member.data):
            return f"{place} >= 0"
        below = f"{place} < {self.size(member.data)}"
        return below if ends and at_most(0, ends[0]) else f"({place} >= 0) & ({below})"

    def _checked_node(self, member: Node) -> str:
        place, masks = self.name(member.operands[0]), self.mask(member.axes)
        is_valid = self.assign(f"({place} >= 0) & ({place} < {self.size(member.data)})")
        mask = f", mask={' & '.join(masks)}" if masks else ""
        self.add(f'tl.device_assert({is_valid}, "an index is out of range"{mask})')
        return f"tl.where({is_valid}, {place}, 0).to(OFFSET)"

    def _index_node(self, member: Node) -> str:
        kind = elements.TYPES[member.dtype][0]
        if member.dtype == torch.int64:
            return self._scalar_or_tile(member.index, kind, f".to({kind})")
        return f"{self._scalar_or_tile(member.index, 'OFFSET')}.to({kind})"

    def _load_node(self, member: Node) -> str:
        guards = [atom for atom in member.operands if atom.operation == "inside"]
        axes = frozenset().union(*[atom.axes for atom in member.operands if atom not in guards])
        masks = self.mask(axes)
        masks += [self.name(guard) for guard in guards if masks or not self.mask(guard.axes)]
        mask = f", {' & '.join(masks)}" if masks else ""
        return f"tl.load({self.address(member.data, member.index)}{mask})"

    def _number_node(self, member: Node) -> str:
        value, dtype = member.data, member.dtype
        if isinstance(value, FloatProxy):
            name = self.floats.setdefault(value, f"f{len(self.floats)}")
            return elements.convert(f"tl.full([], {name}, tl.float64)", torch.float64, dtype)
        if _is_size(member):
            text = f"tl.full([], {self.size(value)}, tl.int64)"
            return elements.convert(text, torch.int64, dtype)
        return elements.constant(elements.as_dtype(value, dtype), dtype)

    def _convert_node(self, member: Node) -> str:
        (source,) = member.operands
        return elements.convert(self.name(source), source.dtype, member.dtype)

    def _reduce_node(self, member: Node) -> str:
        tile = self.masked(member.operands[0], member.data, "has_column")
        return elements.reduce(member.data, member.dtype, tile, 1)

    def _elementwise(self, member: Node) -> str:
        operands = member.operands
        has_tensor = any(x.operation != "number" for x in operands[member.operation == "where" :])
        is_inline = has_tensor and member.operation in _INFIX
        texts = [(is_inline and _literal(x)) or self.name(x) for x in operands]
        return elements.apply(member.operation, operands[-1].dtype, *texts)


def _is_size(number: Node) -> bool:
    """Such as the count that a mean divides by."""
    value = number.data
    is_count = type(value) is int and _LARGEST_LITERAL < value < 2**31
    return isinstance(value, IntegerProxy) or (is_count and number.dtype.is_floating_point)


def _literal(member: Node) -> str | None:
    if member.operation != "number" or isinstance(member.data, FloatProxy) or _is_size(member):
        return None
    return elements.literal(elements.as_dtype(member.data, member.dtype), member.dtype)
