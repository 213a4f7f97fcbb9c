"""Lets the tracer follow `torch.distributed` from a process group to a functional collective."""

from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.capture.handlers import handles, handles_each
from thunder_like.capture.python.ambient import ask
from thunder_like.ir import Unsupported
from thunder_like.ops.rules.collectives import waited


def _wait(tracer: Any, x: Any) -> Any:
    """Going through torch's autograd layer would make an untracked view of the tensor."""
    return waited(x)


def _refuse(*args: Any, **kwargs: Any) -> Any:
    """Where torch still uses these, the gradient belongs to them and not to what they call."""
    raise Unsupported("a differentiable collective runs natively in this version of torch")


if torch.distributed.is_available():
    handles_each(*torch_internals.process_group_getters())(ask)
    handles(torch_internals.WAIT, torch_internals.WAIT.default)(_wait)
    handles(*torch_internals.differentiable_collectives())(_refuse)
