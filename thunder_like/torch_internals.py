"""Every private torch API that the project uses, so that a new release has one place to break."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _python_dispatch

_C: Any = torch._C  # for what its type stubs leave out
# These C++ helpers live in Dynamo's extension module, and using them does not import Dynamo.
_guards: Any = torch._C._dynamo.guards
GlobalStateGuard = _guards.GlobalStateGuard

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
TensorBase = torch._C.TensorBase
set_conjugate_bit = torch._C._set_conj
no_torch_function = torch._C._disabled_torch_function_impl
without_current_modes = _python_dispatch._disable_current_modes
python_dispatcher = torch._C._EnablePythonDispatcher
# In older releases, only the Python version of `matmul` takes symbolic sizes.
NEEDS_PYTHON_COMPOSITES = torch.__version__ < "2.14"  # it compares as a version
assert_later = torch._assert_async  # an operator that raises unless its tensor is true
SCAN = torch._higher_order_ops.scan
# Older releases leave the stacked outputs along the first dimension.
SCAN_RESTORES_DIM = torch.__version__ >= "2.14"


class DispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise torch wraps the handler in a function that imports Dynamo."""
        return False


def schema(operator: Any) -> Any:
    return operator._schema


def has_onednn() -> bool:
    return bool(_C._has_mkldnn and _C._get_mkldnn_enabled())


def onednn_convolves(dtype: torch.dtype) -> bool:
    """Whether it has float32's range, and `onednn_convolution` takes it on this processor."""
    return has_onednn() and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported()))
    )


def pack_onednn_filters(weight: torch.Tensor, options: Any, input_shape: Sequence[int]) -> Any:
    """`options` are the padding, the stride, the dilation and the groups."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *options, input_shape)


def onednn_convolution(
    x: torch.Tensor, residual: Any, weight: Any, bias: Any, options: Any, activation: Any
) -> Any:
    """`activation` is a name, numbers and an algorithm. After a residual it can only be a ReLU."""
    convolve = torch.ops.mkldnn._convolution_pointwise
    if residual is None:
        return convolve.default(x, weight, bias, *options, *activation)
    name = None if activation[0] == "none" else activation[0]
    return convolve.binary(x, residual, weight, bias, *options, "add", None, name, [], None)


def fast_callable(operator: Any) -> Any:
    """The operator without its Python wrapper."""
    return operator._op


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def call_composite(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the C++ definition of an operator that is made of other operators."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def make_wrapper(
    kind: type[torch.Tensor], shape: Sequence[Any], strides: Sequence[Any], **metadata: Any
) -> Any:
    """A tensor that has metadata and no data. C++ code that asks for its data raises."""
    wrapper = torch.Tensor._make_wrapper_subclass(kind, shape, strides, **metadata)
    if hasattr(_C, "_set_storage_data_ptr_access_error_msg"):
        _C._set_storage_data_ptr_access_error_msg(storage_address(wrapper), _NO_VALUES)
    else:  # before torch 2.14, only builds for GPUs have it
        _forbid_access(wrapper, _read_flag_offset())
    return wrapper


_NO_VALUES = "it needs a tensor's values"


def asked_for_values(error: Exception) -> bool:
    """Whether C++ code failed only because it was given a wrapper or a meta tensor to read."""
    signs = _NO_VALUES, "Cannot access data pointer", "got 1D meta Long tensor"
    return any(sign in str(error) for sign in signs)


def _forbid_access(tensor: torch.Tensor, read_flag_offset: int) -> None:
    _C._set_throw_on_mutable_data_ptr(tensor)
    ctypes.c_bool.from_address(storage_address(tensor) + read_flag_offset).value = True


@functools.cache
def _read_flag_offset() -> int:
    """Where a `c10::StorageImpl` says that reading must raise: next to the flag for writing."""
    with compiler_context():
        probe = torch.ones(2, device="cpu")
        fields = (ctypes.c_char * 72).from_address(storage_address(probe))
        before = bytes(fields)
        _C._set_throw_on_mutable_data_ptr(probe)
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
        torch._C._DisableAutocast(),
        torch._C.DisableTorchFunction(),
        without_current_modes(),
    ):
        yield


empty_strided_cpu = _guards._empty_strided_cpu
# (tensor, shape, strides, added offset): the same memory, unchecked and unknown to autograd.
reinterpret_tensor = _guards._reinterpret_tensor
# Takes a tuple of tensors.
increment_versions = torch._C._increment_version


def empty_strided_cuda() -> Any:
    """The function that allocates on the current GPU. Only builds for GPUs have these two."""
    return _guards._empty_strided_cuda


def raw_stream_getter() -> Any:
    return _C._cuda_getCurrentRawStream


def copy_all(destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """With few launches, which torch manages only for dense tensors of one dtype."""
    groups: dict[Any, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    for destination, source in zip(destinations, sources, strict=True):
        groups.setdefault(source.dtype, []).append((destination, source))
    for pairs in groups.values():
        torch._foreach_copy_([x for x, _ in pairs], [x for _, x in pairs])


def convolutions_may_use_tf32() -> bool:
    return bool(_C._get_fp32_precision_getter("cuda", "conv") == "tf32")


def data_pointer_function() -> int:
    """The address of a C function from a tensor object to its data."""
    return int(_guards._torchinductor_pyobject_tensor_data_ptr)


@functools.cache
def native_library() -> ctypes.CDLL:
    """Looking a symbol up here searches torch's libraries and all that they depend on."""
    return ctypes.CDLL(torch._C.__file__)


storage_address = _C._storage_address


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


def tensor_words() -> TensorWords | None:
    """None if a probe is not as expected."""
    probe, in_storage = empty_strided_cpu((7, 11, 13), (143, 13, 1), torch.uint8), storage_words()
    outer = [*(ctypes.c_int64 * (TensorBase.__basicsize__ // 8)).from_address(id(probe))]
    inner = [*(ctypes.c_int64 * 22).from_address(probe._cdata)]
    wanted = [(outer, probe._cdata), (inner, probe.numel()), (inner, storage_address(probe))]
    if in_storage is None or any(words.count(word) != 1 for words, word in wanted):
        return None
    return TensorWords._make([*(words.index(word) for words, word in wanted), in_storage.size])


def is_profiling_memory() -> bool:
    """Where torch cannot be asked, any profile is taken to be one of memory."""
    if not is_profiling():
        return False
    ask = getattr(native_library(), "_ZN3c1022memoryProfilingEnabledEv", None)
    return ask is None or bool(ask() & 1)


def convolution_memory_format(x: torch.Tensor, weight: torch.Tensor, *settings: Any) -> Any:
    """The memory format of a convolution's results. `settings` follow the bias in its schema."""
    backend = torch._C._select_conv_backend(x, weight, None, *settings)
    return torch._C._conv_determine_backend_memory_format(x, weight, backend)


def replace_metadata(wrapper: torch.Tensor, like: torch.Tensor) -> None:
    """Give a wrapper another one's shape and strides, keeping its place in autograd's graph."""
    with torch._C._DisableTorchDispatch():
        TensorBase.data.__set__(wrapper, like)  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int:
    """How often a tensor was written. Inference tensors do not count."""
    return 0 if tensor.is_inference() else tensor._version


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """The caller's hooks must see only real tensors."""
    previous = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(previous)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def cotangent_count(node: Any) -> int:
    return len(node._input_metadata)


is_graph_retained = torch._C._autograd._get_current_graph_task_keep_graph
without_autocast = torch._C._DisableAutocast
is_common_autocast_enabled = torch._C._is_any_autocast_enabled  # it leaves out MPS
set_grad_enabled = torch._C._set_grad_enabled


def _is_autocast_enabled_with_mps() -> bool:
    return is_common_autocast_enabled() or torch.is_autocast_enabled("mps")


is_any_autocast_enabled = (
    _is_autocast_enabled_with_mps if torch.backends.mps.is_built() else is_common_autocast_enabled
)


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


storage_identity = _C._storage_id
is_view = TensorBase._is_view


def call_backward_directly(function: Any) -> None:
    """Skip the Python layer that chooses between `backward` and `vjp` on every call."""
    function._backward_cls.apply = function.backward


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def may_be_recomputed() -> bool:
    """Whether this may be either run of a checkpoint, of torch's or of another library's.

    The first is under saved-tensor hooks or in a custom function, which turns tangents off.
    """
    is_in_function = not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    return is_in_function or is_in_backward() or has_saved_tensor_hooks()


def has_plain_memory(tensor: torch.Tensor) -> bool:
    """Whether a tensor's values are simply what its memory holds."""
    return (
        torch._C._has_storage(tensor)
        and not torch._C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_KEYS
    )


_UNUSUAL_KEYS = sum(
    torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name)).raw_repr()
    for name in ("Python", "Conjugate", "Negative", "ZeroTensor", "Functionalize")
)

profiler_state = torch.autograd.profiler
ProfilerRange = torch._C._profiler._RecordFunctionFast


def is_profiling() -> bool:
    return profiler_state._is_profiler_enabled


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [version(tensor) for tensor in tensors]


TensorGuards = _guards.TensorGuards
OPERATOR_NAMESPACES = {
    "torch": torch._C._VariableFunctions,
    "torch._C._nn": torch._C._nn,
    "torch._C._linalg": _C._linalg,
    "torch._C._fft": _C._fft,
    "torch._C._special": _C._special,
}
forward_ad = torch.autograd.forward_ad
FORWARD_AD_LEVEL = "_current_level"
log_api_usage = torch._C._log_api_usage_once
get_tracing_state = torch._C._get_tracing_state


def function_modes() -> tuple[Any, ...]:
    """The active `__torch_function__` modes, with a device for each that only sets the default."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple(
        [mode.device if type(mode).__name__ == "DeviceContext" else None for mode in modes]
    )


def unusual_mode() -> str | None:
    """What, if anything, makes torch calls mean something else than they usually do."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    if getattr(forward_ad, FORWARD_AD_LEVEL) >= 0:
        return "forward-mode differentiation"
    if torch._C._len_torch_dispatch_stack():
        return "a __torch_dispatch__ mode"
    if None in function_modes():
        return "a __torch_function__ mode"
    return "torch.jit.trace" if get_tracing_state() else None


def is_fx_tracing() -> bool:
    """Whether `torch.fx` or `torch.export` is. Both replace `Module.__call__` while they do."""
    return torch.fx._symbolic_trace.is_fx_symbolic_tracing() or torch.compiler.is_exporting()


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
    getattr(torch._C, f"_set_sdp_use_{name}"): getattr(torch._C, f"_get_{name}_sdp_enabled")
    for name in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
}
# The enumerations in C++ that torch's functions take.
OPTION_TYPES = [getattr(torch._C, f"_{x}") for x in ("SDPBackend", "ScalingType", "SwizzleType")]


def attention_settings() -> tuple[bool, ...]:
    return tuple([is_on() for is_on in ATTENTION_SWITCHES.values()])


MODULE_CALL = torch.nn.Module.__call__
MODULE_CALL_PARTS = {
    name: getattr(torch.nn.Module, name) for name in ("_call_impl", "_compiled_call_impl")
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


no_torch_dispatch = _C._disabled_torch_dispatch_impl
is_torch_function_enabled = torch._C._is_torch_function_enabled
without_overrides = torch._C.DisableTorchFunctionSubclass
without_overrides_or_modes = torch._C.DisableTorchFunction
make_subclass: Any = torch.Tensor._make_subclass
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
return_and_correct_aliasing = _python_dispatch.return_and_correct_aliasing
current_backward = torch._C._current_graph_task_id


def in_dispatch_order(operands: Sequence[Any], type_of: Callable[[Any], type]) -> list[Any]:
    """The first operand of each class, as torch asks them: from the left, but subclasses first."""
    ordered: list[Any] = []
    for operand in operands:
        kind, kinds = type_of(operand), list(map(type_of, ordered))
        if kind not in kinds:
            bases = (index for index, other in enumerate(kinds) if issubclass(kind, other))
            ordered.insert(next(bases, len(ordered)), operand)
    return ordered


def run_backward(outputs: Any, cotangents: Any, inputs: Any) -> Any:
    """`torch.autograd.grad` on this thread, without its checks, which import sympy."""
    engine = torch.autograd.Variable._execution_engine
    with torch.autograd.set_multithreading_enabled(False):
        return engine.run_backward(outputs, cotangents, False, False, inputs, True, False)


def active_bucket_bytes() -> int | None:
    """The bucket size of the `DistributedDataParallel` whose forward is running, if any."""
    wrapper = torch.nn.parallel.DistributedDataParallel._active_ddp_module
    return None if wrapper is None else int(wrapper.bucket_bytes_cap)


FUNCTION_APPLY = vars(torch.autograd.Function)["apply"]
FUNCTION_APPLY = getattr(FUNCTION_APPLY, "__func__", FUNCTION_APPLY)  # Python, in older releases
group_tensors = torch._C._group_tensors_by_device_and_dtype
optimizer_scalar = sys.modules["torch.optim.optimizer"]._get_value
check = torch._check
LazyPropertyOfClass: Any = torch.distributions.utils._lazy_property_and_property
# The wrapper with which torch hides a few of its own functions from Dynamo.
HIDING_WRAPPER = torch._compile._disable_dynamo(len).__code__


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


def differentiable_collectives() -> list[Any]:
    names = ("all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
    namespace = torch.ops._c10d_functional_autograd
    return [getattr(namespace, name) for name in names if hasattr(namespace, name)]


def process_group_getters() -> list[Any]:
    """The functions that only look up a process group, or its name, size or rank."""
    c10d: Any = torch.distributed.distributed_c10d
    return [
        type(c10d.group).WORLD.fget,
        type(c10d.GroupMember).WORLD.fget,
        c10d.ProcessGroup.group_name.fget,
        c10d._get_default_group,
        c10d._get_group_size_by_name,
        c10d._resolve_process_group,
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


are_transforms_active = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
one_level_down = torch._C._functorch.get_unwrapped


def without_transforms() -> contextlib.AbstractContextManager[Any]:
    if not are_transforms_active():
        return contextlib.nullcontext()
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


_TRANSFORM_MODULES = ("torch._functorch.apis", "torch._functorch.eager_transforms")
# These only make the function that does the work.
TRANSFORM_MAKERS = ("vmap", "grad", "grad_and_value", "jacrev", "jacfwd", "hessian")


def is_transform(function: Any) -> bool:
    """Whether calling a Python function runs one of `torch.func`'s transforms."""
    if function.__globals__.get("__name__") not in _TRANSFORM_MODULES:
        return False
    maker, *rest = function.__code__.co_qualname.split(".")
    return maker in (*TRANSFORM_MAKERS, "_vjp_with_argnums") if rest else maker in ("vjp", "jvp")


def is_tree_node(kind: type) -> bool:
    """Whether torch's own code looks inside values of this type."""
    return kind in torch.utils._pytree.SUPPORTED_NODES
