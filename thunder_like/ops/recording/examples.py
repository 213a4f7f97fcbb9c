"""Computes what a traced tensor holds in the call that is being traced. It only gives hints."""

import math
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, NumberProxy, Tag, TensorProxy, builder
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops.recording.generators import generators_of, rewound

_MOST_KEPT_BYTES = 256 << 20  # so that the next question need not start from the inputs


class Examples:
    def __init__(self) -> None:
        self.fixed: dict[TensorProxy, torch.Tensor] = {}  # inputs, and results with found sizes
        self.found: dict[str, Any] = {}  # the real value of each found number
        self._kept: dict[TensorProxy, torch.Tensor] = {}
        self._bytes = 0

    def result_of(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """None if it would take a line that must not run twice, or if something raises."""
        lines = self._lines_for([x for x in leaves((args, kwargs)) if type(x) is TensorProxy])
        if lines is None:
            return None
        last_uses: dict[TensorProxy, Any] = {x: line for line in lines for x in line.inputs}
        last_uses |= dict.fromkeys(x for x in leaves((args, kwargs)) if type(x) is TensorProxy)
        states = [(x, x.get_state()) for x in generators_of(lines)]
        try:
            with (
                torch_internals.compiler_context(),
                torch_internals.without_transforms(),
                rewound(states),
            ):
                for line in lines:
                    self._run(line)
                    for x in line.inputs if self._bytes > _MOST_KEPT_BYTES else ():
                        if last_uses[x] is line and self._kept.pop(x, None) is not None:
                            self._bytes -= x.bytes_hint
                return function(*self._real(args), **self._real(kwargs))
        except (RuntimeError, IndexError, ValueError):
            return None

    def _lines_for(self, tensors: list[TensorProxy]) -> list[BoundSymbol] | None:
        def unknown(proxies: list[TensorProxy]) -> set[TensorProxy]:
            return {x for x in proxies if x not in self.fixed and x not in self._kept}

        wanted, lines = unknown(tensors), []
        for line in reversed(builder().lines):
            if not wanted:
                break
            if not wanted.isdisjoint(line.outputs):
                if line.symbol.is_foreign or line.has(Tag.EFFECT | Tag.UNFINISHED):
                    return None
                wanted = wanted.difference(line.outputs) | unknown(line.inputs)
                lines.append(line)
        return None if wanted else lines[::-1]

    def _run(self, line: BoundSymbol) -> None:
        results = line.symbol.function(*self._real(line.args), **self._real(line.kwargs))
        for x, value in zip(leaves(line.output), leaves(results), strict=True):
            if type(x) is TensorProxy:
                self._kept[x] = with_strides(value, self._real(x.strides))
                self._bytes += x.bytes_hint

    def _real(self, value: Any) -> Any:
        def real(leaf: Any) -> Any:
            if type(leaf) is TensorProxy:
                return self.fixed[leaf] if leaf in self.fixed else self._kept[leaf]
            if not isinstance(leaf, NumberProxy):
                return leaf
            numbers = {x.name: self.found.get(x.name, x.hint) for x in leaf.variables}
            return eval(leaf.text, {"math": math}, numbers)

        return map_leaves(real, value)
