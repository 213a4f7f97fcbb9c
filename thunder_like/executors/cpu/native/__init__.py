"""Turns LLVM IR into callables that run on torch's threads, and gives them memory to work in."""

from thunder_like.executors.cpu.native.emitter import Function, Value
from thunder_like.executors.cpu.native.launch import Kernel, Table, compile_kernel
from thunder_like.executors.cpu.native.target import Target

__all__ = ["Function", "Kernel", "Table", "Target", "Value", "compile_kernel"]
