"""The CPU's LSTM kernel, which makes what its backward needs only while gradients are on."""

import dataclasses
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir.proxies import map_leaves
from thunder_like.ops.recording import unwrap, wrap
from thunder_like.ops.registry import aten, expansion

_layer = aten.mkldnn_rnn_layer.default


def _run_with_workspace(*args: Any) -> Any:
    if not torch.is_grad_enabled():
        args = map_leaves(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, args)
    with torch.enable_grad():
        return _layer.function(*args)


_with_workspace = dataclasses.replace(_layer, name="prims.lstm_layer", function=_run_with_workspace)


@expansion(_layer)
def _choose_layer(*args: Any) -> Any:
    if not torch.is_grad_enabled():
        return NotImplemented
    with torch_internals.without_current_modes():
        return tuple(map(wrap, _with_workspace(*map_leaves(unwrap, args))))
