"""From torch calls to the functional lines of a trace."""

from collections.abc import Callable
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.ir import Names, TensorProxy, Trace, building
from thunder_like.ir.proxies import leaves, map_leaves
from thunder_like.ops.recording.recorder import Recorder
from thunder_like.ops.recording.wrappers import (
    TracedTensor,
    computed,
    resolve,
    transformed_base,
    unwrap,
    wrap,
)
from thunder_like.ops.symbolic import to_torch

__all__ = [
    "Recorder",
    "TracedTensor",
    "computed",
    "proxy_like",
    "record",
    "resolve",
    "transformed_base",
    "unwrap",
    "wrap",
]


def proxy_like(tensor: torch.Tensor, name: str) -> TensorProxy:
    metadata = tensor.shape, tensor.dtype, tensor.device, tensor.stride()
    return TensorProxy(*metadata, requires_grad=tensor.requires_grad, name=name)


def record(function: Callable[..., Any], *inputs: Any, names: Names | None = None) -> Trace:
    """Trace a function of tensors or proxies by running it on wrappers.

    Nothing is guarded, so the trace stands for the function only if that reads nothing else.
    """
    names = names or Names()
    proxies = [
        proxy_like(x, names.numbered("x")) if isinstance(x, torch.Tensor) else x for x in inputs
    ]
    recorder = Recorder()
    with building(names) as built, torch_internals.without_saved_tensor_hooks():
        arguments = [
            recorder.add_input(proxy, getattr(given, "is_leaf", True))
            if type(proxy) is TensorProxy
            else to_torch(proxy)
            for proxy, given in zip(proxies, inputs, strict=True)
        ]
        with recorder:
            result = function(*arguments)
        recorder.finish([leaf for leaf in leaves(result) if type(leaf) is TracedTensor])
        output = map_leaves(unwrap, result)
    differentiable = any(getattr(proxy, "requires_grad", False) for proxy in proxies)
    return Trace(
        "computation", proxies, built.lines, output, names, "As captured", {}, differentiable
    )
