"""Makes a function of a region's plan, which it keeps on disk."""

import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from thunder_like.executors.cpu.fuser.plans import Loops, plan_region
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.memory import MEMORY
from thunder_like.executors.cpu.native import Target
from thunder_like.executors.cpu.native.launch import Manner, launcher, load_kernel
from thunder_like.ir import IntegerProxy, NumberProxy, Trace
from thunder_like.launch import cache
from thunder_like.launch.plan import Either, Formula, Plan
from thunder_like.launch.printing import function_of
from thunder_like.launch.storing import plan_from_bytes, plan_to_bytes
from thunder_like.ops.lowering import region_key

_ALONE = 1 << 60  # a grain that no number of tasks reaches


def _hash_sources() -> str:
    """Of all the code that a plan depends on, or nothing if that is not in files."""
    here = Path(__file__)
    cpu, package = here.parents[1], here.parents[3]
    folders = [package / name for name in ("ir", "ops", "fusion", "launch")]
    folders += [cpu / name for name in ("fuser", "native", "toolkit")]
    paths = [path for folder in folders for path in sorted(folder.rglob(f"*{here.suffix}"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest() if paths else ""


# Taken now, since the files may change while this process runs.
_SOURCES = _hash_sources()


def compile_region(region: Trace, machine: Machine) -> Callable[..., Any]:
    """The function has the attributes `plan`, `loop_ir` and `code`, the last in LLVM IR."""
    key = _key(region, machine)
    plan = _stored_plan(region, machine, key) if key else plan_region(region, machine)
    linked = plan.linked(functools.partial(_link, target=machine.target))
    function: Any = function_of(linked, "cpu_fusion", MEMORY)
    kernels: list[Loops] = [launch.kernel for launch in plan.launches]
    listings = [x.listing.replace("kernel", f"kernel{n}", 1) for n, x in enumerate(kernels)]
    function.loop_ir = "\n\n".join([function.loop_ir, *listings])
    function.code = "\n\n".join(dict.fromkeys(loops.code for loops in kernels))
    return function


def wait_for_kernels(plan: Plan) -> None:
    for kernel, *_ in plan.launches:
        (kernel.if_true if isinstance(kernel, Either) else kernel).__self__.complete()


def _link(loops: Loops, target: Target) -> Any:
    code = load_kernel(loops.code, target)
    threaded = launcher(code, 1, loops.grain_in_sequence, manner=Manner())
    alone = launcher(code, _ALONE, loops.grain_in_sequence, manner=Manner(is_brief=True))
    if isinstance(loops.is_threaded, str):
        return Either(Formula(loops.is_threaded), threaded, alone)
    return threaded if loops.is_threaded else alone


def _key(region: Trace, machine: Machine) -> str | None:
    """None for a region with others' symbols, since how those decompose is in no key."""
    numbers = [x for x in region.inputs if isinstance(x, NumberProxy)]
    is_ours = all(line.symbol.name.startswith(("aten.", "prims.")) for line in region.lines)
    structure = region_key(region)
    is_settled = all(number.environment.sealed for number in numbers)
    if not (_SOURCES and is_ours and is_settled) or structure is region:
        return None
    target = machine.target
    processor = target.triple, target.cpu, target.feature_text, target.vector_bytes, machine[1:]
    modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    hints = [x.hint if isinstance(x, IntegerProxy) else None for x in numbers]
    known = hints, numbers and numbers[0].environment.assumptions()
    settings = modes, torch.__version__, sys.version
    return cache.key_for(_SOURCES, repr((processor, settings, known, structure)))


def _stored_plan(region: Trace, machine: Machine, key: str) -> Plan:
    if stored := cache.read(key):
        return plan_from_bytes(stored, Loops._make)
    plan = plan_region(region, machine)
    cache.write(key, plan_to_bytes(plan))
    return plan
