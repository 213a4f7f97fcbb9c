"""The process that runs one workload under one system, and answers `compare`'s requests."""

import os
import runpy
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

SYSTEMS = ["eager", "inductor", "ours", "inductor-frozen", "ours-frozen", "onnxruntime"]
SYSTEMS += ["openvino", "inductor-graphs", "ours-graphs"]
REFERENCE = "the reference"
BURST_SECONDS = {"cpu": 0.4, "cuda": 0.2}
SAMPLE_ELEMENTS = 4096
_CACHE_VARIABLES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "THUNDER_LIKE_CACHE_DIR",
    "TMPDIR",
)


class Job(NamedTuple):
    file: str
    name: str
    device: str
    cache: str | None = None
    system: str = "eager"


def onnxruntime_function(exported: Any, is_narrow: bool) -> Callable[..., Any]:
    from benchmarks.onnx_sessions import open_session

    if is_narrow:
        raise NotImplementedError("ONNX Runtime has no bfloat16 kernels for a CPU")
    session = open_session(exported)
    names = [x.name for x in session.get_inputs()]
    return lambda arrays: session.run(None, dict(zip(names, arrays, strict=True)))[0]


def openvino_function(exported: Any, is_narrow: bool) -> Callable[..., Any]:
    """On a processor without bfloat16 instructions, OpenVINO computes in float32 all the same."""
    import openvino

    core = openvino.Core()
    graph = core.read_model(exported.model_proto.SerializeToString())
    precision = "bf16" if is_narrow else "f32"
    options = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(graph, "CPU", options).create_infer_request()
    return lambda arrays: request.infer(arrays, share_inputs=True)[0]


ONNX_SYSTEMS = {"onnxruntime": onnxruntime_function, "openvino": openvino_function}


def through_onnx(system: str, model: Any) -> Callable[..., Any]:
    """Run a model's inference in another system, exporting it on the first call."""
    import torch

    functions: list[Any] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if not functions:
            with torch.autocast("cpu", enabled=False):
                exported = torch.onnx.export(model, args, kwargs=kwargs, verbose=False)
            functions.append(ONNX_SYSTEMS[system](exported, torch.is_autocast_enabled("cpu")))
        return torch.from_numpy(functions[0]([x.numpy() for x in (*args, *kwargs.values())]))

    return run


def wrap(system: str, program: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    if system in ("eager", REFERENCE):
        return program
    if system in ONNX_SYSTEMS:
        return through_onnx(system, program)
    compiler, _, option = system.partition("-")
    if compiler == "inductor":
        return torch.compile(program, mode="reduce-overhead" if option == "graphs" else None)
    import thunder_like

    return thunder_like.jit(program, freeze=option == "frozen", cuda_graphs=option == "graphs")


class Runner:
    def __init__(self, job: Job) -> None:
        import torch

        torch.manual_seed(0)
        self.job = job
        with torch.device(job.device):
            self.work = runpy.run_path(job.file)["WORKLOADS"][job.name]()
        program = self.work.program
        inputs = [*self.work.args, *self.work.kwargs.values()]
        self.inputs = [x for x in inputs if isinstance(x, torch.Tensor)]
        parameters = list(program.parameters()) if isinstance(program, torch.nn.Module) else []
        self.leaves = [x for x in parameters + self.inputs if x.requires_grad]
        self.cotangent: Any = None
        if job.system == REFERENCE:
            precise = torch.float64 if job.device == "cpu" else torch.float32
            buffers = list(program.buffers()) if isinstance(program, torch.nn.Module) else []
            for x in parameters + buffers + self.inputs:
                x.data = x.data.to(precise) if x.is_floating_point() else x.data
            self.work.bf16 = torch.backends.cudnn.allow_tf32 = False
            self.compiled = self.work.drive(program)

    def first(self) -> float:
        start = time.perf_counter()
        self.compiled = self.work.drive(wrap(self.job.system, self.work.program))
        self.steps(1)
        seconds = time.perf_counter() - start
        self.steps(2 if self.job.device == "cpu" else 4)  # graphs are recorded in these
        self.forget_peak()
        return seconds

    def steps(self, count: int) -> Any:
        import torch

        work, compiled, device = self.work, self.compiled, self.job.device
        if work.train:
            for _ in range(count):
                out = self.training_step()
        else:
            with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=work.bf16):
                for _ in range(count):
                    out = compiled(*work.args, **work.kwargs)
        torch.get_device_module(device).synchronize()
        return out if isinstance(out, torch.Tensor) else out[0]

    def training_step(self) -> Any:
        import torch

        work = self.work
        for leaf in self.leaves:
            leaf.grad = None
        with torch.autocast(self.job.device, torch.bfloat16, enabled=work.bf16):
            out = self.compiled(*work.args, **work.kwargs)
        out = out if isinstance(out, torch.Tensor) else out[0]
        if self.cotangent is None:
            seeded = torch.Generator(out.device).manual_seed(1)
            self.cotangent = torch.randn(out.shape, generator=seeded, device=out.device).to(
                out.dtype
            )
        out.backward(self.cotangent)
        return out

    def burst(self) -> float:
        start = time.perf_counter()
        self.steps(1)
        count = max(1, int(BURST_SECONDS[self.job.device] / (time.perf_counter() - start)))
        start = time.perf_counter()
        self.steps(count)
        return (time.perf_counter() - start) / count

    def forget_peak(self) -> None:
        """The one that compiling reached."""
        import torch

        if self.job.device == "cpu":
            Path("/proc/self/clear_refs").write_text("5")
        else:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def peak_megabytes(self) -> float:
        import torch

        if self.job.device == "cpu":
            return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
        has_graphs = self.job.system.endswith("-graphs")  # their temporaries count as free
        peak = torch.cuda.max_memory_reserved if has_graphs else torch.cuda.max_memory_allocated
        return peak() / 2**20

    def results(self) -> list[list[float]]:
        """Outputs and gradients after inputs and weights change, so that stale values show."""
        import torch

        seeded = torch.Generator().manual_seed(2)
        program = self.work.program
        with torch.no_grad():
            for x in self.inputs:
                order = torch.randperm(x.numel(), generator=seeded).to(x.device)
                x.copy_(x.flatten()[order].view_as(x))
            for weight in program.parameters() if isinstance(program, torch.nn.Module) else []:
                weight.mul_(0.99)

        def sample(tensor: Any) -> list[float]:
            flat = tensor.detach().flatten()
            return flat[:: 1 + flat.numel() // SAMPLE_ELEMENTS].double().tolist()

        out = sample(self.steps(1))
        return [out, [v for x in self.leaves if x.grad is not None for v in sample(x.grad)]]


def serve(pipe: Connection, job: Job) -> None:
    cache = tempfile.tempdir = f"{job.cache}/{job.system.removesuffix('-graphs')}"
    os.makedirs(cache, exist_ok=True)
    os.environ.update(dict.fromkeys(_CACHE_VARIABLES, cache))
    if job.system == "inductor-frozen":
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    try:
        runner = Runner(job)
        answers = {"ready": lambda: True, "first": runner.first, "burst": runner.burst}
        while (request := pipe.recv()) != "results":
            pipe.send(answers[request]())
        figures = {"peak": runner.peak_megabytes(), "least_bytes": runner.work.least_bytes}
        pipe.send((figures, runner.results()))
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {str(error)[:200]}"))
