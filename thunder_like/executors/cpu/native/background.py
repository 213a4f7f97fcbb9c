"""Lets LLVM work on a second thread, while Python writes the next kernel.

Whoever needs a job's result does the job itself if the thread has not. So nothing hangs when there
is no thread, as in a forked child or while Python shuts down.
"""

import collections
import contextlib
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

# Each of llvmlite's many calls gives up the GIL, and by default waits 5 ms to get it back.
_SWITCH_SECONDS = 5e-5
_STACK_BYTES = 16 << 20  # the program may have asked for stacks that are too small for LLVM


class _Worker:
    def __init__(self) -> None:
        self._jobs: collections.deque[Callable[[], Any]] = collections.deque()
        self._lock = threading.Lock()
        self._usual_interval: float | None = None  # while the thread runs
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_thread)

    def begin(self, job: Callable[[], Any]) -> None:
        """A job must be safe to run twice at once. Its errors are for the second run to raise."""
        with self._lock:
            self._jobs.append(job)
            if self._usual_interval is None:
                usual_bytes = threading.stack_size(_STACK_BYTES)
                try:
                    threading.Thread(target=self._work, name="thunder_like", daemon=False).start()
                    self._usual_interval = sys.getswitchinterval()
                    sys.setswitchinterval(min(_SWITCH_SECONDS, self._usual_interval))
                except RuntimeError:  # no thread can be had
                    self._jobs.clear()
                finally:
                    threading.stack_size(usual_bytes)

    def finish(self) -> None:
        """Return when every job so far has been tried."""
        for job in self._jobs.copy():
            with contextlib.suppress(Exception):
                job()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    return self._stop()
                job = self._jobs[0]
            with contextlib.suppress(BaseException):
                job()
            with self._lock, contextlib.suppress(ValueError):
                self._jobs.remove(job)

    def _stop(self) -> None:
        is_still_ours = sys.getswitchinterval() <= _SWITCH_SECONDS
        if self._usual_interval is not None and is_still_ours:
            # Python keeps whole microseconds, and rounds down.
            sys.setswitchinterval(self._usual_interval + 5e-7)
        self._usual_interval = None

    def _forget_thread(self) -> None:
        self._lock = threading.Lock()
        self._jobs.clear()
        self._stop()


_worker = _Worker()
begin, finish = _worker.begin, _worker.finish
