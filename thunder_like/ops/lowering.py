"""Rewrites operators as prims, for the fusers."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from thunder_like.ir import BoundSymbol, Names, Tag, TensorProxy, Trace, builder, building
from thunder_like.ir.numbers import SealedError, same
from thunder_like.ir.proxies import leaves, structure_key, substitute
from thunder_like.ops import prims

_MOST_ANSWERS = 8192
_symbol_of = operator.attrgetter("symbol")


class _NoDecomposition(Exception):
    pass


def prims_of(line: BoundSymbol) -> list[BoundSymbol] | None:
    """The prims that a line consists of, or None if it has no decomposition."""
    try:
        with building(Names()) as lowered:
            _lower([line], {})
    except (_NoDecomposition, SealedError):
        return None
    return lowered.lines


def line_key(line: BoundSymbol) -> Any:
    """Equal for lines that decompose alike."""
    arguments = (line.args, line.kwargs)
    return line.symbol, structure_key(arguments, lambda tensor: tensor.signature)


def region_key(region: Trace, operation: Callable[[BoundSymbol], Any] = _symbol_of) -> Any:
    """Equal for regions that differ only in their names, such as those of repeated layers."""
    numbers: dict[TensorProxy, int] = {}

    def describe(x: TensorProxy) -> Any:
        return numbers.setdefault(x, len(numbers)), x.signature, x in region.spent

    lines = [(operation(line), line.args, line.kwargs, line.output) for line in region.lines]
    key = structure_key((region.inputs, lines, region.output), describe)
    try:
        hash(key)
    except TypeError:
        return region
    return key


def remembering_checker(accepts: Callable[[BoundSymbol], bool]) -> Callable[[BoundSymbol], bool]:
    """A fuser's checker, which takes the lines that consist of prims that it `accepts`."""
    answers: dict[Any, bool] = {}

    def check(line: BoundSymbol) -> bool:
        if line.symbol.decompose is None and not line.has(Tag.PRIM):
            return False
        key = line_key(line)
        if key not in answers:
            if len(answers) == _MOST_ANSWERS:
                answers.clear()
            parts = prims_of(line)
            answers[key] = parts is not None and all(map(accepts, parts))
        return answers[key]

    return check


def lower_to_prims(region: Trace) -> Trace:
    """The same values from prims alone. Its outputs need the layouts of `region.output`."""
    values: dict[TensorProxy, Any] = {}
    with building(region.names) as lowered:
        _lower(region.lines, values)
    output = substitute(region.output, values)
    return region.derive("Lowered to prims", lowered.lines, output=output)


def _lower(lines: Iterable[BoundSymbol], values: dict[TensorProxy, Any]) -> None:
    for line in lines:
        if line.has(Tag.PRIM) and line.symbol.decompose is None:
            builder().lines.append(line.substitute(values))
            continue
        if line.symbol.decompose is None:
            raise _NoDecomposition
        # It sees the operands as traced, with their real layouts; `values` is applied after.
        with building(builder().names) as inner:
            inner.follow(line)
            result = line.symbol.decompose(*line.args, **line.kwargs)
            if result is NotImplemented:
                raise _NoDecomposition
            results = {
                expected: _fitted(actual, expected, line)
                for expected, actual in zip(leaves(line.output), leaves(result), strict=True)
                if expected is not None
            }
        _lower(inner.lines, values)
        values.update({expected: values.get(x, x) for expected, x in results.items()})


def _fitted(actual: TensorProxy, expected: TensorProxy, line: BoundSymbol) -> TensorProxy:
    if actual.dtype != expected.dtype:
        actual = prims.convert(actual, expected.dtype)
    if same(actual.shape, expected.shape):
        return actual
    if not line.has(Tag.POINTWISE) and actual.shape != expected.shape:
        raise AssertionError(f"{line.symbol} decomposes to {actual}, not {expected}")
    broadcast: TensorProxy = prims.broadcast(actual, expected.shape)
    return broadcast
