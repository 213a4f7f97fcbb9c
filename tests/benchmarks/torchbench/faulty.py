"""An executor whose `tanh` is wrong by one part in a hundred."""

import torch

from thunder_like import Executor, Symbol
from thunder_like.ops import aten


def skewed_tanh(x):
    return torch.tanh(x) * 1.01


class Skewing(Executor):
    def implement(self, line):
        return Symbol("skewed_tanh", skewed_tanh) if line.symbol is aten.tanh.default else None


skewing = Skewing("skewing")
