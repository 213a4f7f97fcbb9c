"""What symbolic sizes cost: in the step, and in the compilation, with an empty kernel cache."""

import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torchvision

import thunder_like
from benchmarks.timing import median_seconds, seconds

# Each model, the shape of its input, and the dimensions that vary.
MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...], tuple[int, ...]]] = {
    "resnet50": (torchvision.models.resnet50, (8, 3, 224, 224), (0,)),
    "encoder layer": (
        lambda: torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True),
        (8, 256, 256),
        (0, 1),
    ),
}


def training_step(name: str, symbolic: bool) -> Callable[[], None]:
    build, shape, dims = MODELS[name]
    model, x = thunder_like.jit(build(), fullgraph=True), torch.randn(shape)
    for dim in dims if symbolic else ():
        thunder_like.mark_dynamic(x, dim)

    def step() -> None:
        model.zero_grad()
        model(x).sum().backward()

    return step


def compile_seconds(name: str, symbolic: bool) -> float:
    with tempfile.TemporaryDirectory() as os.environ["THUNDER_LIKE_CACHE_DIR"]:
        step = training_step(name, symbolic)
        return seconds(step) - seconds(step)


def main() -> None:
    kinds = {"static": False, "symbolic": True}
    spawn = multiprocessing.get_context("spawn")
    for name in MODELS:
        with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
            compiling = {
                kind: pool.submit(compile_seconds, name, kinds[kind]).result() for kind in kinds
            }
        steps = {kind: training_step(name, kinds[kind]) for kind in kinds}
        median_seconds(steps, 2)
        for what, times in (("step", median_seconds(steps, 15)), ("compilation", compiling)):
            static, symbolic = times["static"], times["symbolic"]
            figures = f"{static:.3f} s static, {symbolic:.3f} s symbolic"
            print(f"{name}, {what}: {figures}, {symbolic / static:.2f}x")


if __name__ == "__main__":
    main()
