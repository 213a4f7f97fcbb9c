"""Makes a function of a region's plan, and keeps the plans of static regions on disk."""

import functools
import hashlib
import marshal
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.executors.cpu.fuser.plans import Launch, Plan, plan_region
from thunder_like.executors.cpu.native import current_target, pool
from thunder_like.executors.cpu.native.compiler import Code
from thunder_like.executors.cpu.native.launch import launcher, load_kernel
from thunder_like.executors.cpu.native.recipes import Fresh, Recipe
from thunder_like.ir import TensorProxy, Trace
from thunder_like.ir.printing import Listing
from thunder_like.launch import cache
from thunder_like.ops.lowering import region_key

_HELPERS = {
    "empty_strided": torch_internals.empty_strided_cpu,
    "pooled": pool.empty_strided,
    "reinterpret": torch_internals.reinterpret_tensor,
    "increment_versions": torch_internals.increment_versions,
}


def _hash_sources() -> str:
    """Of all the code that a plan depends on, or nothing if that is not in files."""
    here = Path(__file__)
    cpu, package = here.parents[1], here.parents[3]
    folders = [package / name for name in ("ir", "ops", "fusion")]
    folders += [cpu / name for name in ("fuser", "native", "toolkit")]
    paths = [path for folder in folders for path in sorted(folder.rglob(f"*{here.suffix}"))]
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest() if paths else ""


# Taken now, since the files may change while this process runs.
_SOURCES = _hash_sources()


def compile_region(region: Trace) -> Callable[..., Any]:
    """The function has the attributes `loop_ir` and `code`, the second in LLVM IR."""
    plan = _stored_plan(region) if _is_storable(region) else plan_region(region)
    kernels = [load_kernel(launch.code, current_target()) for launch in plan.launches]
    names: dict[str, Any] = dict(_HELPERS)
    for position, (launch, kernel) in enumerate(zip(plan.launches, kernels, strict=True)):
        names[f"kernel{position}"] = launcher(kernel, launch.grain)
        names[f"threaded_kernel{position}"] = launcher(kernel)
    namespace = {name + plan.suffix: value for name, value in names.items()}
    listing = Listing("cpu_fusion", plan.source, {**namespace, "math": math, "torch": torch})
    function: Any = listing.function
    loops = [n.loops.replace("kernel", f"kernel{i}", 1) for i, n in enumerate(plan.launches)]
    function.loop_ir = "\n\n".join([plan.source, *loops])
    function.code = "\n\n".join(dict.fromkeys(launch.code for launch in plan.launches))
    function.reused = plan.reused
    function.recipe = functools.partial(_recipe, plan, kernels)
    return function


def _is_storable(region: Trace) -> bool:
    """What is known of symbolic numbers, and how others' symbols decompose, is in no key."""
    is_static = all(isinstance(x, TensorProxy) for x in region.inputs)
    is_ours = all(line.symbol.name.startswith(("aten.", "prims.")) for line in region.lines)
    return is_static and is_ours and bool(_SOURCES)


def _stored_plan(region: Trace) -> Plan:
    target = current_target()
    machine = target.triple, target.cpu, target.feature_text, target.vector_bytes
    modes = torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()
    settings = torch.get_num_threads(), modes, torch.__version__, sys.version
    key = cache.key_for(_SOURCES, repr((machine, settings, region_key(region))))
    if stored := cache.read(key):
        *fields, launches = marshal.loads(stored)
        return Plan._make([*fields, [*map(Launch._make, launches)]])
    plan = plan_region(region)
    cache.write(key, marshal.dumps((*plan[:-1], [*map(tuple, plan.launches)])))
    return plan


def _recipe(plan: Plan, kernels: list[Code], *tensors: Any) -> Recipe:
    """See Note [Recipes]."""
    values: dict[Any, Any] = dict(zip(plan.inputs, tensors, strict=True))
    for name, (shape, strides, dtype) in plan.layouts.items():
        values[name] = Fresh(shape, strides, getattr(torch, dtype))
    calls = [
        (launcher(kernel, n.grain_in_sequence), *(values.get(x, x) for x in n.arguments))
        for kernel, n in zip(kernels, plan.launches, strict=True)
    ]
    return Recipe(calls, [values[name] for name in plan.outputs])
