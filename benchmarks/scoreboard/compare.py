"""Compare compilers side by side on the scoreboard's workloads.

    python -m benchmarks.scoreboard.compare [NAME ...] [--device cuda] [--systems A,B] [--json FILE]

Each system runs a workload in a process of its own, as a user would run it. The processes take
turns, a short burst each, so that the machine's drift falls on all of them alike.

    first     seconds for wrapping plus the first step, imports that they trigger included
    step      median steady-state step
    speedup   median over the rounds of eager's step / this system's step
    peak      the process's peak resident memory during the timed steps. On a GPU, the memory
              that torch has allocated there, or with graphs, that it has reserved
    error     relative distance on fresh inputs from a run in float64, or on a GPU in
              float32: outputs / gradients.
              Accurate means outputs within 3 x eager's own error, and gradients within 10 x
              (a flipped ReLU moves them in jumps) but never more than 0.1 above it.

Frozen Inductor, ONNX Runtime and OpenVINO bake the weights in, so their error shows those as stale.
OpenVINO needs `pip install --no-deps openvino`, which leaves its telemetry out.
Compiler caches start empty, unless --cache names a folder that an earlier run filled.
"""

import argparse
import contextlib
import json
import math
import multiprocessing
import os
import runpy
import statistics
import tempfile
import time
from collections.abc import Iterable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from benchmarks.arguments import positive
from benchmarks.scoreboard.running import REFERENCE, SYSTEMS, Job, serve

WORKLOAD_FILES = {
    "cpu": str(Path(__file__).with_name("workloads.py")),
    "cuda": str(Path(__file__).with_name("gpu_workloads.py")),
}
GPU_IMPORTS = ["torch", "torchvision"]
GPU_IMPORTS += [f"transformers.models.{n}.modeling_{n}" for n in ("bert", "gpt2", "llama")]


def relative_error(actual: list[float], expected: list[float]) -> float:
    if len(actual) != len(expected):
        return math.inf
    error = math.dist(actual, expected) / (math.hypot(*expected) or 1.0)
    return math.inf if math.isnan(error) else error


class _Processes:
    """One for each system. One that fails has the reason in its row, and is asked nothing more."""

    def __init__(self, jobs: list[Job]) -> None:
        # A GPU's run has few minutes for many processes, so they inherit their imports.
        is_gpu = jobs[0].device != "cpu"
        context: Any = multiprocessing.get_context("forkserver" if is_gpu else "spawn")
        context.set_forkserver_preload(GPU_IMPORTS)
        self.rows: dict[str, Any] = {job.system: {} for job in jobs}
        self.pipes: dict[str, Connection] = {}
        for job in jobs:
            self.pipes[job.system], theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, job)).start()
            theirs.close()
        self.ask(self.rows, "ready")

    def ask(self, systems: Iterable[str], request: str) -> dict[str, Any]:
        """They all work on the request at once."""
        asked, replies = [system for system in systems if system in self.pipes], {}
        for system in asked:
            with contextlib.suppress(OSError):  # its reply says why it has ended
                self.pipes[system].send(request)
        for system in asked:
            try:
                reply = self.pipes[system].recv()
            except (EOFError, OSError):
                reply = RuntimeError("the process died")
            if isinstance(reply, Exception):
                self.rows[system] = {"failed": str(reply)}
                del self.pipes[system]
            else:
                replies[system] = reply
        return replies


def measure(job: Job, systems: list[str], rounds: int) -> dict[str, Any]:
    processes = _Processes([job._replace(system=system) for system in (*systems, REFERENCE)])
    rows = processes.rows
    # Those with graphs find the kernels in their sibling's cache, so their first step is no figure.
    with_graphs = [system for system in systems if system.endswith("-graphs")]
    for system in systems:
        if system not in with_graphs and (replies := processes.ask([system], "first")):
            rows[system]["first"] = replies[system]
    processes.ask(with_graphs, "first")
    for _ in range(rounds):
        for system in systems:
            time.sleep(0.05)  # let the last process's spinning threads park
            if replies := processes.ask([system], "burst"):
                rows[system].setdefault("steps", []).append(replies[system])
    results = {}
    for system in (*systems, REFERENCE):
        if replies := processes.ask([system], "results"):
            figures, results[system] = replies[system]
            rows[system] |= figures
    for system in ("eager", REFERENCE):
        if system not in results:
            raise SystemExit(f"{job.name} fails in {system}: {rows[system]['failed']}")
    reference = results.pop(REFERENCE)
    del rows[REFERENCE]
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


def run(job: Job, systems: list[str], rounds: int) -> dict[str, Any]:
    """Measures one workload, with empty caches unless the job names a folder, and prints it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        rows = measure(job._replace(cache=os.path.abspath(job.cache or empty)), systems, rounds)
    for system, row in rows.items():
        figures = row.get("failed") or (
            f"first {row.get('first', math.nan):7.2f} s  step {row['step'] * 1e3:9.4f} ms  "
            f"speedup {row['speedup']:5.2f}  peak {row['peak']:5.0f} MB  "
            f"error {row['error'][0]:.0e} / {row['error'][1]:.0e}"
        )
        print(f"{job.name:22} {system:16} {figures}", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument(
        "--systems", default="eager,inductor,ours", help=f"some of {', '.join(SYSTEMS)}"
    )
    parser.add_argument("--device", choices=WORKLOAD_FILES, default="cpu")
    parser.add_argument("--workloads", help="a file like the device's own")
    parser.add_argument("--rounds", type=positive, default=7)
    parser.add_argument("--cache")
    parser.add_argument("--json")
    options = parser.parse_args()
    systems = list(dict.fromkeys(["eager", *options.systems.split(",")]))
    file = options.workloads or WORKLOAD_FILES[options.device]
    workloads = runpy.run_path(file)["WORKLOADS"]
    for chosen, known in ((systems, SYSTEMS), (options.names, workloads)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    table = {
        name: run(Job(file, name, options.device, options.cache), systems, options.rounds)
        for name in options.names or workloads
    }
    if all("step" in rows.get(s, {}) for rows in table.values() for s in ("ours", "inductor")):
        print(", ".join(f"{name} {value:.2f}" for name, value in summary(table).items()))
    if options.json:
        Path(options.json).write_text(json.dumps(table, indent=1))


if __name__ == "__main__":
    main()
