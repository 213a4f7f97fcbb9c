"""Turns LLVM IR into callables that run on torch's threads, and gives them memory to work in."""

from thunder_like.executors.cpu.native.emitter import Function, Value
from thunder_like.executors.cpu.native.launch import Kernel, compile_kernel
from thunder_like.executors.cpu.native.pool import empty, empty_strided, release_memory
from thunder_like.executors.cpu.native.target import Target, current_target, using_target

__all__ = [
    "Function",
    "Kernel",
    "Target",
    "Value",
    "compile_kernel",
    "current_target",
    "empty",
    "empty_strided",
    "release_memory",
    "using_target",
]
