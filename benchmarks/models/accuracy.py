"""Compares outputs, gradients and buffers with those of the same model in float64.

A tensor passes if its relative error is at most `EAGER_MULTIPLE` times eager's, plus the tolerance.
Where an input of a ReLU or a maximum is within rounding of the kink, a correct compiler can take
the other branch, and every gradient before it changes. So a model that fails gets new inputs, up
to `DRAWS` times in all: a miscompilation fails on each.
"""

from __future__ import annotations

import copy
import dataclasses
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch

import thunder_like
from benchmarks.models import backends, steps
from benchmarks.models.jobs import Job
from benchmarks.models.suites import Inputs, Model, map_tensors

EAGER_MULTIPLE = 3
DRAWS = 4
# If eager is typically further than this from float64, nearly any answer would pass.
_MOST_EAGER_ERROR = 0.1
# A gradient that is zero in exact arithmetic, such as that of a bias before a normalisation, is all
# rounding. So no gradient is measured against less than this part of a typical one.
_GRADIENT_FLOOR = 1e-2

Tensors = dict[str, torch.Tensor]


class Verdict(NamedTuple):
    tolerance_needed: float
    error: float  # the largest of any tensor
    eager_error: float
    detail: str  # the tensor that needs that tolerance
    is_noisy: bool = False


def measure(job: Job) -> dict[str, Any]:
    model = steps.load(job, _make_telling)
    module, tolerance = model.module, job.settings.tolerance.get(job.precision, 0.0)
    *warm_ups, batch_size = steps.batch_sizes(job, model)
    eager = steps.Step(job, copy.deepcopy(module))
    exact, dtype = _reference(job, model)
    compiled = backends.compile_module(job, module, model.draw(warm_ups[0]))
    step = steps.Step(job, module, compiled)
    for size in warm_ups:
        step(model.draw(size))

    verdicts: list[Verdict] = []
    while len(verdicts) < DRAWS and not any(x.tolerance_needed <= tolerance for x in verdicts):
        inputs = model.draw(batch_size)
        for other in (eager, exact):
            for buffer, current in zip(other.module.buffers(), module.buffers(), strict=True):
                buffer.copy_(current)
        want = _results(exact, steps.cast(inputs, dtype))
        baseline = _results(eager, inputs)
        verdicts.append(_worst_of_ranks(job, judge(_results(step, inputs), baseline, want)))

    verdict = min(verdicts)
    segments = backends.count_segments(job, compiled, lambda: step(inputs))
    status = "pass" if verdict.tolerance_needed <= tolerance else "fail"
    fields = verdict._asdict()
    if fields.pop("is_noisy") and status == "pass":
        status = "inconclusive"
    elif status == "pass" and not segments and job.backend != "eager":
        status = "not_compiled"
    counts = {"batch_size": batch_size, "segments": segments, "draws": len(verdicts)}
    fields["reference"] = str(dtype).removeprefix("torch.")
    return {"status": status, "tolerance": tolerance, **counts, **fields}


def _reference(job: Job, model: Model) -> tuple[steps.Step, torch.dtype]:
    """In float64, unless the model calls an operator that has no kernel for it."""
    module, dtype = copy.deepcopy(model.module).double(), torch.float64
    args, kwargs = steps.cast(model.draw(model.batch_size), dtype)
    try:
        with torch.no_grad():
            module(*args, **kwargs)
    except RuntimeError as error:
        print(f"The reference is float32, since in float64: {error}")
        module, dtype = module.float(), torch.float32
    return steps.Step(dataclasses.replace(job, precision="float32"), module), dtype


def write_reproducer(job: Job, path: Path, isolated: bool) -> dict[str, Any]:
    model = steps.load(job, _make_telling)
    args, kwargs = inputs = model.draw(model.batch_size)
    compiled = backends.compile_module(job, model.module, inputs)
    with torch.set_grad_enabled(job.training), steps.autocast(job):
        fault = thunder_like.minify(compiled, *args, path=path, isolated=isolated, **kwargs)
    return {"reproducer": str(path) if fault else "none: each trace agrees with eager"}


def judge(got: Tensors, eager: Tensors, exact: Tensors) -> Verdict:
    for name in sorted(got.keys() | eager.keys()):
        found, expected = (_describe(tensors.get(name)) for tensors in (got, eager))
        if found != expected:
            return Verdict(math.inf, math.inf, 0.0, f"{name} is {found}, not {expected}")
    scales = _scales(exact)
    errors, eager_errors = (
        {name: _distance(tensors[name], x) / (scales[name] or 1) for name, x in exact.items()}
        for tensors in (got, eager)
    )
    allowed = {name: EAGER_MULTIPLE * error for name, error in eager_errors.items()}
    excesses = {name: x - allowed[name] for name, x in errors.items() if x > allowed[name]}
    needed, name = max(((x, name) for name, x in excesses.items()), default=(0.0, ""))
    is_noisy = statistics.median(eager_errors.values()) > _MOST_EAGER_ERROR
    return Verdict(needed, max(errors.values()), max(eager_errors.values()), name, is_noisy)


def _describe(tensor: torch.Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype}{list(tensor.shape)}"


def _scales(exact: Tensors) -> dict[str, float]:
    scales = {name: _root_mean_square(x) for name, x in exact.items()}
    for name, scale in scales.items():
        if not math.isfinite(scale):
            scales[name] = _root_mean_square(exact[name].nan_to_num(0, 0, 0))
    gradients = [name for name in exact if name.endswith(".grad")]
    floor = _GRADIENT_FLOOR * statistics.median([scales[name] for name in gradients] or [0])
    return scales | {name: max(scales[name], floor) for name in gradients}


def _distance(got: torch.Tensor, exact: torch.Tensor) -> float:
    if got.shape != exact.shape:  # it depends on the data, as the number of detections does
        return math.inf
    difference = got.to(torch.float64, copy=True).sub_(exact.double())
    distance = _root_mean_square(difference)
    if not math.isfinite(distance):
        same = (got == exact) | (got.isnan() & exact.isnan())
        distance = _root_mean_square(difference.masked_fill(same, 0))
    return math.inf if math.isnan(distance) else distance


def _root_mean_square(tensor: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(tensor.double())) / math.sqrt(tensor.numel() or 1)


def _results(step: steps.Step, inputs: Inputs) -> Tensors:
    outputs = step(map_tensors(torch.clone, inputs))  # a model may overwrite its inputs
    parameters = step.module.named_parameters()
    gradients = {f"{name}.grad": x.grad for name, x in parameters if x.grad is not None}
    found = outputs | gradients | dict(step.module.named_buffers())
    return {name: x.detach() for name, x in found.items()}


def _worst_of_ranks(job: Job, verdict: Verdict) -> Verdict:
    if job.processes == 1:
        return verdict
    verdicts = [verdict] * job.processes
    torch.distributed.all_gather_object(verdicts, verdict)
    return max(verdicts)


@torch.no_grad()
def _make_telling(model: Model) -> None:
    """Make a freshly initialised model repeatable, and make each of its layers matter."""
    for module in model.module.modules():
        for holder in (module, getattr(module, "config", None)):
            for name, value in getattr(holder, "__dict__", {}).items():
                if type(value) is float and ("drop" in name or name == "p") and value < 1:
                    setattr(holder, name, 0.0)
    # A head, or a residual branch's last scale, often starts at zero and hides what is before it.
    for parameter in model.module.parameters():
        is_constant = parameter.numel() > 1 and torch.equal(*parameter.aminmax())
        if is_constant and parameter.is_floating_point():
            spread = min(0.1, parameter[0].numel() ** -0.5)
            parameter.add_(torch.randn_like(parameter), alpha=spread)
    # With the initial running statistics, the signal dies out within a few layers.
    norms: list[Any] = [x for x in model.module.modules() if getattr(x, "track_running_stats", 0)]
    if norms:
        model.module.eval()
        momenta = [norm.momentum for norm in norms]
        for norm in norms:
            norm.train().momentum = 1.0
        args, kwargs = model.draw(max(model.batch_size, 8))
        model.module(*args, **kwargs)
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
