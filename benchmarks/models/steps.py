"""One step of training or inference, and a model made ready for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.models import suites
from benchmarks.models.jobs import Job
from benchmarks.models.suites import Inputs, Model


def load(job: Job, adjust: Callable[[Model], None] | None = None) -> Model:
    """The model in the job's mode and dtype. Ranks get the same weights and different inputs."""
    torch.manual_seed(0)
    model = suites.load(job)
    if adjust:
        adjust(model)
    torch.manual_seed(1 + (torch.distributed.get_rank() if job.processes > 1 else 0))
    model.module.train(job.training)
    if job.precision != "bfloat16":
        return model
    module = model.module.to(torch.bfloat16)
    return Model(module, model.batch_size, lambda n: cast(model.draw(n), torch.bfloat16))


def cast(inputs: Inputs, dtype: torch.dtype) -> Inputs:
    return suites.map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, inputs)


def batch_sizes(job: Job, model: Model) -> list[int]:
    """Those to warm up with, and last the one to measure, which is new to a dynamic job."""
    size = model.batch_size
    return [size + 1, size + 2, size] if job.dynamic else [size, size]


def autocast(job: Job) -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "autocast")


def named_tensors(value: Any, name: str = "output") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from named_tensors(item, f"{name}.{key}")


class Step:
    """A forward and, in training, a backward. `forward` is the module, or a compiled form of it."""

    def __init__(self, job: Job, module: torch.nn.Module, forward: Any = None) -> None:
        self.module, self._job = module, job
        self._forward = module if forward is None else forward
        if job.processes > 1:
            self._forward = DistributedDataParallel(self._forward, find_unused_parameters=True)

    def __call__(self, inputs: Inputs) -> dict[str, torch.Tensor]:
        with torch.set_grad_enabled(self._job.training), autocast(self._job):
            outputs = dict(named_tensors(self._forward(*inputs[0], **inputs[1])))
        if self._job.training:
            self.module.zero_grad()
            _loss(outputs).backward()
        return outputs


def _loss(outputs: dict[str, torch.Tensor]) -> torch.Tensor:
    if "output.loss" in outputs:
        return outputs["output.loss"]
    return torch.stack([x.square().mean() for x in outputs.values() if x.requires_grad]).sum()
