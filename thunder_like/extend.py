"""What it takes to write an executor or a trace transform. The built-in ones use the same."""

from thunder_like.executors import passes
from thunder_like.executors.base import Context, Executor, Pass, Phase
from thunder_like.executors.operators import OperatorExecutor
from thunder_like.ir import BoundSymbol, Symbol, Tag, TensorProxy, Trace
from thunder_like.ops import aten, prims
from thunder_like.ops.lowering import lower_to_prims, remembering_checker
from thunder_like.ops.registry import named_arguments
from thunder_like.transforms.rewrite import rewrite

__all__ = [
    "BoundSymbol",
    "Context",
    "Executor",
    "OperatorExecutor",
    "Pass",
    "Phase",
    "Symbol",
    "Tag",
    "TensorProxy",
    "Trace",
    "aten",
    "lower_to_prims",
    "named_arguments",
    "passes",
    "prims",
    "remembering_checker",
    "rewrite",
]
