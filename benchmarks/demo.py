"""Trains resnet50 for a few steps beside eager, and shows the speed-up and both traces."""

import copy
import statistics
import time

import torch
import torchvision

import thunder_like

STEPS = 6


def train_step(
    model: torch.nn.Module, images: torch.Tensor, labels: torch.Tensor
) -> tuple[float, float]:
    """The loss, and the seconds that the forward and backward took."""
    start = time.perf_counter()
    loss = torch.nn.functional.cross_entropy(model(images), labels)
    loss.backward()
    seconds = time.perf_counter() - start
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), seconds


def excerpt(trace: thunder_like.Trace, count: int = 14) -> str:
    """The first operations that come from the model, without the long list of inputs."""
    first = min(number for number, line in trace.listing.origins.items() if line.location) - 2
    lines = str(trace).splitlines()
    shown = [
        line if len(line) < 120 else line[:116] + " ..." for line in lines[first : first + count]
    ]
    return "\n".join([*shown, f"    ... {len(lines) - first - count} more lines"])


def main() -> None:
    torch.manual_seed(0)
    eager = torchvision.models.resnet50(zero_init_residual=True)
    jitted = thunder_like.jit(copy.deepcopy(eager), fullgraph=True)
    images, labels = torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))
    print("Training resnet50 on a batch of 8. The first jitted step compiles.")
    ratios = []
    for step in range(1, STEPS + 1):
        print(f"step {step}/{STEPS}", end="", flush=True)
        times = []
        for name, model in (("eager", eager), ("jit", jitted)):
            loss, seconds = train_step(model, images, labels)
            times.append(seconds)
            print(f"   {name}: loss {loss:.4f} in {seconds:5.2f} s", end="", flush=True)
        ratios.append(times[0] / times[1])
        print()
    print(f"\nForward:\n{excerpt(thunder_like.last_traces(jitted)[-1])}")
    print(f"\nBackward:\n{excerpt(thunder_like.last_backward_traces(jitted)[-1])}")
    print(f"\nSpeed-up over eager, after the first step: {statistics.median(ratios[1:]):.2f}x")


if __name__ == "__main__":
    main()
