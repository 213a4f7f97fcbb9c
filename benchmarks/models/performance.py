"""Times a model against eager, and measures its compile time and memory."""

from __future__ import annotations

import os
import resource
import sys
import tempfile
import time
from typing import Any

from benchmarks.models import backends, steps
from benchmarks.models.jobs import Job
from benchmarks.timing import median_seconds


def measure(job: Job) -> dict[str, Any]:
    if not job.warm_cache:
        for variable in ("THUNDER_LIKE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
            os.environ[variable] = tempfile.mkdtemp()
    before = _peak_megabytes()
    model = steps.load(job)
    *warm_ups, inputs = map(model.draw, steps.batch_sizes(job, model))
    # DDP hooks the parameters, so each of two wrappers needs a set of its own.
    eager = steps.Step(job, steps.load(job).module if job.processes > 1 else model.module)

    start = time.perf_counter()
    compiled = backends.compile_module(job, model.module, warm_ups[0])
    step = steps.Step(job, model.module, compiled)
    for batch in (*warm_ups, inputs):
        step(batch)
    warming = time.perf_counter() - start
    peak = _peak_megabytes() - before  # eager has not run yet

    eager(inputs)
    rivals = {"eager": lambda: eager(inputs), "backend": lambda: step(inputs)}
    eager_seconds, seconds = median_seconds(rivals, job.repeats).values()
    return {
        "status": "pass",
        "batch_size": model.batch_size,
        "segments": backends.count_segments(job, compiled, lambda: step(inputs)),
        "speedup": eager_seconds / seconds,
        "step_ms": seconds * 1e3,
        "eager_step_ms": eager_seconds * 1e3,
        "compile_seconds": max(0.0, warming - seconds * (len(warm_ups) + 1)),
        "peak_megabytes": peak,
    }


def _peak_megabytes() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
