"""Fake CUDA tensors that have values, so that `jit` itself can be run on them without a GPU.

Torch's dispatcher, composites and autocast take them for CUDA tensors. Their memory is the host's,
and so are the kernels that compute on them.
"""

import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from thunder_like import torch_internals
from thunder_like.capture.values import PLAIN_CLASSES

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
CPU = torch.device("cpu")


class Simulated(torch.Tensor):
    __torch_function__ = torch_internals.no_torch_function
    current_index = 0

    @staticmethod
    def __new__(cls, host, device=GPU):
        # Making a subclass detaches, and the result must not count as a view.
        with torch._C._AutoDispatchBelowADInplaceOrView():
            x = torch.Tensor._make_subclass(
                cls, host, False, dispatch_device=True, device_for_backend_keys=device
            )
        x.host, x.place = host, device
        return x

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is torch.ops.prim.device.default:
            return args[0].place
        return _simulate(operator, *args, **kwargs or {})

    def __repr__(self):
        return f"<on {self.place}: {self.host}>"


def _simulate(operator, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    places = {x.device for x in tensors if x.ndim or type(x) is Simulated}
    if operator in (aten.copy_.default, aten.copy.default):
        places = {args[0].device}
    elif operator is aten.index.Tensor or operator in _STATE_ON_HOST:
        places.discard(CPU)
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {places}")
    device = kwargs.get("device") or places.pop()
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", Simulated.current_index)
    if "device" in kwargs:
        kwargs["device"] = CPU
    args, kwargs = tree_map(lambda x: x.host if type(x) is Simulated else x, (args, kwargs))
    given = {id(getattr(x, "host", x)): x for x in tensors} if operator._schema.is_mutable else {}

    def place(x):
        if not isinstance(x, torch.Tensor) or id(x) in given:
            return given.get(id(x), x)
        return x if device == CPU else Simulated(x, device)

    results = _KERNELS.get(operator, operator)(*args, **kwargs)
    if operator is _STATE_ON_HOST[0]:
        return *tree_map(place, results[:2]), *results[2:]
    return tree_map(place, results)


def _widening(operator):
    return lambda x, dim, half_to_float: operator(x.float() if half_to_float else x, dim, False)


def _narrowing(operator):
    return lambda grad, y, dim, dtype: operator(grad, y, dim, y.dtype).to(dtype)


def _attention(query, key, value, mask, is_causal, scale):
    """The statistics, the lengths and the random state are marked, for the backward to check."""
    out, statistics = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=mask, scale=scale
    )
    state = torch.tensor([7, 0]), torch.tensor(11)
    return out, statistics, None, None, query.size(2), key.size(2), *state, torch.empty(0)


def _attention_backward(tensors, lengths, state, mask, is_causal, scale):
    assert lengths == (tensors[1].size(2), tensors[2].size(2))
    assert (state[0].long().sum().item(), state[1].item()) == (7, 11)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(
        *tensors[:5], tensors[5].squeeze(-1), 0.0, is_causal, attn_mask=mask, scale=scale
    )


def _flash(query, key, value, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    *results, seed, offset, mask = _attention(query, key, value, None, is_causal, scale)
    return *results, seed.to(torch.uint64), offset.to(torch.uint64), mask


def _flash_backward(*args, scale=None):
    return _attention_backward(args[:6], args[8:10], args[12:], None, args[11], scale)


def _cudnn(query, key, value, mask, wanted, dropout=0.0, is_causal=False, debug=False, scale=None):
    out, statistics, *rest, seed, offset, _ = _attention(query, key, value, mask, is_causal, scale)
    return out, statistics[..., None] if wanted else None, *rest, seed[0], offset, None


def _cudnn_backward(*args, scale=None):
    return _attention_backward(args[:6], args[11:13], args[6:8], args[8], args[14], scale)


def _efficient(query, key, value, mask, wanted, dropout=0.0, is_causal=False, *, scale=None):
    out, statistics, *_, seed, offset, _ = _attention(query, key, value, mask, is_causal, scale)
    padded = torch.nn.functional.pad(statistics, (0, -query.size(2) % 32))
    return out, padded if wanted else padded[..., :0], seed[0], offset


def _efficient_backward(grad, query, key, value, mask, out, statistics, *rest, scale=None):
    tensors = grad, query, key, value, out, statistics[..., : query.size(2)]
    lengths, is_causal = (query.size(2), key.size(2)), any(rest[4:])
    return *_attention_backward(tensors, lengths, rest[:2], mask, is_causal, scale), None


def _normalization(operator):
    """On a GPU, the statistics of half-precision values are float32."""

    def kernel(x, *rest):
        widen = functools.partial(tree_map, lambda v: v.float() if torch.is_tensor(v) else v)
        if x.itemsize > 2:
            return operator(x, *rest)
        y, *statistics = operator(x.float(), *widen(rest))
        return y.to(x.dtype), *statistics[:2], *(v.to(rest[2].dtype) for v in statistics[2:])

    return kernel


# What a GPU has a kernel for and the host has not.
_KERNELS = {
    **{x.default: _widening(x) for x in (aten._softmax, aten._log_softmax)},
    **{
        x.default: _narrowing(x)
        for x in (aten._softmax_backward_data, aten._log_softmax_backward_data)
    },
    **{
        x.default: _normalization(x)
        for x in (aten.native_layer_norm, aten._native_batch_norm_legit_functional)
    },
    aten._scaled_dot_product_flash_attention.default: _flash,
    aten._scaled_dot_product_flash_attention_backward.default: _flash_backward,
    aten._scaled_dot_product_cudnn_attention.default: _cudnn,
    aten._scaled_dot_product_cudnn_attention_backward.default: _cudnn_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_backward,
}
_STATE_ON_HOST = (
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_efficient_attention_backward.default,
)
_FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.arange.default]
_FACTORIES += [aten.arange.start, aten.arange.start_step]


@pytest.fixture
def simulated_gpu():
    if torch.cuda.is_available() or not torch.backends.cuda.is_built():
        pytest.skip("the simulation needs a CUDA build of torch that finds no GPU")
    with simulation():
        yield


@contextlib.contextmanager
def simulation():
    """Lets torch make such tensors, and lets `jit` take them for ordinary ones."""
    torch._C._ensureCUDADeviceGuardSet()
    is_plain = torch_internals.has_plain_memory
    with contextlib.ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        with warnings.catch_warnings(action="ignore"):
            for factory in _FACTORIES:
                kernel = functools.partial(_simulate, factory)
                library.impl(factory, kernel, "CUDA", allow_override=True)
        stack.enter_context(mock.patch("torch.cuda._lazy_init"))
        stack.enter_context(mock.patch.dict(PLAIN_CLASSES, {id(Simulated): Simulated}))
        stack.enter_context(
            mock.patch.object(
                torch_internals, "has_plain_memory", lambda x: type(x) is Simulated or is_plain(x)
            )
        )
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        yield


def on_gpu(value, device=GPU):
    """A copy of a tensor with the same strides, or a module with its tensors replaced by such."""
    if isinstance(value, torch.nn.Module):
        for module in value.modules():
            for group in (module._parameters, module._buffers):
                group.update({n: on_gpu(x, device) for n, x in group.items() if x is not None})
        return value
    host = torch.empty(0, dtype=value.dtype)
    host.set_(value.untyped_storage().clone(), value.storage_offset(), value.shape, value.stride())
    return Simulated(host, device).requires_grad_(value.requires_grad)


def gradients(result, cotangent, leaves):
    """`torch.autograd.grad`, whose engine would ask the driver for streams."""
    order, seen = [], set()

    def visit(node):
        if node is not None and node not in seen:
            seen.add(node)
            for earlier, _ in node.next_functions:
                visit(earlier)
            order.append(node)

    visit(result.grad_fn)
    arriving, found = {(result.grad_fn, result.output_nr): cotangent}, {}
    for node in reversed(order):
        given = [arriving.get((node, n)) for n in range(torch_internals.cotangent_count(node))]
        if hasattr(node, "variable"):
            found[id(node.variable)] = given[0]
            continue
        with torch.no_grad():
            outgoing = node.apply(*given)[1:] if hasattr(node, "apply") else node(*given)
        outgoing = outgoing if isinstance(outgoing, tuple) else (outgoing,)
        for edge, gradient in zip(node.next_functions, outgoing, strict=True):
            if gradient is not None:
                arriving[edge] = arriving[edge] + gradient if edge in arriving else gradient
    order.clear(), seen.clear()  # `visit` refers to itself, and would keep the nodes alive
    return [found.get(id(leaf)) for leaf in leaves]
