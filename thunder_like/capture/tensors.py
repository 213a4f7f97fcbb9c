"""The outside tensors that a segment computes with: their proxies, and their guards."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards import Source, Stability
from thunder_like.capture.outside import Known, Outside
from thunder_like.ir import NumberProxy, Size, TensorProxy, Unsupported
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import last_offset
from thunder_like.ops.dtypes import FLOATS
from thunder_like.ops.recording import Recorder, TracedTensor


@dataclass(eq=False)
class Input:
    known: Known
    proxy: TensorProxy
    wrapper: TracedTensor
    first_use: int  # steps of the tracer
    first_write: int | None = None


class Tensors:
    def __init__(self, outside: Outside) -> None:
        self._outside, self._guards = outside, outside.guards
        self.recorder = Recorder()
        self.inputs: dict[int, Input] = {}  # by the identity of the real tensor
        self.by_proxy: dict[Any, Input] = {}
        self.overwritten: list[TensorProxy] = []  # every value that a write has replaced
        self._by_root: dict[Any, Input] = {}
        self.attributes: dict[int, dict[str, Any]] = {}  # those set on traced tensors
        self.gradients: dict[Known, Any] = {}  # what `.grad` has been set to

    def wrapper(self, tensor: Any, step: int) -> TracedTensor:
        if type(tensor) is TracedTensor:
            return tensor
        if id(tensor) not in self.inputs:
            known = self._outside.find(tensor)
            if known is None:
                raise Unsupported("a library function made a tensor behind the tracer's back")
            if not torch_internals.is_ordinary(tensor):
                usable = f"{self._guards.constant(torch_internals.is_ordinary)}({known.name})"
                self._guards.forbid(usable, f"{known.path} is now an ordinary tensor")
                raise Unsupported(f"{known.path} is a subclass, or sparse, nested or the like")
            proxy = self._proxy(known)
            entry = Input(known, proxy, self.recorder.add_input(proxy, tensor.is_leaf), step)
            self.inputs[id(tensor)] = self._by_root[entry.wrapper.alias] = entry
            self.by_proxy[proxy] = entry
        return self.inputs[id(tensor)].wrapper

    def input_under(self, wrapper: TracedTensor) -> Input | None:
        """The input whose memory a traced tensor shares."""
        return self._by_root.get(wrapper.alias.root)

    def visible(self, wrapper: TracedTensor) -> Any:
        """Frames hold an input itself, never its wrapper."""
        entry = self._by_root.get(wrapper.alias)
        return entry.known.value if entry and entry.wrapper is wrapper else wrapper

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
        check = self._guards.constant(_tensor_check([entry]), "tensor_is_as_traced")
        self._guards.forbid(f"not {check}({entry.known.name})", _describer([entry]))

    def require_same(self, entry: Input, expression: str, value: Any) -> None:
        source = entry.known.reaching(f"{entry.known.name}.{expression}", f".{expression}")
        self._guards.require_equal(source, value)

    def first_conflict(self) -> int | None:
        """The step from which a write to one input would have to show in another."""
        entries = list(self.inputs.values())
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
        check = _tensor_check(entries)
        condition = f"not {guards.constant(check, 'tensors_are_as_traced')}({names})"
        guards.add_located(condition, None, _describer(entries))
        for entry in entries:
            if entry.proxy.variables:
                expression, strides = f"{entry.known.name}.stride()", entry.proxy.strides
                guards.forbid(f"{expression} != {strides}", _describer([entry]))
        written = [index for index, entry in enumerate(entries) if entry.first_write is not None]
        if written and len(entries) > 1:
            check = guards.constant(_OverlapCheck(written, entries), "writes_overlap")
            guards.add_located(f"{check}({names})", None, lambda _: "inputs now share memory")
        frozen = [entry for entry in entries if freeze and self._can_freeze(entry)]
        if frozen:
            check = guards.constant(
                _WeightCheck([e.known.value for e in frozen]), "weights_changed"
            )
            names = ", ".join(entry.known.name for entry in frozen)
            guards.add_located(f"{check}({names})", None, lambda _: "a frozen weight has changed")
        return {entry.proxy: entry.known.value for entry in frozen}

    def _can_freeze(self, entry: Input) -> bool:
        is_weight = entry.known.stability > Stability.FREE or _is_parameter(entry.known)
        is_trained = entry.proxy.requires_grad and torch.is_grad_enabled()
        is_state = entry.first_write is not None or entry.proxy.variables
        return is_weight and not (is_trained or is_state)

    def _proxy(self, known: Known) -> TensorProxy:
        tensor, history = known.value, self._outside.history
        marked = torch_internals.marked_dimensions(tensor) if history.allows_symbols else ()
        stability = Stability.IN_LIBRARY if _is_parameter(known) else known.stability

        def number(method: str, dim: int, value: int, forced: bool = False) -> Size:
            path = f"{known.path}.{method}({dim}) of {tensor.ndim}"
            source = Source(f"{known.name}.{method}({dim})", path, stability)
            if not (history.is_symbolic(source, value) or forced) or value < 2:
                return value
            self._guards.forbid(
                f"{known.name}.ndim != {tensor.ndim}", _describer([(known, tensor)])
            )
            return self._outside.number(value, source._replace(path=path.rpartition(" of")[0]), 2)  # type: ignore[return-value]

        shape = [number("size", dim, size, dim in marked) for dim, size in enumerate(tensor.shape)]
        strides: list[Size] = list(tensor.stride())
        reaches: dict[int, Size] = {1: 1}  # the strides that the dimensions further in explain
        for dim in sorted(range(tensor.ndim), key=lambda dim: (tensor.stride(dim), -dim)):
            stride = tensor.stride(dim)
            if stride in reaches:
                strides[dim] = reaches[stride]
            elif stride:
                strides[dim] = number("stride", dim, stride)
            if hint(shape[dim]) > 1:
                reaches[stride * hint(shape[dim])] = strides[dim] * shape[dim]
        metadata = shape, tensor.dtype, tensor.device, strides
        return TensorProxy(*metadata, requires_grad=tensor.requires_grad, name=known.name)


def _tensor_check(entries: list[Input]) -> Any:
    def static(numbers: Sequence[Size]) -> list[Any]:
        return [None if isinstance(number, NumberProxy) else number for number in numbers]

    return torch_internals.TensorGuards(
        *(entry.known.value for entry in entries),
        dynamic_dims_sizes=[static(entry.proxy.shape) for entry in entries],
        dynamic_dims_strides=[static(entry.proxy.strides) for entry in entries],
    ).check


def _is_parameter(known: Known) -> bool:
    return type(known.value) is torch.nn.Parameter


def _span(tensor: torch.Tensor) -> tuple[Any, int, int]:
    reach = last_offset(tensor.shape, tensor.stride())
    start = tensor.data_ptr()
    return tensor.get_device(), start, start + (reach + 1) * tensor.itemsize


def overlaps(tensors: Sequence[torch.Tensor]) -> list[tuple[int, int]]:
    """The positions of each two tensors whose ranges of memory meet."""
    spans = sorted((*_span(x), index) for index, x in enumerate(tensors) if x.numel())
    pairs = []
    for position, (device, _, end, index) in enumerate(spans):
        for other in itertools.islice(spans, position + 1, None):
            if other[0] != device or other[1] >= end:
                break
            pairs.append((index, other[3]))
    return pairs


class _OverlapCheck:
    """Whether an input that is written shares memory with another."""

    def __init__(self, written: list[int], entries: list[Input]) -> None:
        self._written = set(written)
        is_static = not any(entry.proxy.variables for entry in entries)
        spans = [_span(entry.known.value) for entry in entries]
        self._sizes = [end - start for _, start, end in spans] if is_static else None

    def __call__(self, *tensors: torch.Tensor) -> bool:
        if self._sizes is not None:
            spans = sorted(zip(map(torch.Tensor.data_ptr, tensors), self._sizes, strict=True))
            if all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans)):
                return False
        return any(not self._written.isdisjoint(pair) for pair in overlaps(tensors))


class _WeightCheck:
    def __init__(self, weights: list[torch.Tensor]) -> None:
        self._references = list(map(weakref.ref, weights))
        # Batch norm updates its running statistics without moving their version counters.
        self._statistics = [
            position
            for position, x in enumerate(weights)
            if type(x) is torch.Tensor and x.ndim == 1 and x.dtype in FLOATS and x.is_cpu
        ]
        self._state, self._bytes = self._state_of(weights), self._bytes_of(weights)

    def __call__(self, *weights: torch.Tensor) -> bool:
        same = all(x is reference() for x, reference in zip(weights, self._references, strict=True))
        if not same or self._state_of(weights) != self._state:
            return True
        return bool(self._statistics) and not self._bytes.equal(self._bytes_of(weights))

    def _bytes_of(self, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        vectors = [weights[position] for position in self._statistics] or [torch.empty(0)]
        with torch_internals.without_autocast():
            return torch.cat(vectors).view(torch.uint8)

    @staticmethod
    def _state_of(weights: Sequence[torch.Tensor]) -> Any:
        return torch_internals.versions(weights), list(map(torch.Tensor.data_ptr, weights))


def _facts(tensor: Any) -> dict[str, Any]:
    if not torch_internals.is_ordinary(tensor):
        return {"kind": "unusual"}
    names = ("shape", "dtype", "device", "requires_grad")
    facts = {"kind": "ordinary", **{name: getattr(tensor, name) for name in names}}
    return facts | {"stride()": tensor.stride(), "is_inference()": tensor.is_inference()}


def _describer(entries: Sequence[Any]) -> Callable[[dict[str, Any]], str]:
    before = []
    for entry in entries:
        known, like = (entry.known, entry.proxy) if type(entry) is Input else entry
        facts = _facts(known.value)
        if type(like) is TensorProxy:
            facts |= {"shape": like.shape, "stride()": like.strides}
        before.append((known.name, known.path, facts, _facts(known.value)))

    def describe(names: dict[str, Any]) -> str:
        seen: dict[int, str] = {}
        for name, path, facts, hints in before:
            for fact, now in _facts(names[name]).items():
                if not _fits(now, facts[fact], names):
                    old, now = (list(x) if isinstance(x, tuple) else x for x in (hints[fact], now))
                    return f"{path}.{fact} was {old}, and is now {now}"
            if seen.setdefault(id(names[name]), path) != path:
                return f"{path} is now the same tensor as {seen[id(names[name])]}"
        return "a mode of torch's has changed"

    return describe


def _fits(value: Any, expected: Any, names: dict[str, Any]) -> bool:
    if isinstance(expected, tuple):
        return len(value) == len(expected) and all(
            map(_fits, value, expected, itertools.repeat(names))
        )
    return bool(
        value == (eval(expected.text, names) if isinstance(expected, NumberProxy) else expected)
    )
