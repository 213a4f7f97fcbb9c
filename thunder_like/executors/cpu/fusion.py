"""Compiles a region to kernels, and to the Python function that allocates for and launches them."""

import functools
import math
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.arrangement import arrange
from thunder_like.executors.cpu.expressions import Buffer, at_most, interning
from thunder_like.executors.cpu.generation import generate
from thunder_like.executors.cpu.listing import print_loops
from thunder_like.executors.cpu.merging import merge_stages
from thunder_like.executors.cpu.native import Target, current_target, pool
from thunder_like.executors.cpu.native.launch import launcher, load_kernel
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe
from thunder_like.executors.cpu.reuse import reuse_memory
from thunder_like.executors.cpu.stages import Stage
from thunder_like.executors.cpu.staging import Staging
from thunder_like.ir import FloatProxy, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.printing import Listing

_ALONE = 1 << 60  # a grain that no number of tasks reaches


class _Code(NamedTuple):
    text: str
    address: int


_compiled: dict[tuple[str, Target], _Code] = {}


class _Launch(NamedTuple):
    loops: str
    code: _Code
    grain: int
    threads_if: str  # where sizes decide whether to use threads, the condition
    arguments: list[Any]  # the number of tasks comes first
    grain_in_sequence: int  # where the threads are already waiting


def compile_region(region: Trace) -> Callable[..., Any]:
    """The function has the attributes `loop_ir` and `code`, the second in LLVM IR."""
    with interning():
        staging = Staging(region)
        spent = {staging.inputs[x] for x in region.spent}
        stages, donors = reuse_memory(merge_stages(staging.stages), spent, current_target().lanes())
        launches = [_launch(stage) for stage in stages]
    overwritten = [b for b in staging.inputs.values() if b in staging.outputs]
    listing = _Caller(region, staging, donors).listing(launches, overwritten)
    function: Any = listing.function
    kernels = [n.loops.replace("kernel", f"kernel{i}", 1) for i, n in enumerate(launches)]
    function.loop_ir = "\n\n".join([listing.text, *kernels])
    function.code = "\n\n".join(dict.fromkeys(launch.code.text for launch in launches))
    function.recipe = functools.partial(
        _recipe, [staging.inputs.get(x) for x in region.inputs], staging.outputs, launches
    )
    return function  # type: ignore[no-any-return]


def _recipe(inputs: list[Any], outputs: Any, launches: list[_Launch], *tensors: Any) -> Recipe:
    """See Note [Recipes]."""
    buffers = [*outputs, *(x for launch in launches for x in _buffers(launch.arguments))]
    values = {x: Fresh(x.shape, x.strides, x.dtype) for x in buffers}
    values.update(zip(inputs, tensors, strict=True))
    calls = [
        (launcher(n.code.address, n.grain_in_sequence), *(values.get(x, x) for x in n.arguments))
        for n in launches
    ]
    return Recipe(calls, [values[x] for x in outputs])


def _launch(stage: Stage) -> _Launch:
    target = current_target()
    nest = arrange(stage, target)
    loops, arguments = print_loops(nest.body)
    if (loops, target) not in _compiled:
        kernel = generate(nest.body, arguments)
        _compiled[loops, target] = _Code(str(kernel), load_kernel(kernel))
    values = [nest.tasks, *(argument.value for argument in arguments)]
    is_large = at_most(nest.fewest_for_threads, nest.elements)
    is_settled = is_large or isinstance(nest.elements, int)
    threads_if = "" if is_settled else f"{nest.elements} >= {nest.fewest_for_threads}"
    share = hint(nest.tasks) * nest.fewest_for_threads // 16 // max(hint(nest.elements), 1)
    grain = 1 if is_large else _ALONE
    return _Launch(loops, _compiled[loops, target], grain, threads_if, values, share + 1)


class _Caller:
    def __init__(self, region: Trace, staging: Staging, donors: dict[Buffer, Buffer]) -> None:
        self.region, self.staging, self.donors = region, staging, donors
        self.numbers = {x.name for x in region.inputs if not isinstance(x, TensorProxy)}
        self.temporaries: dict[Buffer, str] = {}
        self.namespace: dict[str, Any] = {"math": math, "torch": torch}

    def listing(self, launches: Sequence[_Launch], overwritten: Sequence[Buffer]) -> Listing:
        inputs, outputs = self.staging.inputs, self.staging.outputs
        present = set(inputs.values())
        last_uses = {x: n for n in range(len(launches)) for x in _buffers(launches[n].arguments)}
        lines = []
        for position, launch in enumerate(launches):
            buffers = _buffers(launch.arguments)
            lines += [self.allocation(buffer) for buffer in buffers if buffer not in present]
            present.update(buffers)
            kernel = self.function(f"kernel{position}", launcher(launch.code.address, launch.grain))
            if launch.threads_if:
                threaded = self.function(
                    f"threaded_kernel{position}", launcher(launch.code.address)
                )
                kernel = f"({threaded} if {launch.threads_if} else {kernel})"
            lines.append(f"{kernel}({', '.join(map(self.value, launch.arguments))})")
            dying = [x for x in buffers if x.is_temporary and last_uses[x] == position]
            if dying and position + 1 < len(launches):
                lines.append(f"del {', '.join(map(self.value, dying))}")
        lines += [self.allocation(buffer) for buffer in outputs if buffer not in present]
        if overwritten:
            increment = self.function("increment_versions", torch_internals.increment_versions)
            lines.append(f"{increment}({self.value(overwritten)})")
        lines.append(f"return {self.value(outputs)}")
        parameters = ", ".join(
            self.value(inputs[x]) if isinstance(x, TensorProxy) else x.name
            for x in self.region.inputs
        )
        body = textwrap.indent("\n".join(lines), "    ")
        return Listing("cpu_fusion", f"def cpu_fusion({parameters}):\n{body}", self.namespace)

    def allocation(self, buffer: Buffer) -> str:
        layout = f"{self.value(buffer.shape)}, {self.value(buffer.strides)}"
        if donor := self.donors.get(buffer):
            if same((buffer.shape, buffer.strides), (donor.shape, donor.strides)):
                return f"{self.value(buffer)} = {self.value(donor)}"
            reinterpret = self.function("reinterpret", torch_internals.reinterpret_tensor)
            return f"{self.value(buffer)} = {reinterpret}({self.value(donor)}, {layout}, 0)"
        is_static = all(isinstance(size, int) for size in buffer.shape)
        if is_static and buffer.elements_hint * buffer.dtype.itemsize < pool.SMALLEST_POOLED_BYTES:
            allocate = self.function("empty_strided", torch_internals.empty_strided_cpu)
        else:
            allocate = self.function("pooled", pool.empty_strided)
        return f"{self.value(buffer)} = {allocate}({layout}, {buffer.dtype})"

    def function(self, wish: str, function: Any) -> str:
        self.namespace[self.name(wish)] = function
        return self.name(wish)

    def name(self, wish: str) -> str:
        """The region's numbers keep their names, which may be the user's."""
        while wish in self.numbers:
            wish += "_"
        return wish

    def value(self, value: Any) -> str:
        if isinstance(value, Buffer):
            return self.name(
                value.name or self.temporaries.setdefault(value, f"t{len(self.temporaries)}")
            )
        if isinstance(value, list | tuple):
            return f"({', '.join(map(self.value, value))}{',' * (len(value) == 1)})"
        return f"float({value})" if isinstance(value, FloatProxy) else str(value)


def _buffers(arguments: Sequence[Any]) -> list[Buffer]:
    return [argument for argument in arguments if isinstance(argument, Buffer)]
