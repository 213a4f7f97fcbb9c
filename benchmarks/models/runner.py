"""Runs the jobs one after another, and keeps the results on disk as they come."""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.models import accuracy, isolation, performance, steps, suites, summary
from benchmarks.models.jobs import Job, Row
from benchmarks.models.options import parse
from benchmarks.operators import database, recording
from benchmarks.tables import write_csv


def main(arguments: Sequence[str] | None = None) -> int:
    options, jobs = parse(arguments)
    if options.list:
        print(*dict.fromkeys(f"{job.suite}/{job.model}" for job in jobs), sep="\n")
        return 0
    libraries = {suites.LIBRARIES[job.suite] for job in jobs if job.suite in suites.LIBRARIES}
    isolation.preload([__name__, *sorted(libraries)])
    options.output.mkdir(parents=True, exist_ok=True)
    stem = "accuracy" if options.accuracy else "performance" if options.performance else "logging"
    table, rows = options.output / f"{stem}.csv", list[Row]()
    write_csv(table, Row, rows)
    for number, job in enumerate(jobs, 1):
        label = f"{job.suite}/{job.model} {job.mode} {job.backend}"
        print(f"[{number}/{len(jobs)}] {label}: ", end="", flush=True)
        rows.append(_run(job, options))
        print(summary.describe(rows[-1]), flush=True)
        write_csv(table, Row, rows)
    if not options.log_operator_inputs:
        table.with_suffix(".svg").write_text(summary.chart(rows), encoding="utf-8")
    print(f"\n{summary.summarize(rows)}\n\nResults and logs are in {options.output}")
    return int(any(row.status not in ("pass", "skipped") for row in rows))


def _run(job: Job, options: argparse.Namespace) -> Row:
    row = functools.partial(Row, job.suite, job.model, job.mode, job.precision, job.backend)
    if job.skip_reason is not None:
        return row("skipped", detail=job.skip_reason)
    folder = options.output / job.suite
    log = folder / f"{job.file_stem}_{job.backend}.log"
    log.unlink(missing_ok=True)
    task: isolation.Task = accuracy.measure if options.accuracy else performance.measure
    if options.log_operator_inputs:
        task = functools.partial(_log_operators, folder=options.log_operator_inputs)
    result = row(**isolation.run(task, job, options.time_limit, log))
    is_our_failure = job.backend == "thunder_like" and result.status in ("fail", "error", "crash")
    if options.minify and is_our_failure:
        script = folder / f"{job.file_stem}_reproducer.py"
        has_crashed = result.status == "crash"
        task = functools.partial(accuracy.write_reproducer, path=script, isolated=has_crashed)
        answer = isolation.run(task, dataclasses.replace(job, processes=1), options.time_limit, log)
        result.reproducer = answer.get("reproducer") or f"none: {answer['detail']}"
    return result


def _log_operators(job: Job, folder: Path) -> dict[str, Any]:
    model = steps.load(job)
    inputs = model.draw(model.batch_size)
    with recording.OperatorRecorder() as recorder:
        steps.Step(job, model.module)(inputs)
    database.write(folder / job.suite / f"{job.file_stem}.txt", recorder.counts)
    return {"status": "pass", "batch_size": model.batch_size}
