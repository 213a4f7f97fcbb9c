"""Prims and hot operators: shape rule, decomposition and gradient side by side.

Importing a module of this package registers its rules.
"""

from thunder_like.ops import (
    activations,
    attention,
    collectives,
    convolution,
    cuda,
    expansions,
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
    recurrent,
    reductions,
    resampling,
    schedules,
    shapes,
    subscripts,
    views,
)
from thunder_like.ops.registry import aten, symbol_for

__all__ = [
    "activations",
    "aten",
    "attention",
    "collectives",
    "convolution",
    "cuda",
    "expansions",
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
    "recurrent",
    "reductions",
    "resampling",
    "schedules",
    "shapes",
    "subscripts",
    "symbol_for",
    "views",
]
