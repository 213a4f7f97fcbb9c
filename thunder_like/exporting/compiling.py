"""Runs one stored trace through the pipeline, frozen, as a segment that needs no capture."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.guards.tensor_checks import overlaps
from thunder_like.executors.selection import resolve
from thunder_like.exporting import archive, nesting, tensors, traces
from thunder_like.exporting.errors import decoding
from thunder_like.exporting.signature import Argument
from thunder_like.exporting.sizes import Sizes
from thunder_like.ir import Tag
from thunder_like.ir.printing import with_strides
from thunder_like.ir.trace import evaluator
from thunder_like.runtime.pipeline import Compilation
from thunder_like.runtime.program import Program
from thunder_like.runtime.segments import Segment


@dataclass
class Contents:
    """What `load` has read."""

    file: str
    arguments: list[Argument]
    variants: list[dict[str, Any]]
    traces: list[bytes]  # the JSON of each variant
    weights: dict[str, torch.Tensor]
    state: frozenset[str]  # the weights that must not be frozen


class Compiled(Segment):
    """It must be made and called without gradients."""

    def __init__(
        self, contents: Contents, index: int, hints: Sequence[Any] = (), is_plain: bool = False
    ) -> None:
        self._contents, self._index, self._is_plain = contents, index, is_plain
        self._plain: Compiled | None = None
        self.alone, self.catches = (self,), False
        self.location = self.stop = self.weights = self.epilogue = None
        self.modes = torch_internals.GlobalStateGuard()
        self.compilation = Compilation(resolve([]) if is_plain else None)
        with self.compilation.timing("load"), decoding(contents.file):
            sizes = Sizes(contents.variants[index], contents.arguments, hints)
            document = archive.parse_json(contents.traces[index])
            trace, arguments, weights, numbers, result = traces.decode(document, sizes)
            self._build = nesting.builder(result)
            with torch_internals.compiler_context():
                values = {x: tensors.restored(contents.weights[k], x) for k, x in weights.items()}
        self._weights = list(values.values())
        self._positions = [position for position, x in enumerate(arguments) if x]
        written = {trace.storage(line.output) for line in trace.lines if line.has(Tag.WRITES)}
        self._written = {i for i, x in enumerate(filter(None, arguments)) if x in written}
        self.compilation.frozen = {
            x: values[x] for k, x in weights.items() if k not in contents.state
        }
        self.program = Program(trace, self.compilation)
        self.run, self.compilation.frozen = self.program.function, {}
        strides = [x.strides for x in arguments if x]
        self._evaluate = evaluator(sizes.variables, (strides, numbers))
        self.prologue = (listing := sizes.prologue()).function
        self.guards = listing  # type: ignore[assignment]  # it is shown, and never asked why

    def call(self, leaves: Sequence[Any], variables: Sequence[Any]) -> Any:
        strides, numbers = self._evaluate(*variables)
        given = [leaves[position] for position in self._positions]
        if self._written:
            self._require_separate(given)
        inputs = list(map(with_strides, given, strides))
        try:
            outputs = self.run(*inputs, *self._weights, *variables)
        except Exception as error:
            if self._is_plain or not (self.program and self.program.failed_line(error)):
                raise
            outputs = None
        if outputs is None:
            return self._call_plainly(leaves, variables)
        for index, (copy, original) in enumerate(zip(inputs, given, strict=True)):
            if copy is not original:
                if index in self._written:
                    original.copy_(copy)
                outputs = [original if x is copy else x for x in outputs]
        return self._build((*outputs, *numbers))

    def _call_plainly(self, leaves: Sequence[Any], variables: Sequence[Any]) -> Any:
        """Our kernels tell only that they failed. Torch's operators raise eager's own error."""
        if self._plain is None or self._plain.prologue(*leaves) is None:
            self._plain = Compiled(self._contents, self._index, leaves, is_plain=True)
        return self._plain.call(leaves, variables)

    def _require_separate(self, given: list[torch.Tensor]) -> None:
        for pair in overlaps(given):
            if not self._written.isdisjoint(pair):
                one, other = (self._contents.arguments[self._positions[i]].path for i in pair)
                raise ValueError(f"{one} and {other} share memory, and the call writes to it")
