"""The scoreboard's workloads for a GPU, at sizes that fill an H100. They compute in bfloat16."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from benchmarks.scoreboard.workloads import Workload, norm_gate, text, vision

_LLAMA: dict[str, Any] = {"hidden_size": 2048, "intermediate_size": 5632}
_LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 8}


def gpt2_train() -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    return replace(text(GPT2LMHeadModel(config), 8, 1024, train=True), bf16=True)


def llama_blocks_train() -> Workload:
    from transformers import LlamaConfig, LlamaModel

    model = LlamaModel(LlamaConfig(num_hidden_layers=4, vocab_size=8, use_cache=False, **_LLAMA))
    embedded = torch.randn(4, 2048, 2048, requires_grad=True)
    return Workload(model, kwargs={"inputs_embeds": embedded}, train=True, bf16=True)


def bert_infer() -> Workload:
    from transformers import BertConfig, BertModel

    return replace(text(BertModel(BertConfig()), 64, 256, train=False), bf16=True)


def decoding() -> Workload:
    """A step feeds 16 tokens, one by one, to a Llama with bfloat16 weights and a static cache."""
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    config = LlamaConfig(num_hidden_layers=8, vocab_size=32000, **_LLAMA)
    model: Any = LlamaForCausalLM(config).eval()
    model.bfloat16()
    cache: Any = StaticCache(config, max_cache_len=512)

    def drive(program: Any) -> Callable[..., Any]:
        def decode(tokens: torch.Tensor) -> Any:
            cache.reset()
            for token in tokens:
                logits = program(input_ids=token, past_key_values=cache).logits
            return logits

        with torch.no_grad():  # the cache allocates itself on first use
            model(input_ids=given[0].to(model.device), past_key_values=cache)
        return decode

    given = torch.randint(0, config.vocab_size, (16, 1, 1))
    return Workload(model, (given,), drive=drive)


def norm_gate_train() -> Workload:
    x, residual, gate = (torch.randn(16384, 4096).bfloat16().requires_grad_() for _ in range(3))
    weight = torch.randn(4096, requires_grad=True)
    # Each operand is read in both directions and gets a gradient. The result and its cotangent
    # are float32.
    least_bytes = x.numel() * (3 * 3 * 2 + 2 * 4)
    operands = x, residual, weight, gate
    return Workload(norm_gate, operands, train=True, bf16=True, least_bytes=least_bytes)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "resnet50_train": lambda: vision("resnet50", 64, train=True, bf16=True),
    "gpt2_train": gpt2_train,
    "llama_blocks_train": llama_blocks_train,
    "bert_infer": bert_infer,
    "decoding": decoding,
    "norm_gate_train": norm_gate_train,
}
