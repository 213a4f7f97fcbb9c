"""What `quantize` costs a pretrained language model in perplexity, and saves it in memory.

    python -m benchmarks.perplexity [--model NAME] [--tokens COUNT]

It downloads the model. The text is the language reference that comes with Python. Each width runs
compiled, in a process of its own. `resident` is how much that process grows when it loads the saved
model and reads all its weights. `running` is the same after compiling and decoding.
"""

import argparse
import math
import multiprocessing
import os
import pydoc_data.topics
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

import thunder_like
from benchmarks.arguments import positive

WINDOW = 1024
WIDTHS: dict[str, dict[str, int]] = {
    "bfloat16": {},
    "int8": {"bits": 8},
    "int4, embeddings int8": {"bits": 4, "embedding_bits": 8},
    "int4": {"bits": 4},
}


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20


@torch.no_grad()
def measure(path: Path, kind: type, windows: list[list[int]]) -> str:
    """`kind` is passed so that its module is imported before memory is counted."""
    start = resident_megabytes()
    model = torch.load(path, weights_only=False)
    assert isinstance(model, kind)
    loaded, tokens = resident_megabytes() - start, torch.tensor(windows)
    model.forward = thunder_like.jit(model.forward, freeze=True)  # type: ignore[attr-defined]
    decoder: Any = model
    decoder.generate(tokens[:1, :16], max_new_tokens=16, do_sample=False)
    running = resident_megabytes() - start
    losses = [decoder(x, labels=x, use_cache=False).loss.item() for x in tokens.split(1)]
    perplexity = math.exp(sum(losses) / len(losses))
    return f"perplexity {perplexity:7.3f}  resident {loaded:4.0f} MB  running {running:4.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=positive, default=4 * WINDOW)
    options = parser.parse_args()
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    tokens = tokenizer(text, truncation=True, max_length=max(options.tokens, WINDOW)).input_ids
    windows = [tokens[end - WINDOW : end] for end in range(WINDOW, len(tokens) + 1, WINDOW)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pt")
        for name, settings in WIDTHS.items():
            torch.save(thunder_like.quantize(model, **settings) if settings else model, path)
            with multiprocessing.get_context("spawn").Pool(1) as process:
                print(
                    f"{name:22} {process.apply(measure, (path, type(model), windows))}", flush=True
                )


if __name__ == "__main__":
    main()
