"""One pass of one model at a time, under pytest-benchmark.

pytest benchmarks/targets.py -k "test_resnet50[backward-thunder]" --device cpu --dtype float32
"""

from collections.abc import Callable
from typing import Any

import pytest
import torch

import thunder_like
from benchmarks.scoreboard import workloads

SYSTEMS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: model,
    "torch.compile": torch.compile,
    "thunder": lambda model: thunder_like.jit(model, fullgraph=True),
    "thunder+torch.compile": lambda model: thunder_like.jit(
        model, fullgraph=True, executors=["torch_compile"]
    ),
}
every_target = pytest.mark.parametrize(
    ("phase", "system"),
    [(phase, system) for phase in ("inference", "forward", "backward") for system in SYSTEMS],
)


def measure(
    benchmark: Any, work: Any, phase: str, system: str, device: torch.device, dtype: torch.dtype
) -> None:
    def moved(x: torch.Tensor) -> torch.Tensor:
        return x.to(device, dtype if x.is_floating_point() else None)

    model = work.program.to(device, dtype).train(phase != "inference")
    args, kwargs = list(map(moved, work.args)), {k: moved(x) for k, x in work.kwargs.items()}
    compiled, wait = SYSTEMS[system](model), torch.get_device_module(device).synchronize

    def forward() -> torch.Tensor:
        with torch.set_grad_enabled(phase != "inference"):
            result = compiled(*args, **kwargs)
        wait()
        return result if isinstance(result, torch.Tensor) else result[0]

    def prepare() -> tuple[tuple[torch.Tensor, ...], dict[str, Any]]:
        model.zero_grad()
        output = forward()
        return (output, torch.ones_like(output)), {}

    def backward(output: torch.Tensor, cotangent: torch.Tensor) -> None:
        output.backward(cotangent)
        wait()

    benchmark.group = f"{type(model).__name__} {phase}"
    timed, setup = (backward, prepare) if phase == "backward" else (forward, None)
    benchmark.pedantic(timed, setup=setup, warmup_rounds=2, rounds=7)


@every_target
def test_resnet50(benchmark: Any, phase: str, system: str, device: Any, dtype: Any) -> None:
    measure(benchmark, workloads.vision("resnet50", 8, train=True), phase, system, device, dtype)


@every_target
def test_gpt2(benchmark: Any, phase: str, system: str, device: Any, dtype: Any) -> None:
    measure(benchmark, workloads.gpt2_train(), phase, system, device, dtype)
