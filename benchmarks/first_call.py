"""How the first call of a Llama grows with its layers. It is narrow, so this times compiling."""

import argparse
import os
import subprocess
import sys
import tempfile

from benchmarks.arguments import positive
from benchmarks.timing import seconds

DEPTHS = (4, 32)


def first_call(layers: int, task: str) -> float:
    import torch
    import transformers

    import thunder_like

    config = transformers.LlamaConfig(
        hidden_size=64, intermediate_size=128, num_hidden_layers=layers, vocab_size=256,
        num_attention_heads=4, num_key_value_heads=2,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config).train(task == "training")
    tokens = torch.randint(256, (2, 16))

    def step(function: torch.nn.Module) -> None:
        if task == "training":
            function(input_ids=tokens, labels=tokens).loss.backward()
        else:
            with torch.no_grad():
                function(input_ids=tokens)

    step(model)  # torch and transformers do some work only once, with or without `jit`
    jitted = thunder_like.jit(model, fullgraph=True)
    return seconds(lambda: step(jitted))


def in_new_process(layers: int, task: str, cache: str) -> float:
    command = [sys.executable, "-m", "benchmarks.first_call", "--one", str(layers), task]
    environment = {**os.environ, "THUNDER_LIKE_CACHE_DIR": cache}
    return float(subprocess.check_output(command, env=environment, text=True))


def cold_and_warm(layers: int, task: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as cache:
        return in_new_process(layers, task, cache), in_new_process(layers, task, cache)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=3, help="the best one counts")
    parser.add_argument("--one", nargs=2, metavar=("LAYERS", "TASK"), help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(first_call(int(options.one[0]), options.one[1]))
        return
    for task in ("inference", "training"):
        rounds = [[cold_and_warm(n, task) for n in DEPTHS] for _ in range(options.rounds)]
        for column, cache in enumerate(("empty", "filled")):
            few, many = (min(times[i][column] for times in rounds) for i in range(len(DEPTHS)))
            figures = f"{DEPTHS[0]} layers {few:.2f} s, {DEPTHS[1]} layers {many:.2f} s"
            print(f"{task:9} {cache:6} cache: {figures}, {many / few:.1f} x", flush=True)


if __name__ == "__main__":
    main()
