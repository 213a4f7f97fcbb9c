"""Finds out, before the first kernel, whether generated code works in this process."""

import ctypes
import functools
import math
import warnings

import torch

from thunder_like import private_names, torch_internals
from thunder_like.executors.cpu.native import compiler, launch
from thunder_like.executors.cpu.native.emitter import Value
from thunder_like.executors.cpu.native.target import host_target
from thunder_like.ir.verify import is_strict

_ADVICE = "`python -m thunder_like check` prints what a bug report needs."


def can_launch() -> bool:
    """It warns once if not, and once if kernels would have fewer threads than torch."""
    if not _works():
        return False
    if (reason := launch.why_one_thread()) and torch.get_num_threads() > 1:
        _warn_of_one_thread(reason)
    return True


@functools.cache
def _warn_of_one_thread(reason: str) -> None:
    warnings.warn(
        f"thunder_like's CPU kernels run on one thread where torch has {torch.get_num_threads()}, "
        f'because {reason}. `executors=["torch"]` may be faster.',
        stacklevel=1,
    )


@functools.cache
def _works() -> bool:
    if private_names.why_without(private_names.CPU_KERNELS):
        return False
    try:
        _prove()
    except Exception as error:
        if is_strict():
            raise
        cause = f"{type(error).__name__}: {str(error).strip()}"
        message = "thunder_like leaves the CPU's work to torch, because its kernels cannot run"
        warnings.warn(f"{message} ({cause}). {_ADVICE}", stacklevel=1)
        return False
    return True


def _prove() -> None:
    """The kernel uses each kind of address that a linker fills in: data, a function, a constant."""
    kernel = launch.Kernel(host_target())
    results, number = kernel.pointer("double"), kernel.real()
    kernel.declarations["none"] = "@none = external global i64"
    address = kernel.cast("ptrtoint", Value(kernel, "ptr", 1, "@none"), "i64")
    kernel.store(results, kernel.cast("sitofp", address, "double"))
    kernel.store(results + 1, kernel.call("log2", "double", number) * math.pi)
    code = compiler.load(str(kernel), "kernel", kernel.target, {"none": id(None)})
    wanted = [id(None), 2 * math.pi]

    # First without the launcher, which follows such addresses and would crash on a wrong one.
    found = (ctypes.c_double * 2)()
    arguments = (ctypes.c_int64 * 2)(ctypes.addressof(found))
    ctypes.c_double.from_buffer(arguments, 8).value = 4.0
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, *[ctypes.c_int64] * 3)
    signature(code.address)(arguments, 0, 1, 0)
    if list(found) != wanted:
        raise RuntimeError("the linker gave a kernel wrong addresses")

    with torch_internals.compiler_context(), torch_internals.without_transforms():
        tensor = torch.zeros(2, dtype=torch.float64, device="cpu")
        launch.launcher(code, manner=launch.Manner())(1, tensor, 4.0)
        if tensor.tolist() != wanted:
            raise RuntimeError("the launcher gave a kernel wrong arguments")
