"""The gradients of one line: from its own rule, from torch's formula, or from eager autograd."""

import contextlib
import functools
from collections.abc import Container
from typing import Any
from weakref import WeakKeyDictionary

import torch

from thunder_like import torch_internals
from thunder_like.ir import (
    BoundSymbol,
    Names,
    NumberProxy,
    Symbol,
    Tag,
    TensorProxy,
    Unsupported,
    builder,
)
from thunder_like.ir.numbers import SealedError, usual_sizes
from thunder_like.ir.proxies import leaves, map_leaves, structure_key, substitute
from thunder_like.ir.strides import broadcast_shapes
from thunder_like.ops import structure
from thunder_like.ops.recording import Recorder, resolve, wrap
from thunder_like.ops.registry import aten
from thunder_like.ops.symbolic import to_torch

Gradients = list[tuple[TensorProxy, TensorProxy | None]]


def gradients_of(
    line: BoundSymbol, cotangents: dict[TensorProxy, TensorProxy], needs: Container[TensorProxy]
) -> list[tuple[TensorProxy, TensorProxy]]:
    """Add the lines that give each operand in `needs` its share of the gradient."""
    found: Any = NotImplemented
    if line.symbol.gradient is not None:
        found = _from_rule(line, cotangents, needs)
    if found is NotImplemented and line.symbol.is_aten:
        with _keeping_restless_numbers(line):
            found = _from_remembered_formula(line, cotangents, needs)
    if found is NotImplemented:
        found = _from_autograd(line, cotangents, needs)
    return [(x, _fitted(g, x)) for x, g in found if g is not None and x in needs]


def _keeping_restless_numbers(line: BoundSymbol) -> contextlib.AbstractContextManager[None]:
    """Makes a formula fail instead of fixing one. See Note [Restless numbers]."""

    def refuse(number: NumberProxy) -> None:
        if number.environment.is_restless(number):
            raise Unsupported(f"the formula of {line.symbol} takes {number} only as a constant")

    numbers = [x for x in line.uses if isinstance(x, NumberProxy)]
    return numbers[0].environment.watching(refuse) if numbers else contextlib.nullcontext()


def _from_rule(line: BoundSymbol, cotangents: Any, needs: Container[TensorProxy]) -> Any:
    assert line.symbol.gradient is not None
    cotangent = map_leaves(cotangents.get, line.output)
    result = line.symbol.gradient(needs, cotangent, line.output, *line.args, **line.kwargs)
    if result is NotImplemented:
        return result
    return [
        pair
        for argument, gradient in zip(line.args, result, strict=False)
        if gradient is not None
        for pair in zip(leaves(argument), leaves(gradient), strict=True)
    ]


# For each compilation and kind of line: the tensors that a formula was given, and what it made.
_formulas: WeakKeyDictionary[Names, dict[Any, Any]] = WeakKeyDictionary()


def _from_remembered_formula(
    line: BoundSymbol, cotangents: Any, needs: Container[TensorProxy]
) -> Any:
    """Recording a formula is slow, and the layers of a model repeat one another."""
    places: dict[TensorProxy, int] = {}

    def describe(x: TensorProxy) -> Any:
        return places.setdefault(x, len(places)), x.signature, x.offset, x in needs

    active = builder()
    parts = line.args, line.kwargs, line.output, [cotangents.get(x) for x in line.outputs]
    key = line.symbol, structure_key(parts, describe)
    remembered = _formulas.setdefault(active.names, {})
    if key not in remembered:
        count = len(active.lines)
        found = _from_formula(line, cotangents, needs)
        remembered[key] = places, active.lines[count:], found
        return found
    originals, lines, found = remembered[key]
    values = dict(zip(originals, places, strict=True))
    for original in lines:
        for x in original.outputs:
            values[x] = x.renamed("")
        active.add(original.with_tensors(values))
    return substitute(found, values)


class _Replay(Recorder):
    """Answers one operator with the results that it already has in the trace."""

    def __init__(self, line: BoundSymbol) -> None:
        super().__init__()
        self.line: BoundSymbol | None = line

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.line is None or operator is not self.line.symbol.operator:
            return super().__torch_dispatch__(operator, types, args, kwargs)
        output, self.line = self.line.output, None
        return map_leaves(lambda x: wrap(x) if type(x) is TensorProxy else x, output)


def _from_formula(line: BoundSymbol, cotangents: Any, needs: Container[TensorProxy]) -> Any:
    """Let autograd build the operator's node, and record what that node does when called."""
    operands: dict[int, TensorProxy] = {}

    def example(leaf: Any) -> Any:
        if type(leaf) is not TensorProxy:
            return to_torch(leaf)
        wrapper = wrap(leaf, requires_grad=leaf in needs)
        operands[id(wrapper)] = leaf
        return wrapper

    args, kwargs = map_leaves(example, (line.args, line.kwargs))
    count = len(builder().lines)
    try:
        with _Replay(line):
            with torch.enable_grad():
                results = leaves(line.symbol.operator(*args, **kwargs))
            incoming = [
                (result, wrap(cotangents[output]))
                for result, output in zip(results, leaves(line.output), strict=True)
                if output in cotangents and result.requires_grad
            ]
            if not incoming:
                return []
            node = incoming[0][0].grad_fn
            slots = [None] * torch_internals.cotangent_count(node)
            for result, cotangent in incoming:
                slots[result.output_nr] = cotangent
            outgoing = leaves(node(*slots))
        found = [
            (operands[id(edge.variable)], resolve(gradient))
            for (edge, _), gradient in zip(node.next_functions, outgoing, strict=True)
            if edge is not None and gradient is not None
        ]
        if any(broadcast_shapes(x.shape, g.shape) != g.shape for x, g in found):
            raise RuntimeError(
                "autograd refuses a gradient of this shape, but only in the backward"
            )
        return found
    except SealedError:
        raise
    except Exception:  # the formula looks at values, or does not exist
        del builder().lines[count:]
        return NotImplemented


def _from_autograd(line: BoundSymbol, cotangents: Any, needs: Container[TensorProxy]) -> Gradients:
    if line.symbol.operator is None and line.has(Tag.RANDOM):
        raise Unsupported(f"the gradient of {line.symbol} cannot be traced")
    wanted = [x for x in line.inputs if x in needs]
    symbol = Symbol(
        f"backward_of.{line.symbol.name.replace('.', '_')}",
        functools.partial(_run_under_autograd, line.symbol),
        lambda *args, **kwargs: [x.fresh() for x in wanted],
        tags=Tag.MAY_RAISE,
    )
    given = [cotangents.get(x) for x in line.outputs]
    mask = [x in needs for x in line.inputs]
    known = line.output if line.has(Tag.RANDOM) else None
    found = symbol(given, mask, known, *line.args, **line.kwargs)
    return list(zip(wanted, found, strict=True))


class _Answering(torch_internals.DispatchMode):
    """Gives copies of known results for an operator, which would not give them again."""

    def __init__(self, operator: Any, results: Any) -> None:
        super().__init__()
        self._operator, self._results = operator, results

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is not self._operator:
            return operator(*args, **kwargs or {})
        return map_leaves(lambda x: None if x is None else x.clone(), self._results)


def _run_under_autograd(
    symbol: Symbol,
    cotangents: list[Any],
    mask: list[bool],
    known: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> list[torch.Tensor]:
    """Run an operator again, for autograd to differentiate it."""
    wanted, flags = [], iter(mask)

    def operand(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and next(flags):
            wanted.append(leaf.detach().requires_grad_())
            return wanted[-1]
        return leaf.detach() if isinstance(leaf, torch.Tensor) else leaf

    args, kwargs = map_leaves(operand, (args, kwargs))
    answering = contextlib.nullcontext() if known is None else _Answering(symbol.operator, known)
    with torch.enable_grad(), answering:
        output = symbol.function(*args, **kwargs)
    results = [x for x in leaves(output) if isinstance(x, torch.Tensor)]
    pairs = [
        (result, cotangent)
        for result, cotangent in zip(results, cotangents, strict=True)
        if cotangent is not None and result.requires_grad
    ]
    outputs, given = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    found = torch.autograd.grad(outputs, wanted, given, materialize_grads=True)
    return [gradient.to_dense().resolve_conj().resolve_neg().clone() for gradient in found]


@usual_sizes()
def _fitted(gradient: TensorProxy, operand: TensorProxy) -> TensorProxy:
    """What autograd's engine does to the results of a formula."""
    if gradient.ndim != operand.ndim or gradient.shape != operand.shape:
        added = gradient.ndim - operand.ndim
        dims = [*range(added)] + [
            added + dim
            for dim, size in enumerate(operand.shape)
            if size == 1 and gradient.shape[added + dim] != 1
        ]
        gradient = structure.reshaped(aten.sum.dim_IntList(gradient, dims, True), operand.shape)
    if gradient.dtype.is_complex and not operand.dtype.is_complex:
        gradient = aten.select.int(aten.view_as_real.default(gradient), -1, 0)
    if gradient.device != operand.device:
        gradient = aten._to_copy.default(gradient, device=operand.device)
    return structure.converted(gradient, operand.dtype)
