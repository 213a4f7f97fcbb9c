"""Runs a job in processes of its own, so that a crash or a hang is only a row."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.jobs import Job
from benchmarks.tables import headline

Task = Callable[[Job], dict[str, Any]]

# Children are forked from a server that has imported the libraries and has run nothing.
_CONTEXT = multiprocessing.get_context("forkserver")


def preload(modules: Iterable[str]) -> None:
    _CONTEXT.set_forkserver_preload([__name__, *modules])


def run(task: Task, job: Job, time_limit: float, log: Path) -> dict[str, Any]:
    """The fields that `task(job)` returns on the first rank, or those of the first failure."""
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        children: dict[Any, Any] = {}
        try:
            for rank in range(job.processes):
                receiver, sender = _CONTEXT.Pipe(duplex=False)
                child = _CONTEXT.Process(
                    target=_serve, args=(task, job, rank, scratch, log, sender)
                )
                child.start()
                sender.close()
                children[receiver] = child
            return _collect(children, time_limit)
        finally:
            for receiver, child in children.items():
                # Its group holds what it started, such as a C++ compiler.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(child.pid, signal.SIGKILL)
                child.kill()
                child.join()
                receiver.close()


def _collect(children: dict[Any, Any], time_limit: float) -> dict[str, Any]:
    deadline = time.monotonic() + time_limit
    answers: dict[Any, dict[str, Any]] = {}
    while pending := {x: child for x, child in children.items() if x not in answers}:
        # A crash does not close the pipe if the child's own children hold it too.
        signs = [*pending, *(child.sentinel for child in pending.values())]
        if not wait(signs, max(0.0, deadline - time.monotonic())):
            return {"status": "timeout", "detail": f"no answer in {time_limit:g} s"}
        for receiver, child in pending.items():
            has_ended = not child.is_alive()
            if receiver.poll():
                with contextlib.suppress(EOFError):
                    answers[receiver] = receiver.recv()
            if has_ended and receiver not in answers:
                code = child.exitcode
                ending = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                return {"status": "crash", "detail": ending}
            if answers.get(receiver, {}).get("status") == "error":
                return answers[receiver]
    return answers[next(iter(children))]


def _serve(task: Task, job: Job, rank: int, scratch: str, log: Path, sender: Connection) -> None:
    os.setpgid(0, 0)
    gc.freeze()  # a collection would copy every page that this process shares with the server
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    tempfile.tempdir = scratch  # the parent removes it, however this process ends
    try:
        torch.set_num_threads(job.threads or max(1, torch.get_num_threads() // job.processes))
        if job.processes > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
            store = Path(scratch, "store").as_uri()
            torch.distributed.init_process_group("gloo", store, rank=rank, world_size=job.processes)
        answer = task(job)
    except Exception as error:
        traceback.print_exc()
        answer = {"status": "error", "detail": headline(error)}
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(answer)
