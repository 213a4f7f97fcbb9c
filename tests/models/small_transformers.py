"""Small, randomly initialised models of the transformers library, with padded inputs and labels."""

import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

SIZES = {
    32: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim emb_dim",
    2: "num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts rotary_dim",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner "
    "moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim d_kv patch_size num_mel_bins",
    128: "vocab_size",
    16: "max_source_positions image_size",
    0: "pad_token_id decoder_start_token_id",
    1: "bos_token_id eos_token_id",
}
DEPTHS = (
    "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers"
)
HEADS = [
    ("SPEECH_SEQ_2_SEQ", transformers.AutoModelForSpeechSeq2Seq),
    ("SEQ_TO_SEQ_CAUSAL_LM", transformers.AutoModelForSeq2SeqLM),
    ("MASKED_LM", transformers.AutoModelForMaskedLM),
    ("CAUSAL_LM", transformers.AutoModelForCausalLM),
    ("IMAGE_CLASSIFICATION", transformers.AutoModelForImageClassification),
]


def small_config(model_type, layers=2):
    kind = transformers.CONFIG_MAPPING[model_type]
    defaults = kind().to_dict()
    settings = {
        name: size
        for size, names in [*SIZES.items(), (layers, DEPTHS)]
        for name in names.split()
        if name in defaults and not isinstance(defaults[name], list)
    }
    if "depths" in defaults or "hidden_sizes" in defaults:  # their sizes depend on one another
        settings = {"image_size": 64} if "image_size" in defaults else {}
    if model_type == "t5":
        settings["decoder_start_token_id"] = 0
    dropouts = [name for name, value in defaults.items() if "drop" in name and type(value) is float]
    return kind(**settings, **dict.fromkeys(dropouts, 0.0))


def build(model_type, layers=2):
    """A model, and the keyword arguments of a call."""
    config = small_config(model_type, layers)
    head = next(
        head
        for task, head in HEADS
        if model_type in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    )
    with torch.device("meta"):
        if head.from_config(config).num_parameters() > 40e6:
            raise ValueError(f"{model_type} has sizes that this file does not know")
    model = head.from_config(config)
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(2, 128, (2, 7))
    if "pixel_values" in accepted and "input_ids" not in accepted:
        size = getattr(config, "image_size", 32)
        return model, {
            "pixel_values": torch.randn(2, 3, size, size),
            "labels": torch.tensor([0, 1]),
        }
    if "input_features" in accepted and "input_ids" not in accepted:
        return model, {"input_features": torch.randn(2, 8, 32), "labels": tokens}
    mask = torch.ones_like(tokens)
    mask[1, 5:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return model, {"input_ids": tokens, "attention_mask": mask, "labels": labels}
