"""Takes a region to a plan whose kernels are Triton source."""

import math
from typing import NamedTuple

from thunder_like.executors.triton.batching import MEMBER_COUNTS, batch
from thunder_like.executors.triton.kernels import Kernel
from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.policy import GpuPolicy
from thunder_like.executors.triton.tiling import is_two_way
from thunder_like.executors.triton.writing import Call, write_stage
from thunder_like.fusion.expressions import interning
from thunder_like.fusion.merging import merge_stages
from thunder_like.fusion.stages import Stage
from thunder_like.fusion.staging import Staging
from thunder_like.ir import Size, Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.strides import last_offset
from thunder_like.launch.plan import Launch, Plan, as_formula


class SizedKernel(NamedTuple):
    """Its launch takes a tuple of the tensors, one of the sizes, and then the floats."""

    kernel: Kernel
    sizes: tuple[int, ...]  # as they were while tracing
    bytes_moved: int  # if each buffer passes through once


def plan_region(region: Trace, machine: Machine) -> Plan:
    with interning():
        staging, stages = _stages(region, GpuPolicy(machine))
        if any(map(is_two_way, stages)):
            staging, stages = _stages(region, GpuPolicy(machine, expects_two_ways=True))
        calls = [write_stage(stage) for stage in stages]
        return Plan([*map(_launch, batch(stages, calls))], staging.outputs, staging.parameters)


def _stages(region: Trace, policy: GpuPolicy) -> tuple[Staging, list[Stage]]:
    staging = Staging(region, policy)
    return staging, merge_stages(staging.stages, policy)


def _launch(calls: list[Call]) -> Launch:
    kernel = Kernel(calls[0].body, min(n for n in MEMBER_COUNTS if n >= len(calls)))
    buffers = dict.fromkeys(x for call in calls for x in call.buffers)
    reaches: list[Size] = [last_offset(x.shape, x.strides) for x in buffers]
    reaches += [math.prod(call.sizes[:2]) for call in calls]
    empty = calls[-1]._replace(sizes=[0] * len(calls[-1].sizes))
    members = calls + [empty] * (kernel.members - len(calls))
    sizes = [size for call in members for size in call.sizes]
    sizes.append(max([reach for reach in reaches if isinstance(reach, int)], default=0))
    sizes += dict.fromkeys(reach for reach in reaches if not isinstance(reach, int))
    tensors = [x for call in members for x in call.buffers]
    floats = [as_formula(x) for call in members for x in call.floats]
    moved = sum(
        min(x.elements_hint, hint(call.sizes[0] * call.sizes[1]) * hint(call.sizes[3]))
        * x.dtype.itemsize
        for call in calls
        for x in call.buffers
    )
    return Launch(SizedKernel(kernel, tuple(map(hint, sizes)), moved), (tensors, sizes, *floats))
