"""How soon an exported model answers in a new process, and how fast it is from then on.

That process has an empty kernel cache, and cannot import torchvision or transformers. MiniLM's
weights are downloaded from Hugging Face.
"""

import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

import thunder_like
from benchmarks.tables import aligned
from benchmarks.timing import median_seconds

STARTS, ROUNDS = 3, 21


class Workload(NamedTuple):
    model: Any
    inputs: Callable[..., dict[str, torch.Tensor]]
    dynamic: bool
    shapes: list[tuple[int, ...]]  # the first is the example


def resnet50() -> Workload:
    import torchvision

    model = torchvision.models.resnet50().eval()

    def images(batch: int) -> dict[str, torch.Tensor]:
        x = torch.randn(batch, 3, 224, 224)
        thunder_like.mark_dynamic(x, 0)
        return {"x": x}

    return Workload(model, images, False, [(1,), (8,)])


def minilm() -> Workload:
    import transformers

    model = transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()

    def tokens(batch: int, length: int) -> dict[str, torch.Tensor]:
        mask = torch.arange(length) <= torch.randint(length // 2, length, (batch, 1))
        return {"input_ids": torch.randint(30_000, (batch, length)), "attention_mask": mask.long()}

    return Workload(model, tokens, True, [(2, 16), (1, 9), (8, 128)])


def plain(result: Any) -> Any:
    return result if isinstance(result, torch.Tensor) else dict(result)


def first_answer(file: Path, call: Path) -> float:
    """Seconds from calling `load` to having the answer, which is then checked."""
    absent: Any = None
    assert not {"torchvision", "transformers"} & sys.modules.keys()
    sys.modules.update(torchvision=absent, transformers=absent)
    inputs, expected = torch.load(call)
    with tempfile.TemporaryDirectory() as os.environ["THUNDER_LIKE_CACHE_DIR"]:
        start = time.perf_counter()
        result = thunder_like.load(file)(**inputs)
        seconds = time.perf_counter() - start
    torch.testing.assert_close(plain(result), expected, rtol=1e-3, atol=1e-3)
    return seconds


def measure(name: str, workload: Workload, folder: Path) -> list[list[str]]:
    model, file, call, rows = workload.model, folder / "model.zip", folder / "call.pt", []
    example = workload.inputs(*workload.shapes[0])
    thunder_like.export(model, file, (), example, dynamic=workload.dynamic or None)
    loaded, spawn = thunder_like.load(file), multiprocessing.get_context("spawn")
    for shape in workload.shapes:
        inputs = {key: x.clone() for key, x in workload.inputs(*shape).items()}
        torch.save((inputs, plain(model(**inputs))), call)
        starts = []
        for _ in range(STARTS):
            with ProcessPoolExecutor(1, spawn) as pool:
                starts.append(pool.submit(first_answer, file, call).result())
        # A new `jit` for each shape, so that it compiles for that shape alone.
        candidates = {"loaded": loaded, "jit": thunder_like.jit(model, freeze=True)}
        steps = {key: functools.partial(f, **inputs) for key, f in candidates.items()}
        median_seconds(steps, 5)
        times = median_seconds(steps, ROUNDS)
        later = [f"{seconds * 1e3:.1f} ms" for seconds in times.values()]
        first, ratio = f"{statistics.median(starts):.2f} s", f"{times['loaded'] / times['jit']:.2f}"
        rows.append([name, " x ".join(map(str, shape)), first, *later, ratio])
    return rows


def main() -> None:
    workloads = {"resnet50": resnet50, "minilm": minilm}
    if unknown := set(sys.argv[1:]) - workloads.keys():
        sys.exit(f"there is no model {min(unknown)}; the models are {', '.join(workloads)}")
    rows = [["model", "input", "first answer", "later calls", "jit(freeze=True)", "ratio"]]
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        for name in sys.argv[1:] or workloads:
            rows += measure(name, workloads[name](), Path(folder))
    print(aligned(rows))


if __name__ == "__main__":
    main()
