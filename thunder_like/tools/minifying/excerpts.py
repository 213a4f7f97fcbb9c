"""Some of a recording's lines, as a plain PyTorch program and as a script."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ir.dataflow import free_proxies
from thunder_like.ir.numbers import source
from thunder_like.ir.printing import with_strides
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import prims
from thunder_like.tools.minifying.checking import filled, scattered
from thunder_like.tools.minifying.recording import Recording
from thunder_like.tools.minifying.sources import options_source
from thunder_like.transforms.autodiff.grad import with_gradients

_MOST_LITERAL_ELEMENTS = 256
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_SPELLINGS = {
    prims.relayout: Symbol("with_strides", with_strides),
    prims.write: Symbol("torch.Tensor.copy_", torch.Tensor.copy_),
}


def can_be_written(line: BoundSymbol) -> bool:
    """The results of other lines become inputs. Arbitrary values could not be compared."""
    is_arbitrary = line.has(Tag.RANDOM) or "empty" in line.symbol.name
    return (line.symbol.is_aten and not is_arbitrary) or line.symbol in _SPELLINGS


@dataclass(frozen=True)
class Excerpt:
    """What the lines read from the rest is an input, and what the rest reads is an output."""

    recording: Recording
    lines: tuple[BoundSymbol, ...]
    dropped: Collection[TensorProxy] = ()  # results that are not returned after all
    detached: Collection[TensorProxy] = ()  # inputs that need no gradient after all
    invented: Collection[TensorProxy] = ()  # inputs whose recorded values do not matter

    @functools.cached_property
    def trace(self) -> Trace:
        whole, inside = self.recording.trace, set(self.lines)
        returned = set(tensors_in(whole.output))
        output = tuple(
            x
            for line in self.lines
            for x in line.outputs
            if x in returned or not inside.issuperset(whole.consumers.get(x, ()))
            if x not in self.dropped
        )
        lines = [
            replace(line, symbol=_SPELLINGS.get(line.symbol) or _in_full(line.symbol))
            for line in self.lines
        ]
        inputs = free_proxies(lines, ())
        is_trained = bool(self.trained)
        return Trace("program", inputs, lines, output, whole.names, differentiable=is_trained)

    @property
    def proxies(self) -> list[TensorProxy]:
        return tensors_in(self.trace.inputs)

    @functools.cached_property
    def trained(self) -> set[TensorProxy]:
        """The tensors that require a gradient, if they are inputs."""
        read = {x for line in self.lines if line.tracked for x in line.inputs}
        written = {line.inputs[0] for line in self.lines if line.has(Tag.WRITES)}
        made = {x for line in self.lines for x in line.outputs}
        return (read & with_gradients(self.recording.trace)).difference(
            written, made, self.detached
        )

    @property
    def tolerance(self) -> float:
        """That of the coarsest dtype in it."""
        dtypes = {x.dtype for line in self.lines for x in (*line.inputs, *line.outputs)}
        return max((_TOLERANCES.get(dtype.to_real(), 0.0) for dtype in dtypes), default=0.0)

    def inputs(self) -> list[torch.Tensor]:
        tensors = []
        for seed, x in enumerate(self.proxies):
            recorded = self.recording.values[x]
            values = scattered(recorded.shape, x.dtype, seed) if x in self.invented else recorded
            tensor = filled(values.detach(), recorded.stride(), x.device)
            wrap: Callable[..., Any] = torch.Tensor.requires_grad_
            wrap = torch.nn.Parameter if isinstance(recorded, torch.nn.Parameter) else wrap
            tensors.append(wrap(tensor, x in self.trained))
        return tensors

    def write(self, path: Path, heading: str, options: dict[str, Any]) -> None:
        """Large inputs whose values matter go into a `.pt` file beside the script."""
        stored: dict[str, torch.Tensor] = {}
        inputs = [
            f"    {self._input_source(x, seed, stored)},  # {x.name}"
            for seed, x in enumerate(self.proxies)
        ]
        constants = [
            f"{name} = torch.device({str(value)!r})"
            for name, value in self.trace.listing.namespace.items()
            if isinstance(value, torch.device)
        ]
        if stored:
            torch.save(stored, path.with_suffix(".pt"))
            location = "pathlib.Path(__file__).with_suffix('.pt')"
            constants.append(f"stored = torch.load({location}, weights_only=True)")
        needed, definitions, arguments = options_source(options)
        program = str(self.trace).rstrip()
        body = "\n".join([program, *constants, *inputs])
        imports = [f"import {name}" for name in ("math", "pathlib") if f"{name}." in body]
        imports += ["import torch"]
        imports += ["from thunder_like.ir.printing import with_strides"] * ("with_strides(" in body)
        helpers = [name for name in ("filled", "scattered") if f"{name}(" in body]
        imports += [f"from thunder_like.tools.minifying import {', '.join(['check', *helpers])}"]
        imports += [statement for statement in needed if statement not in imports]
        blocks = [
            "\n".join([*(f"# {line}" for line in heading.splitlines()), *imports]),
            *definitions,
            program,
            "\n".join([*constants, "inputs = [", *inputs, "]"])
            + f"\ncheck(program, inputs, {arguments})\nprint('The fault does not show.')",
        ]
        path.write_text("\n\n\n".join(blocks) + "\n", encoding="utf-8")

    def _input_source(self, x: TensorProxy, seed: int, stored: dict[str, torch.Tensor]) -> str:
        value = self.recording.values[x]
        if x in self.invented:
            text = f"scattered({x.shape}, {x.dtype}, seed={seed})"
        elif value.numel() <= _MOST_LITERAL_ELEMENTS:
            numbers = ", ".join(map(source, value.flatten().tolist()))
            text = f"torch.tensor([{numbers}], dtype={x.dtype}).view({x.shape})"
        else:
            stored[x.name] = value.detach().cpu().clone()
            text = f"stored[{x.name!r}]"
        if x.device.type != "cpu" or not value.is_contiguous() or x.name in stored:
            text = f"filled({text}, {value.stride()}, {str(x.device)!r})"
        if isinstance(value, torch.nn.Parameter):
            return f"torch.nn.Parameter({text}, requires_grad={x in self.trained})"
        return text + ".requires_grad_()" * (x in self.trained)


@functools.cache
def _in_full(symbol: Symbol) -> Symbol:
    return Symbol(f"torch.ops.{symbol.operator}", symbol.operator)
