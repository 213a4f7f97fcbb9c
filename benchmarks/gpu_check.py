"""Runs the CUDA tests and then the GPU scoreboard, prints one table, and writes JSON.

    python -m benchmarks.gpu_check [--json FILE]

It downloads nothing. It needs pytest, pytest-xdist, hypothesis, torchvision and transformers.
"""

import argparse
import importlib.util
import json
import os
import runpy
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import triton

from benchmarks.scoreboard import compare
from benchmarks.scoreboard.running import Job

SYSTEMS = ["eager", "inductor", "ours", "inductor-graphs", "ours-graphs"]
ROUNDS = 5
HEADINGS = (
    "Workload", "Eager", "torch.compile", "Ours", "x torch.compile", "With graphs: torch.compile",
    "Ours", "x torch.compile", "First step: torch.compile", "Ours", "Memory, x torch.compile",
)  # fmt: skip


def tests_pass() -> bool:
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", "--dist=worksteal"]
    workers = f"-n{min(os.cpu_count() or 1, 12)}"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    runs = [subprocess.run([*pytest, workers, "tests/gpu", "tests/cuda"], env=environment)]
    if importlib.util.find_spec("nvfuser_direct"):  # these simulate a GPU, so they must see none
        hidden = environment | {"CUDA_VISIBLE_DEVICES": ""}
        runs.append(subprocess.run([*pytest, "-n1", "tests/nvfuser"], env=hidden))
    return not any(run.returncode for run in runs)


def copy_rate() -> float:
    """Bytes read and written in a second."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    milliseconds = triton.testing.do_bench(lambda: target.copy_(source), return_mode="median")
    return float(2 * source.nbytes / milliseconds * 1e3)


def ratios(run: dict[str, Any]) -> list[float]:
    """Of the step, the step with graphs, the first step and the memory."""
    ours, theirs = run["ours"], run["inductor"]
    with_graphs = run["inductor-graphs"]["step"] / run["ours-graphs"]["step"]
    steps = [theirs["step"] / ours["step"], with_graphs]
    return [*steps, theirs["first"] / ours["first"], ours["peak"] / theirs["peak"]]


def is_sound(run: dict[str, Any]) -> bool:
    own = [run[system] for system in ("ours", "ours-graphs")]
    return all("error" in row and compare.accurate(row, run["eager"]) for row in own)


def table(runs: dict[str, Any]) -> str:
    rows = [list(HEADINGS), ["---"] * len(HEADINGS)]
    complete = {name: run for name, run in runs.items() if all("step" in x for x in run.values())}
    for name, run in complete.items():
        plain, graphs, _, memory = (f"{x:.2f}" for x in ratios(run))
        times = [f"{run[system]['step'] * 1e3:.3g} ms" for system in SYSTEMS]
        firsts = [f"{run[system]['first']:.1f} s" for system in ("inductor", "ours")]
        label = name if is_sound(run) else f"{name} (inaccurate)"
        rows.append([label, *times[:3], plain, *times[3:], graphs, *firsts, memory])
    if complete:
        means = map(statistics.geometric_mean, zip(*map(ratios, complete.values()), strict=True))
        plain, graphs, first, memory = (f"{x:.2f}" for x in means)
        rows.append(
            ["Geometric mean", *[""] * 3, plain, "", "", graphs, "", f"{first} x sooner", memory]
        )
    rows += [[f"{name} (failed)", *[""] * (len(HEADINGS) - 1)] for name in runs.keys() - complete]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, default=Path("build/gpu-check.json"))
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "torch finds no GPU. `make test-triton` tests the kernels without one.\n")
    options.json.parent.mkdir(parents=True, exist_ok=True)
    start, file = time.perf_counter(), compare.WORKLOAD_FILES["cuda"]
    found: dict[str, Any] = {"gpu": torch.cuda.get_device_name(), "tests_pass": tests_pass()}
    found |= {"torch": torch.__version__, "triton": triton.__version__, "copy_rate": copy_rate()}
    runs = found["workloads"] = {}
    for name in runpy.run_path(file)["WORKLOADS"]:
        runs[name] = compare.run(Job(file, name, "cuda"), SYSTEMS, ROUNDS)
        found["seconds"] = time.perf_counter() - start
        options.json.write_text(json.dumps(found, indent=1))
    print(f"\n{found['gpu']}, torch {found['torch']}, Triton {found['triton']}\n\n{table(runs)}\n")
    copy = f"a copy's {found['copy_rate'] / 1e12:.2f} TB/s"
    for name, run in runs.items():
        if least_bytes := run["ours"].get("least_bytes"):
            share = least_bytes / run["ours"]["step"] / found["copy_rate"]
            print(f"{name} moves its bytes at {share:.0%} of {copy}.")
    outcome = "passed" if found["tests_pass"] else "FAILED"
    print(f"The tests {outcome}. All this took {found['seconds']:.0f} s.")
    return not (found["tests_pass"] and all(map(is_sound, runs.values())))


if __name__ == "__main__":
    sys.exit(main())
