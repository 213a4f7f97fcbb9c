"""The lock that every compilation holds."""

import contextlib
import gc
import os
import threading
from collections.abc import Iterator


class _CompilerLock:
    """One compilation runs at a time: they share caches, and Python would take turns anyway."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Compiling makes many small objects that live on, and collecting them is wasted time."""
        with self._lock:
            was_collecting = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if was_collecting:
                    gc.enable()


compiler_lock = _CompilerLock()
