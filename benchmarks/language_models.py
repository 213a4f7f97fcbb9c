"""Greedy decoding of distilgpt2, which is downloaded, and GPT-2 training with dropout on."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

import thunder_like
from benchmarks.scoreboard import workloads
from benchmarks.timing import median_seconds, seconds

SYSTEMS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda function: function,
    "torch.compile": torch.compile,
    "thunder_like": thunder_like.jit,
}


def decoding(wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    name = "distilbert/distilgpt2"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("A compiler is", return_tensors="pt")
    model.forward = wrap(model.forward)
    return lambda: model.generate(**prompt, min_new_tokens=50, max_new_tokens=50, pad_token_id=0)


def training(wrap: Callable[[Any], Any]) -> Callable[[], Any]:
    work: Any = workloads.gpt2_train(dropout=0.1)
    model = wrap(work.program)

    def step() -> None:
        work.program.zero_grad()
        model(**work.kwargs).loss.backward()

    return step


def main() -> None:
    for task in (decoding, training):
        steps = {system: task(wrap) for system, wrap in SYSTEMS.items()}
        first = {system: seconds(step) for system, step in steps.items()}
        median_seconds(steps, 1)
        times = median_seconds(steps, 7)
        for system, time in times.items():
            figures = f"first {first[system]:6.1f} s, then {time * 1e3:6.0f} ms"
            print(f"{task.__name__:9} {system:14} {figures}, {times['eager'] / time:.2f}x eager")


if __name__ == "__main__":
    main()
