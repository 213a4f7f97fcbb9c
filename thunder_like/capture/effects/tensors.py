"""The outside tensors that a segment computes with: their proxies, and their guards."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.effects.classes import Classes
from thunder_like.capture.effects.subclasses import Subclassed, Subclasses, read_plainly
from thunder_like.capture.guards.frozen import WeightCheck
from thunder_like.capture.guards.misses import Change, Miss
from thunder_like.capture.guards.outside import Known, Outside
from thunder_like.capture.guards.prologue import Source, Stability
from thunder_like.capture.guards.tensor_checks import (
    Input,
    OverlapCheck,
    describer,
    metadata_check,
    overlaps,
)
from thunder_like.capture.stops import Earlier
from thunder_like.ir import IntegerProxy, Obstacle, Size, TensorProxy, Unsupported, builder
from thunder_like.ir.numbers import hint, is_loose
from thunder_like.ops.recording import Recorder, TracedTensor
from thunder_like.ops.recording.finding import Finder


class Tensors:
    def __init__(
        self, outside: Outside, classes: Classes, before_finding: Callable[[], None]
    ) -> None:
        self._outside, self._guards = outside, outside.guards
        self.finder = Finder(outside.environment, before_finding)
        self.recorder = Recorder(self.finder)
        self.inputs: dict[int, Input] = {}  # by the identity of the real tensor
        self.by_proxy: dict[Any, Input] = {}
        self.overwritten: list[TensorProxy] = []  # every value that a write has replaced
        self._by_root: dict[Any, Input] = {}
        self._superseded: dict[int, tuple[TracedTensor, tuple[int, str]]] = {}
        self.attributes: dict[int, dict[str, Any]] = {}  # those set on traced tensors
        self.gradients: dict[Known, Any] = {}  # what `.grad` has been set to
        self._siblings_sizes: dict[str | None, IntegerProxy] = {}  # see `History.siblings`
        self.subclasses = Subclasses(outside, classes)
        # For the epilogue: what each changes, then a function and its arguments.
        self.actions: list[tuple[Any, ...]] = []

    def wrapper(self, tensor: Any, step: int) -> TracedTensor:
        self._outside.touch(tensor)
        if type(tensor) is TracedTensor:
            if id(tensor) in self._superseded:
                raise Earlier(*self._superseded[id(tensor)][1])
            return tensor
        subclasses = self.subclasses
        if subclasses.overrides(tensor) or subclasses.is_wrapper(tensor):
            raise Subclassed(f"a {type(tensor).__name__} is used", Obstacle.UNUSUAL_TENSOR)
        if id(tensor) not in self.inputs and subclasses.payload(tensor) is None:
            known = self._outside.find(tensor)
            if known is None:
                raise Unsupported("a library function made a tensor behind the tracer's back")
            is_tagged = subclasses.has_override(tensor)
            is_leaf = self.read(known, "is_leaf") if is_tagged else tensor.is_leaf
            if is_tagged:
                known = subclasses.untagged(known)
            elif not torch_internals.is_ordinary(tensor):
                usable = f"{self._guards.constant(torch_internals.is_ordinary)}({known.name})"
                self._guards.forbid(usable, f"{known.path} is now an ordinary tensor")
                raise Unsupported(
                    f"{known.path} is sparse, nested or the like", Obstacle.UNUSUAL_TENSOR
                )
            proxy = self._proxy(known)
            site = self._guards.locate() if builder().lines else None
            wrapper = self.recorder.add_input(proxy, is_leaf)
            entry = Input(known, proxy, wrapper, step, site)
            self.inputs[id(tensor)] = self._by_root[entry.wrapper.alias] = entry
            self.by_proxy[proxy], self.finder.examples.fixed[proxy] = entry, known.value
            if is_tagged:
                subclasses.bind(tensor, wrapper)
        return self.traced(tensor)

    def traced(self, tensor: Any) -> Any:
        """What torch is given for a tensor, or the tensor itself if it has not been used."""
        if (payload := self.subclasses.payload(tensor)) is not None:
            return payload
        return self.inputs[id(tensor)].wrapper if id(tensor) in self.inputs else tensor

    def read(self, known: Known, name: str) -> Any:
        """Load a property of the real tensor, without running code of its class."""
        expression = f"{known.name}.{name}"
        if self.subclasses.has_override(known.value):
            expression = f"{self._guards.constant(read_plainly)}({known.name}, {name!r})"
        source = known.reaching(expression, f".{name}")
        return self._outside.load(read_plainly(known.value, name), source)

    def supersede(self, old: Any, new: TracedTensor, undoing: tuple[int, str]) -> None:
        """Eager has one object for both. If the old one is used, the segment must end earlier."""
        if type(old) is not TracedTensor:
            raise Earlier(*undoing)
        self._superseded[id(old)] = old, undoing
        if id(old) in self.attributes:
            self.attributes[id(new)] = self.attributes[id(old)]

    def input_under(self, wrapper: TracedTensor) -> Input | None:
        """The input whose memory a traced tensor shares."""
        return self._by_root.get(wrapper.alias.root)

    def visible(self, wrapper: TracedTensor) -> Any:
        """Frames hold an input itself, never its wrapper."""
        if (holder := self.subclasses.holder(wrapper)) is not wrapper:
            return holder
        entry = self._by_root.get(wrapper.alias)
        return entry.known.value if entry and entry.wrapper is wrapper else wrapper

    def write_count(self, tensor: Any) -> int:
        """How often the segment has written to the memory of a tensor, traced or outside."""
        wrapper = self.traced(tensor)
        return wrapper.alias.root.writes if type(wrapper) is TracedTensor else 0

    def note_writes(self, before: dict[Any, TensorProxy], step: int) -> None:
        """`before` has the value that each block of memory had before a call."""
        for root, value in before.items():
            if root.read() is value:
                continue
            self.overwritten.append(value)
            if (entry := self._by_root.get(root)) and entry.first_write is None:
                entry.first_write = step
                if entry.proxy.requires_grad:
                    self.require_same(entry, "is_leaf", entry.known.value.is_leaf)

    def check_now(self, entry: Input) -> None:
        """Guard a static tensor ahead of the others, so that the prologue can compute with it."""
        check = self._guards.constant(metadata_check([entry]), "tensor_is_as_traced")
        self._guards.forbid(f"not {check}({entry.known.name})", describer([entry]))

    def require_same(self, entry: Input, expression: str, value: Any) -> None:
        source = entry.known.reaching(f"{entry.known.name}.{expression}", f".{expression}")
        self._guards.require_equal(source, value)

    def first_conflict(self) -> int | None:
        """The step from which a write to one input would have to show in another."""
        entries = list(self.inputs.values())
        if all(entry.first_write is None for entry in entries):
            return None
        steps = [
            max(written.first_write, other.first_use)
            for pair in overlaps([entry.known.value for entry in entries])
            for written, other in itertools.permutations(entries[index] for index in pair)
            if written.first_write is not None
        ]
        return min(steps, default=None)

    def add_guards(self, freeze: bool) -> dict[TensorProxy, torch.Tensor]:
        """Return the inputs that are frozen."""
        entries, guards = list(self.inputs.values()), self._guards
        if not entries:  # checking a tensor checks the modes too
            guards.forbid(f"{guards.constant(torch_internals.unusual_mode)}()", "a mode is active")
            return {}
        names = ", ".join(entry.known.name for entry in entries)
        check = metadata_check(entries)
        condition = f"not {guards.constant(check, 'tensors_are_as_traced')}({names})"
        guards.add_located(condition, None, describer(entries))
        for entry in entries:
            if entry.proxy.variables:
                expression, strides = f"{entry.known.name}.stride()", entry.proxy.strides
                guards.forbid(f"{expression} != {strides}", describer([entry]))
        written = [index for index, entry in enumerate(entries) if entry.first_write is not None]
        if written and len(entries) > 1:
            check = guards.constant(OverlapCheck(written, entries), "writes_overlap")
            guards.add_located(f"{check}({names})", None, lambda _: "inputs now share memory")
        frozen = [entry for entry in entries if freeze and self._can_freeze(entry)]
        # A view of the weight itself would hold it, and torch then refuses to swap it.
        return {entry.proxy: entry.known.value.detach() for entry in frozen}

    def guard_weights(self, folded: Container[TensorProxy]) -> WeightCheck | None:
        """Only those whose values the compiler has read. Others may change as they like."""
        weights = [entry.known for entry in self.inputs.values() if entry.proxy in folded]
        if not weights:
            return None
        check, names = WeightCheck([x.value for x in weights]), [x.name for x in weights]
        condition = f"{self._guards.constant(check, 'weights_changed')}({', '.join(names)})"
        self._guards.add_located(condition, None, check.describer(names, [x.path for x in weights]))
        return check

    def _can_freeze(self, entry: Input) -> bool:
        is_weight = entry.known.stability > Stability.FREE or _is_parameter(entry.known)
        is_trained = entry.proxy.requires_grad and torch.is_grad_enabled()
        is_state = entry.first_write is not None or entry.proxy.variables or entry.known.is_changed
        is_view = self.subclasses.holder(entry.wrapper) is not entry.wrapper  # new on each call
        is_unwatched = entry.known.value.is_inference()  # it has no version counter
        return is_weight and not (is_trained or is_state or is_view or is_unwatched)

    def _proxy(self, known: Known) -> TensorProxy:
        tensor, history = known.value, self._outside.history
        marked = torch_internals.marked_dimensions(tensor) if history.allows_symbols else ()
        stability = Stability.IN_LIBRARY if _is_parameter(known) else known.stability
        if stability is Stability.FREE:  # torch's check of metadata would abort the process
            nested = Miss(f"{known.path} is now a nested tensor", Change.TYPE)
            self._guards.forbid(f"{known.name}.is_nested", nested)

        def number(method: str, dim: int, value: int, forced: bool = False) -> Size:
            path = f"{known.path}.{method}({dim}) of {tensor.ndim}"
            source = Source(f"{known.name}.{method}({dim})", path, stability)
            if not (history.is_symbolic(source, value, is_size=True) or forced):
                return value
            lowest = 2
            if method == "size" and history.tolerates_small_sizes(path, value):
                lowest = 0 if dim == 0 and tensor.is_contiguous() else 1  # no stride depends on it
            if value < lowest:
                return value
            self._guards.forbid(f"{known.name}.ndim != {tensor.ndim}", describer([(known, tensor)]))
            source = source._replace(path=path.rpartition(" of")[0])
            siblings = None if forced or lowest < 2 else history.siblings(path, value)
            if (twin := self._siblings_sizes.get(siblings)) is not None:
                reason = f"{source.path} is no longer equal to {self._outside.numbers[twin]}"
                self._guards.forbid(
                    f"{source.expression} != {twin}", Miss(reason, Change.CONDITION)
                )
                return twin
            size: Any = self._outside.number(value, source, history.is_restless(path), lowest)
            if siblings is not None:
                self._siblings_sizes[siblings] = size
            return size

        shape = [number("size", dim, size, dim in marked) for dim, size in enumerate(tensor.shape)]
        strides: list[Size] = list(tensor.stride())
        reaches: dict[int, Size] = {1: 1}  # the strides that the dimensions further in explain
        for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
            stride = tensor.stride(dim)
            if stride in reaches:
                strides[dim] = reaches[stride]
            elif stride:
                strides[dim] = number("stride", dim, stride)
            if hint(shape[dim]) > 1 or is_loose(shape[dim]):
                reaches[stride * hint(shape[dim])] = strides[dim] * shape[dim]
        metadata = shape, tensor.dtype, tensor.device, strides
        return TensorProxy(*metadata, requires_grad=tensor.requires_grad, name=known.name)


def _is_parameter(known: Known) -> bool:
    return type(known.value) is torch.nn.Parameter
