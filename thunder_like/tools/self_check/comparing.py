"""Runs each family of kernels beside eager, and prints what it finds as it goes."""

import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from thunder_like.inspection import last_traces
from thunder_like.ir import BoundSymbol
from thunder_like.jitting import compiler_of, jit
from thunder_like.tools.self_check import describing
from thunder_like.tools.self_check.families import FAMILIES, Family

# The largest difference from eager that rounding explains, beside the largest value of a result.
_TOLERANCES = {torch.float64: 1e-12, torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_TIMING_SECONDS = 0.2

Step = Callable[[], list[torch.Tensor]]


def check(is_timed: bool = True) -> bool:
    """Whether all is well. An error, a warning of ours and a wrong result are each a fault."""
    faults = 0
    for name, describe in describing.FACTS.items():
        faults += not _report(f"{name:10}", describe)
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        print(f"\n{f'On {device}':24} error  kernel")
        executors: dict[str, None] = {}
        for family in FAMILIES:
            compare = functools.partial(_compare, family, device, executors, is_timed)
            with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
                faults += not _report(f"  {family.name:22}", compare)
        print(f"Executors  {', '.join(executors)}")
    print(f"\nFaults: {faults}" if faults else "\nNo faults.")
    return not faults


def _report(label: str, find: Callable[[], str]) -> bool:
    print(label, end=" ", flush=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            text, faults = find(), []
        except Exception as error:
            text, faults = "failed", [f"{type(error).__name__}: {error}"]
    messages = [str(warning.message) for warning in caught]
    faults += [message for message in messages if message.startswith("thunder_like")]
    print(text, *(f"\n    FAULT: {fault}" for fault in faults), sep="", flush=True)
    return not faults


def _compare(family: Family, device: str, executors: dict[str, None], is_timed: bool) -> str:
    jitted = jit(family.function, fullgraph=True)
    torch.manual_seed(0)
    layers = [family.layer().to(device)] if family.layer else []
    for seed in range(2):  # the second call finds what the first one left in memory
        eager, compiled = (
            _step(family, functools.partial(function, *layers), device, seed)
            for function in (family.function, jitted)
        )
        error = float(torch.stack([*map(_difference, compiled(), eager())]).max())
        if not error <= _TOLERANCES[family.dtype]:
            raise ArithmeticError(f"a result differs from eager's by {error:.1e} of its size")
    (segment,) = compiler_of(jitted).latest
    executors |= dict.fromkeys(x.name for x in segment.compilation.executors or ())
    text = f"{error:.0e}  {_kernel(family, [*_all_of(last_traces(jitted)[-1].lines)]):16}"
    if is_timed and family.is_timed:
        theirs, ours = (_seconds(step, device) for step in (eager, compiled))
        text += f"{ours * 1e3:6.2f} ms, eager {theirs * 1e3:6.2f} ms"
    return text.rstrip()


def _step(family: Family, function: Callable[..., torch.Tensor], device: str, seed: int) -> Step:
    """It gives the result, and the gradients if the family has them."""
    generator = torch.Generator().manual_seed(seed)

    @functools.cache
    def drawn(shape: tuple[int, ...], position: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, family.dtype)

    arguments = [
        drawn(shape, position).requires_grad_(family.is_trained)
        for position, shape in enumerate(family.shapes)
    ]

    def step() -> list[torch.Tensor]:
        result = function(*arguments)
        if not family.is_trained:
            return [result]
        return [result.detach(), *torch.autograd.grad(result, arguments, drawn(result.shape, -1))]

    return step


def _difference(got: torch.Tensor, want: torch.Tensor) -> torch.Tensor:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise TypeError(f"a result is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
    return (got.double() - want.double()).abs().max() / want.double().abs().max()


def _all_of(lines: Iterable[BoundSymbol]) -> Iterator[BoundSymbol]:
    for line in lines:
        yield line
        yield from _all_of(line.children)


def _kernel(family: Family, lines: list[BoundSymbol]) -> str:
    """Some processors leave a family to torch's libraries by design, so that is no fault."""
    if any(line.symbol.name.startswith(family.kernel) for line in lines):
        return family.kernel
    others = {line.executor for line in lines} - {"", "cpu", "torch"}
    return ", ".join(sorted(others)) or "left to torch"


def _seconds(step: Step, device: str) -> float:
    wait: Any = getattr(torch, device).synchronize
    times: list[float] = []
    while sum(times) < _TIMING_SECONDS:
        wait()
        start = time.perf_counter()
        step()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
