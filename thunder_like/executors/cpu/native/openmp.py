"""Generated code starts its threads through torch's own OpenMP, so that the two never compete."""

import ctypes
import functools

from thunder_like.executors.cpu.native.emitter import Function, Value
from thunder_like.executors.cpu.native.libraries import torch_symbol

# GNU's library has only the first. LLVM's and Intel's have both, but on Windows only the second.
_GNU_FORK, _INTEL_FORK = "GOMP_parallel", "__kmpc_fork_call"
_QUERIES = ("omp_get_thread_num", "omp_get_num_threads")
# Intel's `ident_t`, which says where in the source a parallel region is.
_LOCATION = """\
@source = private constant [23 x i8] c";unknown;unknown;0;0;;\\00"
@location = private global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 22, ptr @source}"""


@functools.cache
def functions() -> dict[str, int]:
    """Those that a launcher imports. There are none if torch has no OpenMP that we know."""
    fork = _GNU_FORK if torch_symbol(_GNU_FORK) else _INTEL_FORK
    found = {name: torch_symbol(name) for name in (fork, *_QUERIES)}
    return found if all(found.values()) else {}


@functools.cache
def core_count() -> int:
    """How many threads can run at once."""
    address = torch_symbol("omp_get_num_procs")
    return int(ctypes.CFUNCTYPE(ctypes.c_int)(address)()) if address else 1


def new_worker() -> tuple[Function, Value]:
    """The function that every thread runs, and the pointer that `fork` passes to it."""
    worker = Function("work", "void", ["ptr"] * (1 if _GNU_FORK in functions() else 3))
    return worker, worker.parameters[-1]


def thread_and_team(worker: Function) -> tuple[Value, Value]:
    thread, team = (worker.cast("sext", worker.call(name, "i32"), "i64") for name in _QUERIES)
    return thread, team


def fork(function: Function, argument: Value, threads: Value) -> None:
    """Run the worker and wait for it. `threads` must be torch's count, which is OpenMP's default.

    With a smaller team, GNU's library would end the idle threads.
    """
    worker = Value(function, "ptr", 1, "@work")
    if _GNU_FORK in functions():
        team, flags = function.cast("trunc", threads, "i32"), function.constant(0, "i32")
        function.call(_GNU_FORK, "void", worker, argument, team, flags)
        return
    parameters = "(ptr, i32, ptr, ...)"
    function.declarations[_INTEL_FORK] = f"declare void @{_INTEL_FORK}{parameters}\n{_LOCATION}"
    arguments = f"(ptr @location, i32 1, {worker}, {argument})"
    function.emit(f"call void {parameters} @{_INTEL_FORK}{arguments}")
