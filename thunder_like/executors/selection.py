"""Executors by name, and the default chain."""

import functools
from collections.abc import Callable, Iterable, Sequence

from thunder_like.executors.base import Executor
from thunder_like.executors.cpu import CpuExecutor
from thunder_like.executors.cpu.native.proof import can_launch
from thunder_like.executors.eager import TorchExecutor
from thunder_like.executors.nvfuser import NvFuserExecutor
from thunder_like.executors.nvfuser import library as nvfuser
from thunder_like.executors.torch_compile import TorchCompileExecutor
from thunder_like.executors.triton import TritonExecutor
from thunder_like.executors.triton import library as triton
from thunder_like.ir import Trace

_MAKERS: dict[str, Callable[[], Executor]] = {
    "nvfuser": NvFuserExecutor,
    "triton": TritonExecutor,
    "cpu": CpuExecutor,
    "torch_compile": TorchCompileExecutor,
    "torch": TorchExecutor,
}


@functools.cache
def _named(name: str) -> Executor:
    if name not in _MAKERS:
        raise ValueError(f"unknown executor {name!r}; the executors are {', '.join(_MAKERS)}")
    return _MAKERS[name]()


def resolve(executors: Iterable[str | Executor]) -> tuple[Executor, ...]:
    """The chain that a user asked for, ending with `torch`."""
    if isinstance(executors, str | Executor):
        raise TypeError(f"`executors` is a list, such as [{executors!r}]")
    chain = [_named(item) if isinstance(item, str) else item for item in executors]
    for executor in chain:
        if not isinstance(executor, Executor):
            raise TypeError(
                f"{executor!r} is neither an Executor nor one of the names {', '.join(_MAKERS)}"
            )
    last = _named("torch")
    return (*(executor for executor in dict.fromkeys(chain) if executor is not last), last)


def default_chain(trace: Trace) -> Sequence[Executor]:
    types = {x.device.type for line in trace.lines for x in line.outputs}
    if "cuda" not in types:
        return resolve(["cpu"] if types == {"cpu"} else [])
    # What little a CUDA program does on the host is not worth LLVM or a C++ compiler.
    fuser: str | Executor = "triton" if triton.is_available() else TorchCompileExecutor({"cuda"})
    return resolve([*["nvfuser"] * nvfuser.is_available(), fuser])


def usable(chain: Sequence[Executor]) -> Sequence[Executor]:
    """The chain without the CPU executor, if its kernels cannot run in this process."""
    others = tuple(executor for executor in chain if not isinstance(executor, CpuExecutor))
    return chain if len(others) == len(chain) or can_launch() else others


def name_if_built_in(executor: Executor) -> str | Executor:
    is_built_in = executor.name in _MAKERS and _named(executor.name) is executor
    return executor.name if is_built_in else executor
