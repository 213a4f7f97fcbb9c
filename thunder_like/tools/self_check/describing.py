"""The versions and the hardware."""

import importlib.metadata
import platform
import sys

import torch

from thunder_like.executors.cpu.machine import host_machine
from thunder_like.executors.cpu.native import launch, openmp
from thunder_like.launch import cache

_PACKAGES = ("thunder_like", "llvmlite", "triton", "numpy")
# Those that the choice of a kernel depends on.
_FEATURES = ("avx2", "avx512bw", "avx512bf16", "amx-bf16", "amx-fp16", "neon", "sve", "bf16")


def versions() -> str:
    found = [f"torch {torch.__version__}"]
    for package in _PACKAGES:
        installed = next(iter(importlib.metadata.distributions(name=package)), None)
        found += [f"{package} {installed.version}"] if installed else []
    return ", ".join(found)


def system() -> str:
    is_free = not getattr(sys, "_is_gil_enabled", lambda: True)()
    python = f"Python {platform.python_version()}{' without the GIL' * is_free}"
    return f"{python} on {platform.system()} {platform.release()}, {platform.machine()}"


def processor() -> str:
    machine = host_machine()
    target, caches = machine.target, (machine.first_cache_bytes, machine.cache_bytes)
    features = [name for name in _FEATURES if name in target.features]
    return ", ".join(
        [
            target.cpu,
            *features,
            f"{8 * target.vector_bytes}-bit vectors",
            "blocks for caches of {} and {} KB".format(*(size >> 10 for size in caches)),
            target.triple,
        ]
    )


def threads() -> str:
    if reason := launch.why_one_thread():
        return f"{torch.get_num_threads()} in torch, but 1 in kernels, because {reason}"
    return f"{torch.get_num_threads()}, on {openmp.core_count()} cores"


def gpu() -> str:
    if not torch.cuda.is_available():
        return "none that CUDA or ROCm can use"
    major, minor = torch.cuda.get_device_capability()
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return f"{torch.cuda.get_device_name()}, capability {major}.{minor}, {runtime}"


FACTS = {
    "Versions": versions,
    "System": system,
    "Processor": processor,
    "Threads": threads,
    "GPU": gpu,
    "Cache": lambda: str(cache.folder()),
}
