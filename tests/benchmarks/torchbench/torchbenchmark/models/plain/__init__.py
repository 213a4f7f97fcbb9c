"""As much of TorchBench's `BenchmarkModel` as the runner uses."""

import torch
from torch import nn


class Shift(nn.Module):
    def forward(self, x):
        return x @ torch.eye(3, dtype=torch.float32).roll(1, 0)


class Model:
    def __init__(self, test, device, batch_size=None, width=16, only_float32=False):
        assert test in ("train", "eval") and device == "cpu"
        self.batch_size, self.width = batch_size or 6, width
        self.last = Shift() if only_float32 else nn.Identity()

    def get_module(self):
        hidden = [nn.Linear(8, self.width), nn.BatchNorm1d(self.width), nn.Tanh(), nn.Dropout()]
        head = nn.Linear(self.width, 3)
        nn.init.zeros_(head.weight)
        return nn.Sequential(*hidden, head, self.last), (torch.randn(self.batch_size, 8),)
