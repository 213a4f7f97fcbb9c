"""Triton itself. It is imported only when a kernel is needed, since a CPU has no use for it."""

import functools
import importlib
import linecache
import threading
from typing import Any

from torch.torch_version import TorchVersion

from thunder_like.executors.triton.elements import PRELUDE
from thunder_like.executors.triton.kernels import Kernel, Variant

OLDEST = "3.6"
HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""

_reading = threading.RLock()


@functools.cache
def is_available() -> bool:
    try:
        version = importlib.import_module("triton").__version__
    except ImportError:
        return False
    return bool(TorchVersion(version) >= OLDEST)


def load() -> Any:
    if not is_available():
        raise ImportError(
            f"the triton executor needs Triton {OLDEST} or newer, which torch's builds for GPUs "
            "install on Linux. Otherwise run `pip install triton`"
        )
    return importlib.import_module("triton")


def is_interpreting() -> bool:
    return bool(load().knobs.runtime.interpret)


@functools.cache
def function_of(kernel: Kernel) -> Any:
    """Triton reads a function's source through `inspect`, which looks in `linecache`."""
    text = "\n\n".join([HEADER, PRELUDE, kernel.source])
    file = f"<thunder_like {kernel.name}>"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    namespace = {"__name__": __name__}
    exec(compile(text, file, "exec"), namespace)
    return namespace[kernel.name]


def constants_of(variant: Variant) -> dict[str, Any]:
    language = importlib.import_module("triton.language")
    offset = language.int64 if variant.is_wide else language.int32
    return {"ROWS": variant.rows, "COLUMNS": variant.columns, "OFFSET": offset}


@functools.cache
def _source_type() -> Any:
    """Python 3.11's `ast.parse` fails if two threads are in it, so they take turns to read source.

    They lose nothing by that, since these steps hold the interpreter's lock anyway.
    """
    base: Any = load().compiler.ASTSource

    def in_turn(method: Any) -> Any:
        def locked(*args: Any, **kwargs: Any) -> Any:
            with _reading:
                return method(*args, **kwargs)

        return locked

    return type("Source", (base,), {n: in_turn(getattr(base, n)) for n in ("hash", "make_ir")})


def compile_variant(variant: Variant, target: Any) -> Any:
    """Machine code for any GPU, present or not. Triton keeps it in its cache on disk."""
    triton, kernel = load(), variant.kernel
    pointers, floats, integers = kernel.parameters
    constants = constants_of(variant)
    signature = dict(zip(pointers, kernel.body.pointers * kernel.members, strict=True))
    signature |= dict.fromkeys(floats, "fp64")
    signature |= dict.fromkeys(integers, "i64" if variant.is_wide else "i32")
    signature |= dict.fromkeys(constants, "constexpr")
    factors = [16 if variant.is_aligned else 1] * len(pointers) + [1] * len(floats)
    attributes = {
        (place,): [["tt.divisibility", factor]]
        for place, factor in enumerate([*factors, *variant.factors])
        if factor > 1
    }
    options = {
        "num_warps": variant.warps,
        "num_stages": 1,
        "enable_fp_fusion": False,  # eager rounds a product before it adds it
        "enable_reflect_ftz": False,  # and keeps subnormal numbers
        "debug": True,  # keeps the checks of indices
        "sanitize_overflow": False,  # integers wrap around
    }
    source = _source_type()(function_of(kernel), signature, constants, attributes)
    return triton.compile(source, target=target, options=options)
