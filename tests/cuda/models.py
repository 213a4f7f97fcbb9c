"""The models that the CUDA chain and `torch_compile` are tried on."""

import torch


def resnet50():
    import torchvision

    return torchvision.models.resnet50(num_classes=10)


def gpt2(layers, **sizes):
    import transformers

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    settings = {"use_cache": False, "bos_token_id": 0, "eos_token_id": 0, **dropouts, **sizes}
    config = transformers.GPT2Config(n_layer=layers, attn_implementation="eager", **settings)
    return transformers.GPT2LMHeadModel(config)


class GPT2Block(torch.nn.Module):
    """One of GPT-2's, at its real width, with its attention spelt out in operators."""

    def __init__(self):
        super().__init__()
        self.block = gpt2(1, vocab_size=16).transformer.h[0]

    def forward(self, x):
        mask = x.new_full((x.size(1), x.size(1)), torch.finfo(x.dtype).min).triu(1)
        result = self.block(x, attention_mask=mask[None, None])
        return result[0] if isinstance(result, tuple) else result
