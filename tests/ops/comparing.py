"""What it means for a result to be eager's."""

import contextlib
import copy
import functools

import torch

import thunder_like
from thunder_like.ir.proxies import leaves, map_leaves

# A few roundings of each type, relative to the largest finite value in a tensor.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def tensors(value):
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, value):
    return map_leaves(lambda x: function(x) if isinstance(x, torch.Tensor) else x, value)


def described(x):
    values = x.flatten().tolist() if x.numel() <= 6 else "..."
    return f"{x.dtype}{list(x.shape)} strides {x.stride()} {values}"


def layout(shape, strides):
    """The strides that say where elements are."""
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1 and all(shape)]


def assert_same_metadata(actual, expected):
    """`actual` may be a proxy."""
    strides = actual.stride() if isinstance(actual, torch.Tensor) else actual.strides
    assert (tuple(actual.shape), actual.dtype) == (tuple(expected.shape), expected.dtype)
    assert layout(actual.shape, strides) == layout(expected.shape, expected.stride())


def assert_same_values(actual, expected, operands=()):
    """Floats may differ by roundings of the least precise type that took part."""
    if expected.is_complex():
        actual, expected = (torch.view_as_real(x.resolve_conj()) for x in (actual, expected))
    if expected.is_floating_point() and expected.itemsize == 1:
        actual, expected = actual.float(), expected.float()
    if not expected.is_floating_point():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        return
    tolerance = max(_TOLERANCES.get(x.dtype, 0) for x in (expected, *operands))
    finite = expected.detach().nan_to_num(0, 0, 0).abs()
    scale = max(finite.median().item(), 1) if finite.numel() else 1
    torch.testing.assert_close(
        actual, expected, rtol=tolerance, atol=tolerance * scale, equal_nan=True
    )


def copied(value, device=None):
    """New leaves with the same strides and offsets. Tensors that share memory still do."""
    storages, copies = {}, {}

    def copy_of(x):
        if x.layout != torch.strided:
            return x.detach().clone().requires_grad_(x.requires_grad)
        if id(x) not in copies:
            memory = x.untyped_storage()
            moved = x.new_empty(0, dtype=torch.uint8).set_(memory).to(device or x.device, copy=True)
            memory = storages.setdefault(memory.data_ptr() or id(x), moved.untyped_storage())
            new = x.new_empty(0, device=moved.device).set_(
                memory, x.storage_offset(), x.shape, x.stride()
            )
            new = new.conj() if x.is_conj() else new
            copies[id(x)] = new.detach().requires_grad_(x.requires_grad)
        return copies[id(x)]

    return map_tensors(copy_of, value)


def eager_error(function, args, kwargs=None):
    """The type of what a call raises, or None."""
    args, kwargs = copied((args, kwargs or {}))
    try:
        function(*args, **kwargs)
    except Exception as error:
        return type(error)
    return None


class _Call:
    """All that one call can be seen to do."""

    def __init__(self, function, args, kwargs, state=False):
        args, kwargs = copied((args, kwargs))
        torch.manual_seed(0)
        results = leaves(function(*args, **kwargs))
        # Autograd may stand in for zeros with a tensor that has no memory.
        self.results = map_tensors(lambda x: x.clone() if x._is_zerotensor() else x, results)
        self.operands = tensors((args, kwargs))
        self.operands += [*function.parameters(), *function.buffers()] if state else []

    def sharing(self):
        """Which of the tensors are in the same memory."""
        places = [
            x.untyped_storage().data_ptr() if x.layout == torch.strided and x.numel() else None
            for x in tensors((self.operands, self.results))
        ]
        return [place and places.index(place) for place in places]

    @functools.cached_property
    def gradients(self):
        """Those of the leaves. Operands that were overwritten count as results."""
        results = [x for x in tensors((self.results, self.operands)) if x.grad_fn is not None]
        operands = [x for x in self.operands if x.requires_grad and x.is_leaf]
        if not results or not operands or any(x.layout != torch.strided for x in results):
            return []
        generator = torch.Generator().manual_seed(0)
        cotangents = [torch.randn(x.shape, generator=generator).to(x) for x in results]
        found = torch.autograd.grad(results, operands, cotangents, allow_unused=True)
        return [None if x is None else x.to_dense().contiguous() for x in found]


def _in_double(x):
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _assert_as_accurate(actual, expected, exact):
    """Where rounding errors grow, as in a sum that cancels, eager's own error is the measure."""
    own, eagers = ((x.double() - exact).abs().max() for x in (actual, expected))
    assert eagers <= 0.05 * max(exact.abs().max(), 1), "the difference is not one of rounding"
    assert own <= 4 * eagers


def assert_call_like_eager(compiled, function, args, kwargs=None, values=True, state=False):
    """Compare one call's results, their aliasing, its writes and its gradients.

    With `state`, the callees are twin modules, whose parameters and buffers count as operands.
    """
    reference = copy.deepcopy(function).double() if state else function
    eager, own = (_Call(callee, args, kwargs or {}, state) for callee in (function, compiled))
    assert own.sharing() == eager.sharing()
    parts = ["results", "operands"]
    with contextlib.suppress(RuntimeError):  # eager has no derivative
        parts += ["gradients"] if eager.gradients else []
    for part in parts:
        pairs = zip(getattr(own, part), getattr(eager, part), strict=True)
        for position, (actual, expected) in enumerate(pairs):
            if not isinstance(expected, torch.Tensor) or actual is None:
                assert repr(actual) == repr(expected)
                continue
            assert actual.requires_grad == expected.requires_grad
            if expected.layout != torch.strided:
                actual, expected = actual.to_dense(), expected.to_dense()
            assert_same_metadata(actual, expected)
            if not values:
                continue
            try:
                assert_same_values(actual, expected, eager.operands)
            except AssertionError:
                if expected.dtype not in (torch.float32, torch.float16, torch.bfloat16):
                    raise
                precise = _Call(
                    reference, *map_tensors(_in_double, (args, kwargs or {})), state=state
                )
                _assert_as_accurate(actual, expected, getattr(precise, part)[position])


def assert_jits_like_eager(function, args, kwargs=None, fullgraph=True, **options):
    """Compare the call that compiles and the one after it. Returns the jitted function."""
    jitted = thunder_like.jit(function, fullgraph=fullgraph, **options)
    for _ in range(2):
        assert_call_like_eager(jitted, function, args, kwargs)
    return jitted
