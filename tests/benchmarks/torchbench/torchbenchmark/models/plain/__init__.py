"""As much of TorchBench's `BenchmarkModel` as the runner uses."""

import torch
from torch import nn


class Model:
    def __init__(self, test, device, batch_size=None, width=16):
        assert test in ("train", "eval") and device == "cpu"
        self.batch_size, self.width = batch_size or 6, width

    def get_module(self):
        hidden = [nn.Linear(8, self.width), nn.BatchNorm1d(self.width), nn.Tanh(), nn.Dropout()]
        head = nn.Linear(self.width, 3)
        nn.init.zeros_(head.weight)
        return nn.Sequential(*hidden, head), (torch.randn(self.batch_size, 8),)
