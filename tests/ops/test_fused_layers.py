"""Layers that torch runs as one opaque operator, or with writes to pieces of a tensor."""

import pytest
import torch
from torch import nn

import thunder_like
from tests.checking import compiled_lines
from tests.ops.comparing import assert_call_like_eager, assert_jits_like_eager

PADDING = torch.tensor([[False] * 5, [False] * 3 + [True] * 2, [True] * 5])
MASKS = {
    "none": {},
    "pairs": {"src_mask": torch.ones(5, 5, dtype=torch.bool).triu(1)},
    "keys": {"src_key_padding_mask": PADDING},
}
MASKS["both"] = MASKS["pairs"] | MASKS["keys"]


def traced(layer, args, kwargs=None, **options):
    compiled = assert_jits_like_eager(layer, args, kwargs, **options)
    return str(thunder_like.last_traces(compiled)[-1])


@pytest.mark.parametrize("masks", MASKS)
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
@torch.no_grad()
def test_an_encoder_layer_in_inference_is_taken_apart(activation, norm_first, masks):
    options = {"activation": activation, "norm_first": norm_first, "batch_first": True}
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options).eval()
    text = traced(layer, [torch.randn(3, 5, 8)], MASKS[masks], executors=["torch"])
    assert "native_layer_norm" in text


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@torch.no_grad()
def test_an_encoder_layer_in_inference_on_the_default_executors(norm_first, masked):
    options = {"activation": "gelu", "batch_first": True, "norm_first": norm_first}
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options).double().eval()
    mask = torch.arange(5) > torch.tensor([[2], [4]]) if masked else None
    text = traced(layer, [torch.randn(2, 5, 8).double()], {"src_key_padding_mask": mask})
    assert "aten._transformer_encoder_layer" not in text


@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_self_attention_in_inference(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def attend(x):
        return layer(x, x, x, key_padding_mask=PADDING, need_weights=need_weights)

    assert (
        "_native_multi_head_attention" in traced(attend, [torch.randn(3, 5, 8)])
    ) == need_weights


@pytest.mark.parametrize("need_weights", [False, True])
@torch.no_grad()
def test_self_attention_in_inference_without_a_mask(need_weights):
    layer = nn.MultiheadAttention(8, 2, batch_first=True).double().eval()
    traced(layer, [torch.randn(3, 5, 8).double()] * 3, {"need_weights": need_weights})


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
@pytest.mark.parametrize("training", [False, True])
def test_the_gates_of_a_recurrent_cell_are_never_put_together_again(cell, training):
    with torch.set_grad_enabled(training):
        assert "scatter" not in traced(cell(4, 3), [torch.randn(2, 4, requires_grad=training)])


@pytest.mark.parametrize("training", [True, False])
def test_an_lstm_keeps_its_workspace_for_the_backward(training):
    def layer(x):
        return torch.ops.aten.lstm(x, state, weights, True, 2, 0.0, training, True, False)

    weights, state = (
        [*nn.LSTM(4, 3, 2, bidirectional=True).parameters()],
        [*torch.zeros(2, 4, 2, 3)],
    )
    with torch.set_grad_enabled(training):
        traced(layer, [torch.randn(5, 2, 4, requires_grad=training)])


def test_cpp_code_that_reads_a_tensors_memory_runs_natively():
    layer = nn.LSTM(3, 4)

    def function(x, lengths):
        packed, _ = layer(nn.utils.rnn.pack_padded_sequence(x * 2, lengths))
        return nn.utils.rnn.pad_packed_sequence(packed)[0] + 1

    compiled = thunder_like.jit(function)
    for lengths in ([4, 2], [3, 3]):
        x = torch.randn(4, 2, 3, requires_grad=True)
        assert_call_like_eager(compiled, function, [x, torch.tensor(lengths)])
        assert compiled_lines(compiled)


def test_a_scatter_keeps_the_gaps_in_its_operand():
    traced(torch.diagonal_scatter, [torch.randn(3, 6)[:, ::2], torch.randn(3, requires_grad=True)])


def test_a_write_to_an_unsafe_piece_shows_in_the_whole():
    def function(x):
        whole = x * 2
        first, second = whole.unsafe_chunk(2)
        first.add_(second)
        return whole.sum(), first, second.mul_(first), whole

    traced(function, [torch.randn(4, 3)])
