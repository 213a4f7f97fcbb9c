"""Computes once what depends only on weights that `freeze=True` promises will not change."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, NumberProxy, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import cone
from thunder_like.ir.numbers import hint
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import leaves, map_leaves, tensors_in
from thunder_like.ops import structure
from thunder_like.transforms.rewrite import Producers, rewrite

# Broadcasting may make a result far larger than its operands, and quicker to compute than to read.
_MOST_GROWTH, _SMALL_BYTES = 4, 1 << 20


class Frozen(Mapping[TensorProxy, torch.Tensor]):
    """The frozen inputs' values. It notes which are `read`, since only those need a guard."""

    def __init__(self, values: Mapping[TensorProxy, torch.Tensor]) -> None:
        self._values, self.read = values, set[TensorProxy]()

    def __getitem__(self, x: TensorProxy) -> torch.Tensor:
        value = self._values[x]
        self.read.add(x)
        return value

    def __contains__(self, x: object) -> bool:
        return x in self._values

    def __iter__(self) -> Iterator[TensorProxy]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def lies_in_frozen(trace: Trace, frozen: Mapping[TensorProxy, Any], x: TensorProxy) -> bool:
    """Whether `x` is likely to have a `frozen_value`. Asking for that would add a guard."""
    line = trace.producers.get(storage := trace.storage(x))
    return storage in frozen if line is None else line.has(Tag.CONSTANT)


def frozen_value(
    trace: Trace, frozen: Mapping[TensorProxy, Any], x: TensorProxy
) -> torch.Tensor | None:
    """The tensor that `x` is on every call, if it is a frozen input, a constant or a view."""
    line = trace.producers.get(x)
    if line is None:
        return frozen.get(x)
    if line.has(Tag.CONSTANT) and not line.args:
        return line.symbol.function()
    if not (line.has(Tag.VIEW) and len(line.inputs) == 1 and _can_fold(line, trace)):
        return None
    if (base := frozen_value(trace, frozen, line.args[0])) is None:
        return None
    views = leaves(line.symbol.function(base, *line.args[1:], **line.kwargs))
    return with_strides(views[line.outputs.index(x)], tuple(map(hint, x.strides)))


def fold_constants(trace: Trace, frozen: Mapping[TensorProxy, Any]) -> Trace:
    """For a trace whose gradients are already known.

    Frozen inputs and their views stay as they are, so that the code keeps no weight alive.
    """
    if not frozen:
        return trace
    fixed, needed, foldable = set(frozen), set(tensors_in(trace.output)), []
    for line in trace.lines:
        if fixed.issuperset(line.inputs) and _can_fold(line, trace):
            foldable.append(line)
            fixed.update(line.outputs)
        else:
            needed.update(line.inputs)
    ends = [line for line in foldable if line.inputs and not needed.isdisjoint(line.outputs)]
    ends = [line for line in ends if trace.storage(line.outputs[0]) not in frozen]
    results = tuple(x for line in ends for x in line.outputs)
    lines = [replace(line, check_layout=True) for line in cone(foldable, results)]
    used = {x: frozen[x] for line in lines for x in line.inputs if x in frozen}
    try:
        values = Trace("fold", [*used], lines, results, trace.names, frees=True)(*used.values())
    except (RuntimeError, IndexError):
        return trace  # and each call raises it, in its proper place
    constants = dict(zip(results, values, strict=True))

    def as_constant(line: BoundSymbol, producers: Producers) -> Any:
        if not line.outputs or line.outputs[0] not in constants:
            return None
        return map_leaves(lambda x: x and structure.constant(constants[x]), line.output)

    return rewrite(trace, "Constants folded", as_constant) if constants else trace


def _can_fold(line: BoundSymbol, trace: Trace) -> bool:
    if line.symbol.is_foreign or line.has(Tag.RANDOM | Tag.EFFECT | Tag.WRITES):
        return False
    if any(isinstance(proxy, NumberProxy) for proxy in (*line.uses, *line.defines)):
        return False
    read = sum(trace.storage(x).bytes_hint for x in line.inputs)
    made = 0 if line.has(Tag.VIEW | Tag.CONSTANT) else sum(x.bytes_hint for x in line.outputs)
    return made <= max(_MOST_GROWTH * read, _SMALL_BYTES)
