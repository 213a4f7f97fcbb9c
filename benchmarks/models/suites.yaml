# The models that the runner takes by default. docs/benchmarks.md describes the keys.
# A model's entry overrides its suite's defaults, and those override the ones here.
defaults:
  tolerance: {float32: 1.0e-4, bfloat16: 2.0e-2, autocast: 2.0e-2}

torchvision:  # one of each family of classifiers
  defaults:
    batch_size: 8
    size: 224
    small: {batch_size: 3, size: 64, arguments: {num_classes: 37}}
  models:
    resnet18:
    squeezenet1_1:
    shufflenet_v2_x0_5:
    mobilenet_v2:
    mobilenet_v3_small:
    mnasnet0_5:
    efficientnet_b0:
    regnet_y_400mf:
    googlenet:
      arguments: {init_weights: false}
    inception_v3:
      size: 299
      arguments: {init_weights: false}
      small: {size: 107, arguments: {aux_logits: false}}
    densenet121:
    convnext_tiny:
    swin_t:
    alexnet:
    vgg11_bn:
    vit_b_32:
      small: {arguments: {image_size: 64}}
    maxvit_t:
      small: {batch_size: 1, size: 224}  # its windows fit no smaller image
    resnet50:
    resnext50_32x4d:

timm:
  defaults:
    batch_size: 8
    small: {batch_size: 3, size: 64, arguments: {num_classes: 37}}
  models:
    deit_tiny_patch16_224:
      small: {arguments: {depth: 3}}
    mixer_s32_224:
    convnextv2_atto:
    ghostnet_050:
    lcnet_050:
    mobilevit_xxs:
    nf_regnet_b0:
    resnest14d:
    dla46_c:
    edgenext_xx_small:
    poolformer_s12:
    pvt_v2_b0:
    tf_mixnet_s:
    xcit_nano_12_p16_224:
      small: {arguments: {depth: 2}}

huggingface:  # by model type; an argument goes to the configurations that have it
  defaults:
    batch_size: 4
    size: 128
    small:
      batch_size: 3
      size: 37
      arguments:
        vocab_size: 1001
        pad_token_id: 0
        bos_token_id: 1
        eos_token_id: 2
        num_hidden_layers: 2
        hidden_size: 96
        intermediate_size: 200
        num_attention_heads: 4
        num_key_value_heads: 2
        head_dim: 24
  models:
    bert:
    albert:
    distilbert:
    electra:
    roberta:
    deberta-v2:
      arguments: {hidden_size: 768, intermediate_size: 3072, num_hidden_layers: 6, num_attention_heads: 12}
    modernbert:
    gpt2:
    opt:
      small: {arguments: {word_embed_proj_dim: 96, ffn_dim: 200}}
    bloom:
    llama: &decoder  # the default configurations have billions of parameters
      arguments:
        vocab_size: 32000
        num_hidden_layers: 4
        hidden_size: 512
        intermediate_size: 1376
        num_attention_heads: 8
        num_key_value_heads: 4
        head_dim: 64
    qwen3: *decoder
    gemma2: *decoder
    gpt_neox: *decoder
    mixtral: *decoder
    t5:
    bart:
      arguments: {encoder_layers: 3, decoder_layers: 3}
      small:
        arguments: {encoder_layers: 2, decoder_layers: 2, encoder_ffn_dim: 200, decoder_ffn_dim: 200}
    vit:
      small: {arguments: {image_size: 64}}

torchbench:  # every model of the checkout runs; an entry here only changes its settings
  models:
