"""Compiles every kernel of the GPU scoreboard, at its real sizes, with no GPU.

`python -m tests.cuda.full_size` prints the table of docs/cuda.md. The programs run on simulated
CUDA tensors, and every kernel and library call only makes results of the right shapes.
"""

import contextlib
import importlib
import re
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import thunder_like
from benchmarks.scoreboard.gpu_workloads import WORKLOADS
from tests.cuda.comparing import final_traces
from tests.cuda.simulation import Simulated, aten, on_gpu, simulation
from thunder_like.executors.triton import TritonExecutor, library
from thunder_like.executors.triton.devices import Device
from thunder_like.executors.triton.kernels import schedule
from thunder_like.executors.triton.machine import Machine
from thunder_like.ir import Symbol, Tag
from thunder_like.ir.proxies import map_leaves
from thunder_like.launch.memory import Memory

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def _blank(shape, strides, dtype):
    return Simulated(torch.empty_strided(shape, strides, dtype=dtype))


class _Idle(Device):
    machine, memory = Machine(), Memory(_blank)

    def launcher(self, launch):
        return lambda *arguments: None, None


class Planning(TritonExecutor):
    is_on_probation = False  # it launches nothing

    def device_for(self, device):
        return _Idle()


class _Hollow(thunder_like.Executor):
    def implement(self, line):
        if line.has(Tag.VIEW | Tag.CONSTANT | Tag.WRITES):
            return None
        results = map_leaves(lambda x: x and _blank(x.shape, x.strides, x.dtype), line.output)
        return Symbol(line.symbol.name, lambda *args, **kwargs: results)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Torch would ask the GPU which of its kernels to use."""
    dtype = torch.bfloat16
    operands = [x.to(dtype) for x in (query, key, value)]
    mask = None if attn_mask is None else torch.where(attn_mask, 0.0, -torch.inf).to(dtype)
    kernel = aten._scaled_dot_product_cudnn_attention
    return kernel(*operands, mask, True, dropout_p, is_causal, scale=options.get("scale"))[0]


@contextlib.contextmanager
def _gpu():
    with (
        simulation(),
        mock.patch("torch.cuda.is_available", lambda: True),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)),
        mock.patch("torch.cuda.is_bf16_supported", lambda: True),
        mock.patch("torch.cuda.is_current_stream_capturing", lambda: False),
        mock.patch("thunder_like.ops.rules.masks.attend", _attention),
    ):
        yield


def traces_of(name, *executors):
    work = WORKLOADS[name]()
    with _gpu():
        program = (
            on_gpu(work.program) if isinstance(work.program, torch.nn.Module) else work.program
        )
        args, kwargs = map_leaves(on_gpu, (work.args, work.kwargs))
        jitted = thunder_like.jit(
            program, executors=[*executors, _Hollow("hollow")], fullgraph=True
        )
        with torch.set_grad_enabled(work.train), torch.autocast("cuda", torch.bfloat16, work.bf16):
            work.drive(jitted)(*args, **kwargs)
        return final_traces(jitted)


def launches_in(traces):
    regions = [line for trace in traces for line in trace.lines if line.executor == "triton"]
    return [launch.kernel for line in regions for launch in line.symbol.function.plan.launches]


def other_work(traces):
    lines = [line for trace in traces for line in trace.lines if line.executor == "hollow"]
    return [line for line in lines if line.symbol.name != "with_strides"]


def bytes_moved(traces):
    """If every kernel reads each operand once and writes each result once."""
    tensors = [x for line in other_work(traces) for x in {*line.inputs, *line.outputs}]
    spans = [
        x.dtype.itemsize
        * min(x.numel, 1 + sum((n - 1) * s for n, s in zip(x.shape, x.strides, strict=True)))
        for x in tensors
    ]
    return sum(spans) + sum(launch.bytes_moved for launch in launches_in(traces))


def variant_of(launch, warp_size=32):
    return schedule(launch.kernel, launch.sizes, True, Machine(warp_size=warp_size)).variant


def binaries(launches, target):
    """By variant."""
    triton = library.load()
    target = triton.backends.compiler.GPUTarget(*TARGETS[target])
    variants = list({variant_of(launch, target.warp_size): None for launch in launches})
    for variant in variants:
        library.function_of(variant.kernel)
    with ThreadPoolExecutor(2) as threads:
        compiled = threads.map(lambda variant: library.compile_variant(variant, target), variants)
        return dict(zip(variants, compiled, strict=True))


def spills(binary):
    """How many bytes of registers the assembler has to keep in memory, on an H100."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(binary.asm["ptx"])
        assembler = importlib.import_module("triton.backends.nvidia.compiler").get_ptxas(90).path
        command = [assembler, "--fmad=false", "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    return max(map(int, re.findall(r"(\d+) bytes spill stores", done.stderr)))


def main():
    print("| Workload | Launches | Eager's | Distinct kernels | Compiling | GB moved | Eager's |")
    print("|---|---|---|---|---|---|---|")
    for name in WORKLOADS:
        ours, eager = traces_of(name, Planning()), traces_of(name)
        launches = launches_in(ours)
        with tempfile.TemporaryDirectory() as empty, library.load().knobs.cache.scope():
            library.load().knobs.cache.dir, start = empty, time.perf_counter()
            count = len(binaries(launches, "sm_90"))
        cells = [f"{len(launches)} + {len(other_work(ours))}", len(other_work(eager)), count]
        cells.append(f"{time.perf_counter() - start:.1f} s")
        cells += [f"{bytes_moved(traces) / 1e9:.1f}" for traces in (ours, eager)]
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
