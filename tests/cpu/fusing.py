"""Runs functions of tensors on a fuser, with no interpreter in between."""

import math

from tests.ops.comparing import assert_call_like_eager
from thunder_like.executors.selection import resolve
from thunder_like.ir import Tag, TensorProxy
from thunder_like.ir.numbers import Environment
from thunder_like.ir.strides import dimension_order, strides_in_order
from thunder_like.ops.recording import record
from thunder_like.runtime.pipeline import Compilation
from thunder_like.runtime.program import Program
from thunder_like.tools.regions import claimed_lines


class Fused:
    """A function that returns a tuple. Each of the `symbolic` sizes becomes a variable."""

    def __init__(self, function, *args, symbolic=(), executor="cpu"):
        self.executor = executor
        self.environment = Environment()
        self.sizes = {n: self.environment.integer(f"s{n}", n, 2) for n in symbolic}
        self.places = {
            n: next((i, x.shape.index(n)) for i, x in enumerate(args) if n in x.shape)
            for n in symbolic
        }
        inputs = [self._proxy(x, f"input{i}") if symbolic else x for i, x in enumerate(args)]
        trace = record(lambda *given: function(*given[: len(args)]), *inputs, *self.sizes.values())
        self.program = Program(trace, Compilation(resolve([executor])))

    def _proxy(self, x, name):
        shape = [self.sizes.get(size, size) for size in x.shape]
        strides = strides_in_order(shape, dimension_order(x.stride()))
        return TensorProxy(
            shape, x.dtype, x.device, strides, requires_grad=x.requires_grad, name=name
        )

    def _values(self, args):
        return {f"s{n}": args[i].shape[dim] for n, (i, dim) in self.places.items()}

    def accepts(self, *args):
        names = {"math": math, **self._values(args)}
        return all(eval(guard, names) for guard in self.environment.guards)

    def __call__(self, *args):
        assert self.accepts(*args)
        return tuple(self.program.function(*args, *self._values(args).values()))

    @property
    def traces(self):
        return [self.program.forward, *(b.stages()[-1] for b in self.program.backwards)]

    @property
    def regions(self):
        lines = claimed_lines(line for trace in self.traces for line in trace.lines)
        return [
            line.symbol.function
            for line in lines
            if line.children and line.executor == self.executor
        ]

    @property
    def unfused(self):
        """The names of the operators that do work outside the regions."""
        lines = [line for trace in self.traces for line in trace.lines]
        working = [
            n for n in lines if n.executor != self.executor and not n.has(Tag.VIEW | Tag.CONSTANT)
        ]
        return {line.symbol.name for line in working} - {"with_strides"}

    @property
    def kernel_counts(self):
        return [region.loop_ir.count("\n\nkernel") for region in self.regions]


def compare(function, *args, symbolic=()):
    fused = Fused(function, *args, symbolic=symbolic)
    for _ in range(2):
        assert_call_like_eager(fused, function, args)
    return fused


def assert_fuses(function, *args, symbolic=(), unfused=()):
    fused = compare(function, *args, symbolic=symbolic)
    assert fused.regions
    assert fused.unfused <= set(unfused)
    return fused
