"""Makes interpreted frames visible to native code: in tracebacks, warnings and `sys.exc_info`."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.interpreter.frames import Frame
from thunder_like.interpreter.instructions import Code

_CALLER = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
# An entry of a line table: one instruction, on the same line, without columns.
_SAME_LINE = bytes([0b1110_1000, 0])


@functools.lru_cache(maxsize=4096)
def _caller_code(code: Code, line: int) -> types.CodeType:
    original = code.original
    return _CALLER.replace(
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=line,
        co_linetable=_SAME_LINE * (len(_CALLER.co_code) // 2),
    )


def call_from(
    frame: Frame,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    handled: BaseException | None = None,
) -> Any:
    """Call a function from a real frame that has this one's file, line and globals."""
    caller = types.FunctionType(_caller_code(frame.code, frame.line), frame.globals)
    if handled is None:
        return caller(function, args, kwargs)
    traceback, context = handled.__traceback__, handled.__context__
    try:
        raise handled
    except BaseException:
        handled.__traceback__, handled.__context__ = traceback, context
        return caller(function, args, kwargs)


def drop_own_frames(error: BaseException) -> None:
    """Remove the interpreter's frames, and that of `call_from`, from the top of a traceback."""
    traceback = error.__traceback__
    while traceback is not None and traceback.tb_frame.f_code.co_code != _CALLER.co_code:
        traceback = traceback.tb_next
    error.__traceback__ = traceback and traceback.tb_next


def add_to_traceback(error: BaseException, frame: Frame) -> None:
    real = call_from(frame, sys._getframe, (), {})
    error.__traceback__ = types.TracebackType(error.__traceback__, real, real.f_lasti, frame.line)
