"""How a program or a file is refused."""

import contextlib
from collections.abc import Iterator

from thunder_like.ir.symbols import printable

_LONGEST_CAUSE = 300


class ExportError(ValueError):
    """A program cannot be exported, or a file cannot be loaded."""


def refusal(file: str, cause: str) -> ExportError:
    """The cause may quote the file, which can hold anything."""
    return ExportError(f"{file} cannot be loaded: {printable(cause[:_LONGEST_CAUSE])}")


@contextlib.contextmanager
def decoding(file: str) -> Iterator[None]:
    """Decoders take the format for granted. This names the file when that goes wrong."""
    try:
        yield
    except ExportError:
        raise
    except RecursionError:
        raise refusal(file, "it is malformed: its contents are nested too deeply") from None
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as e:
        raise refusal(file, f"it is malformed: {type(e).__name__}: {e}") from e
