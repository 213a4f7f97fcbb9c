import pytest
import torch
from torch import nn

from tests.checking import assert_like_eager, compiled_lines


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_encoder_layer_in_inference(norm_first, masked):
    def scenario(jit):
        options = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
        f = jit(nn.TransformerEncoderLayer(8, 2, 16, **options).double().eval())
        mask = torch.arange(5) > torch.tensor([[2], [4]]) if masked else None
        with torch.no_grad():
            results = [
                f(torch.randn(2, 5, 8).double(), src_key_padding_mask=mask) for _ in range(2)
            ]
        return results, results[0].stride()

    f = assert_like_eager(scenario, fullgraph=True)
    assert not any("encoder_layer" in line.symbol.name for line in compiled_lines(f))


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_in_inference(need_weights):
    def scenario(jit):
        f = jit(nn.MultiheadAttention(8, 2, batch_first=True).double().eval())
        with torch.no_grad():
            results = [
                f(x, x, x, need_weights=need_weights) for x in torch.randn(2, 3, 5, 8).double()
            ]
        return results, results[0][0].stride()

    assert_like_eager(scenario, fullgraph=True)
