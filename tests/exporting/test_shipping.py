"""A file of a library's model runs where the library is absent."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import thunder_like
from tests.checking import compiled_lines

transformers = pytest.importorskip("transformers")

SERVER = """
import pickle, sys, torch
sys.modules["transformers"] = sys.modules["torchvision"] = None
import thunder_like
inputs, want = torch.load(sys.argv[2])
pickle.load = pickle.loads = pickle.Unpickler = thunder_like.capture.segment.Tracer = None
model = thunder_like.load(sys.argv[1])
for _ in range(2):
    torch.testing.assert_close(model(**inputs).last_hidden_state, want)
assert any(line.executor == "cpu" for line in thunder_like.last_traces(model)[-1].lines)
"""


@pytest.fixture(scope="module")
def bert():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "max_position_embeddings": 40}
    config = transformers.BertConfig(
        vocab_size=50, num_hidden_layers=1, num_attention_heads=2, **sizes
    )
    return transformers.BertModel(config).eval().requires_grad_(False)


def tokens(batch, length):
    mask = torch.arange(length) <= torch.randint(length, (batch, 1))
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask.long()}


def test_a_model_output_keeps_its_keys_and_attributes_at_any_size(exported, bert):
    loaded = exported(bert, **tokens(1, 9), dynamic=True)
    for shape in [(1, 1), (1, 40), (3, 1), (3, 3), (2, 17)]:
        inputs = tokens(*shape)
        got, want = loaded(**inputs), bert(**inputs)
        torch.testing.assert_close(dict(got), dict(want))
        assert got.last_hidden_state is got[0] is got[:1][0] is got.to_tuple()[0]
        assert got.attentions is None and compiled_lines(loaded)
    with pytest.raises(ValueError, match=r"input_ids has the shape \[2, 41\], but .*\(1\) <= 40"):
        loaded(**tokens(2, 41))


def test_a_new_process_needs_no_library_and_compiles_no_kernel(tmp_path, bert):
    inputs, files = tokens(2, 9), [tmp_path / "model.zip", tmp_path / "inputs.pt"]
    thunder_like.jit(bert, freeze=True)(**inputs)  # kernels that this process holds are stored too
    thunder_like.export(bert, files[0], (), inputs)
    torch.save((inputs, bert(**inputs).last_hidden_state), files[1])
    environment = {
        "THUNDER_LIKE_CACHE_DIR": str(tmp_path / "cache"),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
    }
    command, root = [sys.executable, "-c", SERVER, *files], Path(__file__).parents[2]
    subprocess.run(command, env=os.environ | environment, cwd=root, check=True)
    assert not (tmp_path / "cache").exists()
