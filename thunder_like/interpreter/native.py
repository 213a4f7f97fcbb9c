"""Makes interpreted frames visible to native code: in tracebacks, warnings and `sys.exc_info`."""

import functools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

from thunder_like.interpreter.frames import Frame
from thunder_like.interpreter.instructions import NULL, Code, Operation
from thunder_like.interpreter.semantics import call_unpacked

_CALLER = (lambda function, args, kwargs: function(*args, **kwargs)).__code__
# A generator's frame refers to no caller, so a traceback made of these keeps nothing alive.
_IDLER = (lambda: (yield)).__code__
# An entry of a line table: one instruction, on the same line, without columns.
_SAME_LINE = bytes([0b1110_1000, 0])
# Enough for the `stacklevel` of warnings and logging, which is all that looks further up.
_MOST_CALLERS = 5
_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


@functools.lru_cache(maxsize=4096)
def _placed(template: types.CodeType, code: Code, line: int) -> types.CodeType:
    original = code.original
    return template.replace(
        co_filename=original.co_filename,
        co_name=original.co_name,
        co_qualname=original.co_qualname,
        co_firstlineno=line,
        co_linetable=_SAME_LINE * (len(template.co_code) // 2),
    )


def _impersonating(frame: Frame, template: types.CodeType) -> types.FunctionType:
    """A real function that has the frame's file, name, line and globals."""
    return types.FunctionType(_placed(template, frame.code, frame.line), frame.globals)


def _is_helper(frame: Frame) -> bool:
    """CPython does in C what our own functions do, and so shows no frame for it."""
    return frame.code.original.co_filename.startswith(_OWN_FOLDER)


def call_from(
    frames: Sequence[Frame],
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    handled: BaseException | None,
) -> Any:
    """Call a function from real frames that look like the innermost of these."""
    top = frames[-1]
    is_call = top.code.instructions[top.position - 1].operation is Operation.CALL
    if function is call_unpacked:
        first, second, args, *rest = args
        function, is_call = second if first is NULL else first, True
        kwargs = rest[0] if rest and rest[0] is not NULL else {}
    callers = [x for x in frames[-_MOST_CALLERS:] if not _is_helper(x)] if is_call else []
    for frame in reversed(callers or [top]):
        function, args, kwargs = _impersonating(frame, _CALLER), (function, args, kwargs), {}
    if handled is None:
        return function(*args)
    traceback, context = handled.__traceback__, handled.__context__
    try:
        raise handled
    except BaseException:
        handled.__traceback__, handled.__context__ = traceback, context
        return function(*args)


def drop_own_frames(error: BaseException) -> None:
    """Remove the interpreter's frames, and those of `call_from`, from the top of a traceback."""
    traceback = error.__traceback__
    for is_caller in (False, True):
        while traceback and (traceback.tb_frame.f_code.co_code == _CALLER.co_code) is is_caller:
            traceback = traceback.tb_next
    error.__traceback__ = traceback


def add_to_traceback(error: BaseException, frame: Frame) -> None:
    if _is_helper(frame):
        return
    real = _impersonating(frame, _IDLER)().gi_frame
    error.__traceback__ = types.TracebackType(error.__traceback__, real, 0, frame.line)
