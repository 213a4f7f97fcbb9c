"""Where some frames are in the user's program."""

import functools
import os
from collections.abc import Sequence
from types import CodeType
from typing import NamedTuple

import torch

from thunder_like.interpreter import Code, Frame
from thunder_like.ir import Location

_OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep

Step = tuple[CodeType, int]  # an instruction, by its function and its position there


class Site(NamedTuple):
    location: Location
    step: Step  # of the innermost function, which may be one of torch's below that line

    @property
    def function(self) -> str:
        return self.step[0].co_qualname


@functools.lru_cache(maxsize=8192)
def _interest(code: Code) -> int:
    """People want to see their own line; failing that, torch's; and never ours."""
    file = code.original.co_filename
    if file.startswith((_OWN_FOLDER, "<frozen")) or file.endswith("contextlib.py"):
        return 0
    return 1 if file.startswith(_TORCH_FOLDER) else 2


def is_own(code: Code) -> bool:
    return _interest(code) == 0


def locate(frames: Sequence[Frame]) -> Location | None:
    best, interest = None, 0
    for frame in reversed(frames):
        if (own := _interest(frame.code)) > interest:
            best, interest = frame, own
            if interest == 2:
                break
    return None if best is None else Location(best.code.original.co_filename, best.line)


def site_of(frames: Sequence[Frame]) -> Site | None:
    """That of the instruction that is running."""
    inner = shown = None
    for frame in reversed(frames):
        interest = _interest(frame.code)
        if interest and inner is None:
            inner = frame
        if interest == 2:
            shown = frame
            break
    if inner is None:
        return None
    shown = shown or inner
    return _site(shown.code, shown.position, inner.code, inner.position)


@functools.lru_cache(maxsize=8192)
def _site(shown: Code, shown_position: int, code: Code, position: int) -> Site:
    """Each layer of a model has guards at the same sites."""
    line = shown.instructions[max(shown_position - 1, 0)].line
    return Site(Location(shown.original.co_filename, line), (code.original, position - 1))
