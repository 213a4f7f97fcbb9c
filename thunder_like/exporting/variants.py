"""Chooses the sizes at which a call is traced, so that the traces together cover what they can.

A symbolic size stands for 2 or more, and a trace holds only under its conditions. So sizes of 1 and
sizes on the other side of each condition are tried too, and each that works adds a variant.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.exporting import constants
from thunder_like.exporting.errors import ExportError
from thunder_like.exporting.sizes import LEAST_SYMBOLIC, Sizes
from thunder_like.exporting.tracing import Example, Traced
from thunder_like.ir import NumberProxy
from thunder_like.ir.numbers import current, hint
from thunder_like.ir.strides import dimension_order, is_dense, strides_in_order
from thunder_like.ir.trace import evaluator
from thunder_like.runtime.segments import GraphBreakError

MOST_VARIANTS = 16
_MOST_ATTEMPTS = 48
_MOST_GROWTH = 64  # tracing runs some operators on real memory, for their strides

Dimension = tuple[int, int]  # the position of an argument, and one of its dimensions
Point = dict[Dimension, int]  # a size for each dimension that may vary


def requirements(traced: Traced) -> dict[str, Any]:
    """The variant's entry in the manifest."""
    hints: dict[str, Any] = {}

    def spell(n: Any) -> Any:
        if isinstance(n, NumberProxy):
            hints[n.name] = constants.encode(n.hint)
            return n.name
        return list(map(spell, n)) if type(n) is list else n

    return {"shapes": spell(traced.shapes), "hints": hints, "conditions": list(traced.conditions)}


class Search:
    def __init__(self, example: Example, leaves: Sequence[Any], dynamic: bool | None) -> None:
        self._example, self._leaves = example, leaves
        self._marked = {
            (position, dim)
            for position, leaf in enumerate(leaves)
            if isinstance(leaf, torch.Tensor) and dynamic is not False
            for dim in torch_internals.marked_dimensions(leaf)
        }
        self._start: Point = {
            (position, dim): size
            for position, leaf in enumerate(leaves)
            for dim, size in enumerate(getattr(leaf, "shape", ()))
            if dynamic or (position, dim) in self._marked
        }
        self.first = Traced(example, self.leaves_at(self._start))
        self.variants: list[Traced] = []
        self._prologues: list[Any] = []
        self._attempts = 0

    def leaves_at(self, point: Point | None = None, device: str | None = None) -> list[Any]:
        """Stand-ins for the arguments. They are dense, in the order of the example's dimensions."""
        sizes, made = point or self._start, []
        for position, x in enumerate(self._leaves):
            if isinstance(x, torch.Tensor):
                shape = [sizes.get((position, dim), size) for dim, size in enumerate(x.shape)]
                is_permuted = not x.is_contiguous() and is_dense(x.shape, x.stride())
                order = dimension_order(x.stride()) if is_permuted else range(x.ndim)
                strides: Any = strides_in_order(shape, order)
                x = torch.empty_strided(shape, strides, dtype=x.dtype, device=device or x.device)
                marked = tuple(dim for dim in range(x.ndim) if (position, dim) in sizes)
                setattr(x, torch_internals.DYNAMIC_MARK, marked)
            made.append(x)
        return made

    def run(self) -> list[Traced]:
        """The first variant is the example's."""
        self._add(self.first)
        general = self._most_symbolic()
        self._warn_of_constants(general)
        sizes = {place: current(general.shapes[place[0]][place[1]]) for place in self._start}
        free = {x: place for place, x in reversed(sizes.items()) if _is_variable(x)}
        variables = [x for shape in general.shapes for x in _variables_of(shape)]
        evaluate = evaluator(variables, tuple(sizes.values()))
        # Sizes that agree in the example, as the batches of two inputs do, are moved together.
        groups: dict[Any, list[Any]] = {}
        for variable, (_, dim) in free.items():
            groups.setdefault((dim, variable.hint), []).append(variable)

        def attempt(values: dict[Any, int]) -> Traced | None:
            found = evaluate(*(values.get(x, x.hint) for x in variables))
            return self._try(dict(zip(sizes, found, strict=True)))

        # Sizes of 1 come first, in all their combinations, in case the limit is reached.
        reached: list[tuple[dict[Any, int], Traced]] = [({}, general)]
        for only_ones in (True, False):
            for values, traced in reached:
                for group in reversed(groups.values()):
                    others = [values.get(x, x.hint) for x in free if x not in set(group)]
                    for size in [1] if only_ones else _boundaries(traced, group[0].hint, others):
                        moved = values | dict.fromkeys(group, size)
                        if new := attempt(moved):
                            reached.append((moved, new))
        for group in groups.values():
            for variable in group if len(group) > 1 else ():
                attempt({variable: 1})
        return self.variants

    def _most_symbolic(self) -> Traced:
        """Grow the example's sizes of 1, wherever the program lets them vary."""
        general, point = self.first, self._start
        ones = [place for place, size in point.items() if size < LEAST_SYMBOLIC]
        groups = [[place for place in ones if place[1] == dim] for dim in {d for _, d in ones}]
        for group in [ones, *groups, *([place] for place in ones)]:
            if group and all(point[place] < LEAST_SYMBOLIC for place in group):
                # Not 2 or 3, which a program is likelier to treat specially or to meet in a weight.
                grown = point | {place: 5 + 2 * place[1] for place in group}
                traced = self._trace(grown)
                if traced and all(_varies(traced, place) for place in group):
                    general, point = traced, grown
        if general is not self.first:
            self._add(general)
        return general

    def _warn_of_constants(self, general: Traced) -> None:
        for position, dim in sorted(self._marked):
            if not _varies(general, (position, dim)):
                size = general.shapes[position][dim]
                conditions = general.conditions.items()
                sites = [site for x, site in conditions if site and x.startswith(f"{size} == ")]
                where = f", at {sites[0].location}" if sites else ""
                path = self._example.signature.arguments[position].path
                message = (
                    f"{path}.size({dim}) is marked as dynamic, but must be {hint(size)}{where}"
                )
                warnings.warn(message, stacklevel=5)

    def _try(self, point: Point) -> Traced | None:
        if len(self.variants) == MOST_VARIANTS or min(point.values()) < 1:
            return None
        shapes = self.leaves_at(point, "meta")
        if any(prologue(*shapes) is not None for prologue in self._prologues):
            return None
        if traced := self._trace(point):
            self._add(traced)
        return traced

    def _trace(self, point: Point) -> Traced | None:
        """None if the program fails or breaks at these sizes, which the file then refuses."""
        self._attempts += 1
        if self._attempts > _MOST_ATTEMPTS:
            return None
        try:
            return Traced(self._example, self.leaves_at(point))
        except (ExportError, GraphBreakError):
            return None

    def _add(self, traced: Traced) -> None:
        self.variants.append(traced)
        sizes = Sizes(requirements(traced), self._example.signature.arguments)
        self._prologues.append(sizes.prologue().function)


def _boundaries(traced: Traced, usual: int, others: Sequence[int]) -> Iterator[int]:
    """The sizes at which one of a trace's conditions may well turn."""
    numbers = {int(x) for text in traced.conditions for x in re.findall(r"(?<![\w.])\d+", text)}
    near = {n + step for n in (*numbers, usual) for step in (-1, 0, 1)}
    sizes = sorted({*near, *others, LEAST_SYMBOLIC, 2 * usual}, key=lambda n: (abs(n - usual), n))
    return (n for n in sizes if 0 < n <= max(_MOST_GROWTH * usual, 1 << 12))


def _varies(traced: Traced, place: Dimension) -> bool:
    return isinstance(current(traced.shapes[place[0]][place[1]]), NumberProxy)


def _is_variable(size: Any) -> bool:
    return isinstance(size, NumberProxy) and size.is_variable


def _variables_of(shape: Any) -> list[Any]:
    return [n for n in (shape if type(shape) is list else [shape]) if isinstance(n, NumberProxy)]
