"""Prims and hot operators: shape rule, decomposition and gradient side by side.

Importing a module of this package registers its rules.
"""

from thunder_like.ops import (
    activations,
    attention,
    convolution,
    factories,
    foreach,
    indexing,
    losses,
    norms,
    pointwise,
    pooling,
    prims,
    products,
    random,
    reductions,
    shapes,
    views,
)
from thunder_like.ops.registry import aten, symbol_for

__all__ = [
    "activations",
    "aten",
    "attention",
    "convolution",
    "factories",
    "foreach",
    "indexing",
    "losses",
    "norms",
    "pointwise",
    "pooling",
    "prims",
    "products",
    "random",
    "reductions",
    "shapes",
    "symbol_for",
    "views",
]
