"""The lock that every compilation holds."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_MANY_OBJECTS = 20_000


class _CompilerLock:
    """One compilation runs at a time: they share caches, and Python would take turns anyway."""

    def __init__(self) -> None:
        self._has_paused_collector = False
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """The thread that was compiling does not exist in a forked child."""
        self._lock = threading.RLock()
        if self._has_paused_collector:
            self._resume_collector()

    def _resume_collector(self) -> None:
        gc.enable()
        self._has_paused_collector = False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Compiling makes many small objects that live on, and collecting them is wasted time."""
        with self._lock:
            was_collecting = gc.isenabled()
            try:
                self._has_paused_collector |= was_collecting
                gc.disable()
                yield
            finally:
                if was_collecting:
                    # Left to itself, the collector would visit them once for each generation.
                    if gc.get_count()[0] > _MANY_OBJECTS:
                        gc.collect(1)
                    self._resume_collector()


compiler_lock = _CompilerLock()
