"""Keeps the activations around convolutions in the channels-last layout.

A backward sweep finds the order of dimensions that each tensor's readers wish for. A forward sweep
grants those wishes wherever a line does not care how its result lies, and lets other results follow
their operands. A line that does care gets its operands back with the strides that were traced.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from thunder_like.ir import BoundSymbol, Shape, Tag, TensorProxy, Trace, builder, building
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.strides import (
    channels_last_strides,
    dimension_order,
    last_offset,
    strides_in_order,
    view_strides,
)
from thunder_like.ir.symbols import substitute
from thunder_like.ops import aten, prims, structure, views
from thunder_like.ops.layouts import dense_strides

Order = Sequence[int]  # of dimensions, outermost first

_GROUP_NORMS = aten.native_group_norm.default, aten.native_group_norm_backward.default
# To torch only an image can be channels-last. So a signal gets a height, and the image's operator.
_FOR_SIGNALS = {
    getattr(aten, f"{kind}_pad1d{suffix}").default: getattr(aten, f"{kind}_pad2d{suffix}").default
    for suffix in ("", "_backward")
    for kind in ("reflection", "replication")
}
# These have channels-last kernels, and some assume that all their images lie alike. Each is given
# with the numbers of dimensions that a batch of its inputs may have.
_IMAGE_OPERATORS = dict.fromkeys(_GROUP_NORMS, (3, 4, 5)) | dict.fromkeys(_FOR_SIGNALS, (3,))
_IMAGE_OPERATORS |= {
    getattr(aten, name.format(rank, linear) + suffix).default: (rank + 2,)
    for suffix in ("", "_backward")
    for rank, linear in ((2, "bilinear"), (3, "trilinear"))
    for name in (
        "max_pool{}d_with_indices", "avg_pool{}d", "_adaptive_avg_pool{}d", "adaptive_max_pool{}d",
        "upsample_nearest{}d", "_upsample_nearest_exact{}d", "upsample_{1}{0}d",
        "reflection_pad{}d", "replication_pad{}d",
    )
}  # fmt: skip
_PRODUCTS = frozenset({aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default})
_COPIES = frozenset({aten.clone.default, prims.relayout})


def prefer_channels_last(
    trace: Trace, is_chosen: Callable[[BoundSymbol], bool], with_weights: bool = False
) -> Trace:
    """Lay out for the convolutions, and their backwards, that `is_chosen`. Outputs may move too."""
    chosen = {line: _operands(line, with_weights) for line in trace.lines if is_chosen(line)}
    if not chosen:
        return trace
    mover = _Mover(trace, _wishes(trace, chosen))
    with building(trace.names) as built:
        for line in trace.lines:
            built.follow(line)
            if line in chosen:
                mover.place_convolution(line, chosen[line])
            else:
                mover.place(line)
    output = substitute(trace.output, mover.moved)
    return trace.derive("Channels-last", live_lines(built.lines, output), output=output)


def _channels_last(x: TensorProxy) -> Order:
    return 0, *range(2, x.ndim), 1


def _operands(convolution: BoundSymbol, with_weight: bool) -> Sequence[TensorProxy]:
    """Those to lay out."""
    activations = 1 if convolution.symbol is aten.convolution.default else 2
    return convolution.args[: activations + with_weight]


def _is_indifferent(line: BoundSymbol) -> bool:
    """Whether any strides will do. Results are copied at run time if a kernel picks others."""
    if line.symbol in _COPIES:
        return True
    is_known = line.has(Tag.POINTWISE) or line.symbol.decompose is not None
    return is_known and not line.has(Tag.EXACT_LAYOUT | Tag.RANDOM | Tag.WRITES | Tag.EFFECT)


def _wishes(
    trace: Trace, chosen: dict[BoundSymbol, Sequence[TensorProxy]]
) -> dict[TensorProxy, Order]:
    wishes: dict[TensorProxy, Order] = {}
    for line in reversed(trace.lines):
        if line in chosen:
            wishes.update({x: _channels_last(x) for x in chosen[line]})
            continue
        result = next((x for x in line.outputs if x in wishes), None)
        if result is None:
            continue
        if line.is_plain_view:
            if order := _order_of_base(line, wishes[result]):
                wishes.setdefault(line.inputs[0], order)
        elif _is_indifferent(line) or line.symbol in _IMAGE_OPERATORS:
            for x in line.inputs:
                if x.ndim == result.ndim:
                    wishes.setdefault(x, wishes[result])
    return wishes


def _order_of_base(view: BoundSymbol, order: Order) -> Order | None:
    base, result = view.inputs[0], view.output
    if dims := views.permutation_of(view):
        return [dims[dim] for dim in order]
    if view.symbol in views.RESHAPES:
        strides = view_strides(result.shape, strides_in_order(result.shape, order), base.shape)
        return dimension_order(strides) if strides else None
    return order if base.ndim == result.ndim else None


def _stored_elements(x: TensorProxy) -> int:
    return 1 + last_offset([*map(hint, x.shape)], [*map(hint, x.strides)])


class _Mover:
    def __init__(self, trace: Trace, wishes: dict[TensorProxy, Order]) -> None:
        self._trace, self._wishes = trace, wishes
        self.moved: dict[TensorProxy, TensorProxy] = {}
        self._restored: set[TensorProxy] = set()

    def place_convolution(self, line: BoundSymbol, chosen: Sequence[TensorProxy]) -> None:
        operands = {x: self._now(x) for x in line.inputs}
        for x in chosen:
            if not same(operands[x].strides[1], 1):
                operands[x] = structure.with_layout(operands[x], channels_last_strides(x.shape))
        first, *others = line.output if isinstance(line.output, tuple) else [line.output]
        layouts = {first: channels_last_strides(first.shape)} if first else {}
        if others and others[0]:
            weight = line.args[2]
            layouts[others[0]] = dense_strides(operands[weight] if weight in chosen else weight)
        self._add(line.substitute(operands), layouts)

    def place(self, line: BoundSymbol) -> None:
        is_touched = any(x in self.moved for x in line.inputs)
        if not is_touched and not any(x in self._wishes for x in line.outputs):
            builder().lines.append(line)
        elif line.symbol in _IMAGE_OPERATORS and line.args[0].ndim in _IMAGE_OPERATORS[line.symbol]:
            self._place_image_operator(line)
        elif line.symbol not in _IMAGE_OPERATORS and _is_indifferent(line):
            layouts = {x: strides for x in line.outputs if (strides := self._layout_for(x, line))}
            if line.symbol in _COPIES and layouts:
                line = replace(line, symbol=prims.relayout, kwargs={})
                line = replace(line, args=(line.args[0], layouts[line.output]))
            self._add(line.substitute(self.moved), layouts)
        elif is_touched and line.is_plain_view and self._can_view(line):
            moved = line.substitute(self.moved)
            self.moved[line.output] = line.symbol(*moved.args, **moved.kwargs)
        elif line.symbol in _PRODUCTS and all(1 in self._hints(x)[-2:] for x in line.inputs):
            builder().lines.append(line.substitute(self.moved))
        else:
            self._place_as_traced(line)

    def _now(self, x: TensorProxy) -> TensorProxy:
        return self.moved.get(x, x)

    def _hints(self, x: TensorProxy) -> list[int]:
        return [hint(stride) for stride in self._now(x).strides]

    def _can_view(self, line: BoundSymbol) -> bool:
        base = self._now(line.inputs[0])
        is_reshape = line.symbol in views.RESHAPES
        return (
            not is_reshape or view_strides(base.shape, base.strides, line.output.shape) is not None
        )

    def _layout_for(self, result: TensorProxy, line: BoundSymbol) -> Shape | None:
        """What its readers wish for, or else the order of the largest operand if that has moved."""
        if result in self._wishes:
            return strides_in_order(result.shape, self._wishes[result])
        peers = [x for x in line.inputs if x.ndim == result.ndim]
        model = max(peers, key=lambda x: (_stored_elements(x), x in self.moved), default=None)
        if model not in self.moved or 0 in self._hints(model):
            return None
        return strides_in_order(result.shape, dimension_order(self.moved[model].strides))

    def _place_image_operator(self, line: BoundSymbol) -> None:
        rank, order = line.args[0].ndim, _channels_last(line.args[0])
        images = [x for x in line.inputs if x.ndim == rank]
        is_wished = any(tuple(self._wishes.get(x, ())) == order for x in line.outputs)
        has_moved = any(x in self.moved and self._hints(x)[1] == 1 for x in images)
        grows = line.outputs[0].bytes_hint > max(x.bytes_hint for x in images)
        if not is_wished and (grows or not has_moved):  # the smaller side is quicker to move back
            return self._place_as_traced(line)
        operands = {
            x: structure.with_layout(self._now(x), channels_last_strides(x.shape))
            if x in images
            else self._restore(x)
            for x in line.inputs
        }
        results = [x for x in line.outputs if x.ndim == rank]
        if rank > 3:
            layouts = {x: channels_last_strides(x.shape) for x in results}
            return self._add(line.substitute(operands), layouts)
        if padding := _FOR_SIGNALS.get(line.symbol):
            line = replace(line, symbol=padding, args=(*line.args[:-1], [*line.args[-1], 0, 0]))
        operands |= {x: aten.unsqueeze.default(operands[x], 2) for x in images}
        shapes = {x: (*x.shape[:2], 1, x.shape[2]) for x in results}
        tall = {
            x: x.fresh(shape, strides=channels_last_strides(shape)) for x, shape in shapes.items()
        }
        builder().add(replace(line.substitute(operands), output=substitute(line.output, tall)))
        self.moved |= {x: aten.squeeze.dim(image, 2) for x, image in tall.items()}

    def _place_as_traced(self, line: BoundSymbol) -> None:
        for x in line.inputs:
            self._restore(x)
        builder().lines.append(line)

    def _restore(self, x: TensorProxy) -> TensorProxy:
        """Bind a traced tensor again. A view may overlap, so it is made from its restored base."""
        views_to_make, base = [], x
        while base in self.moved and base not in self._restored:
            self._restored.add(base)
            producer = self._trace.producers[base]
            if not producer.has(Tag.VIEW):
                builder().add(
                    BoundSymbol(prims.relayout, (self.moved[base], base.strides), {}, base)
                )
                break
            views_to_make.append(producer)
            base = producer.inputs[0]
        builder().lines += reversed(views_to_make)
        return x

    def _add(self, line: BoundSymbol, layouts: dict[Any, Shape]) -> None:
        for x, strides in layouts.items():
            if not same(x.strides, strides):
                self.moved[x] = x.fresh(strides=strides)
        builder().add(replace(line, output=substitute(line.output, self.moved)))
