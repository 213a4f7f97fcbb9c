"""Prims and hot operators: shape rule, decomposition and gradient side by side.

Importing a module of this package registers its rules.
"""

from thunder_like.ops import convolution, pooling, prims, views
from thunder_like.ops.registry import aten, symbol_for

__all__ = ["aten", "convolution", "pooling", "prims", "symbol_for", "views"]
