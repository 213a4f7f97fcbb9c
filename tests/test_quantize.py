"""`quantize` gives a plain module."""

import io

import pytest
import torch
from torch import nn

import thunder_like
from thunder_like import quantize

BITS = pytest.mark.parametrize("bits", [8, 4])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 64), nn.Linear(64, 50, bias=False)
        self.block = nn.TransformerEncoderLayer(64, 4, 40, dropout=0.0, batch_first=True)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def tokens(*shape):
    return torch.randint(50, shape)


@pytest.mark.parametrize("bits, error, share", [(8, 0.01, 0.26), (4, 0.09, 0.16)])
def test_weights_are_near_and_small(bits, error, share):
    layer = nn.Linear(512, 64, bias=False)
    nn.init.normal_(layer.weight)[3].detach().zero_()
    small = quantize(layer, bits)
    assert distance(small.weight, layer.weight) < error and not small.weight[3].any()
    assert sum(x.nbytes for x in small.state_dict().values()) < share * layer.weight.nbytes
    assert isinstance(small, nn.Linear) and f"bits={bits}" in repr(small)


@BITS
def test_the_original_stays_and_ties_and_hooks_carry_over(bits):
    model, seen = Tied(), []
    model.head.register_forward_hook(lambda *_: seen.append(None))
    model.other = nn.ParameterList([model.embed.weight] * 2)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    small, x = quantize(model, bits), tokens(2, 5)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not {*map(id, model.parameters())} & {*map(id, small.parameters())}
    assert small.head.codes is small.embed.codes
    assert small.block.linear2.bits == 8  # no group divides its rows
    assert distance(small(x), model(x)) < 0.2 and len(seen) == 2
    assert torch.equal(quantize(small, bits)(x), small(x))


def test_embeddings_can_keep_more_bits():
    small = quantize(Tied(), 4, embedding_bits=8)
    assert (small.embed.bits, small.head.bits, small.block.linear1.bits) == (8, 8, 4)


@BITS
def test_it_saves_and_loads(bits):
    small, x, file = quantize(Tied(), bits), tokens(2, 5), io.BytesIO()
    torch.save(small, file)
    file.seek(0)
    assert torch.equal(torch.load(file, weights_only=False)(x), small(x))
    with torch.device("meta"):
        empty = quantize(Tied(), bits)
    empty.load_state_dict(small.state_dict(), assign=True)
    assert torch.equal(empty(x), small(x))
    with pytest.raises(RuntimeError, match=r"embed\.codes was not saved with bits="):
        quantize(Tied(), 12 - bits).load_state_dict(small.state_dict())


@BITS
def test_it_exports(bits, tmp_path):
    small, path = quantize(Tied().eval(), bits), tmp_path / "model.zip"
    thunder_like.export(small, path, (tokens(1, 9),), dynamic=True)
    loaded = thunder_like.load(path)
    for x in (tokens(1, 9), tokens(1, 3)):
        torch.testing.assert_close(loaded(x), small(x), rtol=1e-4, atol=1e-4)
    assert "cpu_quantized_mm" in str(thunder_like.last_traces(loaded)[-1])


@BITS
def test_gradients_pass_through(bits):
    small = quantize(nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 16)), bits)
    jitted, x = thunder_like.jit(small, fullgraph=True), torch.randn(7, 32, requires_grad=True)
    leaves = x, *small.parameters()
    for _ in range(2):
        actual, expected = (torch.autograd.grad(f(x).sin().sum(), leaves) for f in (jitted, small))
        torch.testing.assert_close(actual, expected)
    assert "cpu_quantized_mm" in str(thunder_like.last_traces(jitted)[-1])


@pytest.mark.parametrize("bits, name", [(8, "GPT2"), (4, "Llama")])
def test_generate(bits, name):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{name}Config")(
        hidden_size=64, num_hidden_layers=2, num_attention_heads=2, vocab_size=50,
        intermediate_size=96, bos_token_id=0, eos_token_id=0, pad_token_id=0,
    )  # fmt: skip
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    small, prompt = quantize(model, bits), tokens(1, 6).clamp(min=1)
    assert distance(small(prompt).logits, model(prompt).logits) < 0.2
    settings = {"min_new_tokens": 8, "max_new_tokens": 8, "do_sample": False}
    expected = small.generate(prompt, **settings)
    small.forward = thunder_like.jit(small.forward, freeze=True, fullgraph=True)
    for _ in range(2):
        assert torch.equal(small.generate(prompt, **settings), expected)
    trace = thunder_like.last_traces(small.forward)[-1]
    assert "cpu_mm" not in str(trace) and "cpu_addmm" not in str(trace)
    assert sum(line.executor == "cpu" for line in trace.lines) == 1


def test_bad_input():
    with pytest.raises(ValueError, match="bits must be 8 or 4, not 3"):
        quantize(nn.Linear(2, 2), 3)
    with pytest.raises(TypeError, match="not a function"):
        quantize(distance)
    model = Tied()
    nn.init.constant_(model.block.linear1.weight, float("nan"))
    with pytest.raises(ValueError, match=r"block\.linear1: its weight is not finite"):
        quantize(model)
