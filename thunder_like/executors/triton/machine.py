"""What the rules for kernels need to know of a GPU."""

from typing import NamedTuple


class Machine(NamedTuple):
    """The defaults are an H100's. Rules use them where there is no GPU to ask."""

    processors: int = 132  # streaming multiprocessors, or compute units
    warp_size: int = 32
