"""How memory grows with steps and with varying sizes, and compilation with the trace's length."""

import random
import resource
from pathlib import Path

import torch

import thunder_like
from benchmarks.timing import seconds


def resident_megabytes() -> float:
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() / 2**20


def over_steps(varying: bool) -> None:
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    model, sizes = thunder_like.jit(layer, fullgraph=True), random.Random(0)
    readings, faults = [], 0
    for step in range(1, 1001):
        shape = (sizes.randint(2, 8), sizes.randint(16, 128)) if varying else (8, 64)
        x = torch.randn(*shape, 128)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model.zero_grad()
        model(x).sum().backward()
        faults += (resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before) * (step > 500)
        if step in (10, 100, 500, 1000):
            readings.append(f"{resident_megabytes():.0f} MB after {step}")
    kind = "varying" if varying else "fixed"
    print(f"{kind} sizes: {', '.join(readings)} steps; {faults / 500:.1f} page faults a step")


def over_length(operators: int) -> None:
    def chain(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        for _ in range(operators // 4):
            x = (x @ weight).tanh() * 0.5 + x
        return x

    f, x = thunder_like.jit(chain, fullgraph=True), torch.randn(8, 8, requires_grad=True)
    before = resident_megabytes()
    first = seconds(lambda: f(x, x.t()).sum().backward())
    grown = resident_megabytes() - before
    print(f"{operators} operators: first step {first:.1f} s, {grown:.0f} MB more")


def main() -> None:
    over_steps(varying=False)
    over_steps(varying=True)
    for operators in (1_000, 10_000):
        over_length(operators)


if __name__ == "__main__":
    main()
