"""Compare compilers side by side on the scoreboard's workloads.

    python -m benchmarks.scoreboard.compare [NAME ...] [--systems A,B] [--cache DIR] [--json FILE]

Each system runs a workload in a process of its own, as a user would run it. The processes take
turns, a short burst each, so that the machine's drift falls on all of them alike.

    first     seconds for wrapping plus the first step, imports that they trigger included
    step      median steady-state step
    speedup   median over the rounds of eager's step / this system's step
    peak      the process's peak resident memory during the timed steps
    error     relative distance from a float64 run on fresh inputs: outputs / gradients.
              Accurate means outputs within 3 x eager's own error, and gradients within 10 x
              (a flipped ReLU moves them in jumps) but never more than 0.1 above it.

Frozen systems and ONNX Runtime bake the weights in, so their error shows those as stale.
Compiler caches start empty, unless --cache names a folder that an earlier run filled.
"""

import argparse
import json
import math
import multiprocessing
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.arguments import positive

SYSTEMS = ("eager", "inductor", "ours", "inductor-frozen", "ours-frozen", "onnxruntime")
BURST_SECONDS = 0.4
SAMPLE_ELEMENTS = 4096


def exported_to_onnx(model: Any) -> Callable[..., Any]:
    """Run a model's inference in ONNX Runtime, exporting it on the first call."""
    import torch

    from benchmarks.onnx_sessions import open_session

    sessions: list[Any] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if not sessions:
            sessions.append(
                open_session(torch.onnx.export(model, args, kwargs=kwargs, verbose=False))
            )
        inputs = zip(sessions[0].get_inputs(), [*args, *kwargs.values()], strict=True)
        return torch.from_numpy(sessions[0].run(None, {i.name: x.numpy() for i, x in inputs})[0])

    return run


def wrap(system: str, program: Callable[..., Any]) -> Callable[..., Any]:
    import torch

    if system in ("eager", "float64"):
        return program
    if system in ("inductor", "inductor-frozen"):
        return torch.compile(program)
    if system == "onnxruntime":
        return exported_to_onnx(program)
    import thunder_like

    return (
        thunder_like.jit(program, freeze=True)
        if system == "ours-frozen"
        else thunder_like.jit(program)
    )


class Runner:
    """One workload under one system."""

    def __init__(self, file: str, name: str, system: str) -> None:
        import torch

        torch.manual_seed(0)
        self.work = runpy.run_path(file)["WORKLOADS"][name]()
        program = self.work.program
        inputs = [*self.work.args, *self.work.kwargs.values()]
        self.inputs = [x for x in inputs if isinstance(x, torch.Tensor)]
        parameters = list(program.parameters()) if isinstance(program, torch.nn.Module) else []
        self.leaves = [x for x in parameters + self.inputs if x.requires_grad]
        if system == "float64":
            buffers = list(program.buffers()) if isinstance(program, torch.nn.Module) else []
            for x in parameters + buffers + self.inputs:
                x.data = x.data.double() if x.is_floating_point() else x.data
        self.cotangent: Any = None
        start = time.perf_counter()
        self.compiled = wrap(system, program)
        if system != "float64":
            self.steps(1)
        self.first = time.perf_counter() - start

    def steps(self, count: int) -> Any:
        import torch

        work, compiled = self.work, self.compiled
        if not work.train:
            with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=work.bf16):
                for _ in range(count):
                    out = compiled(*work.args, **work.kwargs)
            return out if isinstance(out, torch.Tensor) else out[0]
        for _ in range(count):
            for leaf in self.leaves:
                leaf.grad = None
            with torch.autocast("cpu", torch.bfloat16, enabled=work.bf16):
                out = compiled(*work.args, **work.kwargs)
            out = out if isinstance(out, torch.Tensor) else out[0]
            if self.cotangent is None:
                seeded = torch.Generator().manual_seed(1)
                self.cotangent = torch.randn(out.shape, generator=seeded).to(out.dtype)
            out.backward(self.cotangent)
        return out

    def burst(self) -> float:
        start = time.perf_counter()
        self.steps(1)
        count = max(1, int(BURST_SECONDS / (time.perf_counter() - start)))
        start = time.perf_counter()
        self.steps(count)
        return (time.perf_counter() - start) / count

    def results(self) -> list[list[float]]:
        """Outputs and gradients after inputs and weights change, so that stale values show."""
        import torch

        seeded = torch.Generator().manual_seed(2)
        program = self.work.program
        with torch.no_grad():
            for x in self.inputs:
                x.copy_(x.flatten()[torch.randperm(x.numel(), generator=seeded)].view_as(x))
            for weight in program.parameters() if isinstance(program, torch.nn.Module) else []:
                weight.mul_(0.99)

        def sample(tensor: Any) -> list[float]:
            flat = tensor.detach().flatten()
            return flat[:: 1 + flat.numel() // SAMPLE_ELEMENTS].double().tolist()

        out = sample(self.steps(1))
        return [out, [v for x in self.leaves if x.grad is not None for v in sample(x.grad)]]


def serve(pipe: Connection, file: str, name: str, system: str, cache: str) -> None:
    cache = tempfile.tempdir = f"{cache}/{system}"
    os.makedirs(cache, exist_ok=True)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "THUNDER_LIKE_CACHE_DIR", "TMPDIR"):
        os.environ[variable] = cache
    if system == "inductor-frozen":
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
    try:
        runner = Runner(file, name, system)
        if system != "float64":
            runner.steps(2)
        Path("/proc/self/clear_refs").write_text("5")  # forget the peak that compiling reached
        pipe.send(runner.first)
        while pipe.recv() == "burst":
            pipe.send(runner.burst())
        peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
        pipe.send((int(peak) / 1024, runner.results()))
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {str(error)[:200]}"))


def relative_error(actual: list[float], expected: list[float]) -> float:
    if len(actual) != len(expected):
        return math.inf
    error = math.dist(actual, expected) / (math.hypot(*expected) or 1.0)
    return math.inf if math.isnan(error) else error


def measure(file: str, name: str, systems: list[str], rounds: int, cache: str) -> dict[str, Any]:
    spawn = multiprocessing.get_context("spawn")
    rows: dict[str, Any] = {}
    pipes: dict[str, Connection] = {}

    def receive(system: str) -> Any:
        try:
            reply = pipes[system].recv()
        except EOFError:
            reply = RuntimeError("the process died")
        if isinstance(reply, Exception):
            rows[system] = {"failed": str(reply)}
            del pipes[system]
            return None
        return reply

    def start(system: str) -> None:
        pipes[system], theirs = spawn.Pipe()
        spawn.Process(target=serve, args=(theirs, file, name, system, cache)).start()
        theirs.close()
        rows[system] = {"steps": []}
        if (first := receive(system)) is not None:
            rows[system]["first"] = first

    for system in systems:
        start(system)
    for _ in range(rounds):
        for system in list(pipes):
            time.sleep(0.05)  # let the last process's spinning threads park
            pipes[system].send("burst")
            if (step := receive(system)) is not None:
                rows[system]["steps"].append(step)
    start("float64")
    results = {}
    for system in list(pipes):
        pipes[system].send("results")
        if (reply := receive(system)) is not None:
            rows[system]["peak"], results[system] = reply
    for system in ("eager", "float64"):
        if system not in results:
            raise SystemExit(f"{name} fails in {system}: {rows[system]['failed']}")
    reference = results.pop("float64")
    del rows["float64"]
    for system, result in results.items():
        row = rows[system]
        row["step"] = statistics.median(row["steps"])
        row["speedup"] = statistics.median(
            base / step for base, step in zip(rows["eager"]["steps"], row["steps"], strict=True)
        )
        row["error"] = list(map(relative_error, result, reference))
    return rows


def accurate(row: dict[str, Any], eager: dict[str, Any]) -> bool:
    outputs, gradients = eager["error"]
    limits = 3 * outputs, min(10 * gradients, gradients + 0.1)
    return all(error <= limit + 1e-6 for error, limit in zip(row["error"], limits, strict=True))


def summary(table: dict[str, Any]) -> dict[str, float]:
    """Ours against eager and Inductor over all workloads. Higher is better throughout."""
    runs = list(table.values())

    def over(peer: str, figure: str) -> list[float]:
        return [run[peer][figure] / run["ours"][figure] for run in runs]

    def lean(run: dict[str, Any]) -> bool:
        return run["ours"]["peak"] <= max(1.15 * run["eager"]["peak"], run["eager"]["peak"] + 150)

    return {
        "share_accurate": statistics.mean(accurate(run["ours"], run["eager"]) for run in runs),
        "share_within_memory": statistics.mean(map(lean, runs)),
        "worst_vs_eager": min(over("eager", "step")),
        "worst_vs_inductor": min(over("inductor", "step")),
        "mean_vs_inductor": statistics.geometric_mean(over("inductor", "step")),
        "first_vs_inductor": statistics.geometric_mean(over("inductor", "first")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument(
        "--systems", default="eager,inductor,ours", help=f"some of {', '.join(SYSTEMS)}"
    )
    parser.add_argument("--workloads", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--cache")
    parser.add_argument("--json")
    options = parser.parse_args()
    systems = list(dict.fromkeys(["eager", *options.systems.split(",")]))
    workloads = runpy.run_path(options.workloads)["WORKLOADS"]
    for chosen, known in ((systems, SYSTEMS), (options.names, workloads)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    table = {}
    for name in options.names or workloads:
        with tempfile.TemporaryDirectory() as empty:
            cache = os.path.abspath(options.cache or empty)
            table[name] = measure(options.workloads, name, systems, options.rounds, cache)
        for system, row in table[name].items():
            figures = row.get("failed") or (
                f"first {row['first']:7.2f} s  step {row['step'] * 1e3:9.4f} ms  "
                f"speedup {row['speedup']:5.2f}  peak {row['peak']:5.0f} MB  "
                f"error {row['error'][0]:.0e} / {row['error'][1]:.0e}"
            )
            print(f"{name:22} {system:16} {figures}", flush=True)
    if all("step" in run.get(s, {}) for run in table.values() for s in ("ours", "inductor")):
        print(", ".join(f"{name} {value:.2f}" for name, value in summary(table).items()))
    if options.json:
        Path(options.json).write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
