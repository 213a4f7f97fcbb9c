"""The line of the user's program that some frames are at."""

import functools
import os
from collections.abc import Sequence

import torch

from thunder_like.interpreter import Code, Frame
from thunder_like.ir import Location

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep


@functools.lru_cache(maxsize=8192)
def _interest(code: Code) -> int:
    """People want to see their own line; failing that, torch's; and never ours."""
    file = code.original.co_filename
    if file.startswith((_OWN_FOLDER, "<frozen")) or file.endswith("contextlib.py"):
        return 0
    return 1 if file.startswith(_TORCH_FOLDER) else 2


def locate(frames: Sequence[Frame]) -> Location | None:
    best, interest = None, 0
    for frame in reversed(frames):
        if _interest(frame.code) > interest:
            best, interest = frame, _interest(frame.code)
            if interest == 2:
                break
    return None if best is None else Location(best.code.original.co_filename, best.line)
