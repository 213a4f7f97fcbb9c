"""The ways in which tracing comes to a stop, beyond a plain `Unsupported`."""

from collections.abc import Callable
from typing import Any

from thunder_like.interpreter import Raised
from thunder_like.ir import Obstacle, Unsupported


class Failed(Unsupported):
    """A call failed while it was traced. Only running it natively shows whose fault that is."""


class Earlier(Exception):
    """The segment must end at this step. See Note [Breaking earlier]."""

    def __init__(
        self, step: int, reason: str, obstacle: Obstacle = Obstacle.OTHER, failed: bool = False
    ) -> None:
        super().__init__(reason)
        self.step, self.obstacle, self.failed = step, obstacle, failed


class WithoutReplay(Exception):
    """Tracing must start again and step through every layer, to get autograd's whole graph."""


class NotPlain(Unsupported):
    """Native code could run the program's own code on this value, or would see a stand-in."""


class Unreadable(Unsupported):
    """A container is too long or too changeable to guard. The program's own step runs natively."""


class Unbuildable(Unsupported):
    """A fresh value cannot leave the trace, so the call that made it must run natively."""

    def __init__(self, value: Any, reason: str) -> None:
        super().__init__(reason)
        self.identity = id(value)


def natively(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function on fresh values. What it raises, the program raises."""
    try:
        return function(*args, **kwargs)
    except Unsupported:
        raise
    except Exception as error:
        error.__context__ = None  # it would be what the compiler's caller is handling
        raise Raised(error.with_traceback(None)) from None
