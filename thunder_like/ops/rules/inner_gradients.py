"""A backward that the traced program asks for. It is spelt out once the forward is optimised."""

from collections.abc import Sequence
from typing import Any

import torch

from thunder_like.ir import Symbol, Tag, TensorProxy
from thunder_like.ops.layouts import dense_strides


def _run(outputs: Any, cotangents: Any, sources: Any) -> Any:
    return torch.autograd.grad(outputs, sources, cotangents, retain_graph=True)


def _infer(outputs: Any, cotangents: Any, sources: Sequence[TensorProxy]) -> Any:
    return tuple(x.fresh(strides=dense_strides(x)) for x in sources)


gradients = Symbol("prims.gradients", _run, _infer, tags=Tag.UNFINISHED)
