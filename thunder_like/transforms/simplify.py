"""Removes repeated, idle and dead work.

It treats tensors as values, so it runs once gradients are known, and
`thunder_like.transforms.memory.edges` afterwards gives the outputs memory of their own.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from thunder_like.ir import BoundSymbol, Size, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.numbers import current, same
from thunder_like.ir.proxies import map_leaves, structure_key, tensors_in
from thunder_like.ir.strides import view_strides
from thunder_like.ops import aten, prims, structure, views
from thunder_like.ops.lowering import line_key
from thunder_like.ops.rules.custom_gradient import with_backward
from thunder_like.ops.rules.factories import unset_value
from thunder_like.transforms.rewrite import Producers, Rule, rewrite

_RULES: dict[Symbol, Rule] = {}
_LARGE_BYTES = 4 << 20  # a program copies a small part of such a tensor to let go of the rest


def _rule(*symbols: Symbol) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(symbols, rule))
        return rule

    return register


def simplify(trace: Trace) -> Trace:
    # These views need an aligned offset, and a program copies a tensor to give it one.
    regroups = any(n.symbol in (aten.view.dtype, aten.view_as_complex.default) for n in trace.lines)

    def apply_rule(line: BoundSymbol, producers: Producers) -> Any:
        if regroups and line.symbol in (aten.clone.default, aten._to_copy.default):
            return None
        return _RULES[line.symbol](line, producers) if line.symbol in _RULES else None

    trace = rewrite(settle_numbers(trace), "Simplified", apply_rule)
    return rewrite(trace, "Simplified", _Repeats().earlier_result)


def settle_numbers(trace: Trace) -> Trace:
    """Apply the equalities that guards have established, so that equal sizes read the same."""
    changed = {x for x in trace.numbers if current(x) is not x}
    if not changed:
        return trace

    def settle(line: BoundSymbol) -> BoundSymbol:
        is_settled = bool(line.outputs) and changed.isdisjoint(line.uses)
        children = line.children and tuple(map(settle, line.children))
        if is_settled and children == line.children:
            return line
        settle_layouts(line.outputs)
        args, kwargs = map_leaves(current, (line.args, line.kwargs))
        return replace(line, args=args, kwargs=kwargs, children=children)

    def settle_layouts(tensors: list[TensorProxy]) -> None:
        for x in tensors:
            if x.variables:
                x.set_layout(*map_leaves(current, (x.shape, x.strides, x.offset)))

    settle_layouts(tensors_in(trace.inputs))
    return trace.derive(trace.stage, [settle(line) for line in trace.lines])


class _Repeats:
    """Finds lines that repeat an earlier one, and views that show what an earlier tensor shows."""

    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._places: dict[TensorProxy, tuple[TensorProxy, Size]] = {}
        self._shifts: dict[Any, Size] = {}  # for each kind of view

    def earlier_result(self, line: BoundSymbol, producers: Producers) -> Any:
        if line.has(Tag.RANDOM | Tag.EFFECT | Tag.WRITES):
            return None
        if line.is_plain_view:
            key = self._place_of(line)
        else:
            key = line.symbol, structure_key((line.args, line.kwargs), lambda tensor: tensor)
        try:
            earlier = self._results.setdefault(key, line.output)
        except TypeError:  # an argument cannot be hashed
            return None
        return None if earlier is line.output else earlier

    def _place_of(self, line: BoundSymbol) -> Any:
        """Stored offsets go stale when a base is replaced, so the shift is inferred again."""
        assert line.symbol.infer is not None
        operand, view, kind = line.inputs[0], line.output, line_key(line)
        if operand not in self._places:
            self._places[operand] = operand, 0
            self._results.setdefault(self._key(operand, 0, operand), operand)
        if (shift := self._shifts.get(kind)) is None:
            inferred = line.symbol.infer(*line.args, **line.kwargs)
            shift = self._shifts[kind] = inferred.offset - operand.offset
        base, start = self._places[operand]
        self._places[view] = base, start + shift
        return self._key(base, start + shift, view)

    @staticmethod
    def _key(base: TensorProxy, start: Size, x: TensorProxy) -> Any:
        strides = [
            0 if (n == 1 if type(n) is int else same(n, 1)) else stride
            for n, stride in zip(x.shape, x.strides, strict=True)
        ]
        return base, start, x.shape, tuple(strides)


@_rule(aten.alias.default, aten.detach.default, structure.keep_history, with_backward)
def _identity(line: BoundSymbol, producers: Producers) -> Any:
    return line.args[0]


@_rule(aten.clone.default, aten._to_copy.default, prims.relayout)
def _idle_copy(line: BoundSymbol, producers: Producers) -> Any:
    x = base = line.args[0]
    while base in producers and producers[base].has(Tag.VIEW):
        base = producers[base].inputs[0]
    lets_go = base in producers and base.bytes_hint > max(_LARGE_BYTES, 8 * x.bytes_hint)
    return x if x.can_replace(line.output) and not lets_go else None


@_rule(aten.copy.default)
def _copy_without_destination(line: BoundSymbol, producers: Producers) -> Any:
    source, result = line.args[1], line.output
    if type(source) is not TensorProxy or source.device != result.device:
        return None
    if source.ndim > result.ndim:
        return None
    source = structure.converted(source, result.dtype)
    if same(source.shape, result.shape):
        return source
    return aten.expand.default(source, list(result.shape))


@_rule(*(views.RESHAPES - {aten.alias.default, aten.detach.default}), aten._unsafe_view.default)
def _one_reshape(line: BoundSymbol, producers: Producers) -> Any:
    x, shape = line.args[0], line.output.shape
    earlier = producers.get(x)
    if earlier is not None and earlier.symbol in views.RESHAPES:
        base = earlier.args[0]
        if view_strides(base.shape, base.strides, shape) is not None:
            return structure.reshaped(base, shape)
    return structure.reshaped(x, shape) if line.symbol is aten._unsafe_view.default else None


@_rule(*views.PIECES)
def _separate_views(line: BoundSymbol, producers: Producers) -> Any:
    return [view(line.args[0], *rest) for view, rest in views.PIECES[line.symbol](*line.args)]


@_rule(*views.SCATTERS)
def _read_what_was_written(line: BoundSymbol, producers: Producers) -> Any:
    earlier = producers.get(line.args[0])
    if earlier is None or earlier.symbol is not views.SCATTERS[line.symbol]:
        return None
    written = earlier.args[1]
    found = views.is_same_part(earlier.args[2:], line.args[1:]) and written.can_replace(line.output)
    return written if found else None


@_rule(*views.SCATTERS.values())
def _write_once(line: BoundSymbol, producers: Producers) -> Any:
    earlier = producers.get(line.args[0])
    if earlier is None or earlier.symbol is not line.symbol:
        return None
    if not views.is_same_part(earlier.args[2:], line.args[2:]):
        return None
    return line.symbol(earlier.args[0], *line.args[1:])


# For operators that read only a tensor's metadata: the value they give, or where to find it.
_FILLS: dict[Symbol, Callable[..., Any]] = {
    **dict.fromkeys([aten.zeros_like.default, aten.new_zeros.default], lambda *args: 0),
    **dict.fromkeys([aten.empty_like.default, aten.new_empty.default], lambda *args: None),
    aten.new_empty_strided.default: lambda *args: None,
    aten.zero.default: lambda *args: 0,
    **dict.fromkeys([aten.ones_like.default, aten.new_ones.default], lambda *args: 1),
    **dict.fromkeys([aten.full_like.default, aten.new_full.default], lambda *args: args[-1]),
    aten.fill.Scalar: lambda *args: args[-1],
}


def reads_values(line: BoundSymbol) -> bool:
    return line.symbol not in _FILLS


@_rule(*_FILLS)
def _fill_without_operand(line: BoundSymbol, producers: Producers) -> Any:
    result, value = line.output, _FILLS[line.symbol](*line.args)
    return structure.filled_like(result, unset_value(result.dtype) if value is None else value)
