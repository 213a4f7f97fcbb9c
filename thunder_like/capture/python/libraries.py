"""The Python functions that are better called than stepped through."""

import sys
import types
from typing import Any

from thunder_like import torch_internals
from thunder_like.ir import Obstacle

# The rest of the standard library mostly ends in system calls, each of which would be a break.
_TRACED_LIBRARY = {
    "_collections_abc", "abc", "collections", "contextlib", "copy", "copyreg", "dataclasses",
    "enum", "functools", "numbers", "operator", "types", "typing", "weakref",
}  # fmt: skip
# These two hold the beginnings of qualified names. The second makes exceptions to both rules.
_NATIVE = (
    "numpy.", "scipy.", "pandas.", "matplotlib.", "PIL.", "tqdm.", "sympy.", "sklearn.", "rich.",
    "wandb.", "torch._dynamo.", "torch._functorch.", "torch._higher_order_ops.",
    "torch._inductor.", "torch._tensor_str.", "torch.autograd.backward", "torch.autograd.grad.",
    "torch.autograd.functional.", "torch.autograd.graph.", "torch.cuda.",
    "torch.distributed.fsdp.", "torch.distributed.tensor.", "torch.distributed.distributed_c10d.",
    "torch.export.", "torch.onnx.export.", "torch.profiler.", "torch.random.",
    "torch.serialization.", "torch.utils.checkpoint.", "torch.utils.data.",
    "torch.utils.hooks.BackwardHook.", "torch.utils.tensorboard.",
)  # fmt: skip
_TRACED_FUNCTIONS = (
    "inspect.is", "inspect.unwrap", "inspect.Signature.parameters", "inspect.Parameter.",
    "inspect._has_code_flag", "inspect._has_coroutine_mark",
    "inspect.Signature.return_annotation", "logging.Logger.debug", "logging.Logger.info",
    "os._Environ.", "os._createenviron.", "os._create_environ_mapping.", "os.getenv.",
    "torch._dynamo.decorators.graph_break", "torch.utils.checkpoint.checkpoint_sequential.",
    "torch._functorch.functional_call.functional_call.", "torch._functorch.vmap._check_randomness",
    "torch._functorch.apis._wraps_without_dynamo_attrs.",
    *(
        f"torch._functorch.{module}.{name}."
        for module in ("apis", "eager_transforms") for name in torch_internals.TRANSFORM_MAKERS
    ),
)  # fmt: skip
# What calls of native functions are for, by the beginnings of their qualified names.
_PURPOSES = {
    Obstacle.OUTPUT: (
        "builtins.print.", "_io.", "logging.", "_warnings.", "warnings.", "pprint.", "tqdm.",
        "rich.", "wandb.", "matplotlib.", "torch._tensor_str.", "torch.utils.tensorboard.",
    ),
    Obstacle.SYSTEM: ("random.", "_random.", "numpy.random.", "time.", "datetime.", "uuid."),
    Obstacle.NUMPY: ("numpy.", "scipy."),
    Obstacle.BACKWARD: ("torch.autograd.backward.", "torch.autograd.grad."),
    Obstacle.WHOLE_FUNCTION: ("torch._functorch.", "torch._higher_order_ops."),
    Obstacle.OTHER: ("torch.", "builtins."),
}  # fmt: skip


def runs_natively(function: types.FunctionType) -> bool:
    module = str(function.__globals__.get("__name__"))
    name = f"{module}.{function.__code__.co_qualname}."
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names and package not in _TRACED_LIBRARY:
        is_library = vars(sys.modules.get(module, sys)) is function.__globals__
        return is_library and not name.startswith(_TRACED_FUNCTIONS)
    is_native = name.startswith(_NATIVE) and not name.startswith(_TRACED_FUNCTIONS)
    return is_native or torch_internals.is_marked_native(function)


def obstacle_of(function: Any) -> Obstacle:
    """For a function that is native code, or that `runs_natively`."""
    if type(function) is types.FunctionType and torch_internals.is_marked_native(function):
        return Obstacle.ASKED_FOR
    owner = getattr(function, "__objclass__", type(getattr(function, "__self__", None)))
    name = f"{getattr(function, '__module__', None) or owner.__module__}.{function.__qualname__}."
    purposes = (purpose for purpose, starts in _PURPOSES.items() if name.startswith(starts))
    return next(purposes, Obstacle.NATIVE_CODE)


def run_transform(function: Any, args: Any, kwargs: Any) -> Any:
    """Every call of a transform of `torch.func` is traced as a call of this."""
    return function(*args, **kwargs)
