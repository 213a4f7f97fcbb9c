"""Writes a stage as the body of a Triton kernel, in one of the forms of `tiling`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from thunder_like.executors.triton import elements
from thunder_like.executors.triton.tiling import Form, Shape, tiling_of
from thunder_like.executors.triton.values import Values
from thunder_like.fusion.expressions import Node, count
from thunder_like.fusion.stages import Stage, Store
from thunder_like.ir import FloatProxy, Size
from thunder_like.launch.plan import Buffer

# Every kernel's first integer parameters. `copies` is the shares times the outer points.
COUNTS = ("rows", "columns", "shares", "copies")


class Body(NamedTuple):
    """Equal for stages that differ only in their sizes and their memory."""

    shape: Shape
    text: str  # it starts from `program`
    pointers: tuple[str, ...]  # the type of each
    size_count: int
    float_count: int


class Call(NamedTuple):
    body: Body
    buffers: list[Buffer]
    sizes: list[Size]
    floats: list[FloatProxy]


def write_stage(stage: Stage) -> Call:
    return _Writer(stage).call()


class _Writer:
    def __init__(self, stage: Stage) -> None:
        self.stage, self.tiling = stage, tiling_of(stage)
        self.values = Values(self.tiling, stage.share)
        self.add = self.values.add

    def call(self) -> Call:
        stage, tiling, values = self.stage, self.tiling, self.values
        getattr(self, tiling.shape.form.name.lower())()
        shares = stage.share.extent if stage.share else 1
        counts = [count(tiling.rows), count(tiling.columns), shares, shares * count(tiling.outer)]
        sizes = counts + values.sizes
        types = tuple(f"*{elements.TYPES[buffer.dtype][1]}" for buffer in values.pointers)
        body = Body(tiling.shape, "\n".join(values.lines), types, len(sizes), len(values.floats))
        return Call(body, [*values.pointers], sizes, [*values.floats])

    # The forms

    def flat(self) -> None:
        self.add("column = program * COLUMNS + tl.arange(0, COLUMNS)")
        self.add("has_column = column < columns")
        self.store(self.stage.stores)

    def tiled(self) -> None:
        self.add("across = tl.cdiv(columns, COLUMNS)")
        self.rows_from("program // across * ROWS")
        self.columns_from("program % across * COLUMNS")
        self.store(self.stage.stores)

    def held(self) -> None:
        self.rows_from("program * ROWS")
        self.columns_from("")
        self.store(self.stage.stores)

    def looped(self) -> None:
        stage, values, limits = self.stage, self.values, "0, columns"
        if stage.share:
            self.add("down = tl.cdiv(rows, ROWS)")
            self.add("share = program // down")
            limits = self.share_of("columns")
        self.rows_from("program % down * ROWS" if stage.share else "program * ROWS")
        partial = [store for store in stage.stores if store.combine]
        whole = [store for store in stage.stores if self.varies(_axes_of(store))]
        needed = values.missing(store.value for store in stage.stores)
        reductions = [member for member in needed if member.operation == "reduce"]
        levels = [store.value.level for store in whole + partial]
        last = max(levels + [member.level - 1 for member in reductions], default=-1)
        for level in range(last + 1):
            # What a store overwrites must stay until every pass has read it.
            stores = [
                store
                for store in whole
                if level == (last if store.buffer in stage.overwrites else store.value.level)
            ]
            results = [member for member in reductions if member.level == level + 1]
            terms = [(member.operands[0], member.data) for member in results]
            terms += [(store.value, store.combine) for store in partial]
            roots = [value for value, _ in terms] + [store.value for store in stores]
            values.compute(x for x in values.missing(roots) if not self.varies(x.axes))
            totals = [self.accumulator(*term) for term in terms]
            with values.loop(f"for start in range({limits}, COLUMNS):"):
                self.columns_from("start")
                values.compute(roots)
                self.accumulate(totals, terms, "has_column")
                self.store(stores)
            for key, name in zip(results + partial, self.reduce(totals, terms, 1), strict=True):
                values.names[key] = name
        self.store([store for store in stage.stores if store not in whole])

    def two_way(self) -> None:
        stores, values = self.stage.stores, self.values
        self.add("share = program % shares")
        if self.tiling.outer:
            self.add("point = program // shares")
        limits = self.share_of("rows")
        self.columns_from("")
        partial = [store for store in stores if store.combine]
        terms = [(store.value, store.combine) for store in partial]
        needed = values.missing(store.value for store in stores)
        values.compute(x for x in needed if "has_row" not in values.mask(x.axes))
        totals = [self.accumulator(*term) for term in terms]
        with values.loop(f"for start in range({limits}, ROWS):"):
            self.rows_from("start")
            values.compute(needed)
            self.accumulate(totals, terms, "has_row")
            self.store([store for store in stores if not store.combine])
        values.names.update(zip(partial, self.reduce(totals, terms, 0), strict=True))
        self.store(partial)

    # Their parts

    def rows_from(self, first: str) -> None:
        self.add(f"row = {first} + tl.arange(0, ROWS)[:, None]")
        self.add("has_row = row < rows")

    def columns_from(self, first: str) -> None:
        steps = "tl.arange(0, COLUMNS)[None, :]"
        self.add(f"column = {first} + {steps}" if first else f"column = {steps}.to(OFFSET)")
        self.add("has_column = column < columns")

    def share_of(self, length: str) -> str:
        """The limits of this program's loop. A share is whole tiles, so the last may be empty."""
        step = length.upper()
        self.add(f"span = tl.cdiv({length}, shares * {step}) * {step}")
        return f"share * span, tl.minimum(share * span + span, {length})"

    def varies(self, axes: frozenset[Any]) -> bool:
        return not axes.isdisjoint(self.tiling.columns)

    def accumulator(self, value: Node, combine: str) -> str:
        start = elements.constant(elements.identity(combine, value.dtype), value.dtype)
        return self.values.assign(start.replace("[]", "[ROWS, COLUMNS]"), "total")

    def accumulate(self, totals: list[str], terms: list[tuple[Node, str]], mask: str) -> None:
        for total, (value, combine) in zip(totals, terms, strict=True):
            term = self.values.masked(value, combine, mask)
            self.add(f"{total} = {elements.apply(combine, value.dtype, total, term)}")

    def reduce(self, totals: list[str], terms: list[tuple[Node, str]], dim: int) -> list[str]:
        return [
            self.values.assign(elements.reduce(combine, value.dtype, total, dim))
            for total, (value, combine) in zip(totals, terms, strict=True)
        ]

    def store(self, stores: Sequence[Store]) -> None:
        values = self.values
        values.compute(store.value for store in stores if not store.combine)
        names = [values.names.get(store) or values.name(store.value) for store in stores]
        if any(store.buffer in self.stage.overwrites for store in stores):
            # Several threads may hold one element, and all must have read it.
            self.add("tl.debug_barrier()")
        for store, name in zip(stores, names, strict=True):
            address, masks = values.address(store.buffer, store.index), values.mask(_axes_of(store))
            if not masks:  # there is one element, and the first lane stores it
                counter = "column" if self.tiling.shape.form is Form.FLAT else "row"
                address, masks = f"{address} + {counter}", [f"has_{counter}"]
            self.add(f"tl.store({address}, {name}, {' & '.join(masks)})")


def _axes_of(store: Store) -> frozenset[Any]:
    return frozenset().union(*[atom.axes for atom in store.index.terms])
