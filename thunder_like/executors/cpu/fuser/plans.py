"""Takes a region to a plan whose kernels are LLVM IR."""

from typing import Any, NamedTuple

from thunder_like.executors.cpu.fuser.arrangement import arrange
from thunder_like.executors.cpu.fuser.generation import generate
from thunder_like.executors.cpu.fuser.listing import print_loops
from thunder_like.executors.cpu.fuser.policy import CpuPolicy
from thunder_like.executors.cpu.fuser.reuse import reuse_memory, verify_stages
from thunder_like.executors.cpu.fuser.tables import with_tables
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.native import Target
from thunder_like.fusion.domains import coalesced
from thunder_like.fusion.expressions import at_most, interning
from thunder_like.fusion.merging import merge_stages
from thunder_like.fusion.stages import Stage
from thunder_like.fusion.staging import Staging
from thunder_like.ir import Trace
from thunder_like.ir.numbers import hint
from thunder_like.ir.verify import is_strict
from thunder_like.launch.plan import Launch, Plan

_MOST_CODES = 2048
_codes: dict[tuple[str, Target], str] = {}


class Loops(NamedTuple):
    """A kernel before it is linked."""

    listing: str
    code: str  # in LLVM IR
    is_threaded: bool | str  # or the condition on which it is
    grain_in_sequence: int  # where the threads are already waiting


def plan_region(region: Trace, machine: Machine) -> Plan:
    with interning():
        policy = CpuPolicy(machine.threads)
        staging = Staging(region, policy)
        merged = merge_stages(staging.stages, policy)
        stages = [coalesced(part) for stage in merged for part in with_tables(stage)]
        spent = {staging.inputs[x] for x in region.spent}
        stages, donors = reuse_memory(stages, spent, machine.target.lanes())
        if is_strict():
            verify_stages(stages, donors, staging.inputs.values(), staging.outputs)
        launches = [_launch(stage, machine) for stage in stages]
        return Plan(launches, staging.outputs, staging.parameters, donors=donors)


def _launch(stage: Stage, machine: Machine) -> Launch:
    nest, target = arrange(stage, machine), machine.target
    listing, arguments = print_loops(nest.body)
    if (listing, target) not in _codes:
        if len(_codes) == _MOST_CODES:
            _codes.clear()
        _codes[listing, target] = str(generate(nest.body, arguments, target))
    is_threaded: Any = at_most(nest.fewest_for_threads, nest.elements)
    if not is_threaded and not isinstance(nest.elements, int):
        is_threaded = f"{nest.elements} >= {nest.fewest_for_threads}"
    share = hint(nest.tasks) * nest.fewest_for_threads // 16 // max(hint(nest.elements), 1)
    loops = Loops(listing, _codes[listing, target], is_threaded, share + 1)
    return Launch(loops, [nest.tasks, *(argument.value for argument in arguments)])
