"""Traces a whole call for one choice of sizes, and refuses what a file could not repeat.

The call is traced between two markers. The first hands the tracer each argument under a name that
we know, and the second sees the result and the effects while they are still symbolic.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import private_names
from thunder_like.capture import BreakKind, History, SharedHistory, capture, entry_frame, handles
from thunder_like.capture.guards.prologue import Source
from thunder_like.capture.tracer import Tracer
from thunder_like.capture.values import Varying, is_tensor
from thunder_like.exporting import effects, nesting
from thunder_like.exporting.errors import ExportError
from thunder_like.exporting.signature import OTHER_KEYWORDS, Signature
from thunder_like.interpreter import IS_SUPPORTED
from thunder_like.ir import BoundSymbol, Location, NumberProxy, Obstacle, TensorProxy, Trace
from thunder_like.ir.numbers import source, specialize
from thunder_like.ops.rules.custom_gradient import with_backward
from thunder_like.runtime.segments import GraphBreakError
from thunder_like.transforms.memory.edges import flatten
from thunder_like.transforms.rewrite import Producers, rewrite


@dataclass
class Example:
    """The call that is exported."""

    function: Any
    values: dict[str, Any]  # as the parameters of `signature` describe them
    positional: int  # how many of those were given by position
    signature: Signature


class Traced:
    """`leaves` has a value for each argument of the signature. Their contents are never read."""

    trace: Trace
    arguments: list[TensorProxy | None]
    shapes: list[Any]  # for a tensor its shape, and for a number its variable
    conditions: dict[str, Any]  # each with its place in the program
    weights: dict[TensorProxy, tuple[str, torch.Tensor]]  # each with its path
    numbers: list[NumberProxy]  # those in the result
    result: nesting.Node
    compares_identities: bool

    def __init__(self, example: Example, leaves: Sequence[Any], rotates: bool = False) -> None:
        self._example, self._leaves, self._rotates = example, leaves, rotates
        self._change: str | None = None
        self._place: Location | None = None
        self._capture()
        if self._change is not None:
            self._capture()  # again, now that it is known what to watch for
            where = f", at {self._place}" if self._place else ""
            raise ExportError(f"the call changes {self._change}, which a file cannot do{where}")

    def _capture(self) -> None:
        if not IS_SUPPORTED:
            raise ExportError("this version of Python cannot be traced")
        if reason := private_names.why_without(private_names.COMPILING):
            raise ExportError(f"nothing can be traced, because {reason}")
        frame = entry_frame(_whole_call, (self._example.function, self), {})
        history = History(None, True, SharedHistory())
        with torch.no_grad(), capture([frame], history, freeze=False, exact=False) as captured:
            if (stop := captured.stop) is not None:
                if stop.kind is BreakKind.ERROR or stop.obstacle is Obstacle.RAISES:
                    raise ExportError(f"the call fails at {stop.location}: {stop.reason}")
                raise GraphBreakError(stop, "`export` needs the whole call")
            assert captured.trace is not None
            self.trace = rewrite(flatten(captured.trace), "For inference", _without_backward)
        self.weights = {x: y for x, y in self.weights.items() if x in self.trace.inputs}

    def enter(self, tracer: Tracer) -> tuple[tuple[Any, ...], dict[str, Any]]:
        example, outside = self._example, tracer.outside
        self._held, self.arguments, self.shapes = [], [], []
        for argument, leaf in zip(example.signature.arguments, self._leaves, strict=True):
            place = Source(tracer.guards.names.like(argument.path), argument.path)
            if argument.device is None:
                self._held.append(outside.vary(leaf, place, False))
                self.arguments.append(None)
                self.shapes.append(self._held[-1])
            else:
                self._held.append(outside.load(leaf, place))
                tracer.tensors.wrapper(leaf, tracer.steps)
                proxy = tracer.tensors.inputs[id(leaf)].proxy
                self.arguments.append(proxy)
                self.shapes.append(list(proxy.shape))
        self._variables, self._first_checks = {x.name for x in outside.numbers}, _checks(tracer)
        self._values = {
            name: nesting.refilled(node, example.values[name], self._held, self._rotates)
            for name, node in example.signature.parameters.items()
        }
        self._nesting = self._describe_arguments()
        if self._change is not None:
            tracer.observer = self._watch
        named = list(self._values.items())
        kwargs = dict(named[example.positional :])
        kwargs.update(kwargs.pop(OTHER_KEYWORDS, {}))
        return tuple([value for _, value in named[: example.positional]]), kwargs

    def leave(self, tracer: Tracer, result: Any) -> tuple[Any, ...]:
        tracer.observer = None
        self._change = next(iter(self._changes(tracer)), None)
        outputs = self._describe_result(tracer, result)
        self._settle_prologue(tracer)
        self.weights = {
            entry.proxy: (entry.known.path, entry.known.value)
            for entry in tracer.tensors.inputs.values()
            if entry.proxy not in self.arguments
        }
        return outputs

    def _describe_result(self, tracer: Tracer, result: Any) -> tuple[Any, ...]:
        """Returns the different tensors in it, which become the trace's output."""
        outputs: dict[int, Any] = {}
        numbers: dict[int, Any] = {}

        def leaf(value: Any, path: str) -> Any:
            if type(value) is Varying:
                return nesting.Constant(tracer.outside.specialize(value))
            if is_tensor(value):
                value = tracer.tensors.wrapper(value, tracer.steps)
                outputs[id(value)] = value
            elif isinstance(value, NumberProxy):
                numbers[id(value)] = value
            else:
                return None
            return nesting.Leaf([*outputs, *numbers].index(id(value)))

        for _ in range(2):  # the positions of the numbers are known once all tensors are
            self.result = nesting.describe(result, "result", leaf)
        self.numbers = list(numbers.values())
        return tuple(outputs.values())

    def _settle_prologue(self, tracer: Tracer) -> None:
        """A file has no prologue, so what that would compute from a number must not vary."""
        outside = tracer.outside
        stored = {
            f"if not ({condition}): return miss()" for condition in outside.environment.guards
        }
        checks = [x for x in _checks(tracer) - self._first_checks - stored if x[0] != "#"]
        paths = {
            proxy.name: argument.path
            for proxy, argument in zip(
                self.arguments, self._example.signature.arguments, strict=True
            )
            if proxy
        }
        tensors = [tracer.tensors.by_proxy[x].known for x in self.arguments if x]
        self.compares_identities = sum(known.is_compared for known in tensors) > 1
        words: set[str] = set()
        for check in checks:
            words.update(used := re.findall(r"(?<![.\w'])\w+", check))
            mentioned = [paths[word] for word in dict.fromkeys(used) if word in paths]
            self.compares_identities |= len(mentioned) > 1
            if mentioned and ".storage_offset()" in check:
                raise ExportError(f"the call uses the place of {mentioned[0]} in its storage")
            if check.endswith(".item()"):
                raise ExportError("the call reads the step count of an optimizer")
        computed = {x.name: x for x in outside.numbers if x.name not in self._variables}
        for variable in outside.numbers:
            if variable.name in words or variable.name in computed:
                specialize(variable)

        def plain(word: re.Match[str]) -> str:
            return f"({source(computed[word[0]].hint)})" if word[0] in computed else word[0]

        # The environment's own dictionary, since finishing the trace may add to it.
        self.conditions = conditions = outside.environment.guards
        rewritten = {re.sub(r"\w+", plain, text): site for text, site in conditions.items()}
        conditions.clear()
        conditions.update(rewritten)

    def _describe_arguments(self) -> dict[str, Any]:
        positions = {id(value): position for position, value in enumerate(self._held)}

        def leaf(value: Any, path: str) -> nesting.Leaf | None:
            is_leaf = is_tensor(value) or isinstance(value, NumberProxy)
            return nesting.Leaf(positions.get(id(value), -1)) if is_leaf else None

        described = {}
        for name, value in self._values.items():
            try:
                described[name] = nesting.encode(nesting.describe(value, name, leaf))
            except ExportError:
                described[name] = {}
        return described

    def _changes(self, tracer: Tracer) -> list[str]:
        now = self._describe_arguments()
        arguments = [f"its argument {name}" for name in now if now[name] != self._nesting[name]]
        return [*arguments, *effects.changes(tracer)]

    def _watch(self, tracer: Tracer, *call: Any) -> None:
        if self._place is None and self._change in self._changes(tracer):
            self._place = tracer.location()


def _without_backward(line: BoundSymbol, producers: Producers) -> Any:
    return line.args[0] if line.symbol is with_backward else None


def _checks(tracer: Tracer) -> set[str]:
    return {line.strip() for line in tracer.guards.listing([], [], []).text.splitlines()}


def _whole_call(function: Callable[..., Any], traced: Traced) -> tuple[Any, ...]:
    args, kwargs = _enter(traced)
    return _leave(traced, function(*args, **kwargs))


def _enter(traced: Traced) -> Any:
    """Only the tracer calls this."""


def _leave(traced: Traced, result: Any) -> Any:
    """Only the tracer calls this."""


handles(_enter)(lambda tracer, traced: traced.enter(tracer))
handles(_leave)(lambda tracer, traced, result: traced.leave(tracer, result))
