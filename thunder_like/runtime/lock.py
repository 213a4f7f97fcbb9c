"""The lock that every compilation holds."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator

_MANY_OBJECTS = 20_000
_MOST_UNCOUNTED = 500_000
_FEWEST_FROZEN = 1000  # after a program's own `gc.freeze()`. Python 3.12 starts with a few hundred


class _CompilerLock:
    """One compilation runs at a time: they share caches, and Python would take turns anyway."""

    def __init__(self) -> None:
        self._has_paused_collector = False
        self._uncounted = 0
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

    def _age(self, count: int) -> None:
        """Make the new objects old at once, so that they are not visited in each generation.

        Python starts a full collection once its collections have made enough objects old, and that
        takes 0.3 s in a process that has imported transformers. Freezing and then unfreezing makes
        them old without adding to that count. It serves only a program's first compilations: later
        ones may replace others, which only a full collection frees.
        """
        self._uncounted += count
        if self._uncounted > _MOST_UNCOUNTED or gc.get_freeze_count() > _FEWEST_FROZEN:
            gc.collect(1)
        else:
            gc.collect(0)
            gc.freeze()
            gc.unfreeze()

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
                    if (count := gc.get_count()[0]) > _MANY_OBJECTS:
                        self._age(count)
                    self._resume_collector()


compiler_lock = _CompilerLock()
