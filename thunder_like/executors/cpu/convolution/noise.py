"""Finds the convolutions whose results may carry the noise of Winograd's method.

A direct sum gives exact zeros, whole numbers, and equal results for equal patches. Programs count
on that: they compare a convolved mask with zero, and a ReLU or a maximum over a flat background
decides where gradients go. Winograd's method keeps none of the three. So a result may come from it
only if norms alone read it, and nothing just after them would still notice.
"""

from thunder_like.ir import BoundSymbol, Tag, TensorProxy, Trace
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import aten, prims

_BATCH_NORMS = {aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default}
_NORMS = _BATCH_NORMS | {
    aten._native_batch_norm_legit_no_training.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
}
_NORM_BACKWARDS = {
    getattr(aten, f"native_{kind}_norm_backward").default for kind in ("batch", "group", "layer")
}
_LINEAR = {aten.add.Tensor, aten.clone.default, aten._to_copy.default, prims.relayout}
_CONTINUOUS = _LINEAR | {aten.sub.Tensor, aten.mul.Tensor}
_CONTINUOUS |= {
    getattr(aten, name).default
    for name in (
        "relu", "leaky_relu", "hardtanh", "clamp", "hardswish", "elu", "mish", "sigmoid", "tanh",
        "silu", "silu_backward", "gelu", "gelu_backward",
    )
}  # fmt: skip
_MIXING = {
    getattr(aten, name).default for name in ("convolution", "convolution_backward", "mm", "addmm")
}


def showing_noise(trace: Trace) -> set[TensorProxy]:
    """The tensors in which it could matter."""
    showing = set(tensors_in(trace.output))
    used = showing.union(trace.consumers)
    needs_ties: set[TensorProxy] = set()
    needs_zeros: set[TensorProxy] = set()
    for line in reversed(trace.lines):
        hidden = None
        if line.symbol in _NORMS:
            result = line.output[0]
            if result not in needs_ties and (result not in needs_zeros or _moves_zeros(line)):
                hidden = line.args[0]
        elif line.symbol in _NORM_BACKWARDS:
            hidden = line.args[1]
        if not (line.has(Tag.VIEW) or line.symbol in _LINEAR) or not all(
            x.dtype.is_floating_point and x not in showing for x in line.outputs
        ):
            showing.update(x for x in line.inputs if x is not hidden)
        if line.symbol in _MIXING or line.symbol in _NORM_BACKWARDS:
            continue
        decides = any(x in used and not x.dtype.is_floating_point for x in line.outputs)
        if (decides and not line.has(Tag.RANDOM)) or not needs_ties.isdisjoint(line.outputs):
            needs_ties.update(line.inputs)
        may_jump = line.has(Tag.POINTWISE) and line.symbol not in _CONTINUOUS
        if may_jump or not needs_zeros.isdisjoint(line.outputs):
            needs_zeros.update(line.inputs)
    return showing


def _moves_zeros(norm: BoundSymbol) -> bool:
    """Whether it subtracts a mean over the image, so that a background of zeros is one no more."""
    is_training = norm.symbol in _BATCH_NORMS and norm.args[5]
    return is_training or norm.symbol is aten.native_group_norm.default
