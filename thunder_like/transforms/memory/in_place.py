"""The in-place forms of the operators that return a tensor with a part of it replaced."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.undoing import on_error
from thunder_like.ops import aten, views
from thunder_like.ops.registry import overloads

_VIEW_OF = {scatter: view for view, scatter in views.SCATTERS.items()}
# These views show each element of their operand once.
_REARRANGEMENTS = {*views.RESHAPES, aten.t.default, aten.transpose.int, aten.permute.default}

# Takes a write's own arguments before it runs, and returns what puts the old elements back.
Save = Callable[..., Callable[[], object]]


def _save_all(x: torch.Tensor, value: torch.Tensor) -> Callable[[], object]:
    return functools.partial(x.copy_, x.clone())


def _save_indexed(x: torch.Tensor, indices: Any, *rest: Any, **options: Any) -> Any:
    # The indices are copied, since their memory may be used again before a line raises.
    indices = [None if index is None else index.clone() for index in indices]
    return functools.partial(
        torch.ops.aten.index_put_, x, indices, torch.ops.aten.index(x, indices)
    )


def _save_along(x: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any, **options: Any) -> Any:
    return _save_indexed(x, [None] * (dim % x.ndim) + [index])


def _save_gathered(
    x: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any, **options: Any
) -> Any:
    return functools.partial(x.scatter_, dim, index.clone(), x.gather(dim, index))


def _run(
    write: Callable[..., Any], save: Save | None, x: torch.Tensor, /, *args: Any,
    part: Any = (), **options: Any,
) -> torch.Tensor:  # fmt: skip
    """`part` is a series of views, each a name and its arguments."""
    view = x
    for name, *arguments in part:
        view = getattr(torch.ops.aten, name)(view, *arguments)
    if save is not None:
        on_error(save(view, *args, **options))
    write(view, *args, **options)
    return x


UNDOABLE: dict[Symbol, Symbol] = {}  # for each write: the form that first saves what it destroys


def _write(name: str, write: Callable[..., Any], save: Save, tags: Tag = Tag.NONE) -> Symbol:
    tags |= Tag.WRITES | Tag.EXACT_LAYOUT
    symbol = Symbol(name, functools.partial(_run, write, None), tags=tags)
    UNDOABLE[symbol] = Symbol(
        f"undoable.{name.partition('.')[2]}",
        functools.partial(_run, write, save),
        tags=tags | Tag.UNDOABLE,
    )
    return symbol


def _indexed(save: Save, *symbols: Symbol) -> dict[Symbol, Symbol]:
    found = {}
    for symbol in symbols:
        _, name, overload = str(symbol.operator).split(".")
        write = overloads(f"{name}_", overload)[0].function
        found[symbol] = _write(f"aten.{name}_", write, save, Tag.MAY_RAISE)
    return found


write_part = _write("prims.write_part", torch.Tensor.copy_, _save_all)
_INDEXED = {
    **_indexed(_save_indexed, aten.index_put.default),
    **_indexed(_save_along, aten.index_copy.default, aten.index_add.default),
    **_indexed(_save_along, aten.index_reduce.default),
    **_indexed(_save_along, *overloads("index_fill", "int_Scalar", "int_Tensor")),
    **_indexed(_save_gathered, *overloads("scatter", "src", "value", "reduce", "value_reduce")),
    **_indexed(_save_gathered, aten.scatter_add.default, aten.scatter_reduce.two),
}
SCATTERS = frozenset([*_VIEW_OF, *_INDEXED])


def is_idempotent(write: BoundSymbol) -> bool:
    """Whether it only replaces elements, so that doing it twice is like doing it once."""
    if write.symbol is _INDEXED[aten.index_put.default]:
        return not any(write.args[3:])
    replacing = [aten.index_copy.default, aten.scatter.src, aten.scatter.value]
    return write.symbol is write_part or write.symbol in map(_INDEXED.get, replacing)


def rearranged(trace: Trace, x: TensorProxy) -> tuple[TensorProxy, list[BoundSymbol]]:
    """The tensor that `x` shows in another shape or order, and the views that lead from it."""
    lines: list[BoundSymbol] = []
    while (line := trace.producers.get(x)) is not None and line.symbol in _REARRANGEMENTS:
        lines.insert(0, line)
        x = line.args[0]
    return x, lines


def as_write(trace: Trace, scatter: BoundSymbol) -> tuple[BoundSymbol, list[BoundSymbol]]:
    """One line for a scatter and those inside it. Also the lines that this stands for."""
    part: list[tuple[Any, ...]] = []
    lines, line = [scatter], scatter
    while line.symbol in _VIEW_OF:
        view = _VIEW_OF[line.symbol]
        part.append((_name(view), *line.args[2:]))
        # The new part must be the old one, rearranged, changed, and put back into its shape.
        changed, back = rearranged(trace, line.args[1])
        inner = trace.producers.get(changed)
        if inner is None or inner.symbol not in SCATTERS:
            break
        old, there = rearranged(trace, inner.args[0])
        taking = trace.producers.get(old)
        if taking is None or taking.symbol is not view or taking.args[0] is not line.args[0]:
            break
        if not views.is_same_part(taking.args[1:], line.args[2:]):
            break
        keeps_places = inner.args[0].can_replace(changed) and old.can_replace(line.args[1])
        if (there or back) and not keeps_places:
            break
        part += [(_name(step.symbol), *step.args[1:]) for step in there]
        lines += [taking, *there, inner, *back]
        line = inner
    symbol, operands = _INDEXED.get(line.symbol), line.args[1:]
    options = dict(line.kwargs) if symbol else {}
    options |= {"part": tuple(part)} if part else {}
    args = (scatter.args[0], *(operands if symbol else operands[:1]))
    return replace(scatter, symbol=symbol or write_part, args=args, kwargs=options), lines


def _name(view: Symbol) -> str:
    return view.name.split(".")[1]
