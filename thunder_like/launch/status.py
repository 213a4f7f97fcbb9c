"""Why a kernel stopped before it was done."""

import enum
from typing import NoReturn


class Status(enum.IntEnum):
    """A kernel returns one of these, or 0."""

    BAD_INDEX = 1
    POOL_FULL = 2
    NOT_FINITE = 3  # infinities and NaNs would not spread as they do in eager
    TOO_DENSE = 4  # there are too few zeros for skipping them to pay
    NO_MEMORY = 5


class Declined(Exception):
    """A kernel cannot do this call's work, through no fault of the user's. It has the `Status`."""


def raise_for(status: int) -> NoReturn:
    if status == Status.BAD_INDEX:
        raise IndexError("index out of range")
    if status == Status.NO_MEMORY:
        raise MemoryError("a kernel could not get its working memory")
    raise Declined(Status(status))
