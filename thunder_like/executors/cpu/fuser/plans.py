"""Takes a region to kernels, and to the Python that allocates for them and launches them."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

from thunder_like.executors.cpu.fuser.arrangement import arrange
from thunder_like.executors.cpu.fuser.generation import generate
from thunder_like.executors.cpu.fuser.listing import print_loops
from thunder_like.executors.cpu.fuser.policy import CpuPolicy
from thunder_like.executors.cpu.fuser.reuse import first_owner, reuse_memory, verify_stages
from thunder_like.executors.cpu.fuser.tables import with_tables
from thunder_like.executors.cpu.native import Target, current_target, pool
from thunder_like.fusion.domains import coalesced
from thunder_like.fusion.expressions import Buffer, at_most, interning
from thunder_like.fusion.merging import merge_stages
from thunder_like.fusion.stages import Stage
from thunder_like.fusion.staging import Staging
from thunder_like.ir import FloatProxy, TensorProxy, Trace
from thunder_like.ir.numbers import hint, same
from thunder_like.ir.printing import tuple_text
from thunder_like.ir.verify import is_strict

_ALONE = 1 << 60  # a grain that no number of tasks reaches
_OWN_NAME = re.compile(
    r"(in|out|t|kernel|threaded_kernel)\d+|empty_strided|pooled|reinterpret|increment_versions"
)

_MOST_CODES = 2048
_codes: dict[tuple[str, Target], str] = {}


class Launch(NamedTuple):
    loops: str
    code: str  # in LLVM IR
    arguments: list[Any]  # the number of tasks, and then numbers and the names of buffers
    grain: int
    grain_in_sequence: int  # where the threads are already waiting


class Plan(NamedTuple):
    """If the region has no symbolic numbers, this holds nothing but Python's own types."""

    source: str
    suffix: str  # of the source's own names, if one of them is also the name of a number
    inputs: list[str]
    outputs: list[str]
    layouts: dict[str, tuple[Any, Any, str]]  # the shape, strides and dtype of what it allocates
    reused: dict[int, int]  # the input whose memory an output takes, by their positions
    launches: list[Launch]


def plan_region(region: Trace) -> Plan:
    with interning():
        policy = CpuPolicy()
        staging = Staging(region, policy)
        merged = merge_stages(staging.stages, policy)
        stages = [coalesced(part) for stage in merged for part in with_tables(stage)]
        spent = {staging.inputs[x] for x in region.spent}
        stages, donors = reuse_memory(stages, spent, current_target().lanes())
        if is_strict():
            verify_stages(stages, donors, staging.inputs.values(), staging.outputs)
        return _Planner(region, staging, donors).plan(stages)


class _Planner:
    def __init__(self, region: Trace, staging: Staging, donors: dict[Buffer, Buffer]) -> None:
        self.region, self.staging, self.donors = region, staging, donors
        numbers = [x.name for x in region.inputs if not isinstance(x, TensorProxy)]
        self.suffix = "_" if any(map(_OWN_NAME.fullmatch, numbers)) else ""
        self.temporaries: dict[Buffer, str] = {}
        self.present = set(staging.inputs.values())
        self.layouts: dict[str, tuple[Any, Any, str]] = {}
        self.launches: list[Launch] = []
        self.lines: list[str] = []

    def plan(self, stages: Sequence[Stage]) -> Plan:
        given, outputs = self.staging.inputs, self.staging.outputs
        last_uses = {buffer: stage for stage in stages for buffer in stage.buffers}
        for stage in stages:
            self.launch(stage)
            dying = [x for x in stage.buffers if x.is_temporary and last_uses[x] is stage]
            if dying and stage is not stages[-1]:
                self.lines.append(f"del {', '.join(map(self.text, dying))}")
        for buffer in outputs:
            self.allocate(buffer)
        if overwritten := [buffer for buffer in outputs if self.text(buffer) not in self.layouts]:
            self.lines.append(f"increment_versions{self.suffix}({self.text(overwritten)})")
        self.lines.append(f"return {self.text(outputs)}")
        inputs = [
            self.text(given[x]) if isinstance(x, TensorProxy) else x.name
            for x in self.region.inputs
        ]
        body = textwrap.indent("\n".join(self.lines), "    ")
        source = f"def cpu_fusion({', '.join(inputs)}):\n{body}"
        results = [*map(self.text, outputs)]
        owners = [self.text(first_owner(buffer, self.donors)) for buffer in outputs]
        reused = {
            place: inputs.index(owner)
            for place, owner in enumerate(owners)
            if owner in inputs and owner != results[place]
        }
        return Plan(source, self.suffix, inputs, results, self.layouts, reused, self.launches)

    def launch(self, stage: Stage) -> None:
        target = current_target()
        nest = arrange(stage, target)
        loops, arguments = print_loops(nest.body)
        if (loops, target) not in _codes:
            if len(_codes) == _MOST_CODES:
                _codes.clear()
            _codes[loops, target] = str(generate(nest.body, arguments))
        for buffer in stage.stored:
            self.allocate(buffer)
        values: list[Any] = [nest.tasks, *(argument.value for argument in arguments)]
        values = [self.text(value) if isinstance(value, Buffer) else value for value in values]
        kernel = f"kernel{len(self.launches)}{self.suffix}"
        is_large = at_most(nest.fewest_for_threads, nest.elements)
        if not is_large and not isinstance(nest.elements, int):
            kernel = (
                f"(threaded_{kernel} if {nest.elements} >= {nest.fewest_for_threads} else {kernel})"
            )
        self.lines.append(f"{kernel}({', '.join(map(self.text, values))})")
        share = hint(nest.tasks) * nest.fewest_for_threads // 16 // max(hint(nest.elements), 1)
        grains = 1 if is_large else _ALONE, share + 1
        self.launches.append(Launch(loops, _codes[loops, target], values, *grains))

    def allocate(self, buffer: Buffer) -> None:
        if buffer not in self.present:
            self.present.add(buffer)
            dtype = str(buffer.dtype).removeprefix("torch.")
            self.layouts[self.text(buffer)] = tuple(buffer.shape), tuple(buffer.strides), dtype
            self.lines.append(f"{self.text(buffer)} = {self.memory_for(buffer)}")

    def memory_for(self, buffer: Buffer) -> str:
        layout = f"{self.text(buffer.shape)}, {self.text(buffer.strides)}"
        if donor := self.donors.get(buffer):
            if same((buffer.shape, buffer.strides), (donor.shape, donor.strides)):
                return self.text(donor)
            return f"reinterpret{self.suffix}({self.text(donor)}, {layout}, 0)"
        is_small = buffer.elements_hint * buffer.dtype.itemsize < pool.SMALLEST_POOLED_BYTES
        stays_small = is_small and all(isinstance(size, int) for size in buffer.shape)
        return (
            f"{'empty_strided' if stays_small else 'pooled'}{self.suffix}({layout}, {buffer.dtype})"
        )

    def text(self, value: Any) -> str:
        if isinstance(value, Buffer):
            name = value.name or self.temporaries.setdefault(value, f"t{len(self.temporaries)}")
            return name + self.suffix
        if isinstance(value, list | tuple):
            return tuple_text([*map(self.text, value)])
        return f"float({value})" if isinstance(value, FloatProxy) else str(value)
