"""Differentiates a stretch of lines where it stands, with no autograd nodes involved."""

from collections.abc import Iterable, Sequence
from typing import Any

from thunder_like.ir import BoundSymbol, TensorProxy, Trace, builder
from thunder_like.ops import aten, structure
from thunder_like.ops.derivatives import gradients_of
from thunder_like.ops.rules import inner_gradients
from thunder_like.transforms.rewrite import Producers, rewrite

# The derivatives of their backwards already allow for how the statistics depend on the input.
_WITH_STATISTICS = {
    aten.native_layer_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
}


def reached_from(lines: Iterable[BoundSymbol], sources: Iterable[TensorProxy]) -> set[TensorProxy]:
    """The tensors whose gradients could flow back to one of `sources`."""
    needs = set(sources)
    for line in lines:
        if line.tracked and not needs.isdisjoint(line.inputs):
            results = line.outputs[:1] if line.symbol in _WITH_STATISTICS else line.outputs
            needs.update(x for x in results if x.dtype.is_floating_point or x.dtype.is_complex)
    return needs


def pull_back(
    lines: Sequence[BoundSymbol],
    cotangents: Iterable[tuple[TensorProxy, TensorProxy]],
    sources: Sequence[TensorProxy],
) -> list[TensorProxy | None]:
    """Add the lines that take each tensor's cotangent back to `sources`."""
    needs = reached_from(lines, sources)
    gradients: dict[TensorProxy, TensorProxy] = {}

    def accumulate(shares: Iterable[tuple[TensorProxy, TensorProxy]]) -> None:
        for x, share in shares:
            gradients[x] = aten.add.Tensor(gradients[x], share) if x in gradients else share

    accumulate(pair for pair in cotangents if pair[0] in needs)
    for line in reversed(lines):
        arriving = {x: gradients[x] for x in line.outputs if x in gradients}
        if arriving:
            builder().location = line.location
            accumulate(gradients_of(line, arriving, needs))
    return [gradients.get(x) for x in sources]


def expand_gradients(trace: Trace) -> Trace:
    """Spell out each backward that the program asks for."""
    if not any(line.symbol is inner_gradients.gradients for line in trace.lines):
        return trace

    def expand(line: BoundSymbol, producers: Producers) -> Any:
        if line.symbol is not inner_gradients.gradients:
            return None
        outputs, cotangents, sources = line.args
        found = pull_back([*builder().lines], zip(outputs, cotangents, strict=True), sources)
        return [
            x or structure.filled_like(like, 0) for x, like in zip(found, line.output, strict=True)
        ]

    return rewrite(trace, "With its backward", expand)
