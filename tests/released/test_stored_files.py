"""Files that earlier releases wrote must keep opening. Never write these again: add new ones.

Commit bde3428 wrote `jitted.pt` with `torch.save`, and `reproducer.txt` with `minify`.
`exported.zip` has format version 1, and `exported_calls.pt` eager's results for three calls of it.
"""

import runpy
from pathlib import Path

import pytest
import torch

import thunder_like
from tests.checking import compiled_lines
from thunder_like.tools.minifying.checking import WrongResult

HERE = Path(__file__).parent


@pytest.mark.parametrize("kind", ["module", "method", "function"])
def test_what_was_jitted_and_saved_loads_and_compiles(kind):
    saved, x, eager_results = torch.load(HERE / "jitted.pt", weights_only=False)
    for _ in range(2):
        torch.testing.assert_close(saved[kind](x), eager_results[kind])
    assert compiled_lines(saved[kind])


def test_a_reproducer_still_shows_its_fault():
    with pytest.raises(WrongResult, match="differs in 19 of 20 elements"):
        runpy.run_path(str(HERE / "reproducer.txt"))


def test_an_exported_file_of_version_1_loads_and_compiles():
    loaded = thunder_like.load(HERE / "exported.zip")
    for args, eager_results in torch.load(HERE / "exported_calls.pt"):
        result, rows = loaded(*args, mode="tanh"), len(args[0]["ids"])
        tensors = [result.scores, result["range"].low, result.range[1], result.count.calls]
        torch.testing.assert_close(tensors, eager_results)
        assert (result.count.rows, result.plain) == (rows, [None, (rows, 3, 3, 3), torch.float64])
        assert compiled_lines(loaded)
