"""One runner for the models of torchvision, timm, Hugging Face and TorchBench."""
