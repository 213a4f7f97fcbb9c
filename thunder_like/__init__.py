"""A JIT compiler for PyTorch."""

from thunder_like import extend, private_names
from thunder_like.differentiation import grad, vjp
from thunder_like.executors.base import Executor
from thunder_like.executors.cpu.native.pool import release_memory
from thunder_like.exporting.errors import ExportError
from thunder_like.exporting.loading import load
from thunder_like.exporting.writing import export
from thunder_like.inspection import (
    cache_hits,
    cache_misses,
    last_backward_traces,
    last_prologue_traces,
    last_traces,
)
from thunder_like.ir import BoundSymbol, FloatProxy, IntegerProxy, Symbol, TensorProxy, Trace
from thunder_like.jitting import jit, mark_dynamic, reset, unwrap
from thunder_like.quantization import quantize
from thunder_like.runtime.segments import GraphBreakError
from thunder_like.tools.dynamo import DynamoBackend
from thunder_like.tools.explaining import explain
from thunder_like.tools.minifying import minify
from thunder_like.tools.regions import regions

private_names.end_import()

__all__ = [
    "BoundSymbol",
    "DynamoBackend",
    "Executor",
    "ExportError",
    "FloatProxy",
    "GraphBreakError",
    "IntegerProxy",
    "Symbol",
    "TensorProxy",
    "Trace",
    "cache_hits",
    "cache_misses",
    "explain",
    "export",
    "extend",
    "grad",
    "jit",
    "last_backward_traces",
    "last_prologue_traces",
    "last_traces",
    "load",
    "mark_dynamic",
    "minify",
    "quantize",
    "regions",
    "release_memory",
    "reset",
    "unwrap",
    "vjp",
]
