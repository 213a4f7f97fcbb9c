"""Takes back a trace's early writes when a later line raises. See Note [Writing early]."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator

_undoings: contextvars.ContextVar[list[Callable[[], object]]] = contextvars.ContextVar("undoings")


@contextlib.contextmanager
def undone_on_error() -> Iterator[None]:
    undoings: list[Callable[[], object]] = []
    token = _undoings.set(undoings)
    try:
        yield
    except Exception:
        for undo in reversed(undoings):
            undo()
        raise
    finally:
        _undoings.reset(token)


def on_error(undo: Callable[[], object]) -> None:
    """For the function of a symbol that is tagged `UNDOABLE`."""
    _undoings.get().append(undo)
