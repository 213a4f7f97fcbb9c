"""The ways to run a model."""

from __future__ import annotations

import pkgutil
from collections.abc import Callable
from typing import Any

import torch

import thunder_like
from benchmarks.models import steps
from benchmarks.models.jobs import Job
from benchmarks.models.suites import Inputs, map_tensors


def compile_module(job: Job, module: torch.nn.Module, example: Inputs) -> Any:
    """Something to call in the module's place."""
    if job.backend == "thunder_like":
        chain = job.executors and [
            pkgutil.resolve_name(name) if ":" in name else name for name in job.executors
        ]
        return thunder_like.jit(module, executors=chain, freeze=job.freeze)
    if job.backend == "torch_compile":
        return torch.compile(module, options={"freezing": job.freeze})
    return _OnnxSession(job, module, example) if job.backend == "onnxruntime" else module


def count_segments(job: Job, compiled: Any, run_step: Callable[[], Any]) -> int:
    """How many pieces of compiled code a step runs."""
    if job.backend == "thunder_like":
        report = thunder_like.explain(compiled)
        return sum(segment.in_latest_call and bool(segment.work) for segment in report.segments)
    if job.backend == "torch_compile":
        with torch.profiler.profile() as profile:
            run_step()
        return sum(event.name.startswith("Torch-Compiled Region") for event in profile.events())
    return int(job.backend == "onnxruntime")


class _Flattened(torch.nn.Module):
    """Takes and returns plain tuples of tensors, which is all that ONNX has."""

    def __init__(self, module: torch.nn.Module, example: Inputs) -> None:
        super().__init__()
        self.module, self._example = module, example

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        remaining = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(remaining), self._example)
        return tuple(x for _, x in steps.named_tensors(self.module(*args, **kwargs)))


class _OnnxSession:
    def __init__(self, job: Job, module: torch.nn.Module, example: Inputs) -> None:
        from benchmarks.onnx_sessions import open_session  # only this backend needs the package

        tensors = dict(steps.named_tensors(example, "input"))
        batch = [{0: torch.export.Dim.AUTO} if x.ndim else None for x in tensors.values()]
        with torch.no_grad():
            self._structure = module(*example[0], **example[1])
            program: Any = torch.onnx.export(
                _Flattened(module, example).eval(),
                tuple(tensors.values()),
                input_names=list(tensors),
                dynamic_shapes=(tuple(batch),) if job.dynamic else None,
                verbose=False,
            )
        self._session = open_session(program)
        self._names = [x.name for x in self._session.get_inputs()]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = dict(steps.named_tensors((args, kwargs), "input"))
        results = iter(self._session.run(None, {x: tensors[x].numpy() for x in self._names}))
        return map_tensors(lambda _: torch.from_numpy(next(results)), self._structure)
