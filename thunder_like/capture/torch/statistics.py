"""Batch norm under a checkpoint, whose recomputation updates the running statistics a second time.

The trace's own recomputation is pure. But the batch is the same both times, so the second update is
`buffer * factor + term` with numbers that the forward knows. The block's results are handed to the
epilogue, which hooks their nodes to make that update when the backward reaches them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.tracer import Tracer
from thunder_like.ir import BoundSymbol, TensorProxy, Unsupported
from thunder_like.ops import aten, prims, structure
from thunder_like.ops.recording import computed, wrap
from thunder_like.ops.recording.aliasing import tracking
from thunder_like.transforms.autodiff.pullback import reached_from

_NORM = aten._native_batch_norm_legit_functional.default
_CHANGES = "it changes something that outlives it"


class Statistics:
    """Made before a block is traced."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._start = tracer, len(tracer.builder.lines)
        self._updates: list[tuple[Any, float, TensorProxy, TensorProxy]] = []
        self._results: list[TensorProxy] = []

    def accept(self, results: Callable[[], list[TensorProxy]]) -> list[TensorProxy]:
        """Return the values that the block has overwritten, if all are statistics of inputs."""
        lines = self._tracer.builder.lines[self._start :]
        producers = {x: line for line in lines for x in line.outputs}
        values: list[TensorProxy] = []
        steps: set[BoundSymbol] = set()
        for entry in self._tracer.tensors.inputs.values():
            last = entry.wrapper.alias.last_value
            if last is None or last not in producers:
                continue
            value, factor = last, 1.0
            while value in producers:
                values.append(value)
                steps.add(line := producers[value])
                value, kept = _previous(line, value)
                factor *= kept
            values.append(value)
            self._updates.append((entry.known.value, factor, value, last))
        if steps:
            self._results = results()
            self._require_repeated(steps, set(values))
        return values

    def _require_repeated(self, steps: set[BoundSymbol], values: set[TensorProxy]) -> None:
        """Eager recomputes only as far as the last line that saves a tensor, as a norm does."""
        tracer, results = self._tracer, self._results
        lines = tracer.builder.lines[self._start :]
        norms = [line for line in lines if line in steps and line.symbol is _NORM]
        is_read = any(line not in steps and not values.isdisjoint(line.inputs) for line in lines)
        updates = [
            line for line in lines if line in steps and line.symbol in (_NORM, aten.add.Tensor)
        ]
        if is_read or not results or not norms or updates[-1] is not norms[-1]:
            raise Unsupported(_CHANGES)
        sources = [x for x in tracer.tensors.by_proxy if x.requires_grad]
        is_saved = norms[-1].outputs[0] in reached_from(tracer.builder.lines, sources)
        # Then a backward from any result needs something that the block has saved.
        made = reached_from(lines, [norm.outputs[0] for norm in norms])
        if not is_saved or not made.issuperset(results):
            raise Unsupported("only some backwards would update its running statistics again")

    def repeat_in_backward(self) -> None:
        if self._updates:
            with tracking(False):
                updates = [
                    (buffer, factor, wrap(_term(factor, before, after)))
                    for buffer, factor, before, after in self._updates
                ]
            action = update_in_backward, list(map(computed, self._results)), updates
            self._tracer.tensors.actions.append(("running statistics", *action))


def _previous(line: BoundSymbol, value: TensorProxy) -> tuple[TensorProxy, float]:
    """The value that one step of an update started from, and the share of it that is kept."""
    if line.symbol in (structure.keep_history, prims.relayout):
        return line.args[0], 1.0
    is_precise = value.dtype in (torch.float32, torch.float64)
    if line.symbol is _NORM and is_precise and type(momentum := line.args[6]) is float:
        if (position := line.outputs.index(value)) >= 3:
            return line.args[position], 1 - momentum
    elif line.symbol is aten.add.Tensor and type(line.args[1]) is int and value.dtype is torch.long:
        return line.args[0], 1.0
    raise Unsupported(_CHANGES)


def _term(factor: float, before: TensorProxy, after: TensorProxy) -> Any:
    return aten.sub.Tensor(after, before if factor == 1 else aten.mul.Tensor(before, factor))


def update_in_backward(results: list[torch.Tensor], updates: list[Any]) -> None:
    latest = None

    def hook(node: Any, position: int) -> None:
        def update(cotangents: Sequence[Any]) -> None:
            nonlocal latest
            task = torch_internals.current_backward()
            if cotangents[position] is not None and task != latest:
                latest = task
                for buffer, factor, term in updates:
                    # Like torch's kernel, this leaves the version counter alone.
                    (buffer.data if factor == 1 else buffer.data.mul_(factor)).add_(term)

        node.register_prehook(update)

    for result in results:
        hook(result.grad_fn, result.output_nr)
