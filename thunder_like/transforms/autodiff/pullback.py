"""Differentiates a stretch of lines where it stands, with no autograd nodes involved."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, TensorProxy, Trace, builder
from thunder_like.ops import aten, structure
from thunder_like.ops.derivatives import gradients_of
from thunder_like.ops.rules import inner_gradients
from thunder_like.transforms.rewrite import Producers, rewrite

# These return more than their value only for their backward's sake. Autograd holds the rest
# constant, and the derivative of that backward allows for how it depends on the input.
_FIRST_RESULT_ONLY = {
    aten.native_layer_norm.default,
    aten.native_batch_norm.default,
    aten._native_batch_norm_legit.no_stats,
    aten._native_batch_norm_legit_functional.default,
    aten._native_batch_norm_legit_no_training.default,
    aten._batch_norm_with_update_functional.default,
    aten._batch_norm_no_update.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
    aten._weight_norm_interface.default,
    aten.nll_loss_forward.default,
    aten.nll_loss2d_forward.default,
    aten.multilabel_margin_loss_forward.default,
    aten._ctc_loss.default,
    aten._ctc_loss.Tensor,
    aten.log_sigmoid_forward.default,
    aten.rrelu_with_noise_functional.default,
    aten._linalg_det.default,
    aten._linalg_solve_ex.default,
}


@functools.cache
def _is_factory(operator: Any) -> bool:
    """Autograd never sees `rand_like` or `linspace`, whatever tensors they are given."""
    names = [argument.name for argument in torch_internals.schema(operator).arguments]
    return "pin_memory" in names and operator is not aten._to_copy.default.operator


def reached_from(lines: Iterable[BoundSymbol], sources: Iterable[TensorProxy]) -> set[TensorProxy]:
    """The tensors whose gradients could flow back to one of `sources`."""
    needs = set(sources)
    for line in lines:
        if not line.tracked or needs.isdisjoint(line.inputs):
            continue
        if not (line.symbol.is_aten and _is_factory(line.symbol.operator)):
            results = line.outputs[:1] if line.symbol in _FIRST_RESULT_ONLY else line.outputs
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
