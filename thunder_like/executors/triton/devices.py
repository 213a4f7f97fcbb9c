"""Compiles kernels side by side for a GPU, and launches them."""

import abc
import functools
import importlib
import operator
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from thunder_like import torch_internals
from thunder_like.executors.triton import library
from thunder_like.executors.triton.kernels import Kernel, Variant, schedule
from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.plans import SizedKernel
from thunder_like.launch.memory import Memory

_MOST_SCHEDULES = 1024  # for one launch: there is one for each set of sizes
_address = torch.Tensor.data_ptr
_workers = functools.cache(lambda: ThreadPoolExecutor(os.cpu_count(), "thunder_like_triton"))


def in_background(work: Callable[..., Any], *args: Any) -> Future[Any]:
    """Work starts in the order given, so it may wait for any that was given before it."""
    return _workers().submit(work, *args)


@functools.cache
def start_triton() -> Future[Any]:
    """Triton first hashes all of its own code, for its cache. Each thread would do so again."""
    return in_background(importlib.import_module("triton.runtime.cache").triton_key)


class Device(abc.ABC):
    machine: Machine
    memory: Memory

    @abc.abstractmethod
    def launcher(self, sized: SizedKernel) -> tuple[Callable[..., None], Future[Any] | None]:
        """A function of the tensors, the sizes and the floats, and its compilation."""

    def selected_for(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function


class Gpu(Device):
    def __init__(self, index: int) -> None:
        self._index = index
        properties = torch.cuda.get_device_properties(index)
        self.machine = Machine(properties.multi_processor_count, properties.warp_size)
        self.memory = Memory(torch_internals.empty_strided_cuda())
        self._binaries: dict[Variant, Future[Any]] = {}
        self._started = start_triton()
        self._target = in_background(self._start)

    def _start(self) -> Any:
        with torch.cuda.device(self._index):
            return library.load().runtime.driver.active.get_current_target()

    def _build(self, variant: Variant) -> Any:
        self._started.result()
        binary = library.compile_variant(variant, self._target.result())
        with torch.cuda.device(self._index):
            torch.cuda.current_stream().query()  # gives this thread the device's context
            return binary.run, binary

    def _binary(self, variant: Variant) -> Future[Any]:
        if variant not in self._binaries:
            library.function_of(variant.kernel)
            self._binaries[variant] = in_background(self._build, variant)
        return self._binaries[variant]

    def launcher(self, sized: SizedKernel) -> tuple[Callable[..., None], Future[Any]]:
        prepare = functools.lru_cache(_MOST_SCHEDULES)(
            functools.partial(self._prepare, sized.kernel)
        )
        reduce, either = functools.reduce, operator.or_
        index, current_stream = self._index, torch_internals.raw_stream_getter()

        def run(tensors: Sequence[Any], sizes: tuple[int, ...], *floats: float) -> None:
            pointers, stream = [*map(_address, tensors)], current_stream(index)
            start, programs, code, metadata, rest = prepare(
                sizes, not reduce(either, pointers) & 15
            )
            if not all(pointers):
                raise RuntimeError("a tensor has elements, but its storage has been freed")
            start(
                programs, 1, 1, stream, code, metadata, None, None, None, *pointers, *floats, *rest
            )

        return run, self._binary(schedule(sized.kernel, sized.sizes, True, self.machine).variant)

    def _prepare(self, kernel: Kernel, sizes: tuple[int, ...], is_aligned: bool) -> Any:
        variant, programs, integers = schedule(kernel, sizes, is_aligned, self.machine)
        start, binary = self._binary(variant).result()
        rest = (*integers, *library.constants_of(variant).values())
        return start, programs, binary.function, binary.packed_metadata, rest

    def selected_for(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Kernels and allocations go to the current device."""
        if torch.cuda.device_count() == 1:
            return function
        index, current = self._index, torch.cuda.current_device

        def selecting(*inputs: Any) -> Any:
            if current() == index:
                return function(*inputs)
            with torch.cuda.device(index):
                return function(*inputs)

        return selecting


gpu = functools.cache(Gpu)
