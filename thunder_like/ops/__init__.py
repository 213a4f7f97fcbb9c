"""What the compiler knows of operators.

The modules here are the core: symbols, prims, type promotion and lowering. `recording/` turns torch
calls into lines of a trace, and `rules/` has each operator's own rules, which importing registers.
"""

from thunder_like.ops import prims, rules
from thunder_like.ops.registry import aten, symbol_for

__all__ = ["aten", "prims", "rules", "symbol_for"]
