"""`minify`: from a call that goes wrong to the executor and the few lines that show it."""

from thunder_like.tools.minifying.checking import check, filled, scattered
from thunder_like.tools.minifying.search import Fault, minify

__all__ = ["Fault", "check", "filled", "minify", "scattered"]
