"""Decides when a branch on a tensor's values is a check in the trace, and not a break."""

from __future__ import annotations

import operator
from typing import Any

from thunder_like.capture.tracer import Tracer
from thunder_like.interpreter import Code, Operation
from thunder_like.ir import BoundSymbol, NumberProxy, Obstacle, Tag, TensorProxy, Unsupported
from thunder_like.ir.numbers import hint, is_found, usual_sizes
from thunder_like.ops import aten, finding
from thunder_like.ops.recording import constants, resolve, transformed_base
from thunder_like.ops.recording.aliasing import tracking


def truth_of(tracer: Tracer, tensor: Any) -> bool | None:
    """None for a tensor that does not have one element."""
    (wrapper,) = transformed_base(tensor) or [tracer.tensors.wrapper(tensor, tracer.steps)]
    x, built = resolve(wrapper), tracer.builder
    if x.numel != 1:
        return None
    if values := constants.evaluate([x]):
        return bool(values[0])
    expected = _side_that_goes_on(tracer)
    if expected is None and _compares_a_position(x, built.lines):
        expected = tracer.tensors.finder.examples.result_of(bool, (x,), {})
    if expected is None:
        raise Unsupported("bool() needs a tensor's values", Obstacle.TRUTH)
    built.location = tracer.location()
    tracer.note_assumption()
    with tracking(False):
        finding.check(x, expected)
    return expected


def compare(tracer: Tracer, function: Any, left: Any, right: Any) -> Any:
    """For two numbers. A found size may be taken to be neither 0 nor 1."""
    if is_found(left) or is_found(right):
        environment = (left if isinstance(left, NumberProxy) else right).environment
        name, is_swapped = _RELATIONS[function]
        sides = (right, left) if is_swapped else (left, right)
        with usual_sizes():
            is_usual = environment.settled(name, *sides) is not None
        if not is_usual and _side_that_goes_on(tracer) is not function(hint(left), hint(right)):
            raise Unsupported("a branch needs a tensor's values", Obstacle.TRUTH)
    return function(left, right)


_RELATIONS = {
    operator.eq: ("==", False), operator.ne: ("==", False), operator.lt: ("<", False),
    operator.le: ("<=", False), operator.gt: ("<", True), operator.ge: ("<=", True),
}  # fmt: skip


def _compares_a_position(x: TensorProxy, lines: list[BoundSymbol]) -> bool:
    """A loop over the experts that have tokens asks whether each is the one that pads."""
    is_compared = False
    for line in reversed(lines):
        if x not in line.outputs:
            continue
        if line.symbol in (aten.eq.Scalar, aten.ne.Scalar) and not is_compared:
            is_compared = True
        elif not line.has(Tag.VIEW):
            return is_compared and line.symbol is finding.nonzero
        x = line.inputs[0]
    return False


def _side_that_goes_on(tracer: Tracer) -> bool | None:
    """What the running instruction must give, if it decides a branch whose other side raises."""
    for frame in reversed(tracer.frames):
        instructions, position = frame.code.instructions, frame.position
        while (step := instructions[position]).operation is Operation.APPLY and (
            step.argument.function is operator.truth
        ):
            position += 1
        if step.operation is not Operation.RETURN:  # or it is the caller that branches
            break
    if step.operation is not Operation.JUMP_IF or step.target is None or tracer.is_in_try():
        return None
    jumping, falling = (_only_raises(frame.code, n) for n in (step.target, position + 1))
    return None if jumping == falling else step.argument is falling


def _only_raises(code: Code, start: int) -> bool:
    seen, pending = set(), [start]
    while pending:
        if (position := pending.pop()) in seen:
            continue
        seen.add(position)
        step = code.instructions[position]
        if step.operation in (Operation.RETURN, Operation.YIELD):
            return False
        pending += [] if step.target is None else [step.target]
        pending += [] if step.operation in (Operation.JUMP, Operation.RAISE) else [position + 1]
    return True
