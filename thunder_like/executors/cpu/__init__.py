"""The CPU executor: fused, vectorised and multithreaded kernels, with no C compiler."""

from thunder_like.executors.base import Executor


class CpuExecutor(Executor):
    def __init__(self) -> None:
        super().__init__("cpu")
