"""Takes a region to kernels, and to the Python that allocates for them and launches them."""

import math
import re
import textwrap
from typing import Any, NamedTuple

from thunder_like.executors.triton.batching import MEMBER_COUNTS, batch
from thunder_like.executors.triton.kernels import Kernel
from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.policy import GpuPolicy
from thunder_like.executors.triton.tiling import is_two_way
from thunder_like.executors.triton.writing import Call, write_stage
from thunder_like.fusion.expressions import Buffer, interning
from thunder_like.fusion.merging import merge_stages
from thunder_like.fusion.stages import Stage
from thunder_like.fusion.staging import Staging
from thunder_like.ir import Size, TensorProxy, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.printing import tuple_text
from thunder_like.ir.strides import last_offset

HELPERS = ("empty_strided", "increment_versions", "current_stream", "stream")
_OWN_NAME = re.compile(rf"(in|out|t|launch)\d+|{'|'.join(HELPERS)}")


class Launch(NamedTuple):
    kernel: Kernel
    sizes: tuple[int, ...]  # as they were while tracing
    bytes_moved: int  # if each buffer passes through once


class Plan(NamedTuple):
    source: str  # it calls `launch0`, `launch1` and so on, and the `HELPERS`
    suffix: str  # of those names, if one of them is also the name of a number
    launches: list[Launch]


def plan_region(region: Trace, machine: Machine) -> Plan:
    with interning():
        staging, stages = _stages(region, GpuPolicy(machine))
        if any(map(is_two_way, stages)):
            staging, stages = _stages(region, GpuPolicy(machine, expects_two_ways=True))
        calls = [write_stage(stage) for stage in stages]
        return _Planner(region, staging).plan(batch(stages, calls))


def _stages(region: Trace, policy: GpuPolicy) -> tuple[Staging, list[Stage]]:
    staging = Staging(region, policy)
    return staging, merge_stages(staging.stages, policy)


class _Planner:
    def __init__(self, region: Trace, staging: Staging) -> None:
        self.region, self.staging = region, staging
        numbers = [x.name for x in region.inputs if not isinstance(x, TensorProxy)]
        self.suffix = "_" if any(map(_OWN_NAME.fullmatch, numbers)) else ""
        self.temporaries: dict[Buffer, str] = {}
        self.present = set(staging.inputs.values())
        self.launches: list[Launch] = []
        self.lines = [f"stream{self.suffix} = current_stream{self.suffix}()"]

    def plan(self, batches: list[list[Call]]) -> Plan:
        given, outputs = self.staging.inputs, self.staging.outputs
        last_uses = {x: calls for calls in batches for call in calls for x in call.buffers}
        for calls in batches:
            self.launch(calls)
            buffers = dict.fromkeys(x for call in calls for x in call.buffers)
            dying = [x for x in buffers if x.is_temporary and last_uses[x] is calls]
            if dying and calls is not batches[-1]:
                self.lines.append(f"del {', '.join(map(self.text, dying))}")
        for buffer in outputs:
            self.allocate(buffer)
        if overwritten := [buffer for buffer in outputs if buffer in given.values()]:
            self.lines.append(f"increment_versions{self.suffix}({self.text(overwritten)})")
        self.lines.append(f"return {self.text(outputs)}")
        inputs = [
            self.text(given[x]) if isinstance(x, TensorProxy) else x.name
            for x in self.region.inputs
        ]
        body = textwrap.indent("\n".join(self.lines), "    ")
        return Plan(f"def triton_fusion({', '.join(inputs)}):\n{body}", self.suffix, self.launches)

    def launch(self, calls: list[Call]) -> None:
        kernel = Kernel(calls[0].body, min(n for n in MEMBER_COUNTS if n >= len(calls)))
        buffers = dict.fromkeys(x for call in calls for x in call.buffers)
        for buffer in buffers:
            self.allocate(buffer)
        reaches: list[Size] = [last_offset(x.shape, x.strides) for x in buffers]
        reaches += [math.prod(call.sizes[:2]) for call in calls]
        empty = calls[-1]._replace(sizes=[0] * len(calls[-1].sizes))
        members = calls + [empty] * (kernel.members - len(calls))
        sizes = [size for call in members for size in call.sizes]
        sizes.append(max([reach for reach in reaches if isinstance(reach, int)], default=0))
        sizes += dict.fromkeys(reach for reach in reaches if not isinstance(reach, int))
        tensors = [x for call in members for x in call.buffers]
        floats = [f"float({x})" for call in members for x in call.floats]
        arguments = [f"stream{self.suffix}", *map(self.text, (tensors, sizes)), *floats]
        call = f"launch{len(self.launches)}{self.suffix}({', '.join(arguments)})"
        self.lines.append(f"{call}  # {kernel.name}")
        moved = sum(
            min(x.elements_hint, hint(call.sizes[0] * call.sizes[1]) * hint(call.sizes[3]))
            * x.dtype.itemsize
            for call in calls
            for x in call.buffers
        )
        self.launches.append(Launch(kernel, tuple(map(hint, sizes)), moved))

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self.present:
            self.present.add(buffer)
            layout = ", ".join(map(self.text, (buffer.shape, buffer.strides, buffer.dtype)))
            self.lines.append(f"{self.text(buffer)} = empty_strided{self.suffix}({layout})")

    def text(self, value: Any) -> str:
        if isinstance(value, Buffer):
            name = value.name or self.temporaries.setdefault(value, f"t{len(self.temporaries)}")
            return name + self.suffix
        if isinstance(value, list | tuple):
            return tuple_text([*map(self.text, value)])
        return str(value)
