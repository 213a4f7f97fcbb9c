"""Differentiates a stretch of lines where it stands, with no autograd nodes involved."""

from collections.abc import Iterable, Sequence

from thunder_like.ir import BoundSymbol, TensorProxy, builder
from thunder_like.ops import aten
from thunder_like.ops.derivatives import gradients_of


def reached_from(lines: Iterable[BoundSymbol], sources: Iterable[TensorProxy]) -> set[TensorProxy]:
    """The tensors whose gradients could flow back to one of `sources`."""
    needs = set(sources)
    for line in lines:
        if line.tracked and not needs.isdisjoint(line.inputs):
            needs.update(x for x in line.outputs if x.dtype.is_floating_point or x.dtype.is_complex)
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
