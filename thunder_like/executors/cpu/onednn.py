"""The private operators through which torch offers oneDNN with packed weights."""

from collections.abc import Sequence
from typing import Any

import torch

Activation = tuple[str, list[float], str | None]  # oneDNN's name, numbers and algorithm
NOTHING: Activation = "none", [], None


def takes(dtype: torch.dtype) -> bool:
    """Whether it has float32's range, and oneDNN's packed operators take it on this processor."""
    onednn = torch.backends.mkldnn
    return (
        onednn.is_available()
        and bool(onednn.enabled)
        and (
            dtype == torch.float32
            or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))
        )
    )


def pack_filters(weight: torch.Tensor, options: Any, input_shape: Sequence[int]) -> Any:
    """`options` are the padding, the stride, the dilation and the groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *options, input_shape)


def convolution(
    x: torch.Tensor, residual: Any, weight: Any, bias: Any, options: Any, activation: Any = NOTHING
) -> Any:
    """After a residual the `Activation` can only be a ReLU."""
    convolve = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return convolve.default(x, weight, bias, *options, *activation)
    name = None if activation[0] == "none" else activation[0]
    return convolve.binary(x, residual, weight, bias, *options, "add", None, name, [], None)


def pack_weight(weight: torch.Tensor, rows: int) -> Any:
    """The weight is a linear layer's. Its layout suits so many rows best, and works for any."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def product(x: torch.Tensor, weight: Any, bias: Any) -> Any:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
