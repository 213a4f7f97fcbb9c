"""`torch.cond`, `torch.while_loop` and `scan`, whose functions become bodies: see Note [Bodies].

Torch refuses functions that have effects, or whose results alias their operands or differ in
layout. Such a call runs natively, so that torch decides.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import DECLINED, handles
from thunder_like.capture.recording.torch_calls import call_torch
from thunder_like.capture.torch.whole_calls import (
    as_a_whole,
    call_without_effects,
    proxy_of,
)
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import is_symbolic, is_tensor
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Unsupported
from thunder_like.ir.dataflow import live_lines
from thunder_like.ir.strides import is_dense
from thunder_like.ops import aten
from thunder_like.ops.recording import computed, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.ops.rules import control_flow as flow
from thunder_like.ops.rules.control_flow import Block, Proxies


class _Nesting(NamedTuple):
    kind: type
    keys: tuple[str, ...] = ()
    parts: tuple[_Nesting, ...] = ()

    def build(self, tensors: Iterator[Any]) -> Any:
        if self.kind in (torch.Tensor, type(None)):
            return next(tensors) if self.kind is torch.Tensor else None
        items = [part.build(tensors) for part in self.parts]
        if self.kind is dict:
            return dict(zip(self.keys, items, strict=True))
        return items if self.kind is list else tuple.__new__(self.kind, items)


def _flatten(tracer: Tracer, value: Any, tensors: list[Any], allows_none: bool = False) -> _Nesting:
    kind = type(value)
    keys: tuple[str, ...] = ()
    if is_tensor(value):
        tensors.append(value)
        return _Nesting(torch.Tensor)
    if value is None and allows_none:
        return _Nesting(kind)
    if kind is dict:
        pairs = [*tracer.mappings.items(value)]
        keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]
        if not all(type(key) is str for key in keys):
            raise Unsupported("a dictionary's keys are not strings")
    elif kind in (tuple, list) or (kind.__bases__ == (tuple,) and "_fields" in vars(kind)):
        items = [*tracer.sequences.items(value)]
    else:
        raise Unsupported("it takes or returns something other than tensors")
    return _Nesting(kind, keys, tuple(_flatten(tracer, x, tensors, allows_none) for x in items))


class _Traced(NamedTuple):
    block: Block
    nesting: _Nesting
    is_watched: bool  # whether a result requires a gradient


def _is_watched(tracer: Tracer, tensors: Sequence[Any]) -> bool:
    wrappers = [tracer.tensors.wrapper(x, tracer.steps) for x in tensors]
    return torch.is_grad_enabled() and any(x.requires_grad for x in wrappers)


def _wrapped(x: TensorProxy, is_watched: bool) -> Any:
    is_inexact = x.dtype.is_floating_point or x.dtype.is_complex
    return computed(x) if is_watched and is_inexact else wrap(x)


def _trace(
    tracer: Tracer, name: str, function: Any, args: Sequence[Any], parameters: Proxies = (),
    carries: int = 0,
) -> _Traced:  # fmt: skip
    """Call the function, and take its lines out of the trace."""
    lines, calls = tracer.builder.lines, len(tracer.calls)
    start = len(lines)
    tensors: list[Any] = []
    nesting = _flatten(tracer, call_without_effects(tracer, function, args), tensors, True)
    is_watched = _is_watched(tracer, tensors)
    output = [proxy_of(tracer, x) for x in tensors]
    owners = {tracer.tensors.wrapper(x, tracer.steps).alias.root.read() for x in tensors}
    if len(owners.intersection(x for line in lines[start:] for x in line.outputs)) < len(output):
        raise Unsupported("a result shares memory with an operand or with another result")
    for x, parameter in zip(output[:carries], parameters, strict=False):
        _require_alike(x, parameter)
    if any(line.has(Tag.EFFECT) or line.defines != line.outputs for line in lines[start:]):
        raise Unsupported("it has effects, or reads a number from a tensor")
    body = _take_lines(tracer, start, parameters, output)
    del tracer.calls[calls:]
    return _Traced(Block(name, parameters, body, output), nesting, is_watched)


def _take_lines(
    tracer: Tracer, start: int, parameters: Proxies, output: Proxies
) -> list[BoundSymbol]:
    """Views, and autocast's copies, are made when first read. So later code may count on them."""
    built = tracer.builder
    added, built.lines[start:] = built.lines[start:], []
    inside, body = set(parameters), []
    for line in added:
        is_lazy = line.has(Tag.VIEW) or line.symbol is aten._to_copy.default
        if is_lazy and inside.isdisjoint(line.inputs):
            built.lines.append(line)
        else:
            inside.update(line.outputs)
            body.append(line)
    live = set(live_lines(body, output))
    if any(line.has(Tag.MAY_RAISE) and line.inputs and line not in live for line in body):
        raise Unsupported("it does not use a result whose operator may raise")
    return [line for line in body if line in live]


def _require_alike(x: TensorProxy, other: TensorProxy) -> None:
    is_shaped = x.ndim == other.ndim and x.shape == other.shape  # this may add guards
    if not (is_shaped and x.can_replace(other) and is_dense(x.shape, x.strides)):
        raise Unsupported("its results differ in shape, strides or dtype from path to path")


def _require_truth_value(tensors: Proxies) -> None:
    if len(tensors) != 1 or tensors[0].dtype != torch.bool or tensors[0].numel != 1:
        raise Unsupported("its condition is not a tensor of one bool")


def _add_line(
    tracer: Tracer, kind: Symbol, blocks: Sequence[Block], is_watched: bool, given: Proxies,
    **settings: Any,
) -> Iterator[Any]:  # fmt: skip
    if is_watched and any(line.has(Tag.RANDOM) for block in blocks for line in block.lines):
        raise Unsupported("it draws random numbers, and needs a gradient")
    tracer.builder.location = tracer.location()
    with tracking(is_watched):
        blocks = [*map(flow.hoisted, blocks)] if kind is flow.scan else blocks
        results = flow.call(kind, blocks, given, **settings)
    return iter([_wrapped(x, is_watched) for x in results])


@handles(torch.cond)
def _cond(tracer: Tracer, pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
    if type(operands) not in (tuple, list):
        return DECLINED
    arguments = [*tracer.sequences.items(operands)]
    if type(pred) in (bool, int, float) or is_symbolic(pred):
        return tracer.call(true_fn if tracer.call(bool, (pred,), {}) else false_fn, arguments, {})
    with as_a_whole(tracer, "torch.cond"):
        tensors: list[Any] = []
        _flatten(tracer, (pred, operands), tensors)
        given = [proxy_of(tracer, pred)] if is_tensor(pred) else []
        _require_truth_value(given)
        first = _trace(tracer, "if_true", true_fn, arguments)
        second = _trace(tracer, "if_false", false_fn, arguments)
        if first.nesting != second.nesting or not first.block.output:
            raise Unsupported("its branches do not return the same tensors")
        for x, other in zip(first.block.output, second.block.output, strict=True):
            _require_alike(x, other)
        is_watched = first.is_watched or second.is_watched or _is_watched(tracer, tensors)
        blocks = first.block, second.block
        return first.nesting.build(_add_line(tracer, flow.cond, blocks, is_watched, given))


def _trace_step(trace: Callable[[bool], _Traced], is_watched: bool) -> _Traced:
    """What is carried may come to require a gradient only after the first step."""
    step = trace(is_watched)
    if step.is_watched and not is_watched:
        step = trace(True)
    return step._replace(is_watched=step.is_watched or is_watched)


def _carried(tracer: Tracer, tensors: Sequence[Any]) -> tuple[Proxies, Proxies]:
    """The first values, and the parameters that stand for them in the loop."""
    given = [proxy_of(tracer, x) for x in tensors]
    if not given or not all(is_dense(x.shape, x.strides) for x in given):
        raise Unsupported("it carries no tensor, or one with gaps")
    return given, [*map(flow.parameter_like, given)]


@handles(torch.while_loop)
def _while_loop(tracer: Tracer, cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    with as_a_whole(tracer, "torch.while_loop"):
        tensors: list[Any] = []
        nesting = _flatten(tracer, carried_inputs, tensors)
        if nesting.kind not in (tuple, list):
            raise Unsupported("what it carries is not a tuple")
        given, state = _carried(tracer, tensors)

        def trace(name: str, function: Any, is_watched: bool, carries: int) -> _Traced:
            arguments = nesting.build(_wrapped(x, is_watched) for x in state)
            return _trace(tracer, name, function, arguments, state, carries)

        step = _trace_step(
            lambda is_watched: trace("step", body_fn, is_watched, len(state)),
            _is_watched(tracer, tensors),
        )
        test = trace("test", cond_fn, step.is_watched, 0)
        _require_truth_value(test.block.output)
        is_same = step.nesting.kind in (tuple, list) and step.nesting.parts == nesting.parts
        if not is_same or test.nesting.kind is not torch.Tensor or test.block.output[0].ndim:
            raise Unsupported("its functions do not return a scalar and what is carried")
        blocks = test.block, step.block
        results = _add_line(tracer, flow.while_loop, blocks, step.is_watched, given)
        return step.nesting.build(results)


@handles(torch_internals.SCAN)
def _scan(
    tracer: Tracer, combine_fn: Any, init: Any, xs: Any, *, dim: Any = 0, reverse: Any = False,
    **others: Any,
) -> Any:  # fmt: skip
    with as_a_whole(tracer, "scan"):
        firsts: list[Any] = []
        tensors: list[Any] = []
        of_state, of_element = _flatten(tracer, init, firsts), _flatten(tracer, xs, tensors)
        if others or not tensors or type(dim) is not int or type(reverse) is not bool:
            raise Unsupported("it has a length, or no sequence")
        given, state = _carried(tracer, firsts)
        ranks = [proxy_of(tracer, x).ndim for x in tensors]
        dim += ranks[0] if dim < 0 else 0
        if not 0 <= dim < min(ranks) or (dim and not torch_internals.SCAN_RESTORES_DIM):
            raise Unsupported("it runs along another dimension")
        moved = [call_torch(tracer, torch.movedim, (x, dim, 0), {}) if dim else x for x in tensors]
        with tracking(torch.is_grad_enabled()):
            sequences = [flow.contiguous(proxy_of(tracer, x)) for x in moved]
        if any(x.shape[0] != sequences[0].shape[0] or x.shape[0] == 0 for x in sequences):
            raise Unsupported("its sequences are empty, or differ in length")
        parameters = [*state, *map(flow.element_of, sequences)]

        def trace(is_watched: bool) -> _Traced:
            values = (_wrapped(x, is_watched) for x in parameters)
            arguments = of_state.build(values), of_element.build(values)
            return _trace(tracer, "step", combine_fn, arguments, parameters, len(state))

        step = _trace_step(trace, _is_watched(tracer, [*firsts, *tensors]))
        parts = step.nesting.parts
        if step.nesting.kind not in (tuple, list) or len(parts) != 2 or parts[0] != of_state:
            raise Unsupported("its function does not return what is carried and an output")
        results = _add_line(
            tracer, flow.scan, [step.block], step.is_watched, [*given, *sequences],
            carries=len(state), reverse=reverse,
        )  # fmt: skip
        last = of_state.build(results)
        stacks = [
            call_torch(tracer, torch.movedim, (x, 0, dim), {}) if 0 < dim < x.ndim else x
            for x in results
        ]
        return last, parts[1].build(iter(stacks))
