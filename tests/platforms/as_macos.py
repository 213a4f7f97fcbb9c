"""A plugin for pytest on Linux for Arm, which makes every kernel a Mach-O object for a Mac.

The two systems call functions alike in all that kernels use, so the code runs.
"""

import ctypes
import functools
import struct

from llvmlite import binding

from thunder_like.executors.cpu.native import compiler

_SYMBOL_TABLE, _UNDEFINED = 2, 1


def undefined_names(image):
    assert image.startswith(b"\xcf\xfa\xed\xfe"), "it is not Mach-O"
    assert b"__compact_unwind" not in image  # which only a Mac could register
    command = 32
    while (header := struct.unpack_from("6I", image, command))[0] != _SYMBOL_TABLE:
        command += header[1]
    _, _, symbols, count, strings, _ = header
    entries = [struct.unpack_from("IB", image, symbols + 16 * n) for n in range(count)]
    starts = [strings + start for start, kind in entries if kind == _UNDEFINED]
    return [image[start : image.index(0, start)].decode() for start in starts]


def link(image, name, imports, usual=compiler._link):
    """A linker for macOS starts only on a Mac, so the underscores of its names are added here."""
    addresses = {
        each: imports.get(each[1:])
        or ctypes.cast(ctypes.CDLL(None)[each[1:]], ctypes.c_void_p).value
        for each in undefined_names(image)
    }
    library = usual(image, f"_{name}", addresses)
    return type("Library", (dict,), {"close": library.close})({name: library[f"_{name}"]})


# With "apple" in it, products would go to the libraries and fewer kernels would run.
binding.get_process_triple = lambda: "arm64-unknown-darwin24.0.0"
binding.get_host_cpu_features = dict
compiler._link = link
compiler._linker = functools.cache(lambda: binding.create_lljit_compiler(use_jit_link=True))
compiler.keep_forever(compiler._llvm() and compiler._linker())
