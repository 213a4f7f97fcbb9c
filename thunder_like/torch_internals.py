"""The private torch APIs that the project uses, so that a new release has one place to break.

Each goes through `find`, with the feature that needs it: see Note [Missing names]. The operators
of oneDNN are in `executors/cpu/onednn.py`.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from thunder_like.private_names import CPU_KERNELS, find

_C: Any = torch._C  # for what only some builds have
# These C++ helpers live in Dynamo's extension module, and using them does not import Dynamo.
_GUARDS = "_C._dynamo.guards"
_DISPATCH = "utils._python_dispatch"

# Attributes that are read from an object at hand, or whose values change.
for _path in (
    *(f"ops.aten.add.Tensor.{name}" for name in ("_op", "_op_dk")),
    *(f"Tensor.{name}" for name in ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")),
    "autograd.profiler._is_profiler_enabled",
    "autograd.forward_ad._current_level",
    "nn.parallel.DistributedDataParallel._active_ddp_module",
    *(
        f"nn.modules.module._global_{kind}_hooks"
        for kind in ("forward", "forward_pre", "backward", "backward_pre")
    ),
):
    find(_path)

GlobalStateGuard = find(f"{_GUARDS}.GlobalStateGuard")
OpOverload = find("_ops.OpOverload")
OpOverloadPacket = find("_ops.OpOverloadPacket")
TensorBase = find("_C.TensorBase", instead=torch.Tensor.__base__)
set_conjugate_bit = find("_C._set_conj")
no_torch_function = find("_C._disabled_torch_function_impl")
without_current_modes = find(f"{_DISPATCH}._disable_current_modes")
python_dispatcher = find("_C._EnablePythonDispatcher")
# In older releases, only the Python version of `matmul` takes symbolic sizes.
NEEDS_PYTHON_COMPOSITES = torch.__version__ < "2.14"  # it compares as a version
assert_later = find("_assert_async")  # an operator that raises unless its tensor is true
SCAN = find("_higher_order_ops.scan", "tracing `scan`")
# Older releases leave the stacked outputs along the first dimension.
SCAN_RESTORES_DIM = torch.__version__ >= "2.14"
_TorchDispatchMode: Any = find(f"{_DISPATCH}.TorchDispatchMode")


class DispatchMode(_TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps the handler in a function that imports Dynamo."""
        return False


_SCHEMA = find("ops.aten.add.Tensor._schema")
_HAS_SCHEMAS = not isinstance(_SCHEMA, type)  # or else it is a stand-in


def schema(operator: Any) -> Any:
    return operator._schema if _HAS_SCHEMAS else _SCHEMA


def fast_callable(operator: Any) -> Any:
    """The operator without its Python wrapper."""
    return getattr(operator, "_op", operator)


DispatchKey = find("_C.DispatchKey")
_has_kernel = find("_C._dispatch_has_kernel_for_dispatch_key")


def has_kernel(operator: Any, key: str) -> bool:
    return bool(_has_kernel(operator.name(), key))


def call_composite(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition of an operator that is made of other operators."""
    return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


make_wrapper_subclass = find("Tensor._make_wrapper_subclass")
# Before torch 2.14, only builds for GPUs have the first.
_set_access_error = getattr(_C, "_set_storage_data_ptr_access_error_msg", None)
_forbid_writing: Any = None if _set_access_error else find("_C._set_throw_on_mutable_data_ptr")


def make_wrapper(
    kind: type[torch.Tensor], shape: Sequence[Any], strides: Sequence[Any], **metadata: Any
) -> Any:
    """A tensor that has metadata and no data. C++ code that asks for its data raises."""
    wrapper = make_wrapper_subclass(kind, shape, strides, **metadata)
    if _set_access_error:
        _set_access_error(storage_address(wrapper), _NO_VALUES)
    else:
        _forbid_access(wrapper, _read_flag_offset())
    return wrapper


_NO_VALUES = "it needs a tensor's values"


def asked_for_values(error: Exception) -> bool:
    """Whether C++ code failed only because it was given a wrapper or a meta tensor to read."""
    signs = _NO_VALUES, "Cannot access data pointer", "got 1D meta Long tensor"
    return any(sign in str(error) for sign in signs)


def _forbid_access(tensor: torch.Tensor, read_flag_offset: int) -> None:
    _forbid_writing(tensor)
    ctypes.c_bool.from_address(storage_address(tensor) + read_flag_offset).value = True


@functools.cache
def _read_flag_offset() -> int:
    """Where a `c10::StorageImpl` says that reading must raise: next to the flag for writing."""
    with compiler_context():
        probe = torch.ones(2, device="cpu")
        fields = (ctypes.c_char * 72).from_address(storage_address(probe))
        before = bytes(fields)
        _forbid_writing(probe)
        # One flag says that there is some check, and the next that writing must raise.
        flipped = [
            i for i, pair in enumerate(zip(before, bytes(fields), strict=True)) if pair == (0, 1)
        ]
        if len(flipped) == 2 and flipped[0] + 1 == flipped[1]:
            _forbid_access(probe, flipped[1] + 1)
            try:
                probe.tolist()
            except RuntimeError:
                return flipped[1] + 1
    raise RuntimeError(f"torch {torch.__version__} cannot make a tensor without data safely")


@contextlib.contextmanager
def compiler_context() -> Iterator[None]:
    """Hide the caller's modes from the compiler's own use of torch."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        without_autocast(),
        without_overrides_or_modes(),
        without_current_modes(),
    ):
        yield


empty_strided_cpu = find(f"{_GUARDS}._empty_strided_cpu", CPU_KERNELS)
# (tensor, shape, strides, added offset): the same memory, unchecked and unknown to autograd.
reinterpret_tensor = find(f"{_GUARDS}._reinterpret_tensor")
# Takes a tuple of tensors.
increment_versions = find("_C._increment_version")
# The address of a C function from a tensor object to its data.
DATA_POINTER_FUNCTION = find(f"{_GUARDS}._torchinductor_pyobject_tensor_data_ptr", CPU_KERNELS)
# `c10::memoryProfilingEnabled`, as a linker knows it.
IS_PROFILING_MEMORY = "_ZN3c1022memoryProfilingEnabledEv"


def empty_strided_cuda() -> Any:
    """The function that allocates on the current GPU. Only builds for GPUs have these two."""
    return _C._dynamo.guards._empty_strided_cuda


def raw_stream_getter() -> Any:
    return _C._cuda_getCurrentRawStream


_copy_each = find("_foreach_copy_")


def copy_all(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """With few launches, which torch manages only for dense tensors of one dtype."""
    groups: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        groups.setdefault(source.dtype, []).append((destination, source))
    for pairs in groups.values():
        _copy_each([x for x, _ in pairs], [x for _, x in pairs])


def cache_sizes() -> tuple[int, int]:
    """The bytes of a core's first and second data caches. Either is 0 if it is not known."""
    if not hasattr(torch.cpu, "get_capabilities"):  # torch 2.10
        return _C._cpu._L1d_cache_size(), _C._cpu._L2_cache_size()
    known = torch.cpu.get_capabilities()
    return known.get("l1d_cache_size", 0), known.get("l2_cache_size", 0)


def arm_has_bfloat16() -> bool:
    if not hasattr(torch.cpu, "get_capabilities"):
        return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return bool(torch.cpu.get_capabilities().get("bf16"))


storage_address = find("_C._storage_address")


class StorageWords(NamedTuple):
    """Where a `c10::StorageImpl` keeps its memory. Filling them in gives an empty storage some.

    Unlike one from `torch.frombuffer` or DLPack, such a storage can be resized like any other.
    """

    data: int
    size: int  # in bytes
    deleter: int  # a C function
    context: int  # its argument


def storage_words() -> StorageWords | None:
    """None if a probe is not as expected. The last two's order depends on the C++ library."""
    probe = empty_strided_cpu((1237,), (1,), torch.uint8)
    words = (ctypes.c_int64 * 7).from_address(storage_address(probe))
    for found in (StorageWords(2, 6, 3, 4), StorageWords(2, 6, 4, 3)):
        places = words[found.data], words[found.context], words[found.size]
        if places == (probe.data_ptr(), probe.data_ptr(), 1237):
            return found
    return None


class TensorWords(NamedTuple):
    """The way from a tensor object to its number of elements, and to its storage's bytes."""

    implementation: int  # in the object: its `c10::TensorImpl`
    elements: int  # in that
    storage: int  # likewise
    storage_size: int


find("Tensor._cdata", CPU_KERNELS)


def tensor_words() -> TensorWords | None:
    """None if a probe is not as expected."""
    probe, in_storage = empty_strided_cpu((7, 11, 13), (143, 13, 1), torch.uint8), storage_words()
    outer = [*(ctypes.c_int64 * (TensorBase.__basicsize__ // 8)).from_address(id(probe))]
    inner = [*(ctypes.c_int64 * 22).from_address(probe._cdata)]
    wanted = [(outer, probe._cdata), (inner, probe.numel()), (inner, storage_address(probe))]
    if in_storage is None or any(words.count(word) != 1 for words, word in wanted):
        return None
    return TensorWords._make([*(words.index(word) for words, word in wanted), in_storage.size])


_convolution_backend = find("_C._select_conv_backend")
_backend_memory_format = find("_C._conv_determine_backend_memory_format")


def convolution_memory_format(x: torch.Tensor, weight: torch.Tensor, *settings: Any) -> Any:
    """The memory format of a convolution's results. `settings` follow the bias in its schema."""
    backend = _convolution_backend(x, weight, None, *settings)
    return _backend_memory_format(x, weight, backend)


_without_dispatch_overrides = find("_C._DisableTorchDispatch")


def replace_metadata(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a wrapper another one's shape and strides, keeping its place in autograd's graph."""
    with _without_dispatch_overrides():
        TensorBase.data.__set__(wrapper, like)


def version(tensor: torch.Tensor) -> int:
    """How often a tensor was written. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


_hide_saved_tensor_hooks = find("_C._autograd._saved_tensors_hooks_set_tracing")
_top_saved_tensor_hooks = find("_C._autograd._top_saved_tensors_default_hooks")
current_backward = find("_C._current_graph_task_id")


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks must see only real tensors."""
    previous = _hide_saved_tensor_hooks(True)
    try:
        yield
    finally:
        _hide_saved_tensor_hooks(previous)


def is_in_backward() -> bool:
    return current_backward() != -1


def cotangent_count(node: Any) -> int:
    return len(node._input_metadata)


is_graph_retained = find("_C._autograd._get_current_graph_task_keep_graph")
without_autocast = find("_C._DisableAutocast")
is_common_autocast_enabled = find("_C._is_any_autocast_enabled")  # it leaves out MPS
set_grad_enabled = find("_C._set_grad_enabled")


def _is_autocast_enabled_with_mps() -> bool:
    return is_common_autocast_enabled() or torch.is_autocast_enabled("mps")


is_any_autocast_enabled = (
    _is_autocast_enabled_with_mps if torch.backends.mps.is_built() else is_common_autocast_enabled
)


if torch.backends.mps.is_built():
    find("mps._get_default_mps_generator")


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "mps":
        return torch.mps._get_default_mps_generator()
    generators = getattr(getattr(torch, device.type, None), "default_generators", ())
    return next(iter(generators[device.index or 0 :]), None)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without the Python layer that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


storage_identity = find("_C._storage_id")
is_view = find("Tensor._is_view")


def call_backward_directly(function: Any) -> None:
    """Skip the Python layer that chooses between `backward` and `vjp` on every call."""
    if node_class := getattr(function, "_backward_cls", None):
        node_class.apply = function.backward


def has_saved_tensor_hooks() -> bool:
    return _top_saved_tensor_hooks(False) is not None


_are_tangents_enabled = find("_C._is_fwd_grad_enabled")


def may_be_recomputed() -> bool:
    """Whether this may be either run of a checkpoint, of torch's or of another library's.

    The first is under saved-tensor hooks or in a custom function, which turns tangents off.
    """
    is_in_function = not (_are_tangents_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or is_in_backward() or has_saved_tensor_hooks()


_has_storage, _dispatch_keys = find("_C._has_storage"), find("_C._dispatch_keys")
_key_set = find("_C.DispatchKeySet")


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply what its memory holds."""
    return _has_storage(tensor) and not _dispatch_keys(tensor).raw_repr() & _unusual_keys()


_UNUSUAL_KEYS = [
    find(f"_C.DispatchKey.{name}")
    for name in ("Python", "Conjugate", "Negative", "ZeroTensor", "Functionalize")
]


@functools.cache
def _unusual_keys() -> int:
    return sum(_key_set(key).raw_repr() for key in _UNUSUAL_KEYS)


profiler_state = torch.autograd.profiler
ProfilerRange = find(
    "_C._profiler._RecordFunctionFast", "naming kernels in profiles", contextlib.nullcontext
)


def is_profiling() -> bool:
    return profiler_state._is_profiler_enabled


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [version(tensor) for tensor in tensors]


TensorGuards = find(f"{_GUARDS}.TensorGuards")
dict_version = find(f"{_GUARDS}.dict_version", "quick guards on modules", instead=id)
OPERATOR_NAMESPACES = {
    "torch": find("_C._VariableFunctions"),
    **{f"torch._C.{name}": find(f"_C.{name}") for name in ("_nn", "_linalg", "_fft", "_special")},
}
forward_ad = torch.autograd.forward_ad
FORWARD_AD_LEVEL = "_current_level"
log_api_usage = find("_C._log_api_usage_once", "tracing the making of modules")
_get_tracing_state = find("_C._get_tracing_state")
_function_mode_stack = find("overrides._get_current_function_mode_stack")
_dispatch_mode_count = find("_C._len_torch_dispatch_stack")
# Every jitted call may ask, even one that is not compiled.
_is_fx_symbolic_tracing = find("fx._symbolic_trace.is_fx_symbolic_tracing", instead=bool)


def function_modes() -> tuple[Any, ...]:
    """The active `__torch_function__` modes, with a device for each that only sets the default."""
    modes = _function_mode_stack()
    return tuple(
        [mode.device if type(mode).__name__ == "DeviceContext" else None for mode in modes]
    )


def unusual_mode() -> str | None:
    """What, if anything, makes torch calls mean something else than they usually do."""
    if are_transforms_active():
        return "a torch.func transform"
    if getattr(forward_ad, FORWARD_AD_LEVEL) >= 0:
        return "forward-mode differentiation"
    if _dispatch_mode_count():
        return "a __torch_dispatch__ mode"
    if None in function_modes():
        return "a __torch_function__ mode"
    return "torch.jit.trace" if _get_tracing_state() else None


def is_fx_tracing() -> bool:
    """Whether `torch.fx` or `torch.export` is. Both replace `Module.__call__` while they do."""
    return _is_fx_symbolic_tracing() or torch.compiler.is_exporting()


STANCE_MODULE = "torch._dynamo.eval_frame"  # nobody has set a stance until it is imported


def is_eager_forced() -> bool:
    try:
        return sys.modules[STANCE_MODULE]._stance.stance == "force_eager"
    except AttributeError:  # it is still being imported
        return False


def autocast_nesting() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def is_state_query(function: Any) -> bool:
    """Whether a C function of torch's only reports a setting."""
    name = function.__name__.lstrip("_")
    is_own = function.__self__ is torch._C or function.__module__ == "torch._C"
    return is_own and name.startswith(("is_", "get_", "are_", "has_", "len_"))


# The setter and the getter of each switch that `sdpa_kernel` throws.
ATTENTION_SWITCHES = {
    find(f"_C._set_sdp_use_{name}"): find(f"_C._get_{name}_sdp_enabled")
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
}
# The enumerations in C++ that torch's functions take.
OPTION_TYPES = [
    find(f"_C._{name}", f"tracing code that names a `{name}`")
    for name in ("SDPBackend", "ScalingType", "SwizzleType")
]


def attention_settings() -> tuple[bool, ...]:
    return tuple([is_on() for is_on in ATTENTION_SWITCHES.values()])


MODULE_CALL = torch.nn.Module.__call__
MODULE_CALL_PARTS = {
    name: find(f"nn.Module.{name}") for name in ("_call_impl", "_compiled_call_impl")
}
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_global_module_hooks() -> bool:
    module = torch.nn.modules.module
    return bool(
        module._global_forward_hooks
        or module._global_forward_pre_hooks
        or module._global_backward_hooks
        or module._global_backward_pre_hooks
    )


def is_marked_native(function: Any) -> bool:
    """`torch.compiler.disable` leaves this mark."""
    return bool(vars(function).get("_torchdynamo_disable"))


def marked_dimensions(tensor: torch.Tensor) -> set[int]:
    """Those that `mark_dynamic`, ours or torch's, has named."""
    marks = vars(tensor)
    return {*marks.get(DYNAMIC_MARK, ()), *marks.get("_dynamo_dynamic_indices", ())}


DYNAMIC_MARK = "_thunder_like_dynamic"


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a traced tensor can stand for it."""
    return (
        type(tensor).__torch_function__ is no_torch_function or type(tensor) is torch.Tensor
    ) and is_dense_data(tensor)


def is_dense_data(tensor: torch.Tensor) -> bool:
    return (
        tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and has_plain_memory(tensor)
    )


no_torch_dispatch = find("_C._disabled_torch_dispatch_impl")
is_torch_function_enabled = find("_C._is_torch_function_enabled")
without_overrides = find("_C.DisableTorchFunctionSubclass")
without_overrides_or_modes = find("_C.DisableTorchFunction")
make_subclass = find("Tensor._make_subclass")
return_and_correct_aliasing = find(
    f"{_DISPATCH}.return_and_correct_aliasing", "tracing the views of wrapper subclasses"
)


def in_dispatch_order(operands: Sequence[Any], type_of: Callable[[Any], type]) -> list[Any]:
    """The first operand of each class, as torch asks them: from the left, but subclasses first."""
    ordered: list[Any] = []
    for operand in operands:
        kind, kinds = type_of(operand), list(map(type_of, ordered))
        if kind not in kinds:
            bases = (index for index, other in enumerate(kinds) if issubclass(kind, other))
            ordered.insert(next(bases, len(ordered)), operand)
    return ordered


_engine = find("autograd.Variable._execution_engine")


def run_backward(outputs: Any, cotangents: Any, inputs: Any) -> Any:
    """`torch.autograd.grad` on this thread, without its checks, which import sympy."""
    with torch.autograd.set_multithreading_enabled(False):
        return _engine.run_backward(outputs, cotangents, False, False, inputs, True, False)


def active_bucket_bytes() -> int | None:
    """The bucket size of the `DistributedDataParallel` whose forward is running, if any."""
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return None if wrapper is None else int(wrapper.bucket_bytes_cap)


FUNCTION_APPLY = vars(torch.autograd.Function)["apply"]
FUNCTION_APPLY = getattr(FUNCTION_APPLY, "__func__", FUNCTION_APPLY)  # Python, in older releases
group_tensors = find("_C._group_tensors_by_device_and_dtype", "tracing optimizers' steps")
optimizer_scalar = find("optim.optimizer._get_value", "tracing optimizers' steps")
check = find("_check", "tracing torch's checks of sizes")
LazyPropertyOfClass = find(
    "distributions.utils._lazy_property_and_property", "tracing distributions' checks"
)
# The wrapper with which torch hides a few of its own functions from Dynamo.
_hide = find("_compile._disable_dynamo", "tracing what torch hides from Dynamo", lambda _: _)
HIDING_WRAPPER = getattr(_hide(len), "__code__", None)


def without_dynamo_tagging(function: Any) -> Any:
    """Once it has run, Dynamo wraps `Module.__init__` and `__setstate__` to date new modules.

    It also hides each optimizer's `_init_group` from itself, and torchvision hides the function
    that makes its tensor subclasses. That is no reason not to trace them.
    Return the method that such a wrapper calls, and None for any other Python function.
    """
    is_wrapper = function.__globals__.get("__name__") == "torch._dynamo.mutation_guard"
    if is_wrapper and function.__code__.co_freevars in (("init",), ("setstate",)):
        return function.__closure__[0].cell_contents
    hidden = vars(function).get("__wrapped__") if is_marked_native(function) else None
    package = ".".join(str(getattr(hidden, "__module__", "")).split(".")[:2])
    traceable = ("torch.optim", "_init_group"), ("torchvision.tv_tensors", "wrap")
    return hidden if (package, function.__name__) in traceable else None


def is_boxed_number(placeholder: Any) -> bool:
    """Whether an input of Dynamo's graph is a tensor that it made to hold a Python number."""
    return bool(getattr(placeholder.meta.get("grapharg"), "pass_arg_as_tensor", False))


COLLECTIVES: Any = torch.ops._c10d_functional
# A collective's result must never be used without it.
WAIT: Any = find("ops._c10d_functional.wait_tensor") if torch.distributed.is_available() else None


def differentiable_collectives() -> list[Any]:
    names = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
    namespace = torch.ops._c10d_functional_autograd
    return [getattr(namespace, name) for name in names if hasattr(namespace, name)]


def process_group_getters() -> list[Any]:
    """The functions that only look up a process group, or its name, size or rank."""
    c10d: Any = torch.distributed.distributed_c10d
    private = "_get_default_group", "_get_group_size_by_name", "_resolve_process_group"
    return [
        type(c10d.group).WORLD.fget,
        type(c10d.GroupMember).WORLD.fget,
        c10d.ProcessGroup.group_name.fget,
        *(find(f"distributed.distributed_c10d.{name}", "tracing collectives") for name in private),
    ]


def saved_tensor_names(kind: type) -> list[str]:
    """The attributes that give what a kind of autograd node has saved."""
    return [name.removeprefix("_raw") for name in dir(kind) if name.startswith("_raw_saved_")]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    """Or anything else that makes a tensor's gradient more than what autograd computes."""
    has_hooks = tensor._backward_hooks or tensor._post_accumulate_grad_hooks or tensor.retains_grad
    is_converted = tensor.is_leaf and getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype
    return bool(has_hooks or is_converted)


def has_node_hooks(tensor: torch.Tensor) -> bool:
    """Whether Python hooks wait on the node that receives a tensor's gradient."""
    with compiler_context(), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(tensor).node
    handles = [register(print) for register in (node.register_hook, node.register_prehook)]
    counts = [len(handle.hooks_dict_ref() or ()) for handle in handles]
    for handle in handles:
        handle.remove()
    return max(counts) > 1


are_transforms_active = find("_C._are_functorch_transforms_active")
is_transformed = find("_C._functorch.is_functorch_wrapped_tensor")
one_level_down = find("_C._functorch.get_unwrapped")
_clear_transforms = find("_functorch.pyfunctorch.temporarily_clear_interpreter_stack")


def without_transforms() -> contextlib.AbstractContextManager[Any]:
    if not are_transforms_active():
        return contextlib.nullcontext()
    return _clear_transforms()


_TRANSFORM_MODULES = ("torch._functorch.apis", "torch._functorch.eager_transforms")
# These only make the function that does the work.
TRANSFORM_MAKERS = ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian")


def is_transform(function: Any) -> bool:
    """Whether calling a Python function runs one of `torch.func`'s transforms."""
    if function.__globals__.get("__name__") not in _TRANSFORM_MODULES:
        return False
    maker, *rest = function.__code__.co_qualname.split(".")
    return maker in (*TRANSFORM_MAKERS, "_vjp_with_argnums") if rest else maker in ("vjp", "jvp")


_TREE_NODES = find("utils._pytree.SUPPORTED_NODES")


def is_tree_node(kind: type) -> bool:
    """Whether torch's own code looks inside values of this type."""
    return kind in _TREE_NODES
