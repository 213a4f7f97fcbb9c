"""Runs kernels on CPU tensors in Triton's interpreter, so that they can be tested with no GPU.

The interpreter has no `libdevice`, truncates to bfloat16, skips assertions, gives a comparison the
type of its operands, and cannot invert a uint8. That is mended here, for the length of a launch, so
the kernels are the very ones that a GPU gets.
"""

import contextlib
import dataclasses
import functools
import importlib
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from thunder_like import torch_internals
from thunder_like.executors.triton import elements, library
from thunder_like.executors.triton.devices import Device
from thunder_like.executors.triton.kernels import Kernel, schedule
from thunder_like.executors.triton.machine import Machine
from thunder_like.executors.triton.plans import SizedKernel
from thunder_like.launch.memory import Memory

_lock = threading.Lock()  # the interpreter keeps its state in globals


class Interpreter(Device):
    def __init__(self) -> None:
        # A program takes milliseconds, and with few processors reductions are split into few.
        self.machine = Machine(processors=2)
        self.memory = Memory(torch_internals.empty_strided_cpu)

    def launcher(self, sized: SizedKernel) -> tuple[Callable[..., None], None]:
        return functools.partial(self._run, sized.kernel), None

    def _run(self, kernel: Kernel, tensors: Sequence[Any], sizes: Any, *floats: float) -> None:
        variant, programs, integers = schedule(kernel, sizes, True, self.machine)
        function = library.function_of(kernel)
        with _lock, torch_internals.compiler_context(), _mended(function.fn.__globals__):
            tensors = [x.detach() for x in tensors]
            function[(programs,)](*tensors, *floats, *integers, **library.constants_of(variant))


@contextlib.contextmanager
def _mended(namespace: dict[str, Any]) -> Iterator[None]:
    numpy = importlib.import_module("numpy")
    module: Any = importlib.import_module("triton.runtime.interpreter")
    builder, language = module.interpreter_builder, module.tl
    cast, binary, reduce = builder.cast_impl, builder.binary_op, module.ReduceOps.apply_impl

    def by_torch(function: Any, *operands: Any) -> Any:
        data = function(*(torch.from_numpy(numpy.array(x.handle.data)) for x in operands))
        like = max(operands, key=lambda x: x.handle.data.size)
        kind = language.block_type(like.dtype, [*data.shape]) if like.shape else like.dtype
        return language.tensor(module.TensorHandle(data.numpy(), like.dtype), kind)

    def rounding(value: Any, kind: Any) -> Any:
        if language.bfloat16 not in (value.dtype.scalar, kind.scalar):
            return cast(value, kind)
        data = torch.from_numpy(numpy.array(value.data))
        is_narrowing = kind.scalar == language.bfloat16
        data = (
            data.bfloat16().view(torch.uint16)
            if is_narrowing
            else data.view(torch.bfloat16).float()
        )
        return module.TensorHandle(data.numpy(), kind.scalar)

    def typed(left: Any, right: Any, function: Any) -> Any:
        if function.__name__.endswith(("equal", "less", "greater")):
            return module.TensorHandle(function(left.data, right.data), language.int1)
        return binary(left, right, function)

    def all_ones(kind: Any) -> Any:
        return module.TensorHandle(~builder.get_null_value(kind).data, kind.scalar)

    def at_once(self: Any, tiles: Any) -> Any:
        """It would call our maximum and minimum element by element."""
        function = {"maximum": numpy.max, "minimum": numpy.min}.get(self.combine_fn.__name__)
        return self.min_max(tiles[0], function) if function else reduce(self, tiles)

    def check(condition: Any, message: str, *rest: Any) -> None:
        if not condition.data.all():
            raise IndexError(message)

    names = {name: name for name in (*elements.LIBRARY, "pow")} | {"nearbyint": "round"}
    functions = {own: functools.partial(by_torch, getattr(torch, x)) for own, x in names.items()}
    namespace["libdevice"] = types.SimpleNamespace(**functions)
    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    methods: Any = {"cast_impl": rounding, "binary_op": typed, "get_all_ones_value": all_ones}
    with (
        numpy.errstate(all="ignore"),
        mock.patch.multiple(builder, create_assert=check, options=options, **methods),
        mock.patch.object(module.ReduceOps, "apply_impl", at_once),
    ):
        yield
