"""Finds C functions in the libraries that torch has loaded."""

import ctypes
import functools
import sys
from typing import Any

import torch


@functools.cache
def torch_symbol(name: str) -> int:
    """The address of the C function that torch itself would call by this name, or 0."""
    function: Any = next((getattr(x, name) for x in _libraries() if hasattr(x, name)), None)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _libraries() -> list[ctypes.CDLL]:
    if sys.platform == "win32":
        # A search here does not go on to what a library depends on. None may be loaded anew, since
        # a second copy of OpenMP ends the process.
        find = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)(
            ("GetModuleHandleW", ctypes.WinDLL("kernel32"))
        )
        names = "torch_cpu", "c10", "libiomp5md", "libomp"
        return [ctypes.CDLL(name, handle=handle) for name in names if (handle := find(name))]
    # On Linux a preloaded library, such as Intel's OpenMP, comes before those that torch needs.
    preloaded = [ctypes.CDLL(None)] if sys.platform == "linux" else []
    return [*preloaded, ctypes.CDLL(torch._C.__file__)]
