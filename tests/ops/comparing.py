"""What it means for a result to be eager's."""

import torch

from thunder_like.ir.proxies import leaves, map_leaves

# A few roundings of each type, relative to the largest finite value in a tensor.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, value):
    return map_leaves(lambda x: function(x) if isinstance(x, torch.Tensor) else x, value)


def layout(shape, strides):
    """The strides that say where elements are."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and all(shape)]


def assert_same_metadata(actual, expected):
    """`actual` may be a proxy."""
    strides = actual.stride() if isinstance(actual, torch.Tensor) else actual.strides
    assert (tuple(actual.shape), actual.dtype) == (tuple(expected.shape), expected.dtype)
    assert layout(actual.shape, strides) == layout(expected.shape, expected.stride())


def assert_same_values(actual, expected, operands=()):
    """Floats may differ by roundings of the least precise type that took part."""
    if not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in (expected, *operands))
    finite = expected.detach().nan_to_num(0, 0, 0).abs()
    scale = max(finite.median().item(), 1) if finite.numel() else 1
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )
