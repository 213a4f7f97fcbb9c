"""What is left to torch's libraries on other processors, forced on this one."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.checking import leaf
from tests.cpu.convolving import calls, forward_text
from tests.cpu.processors import LIBRARY_ROUTES, using_target
from tests.ops.comparing import assert_call_like_eager, assert_jits_like_eager
from thunder_like.executors.cpu.planning import _shared_function
from thunder_like.executors.cpu.products import planning

HALVES = [torch.bfloat16, torch.float16]
PRODUCTS = {
    "mm": (torch.mm, [(300, 140), (140, 260)]),
    "addmm": (torch.addmm, [(260,), (300, 140), (140, 260)]),
    "linear": (lambda x, w, b: F.linear(x, w, b).tanh(), [(2, 70, 130), (150, 130), (150,)]),
    "bmm": (lambda a, b: a @ b.mT, [(2, 300, 130), (2, 260, 130)]),
    "baddbmm": (torch.baddbmm, [(140, 1), (2, 140, 130), (2, 130, 150)]),
    "mv": (torch.mv, [(30, 20), (20,)]),
    "addmv": (torch.addmv, [(30,), (30, 20), (20,)]),
    "dot": (torch.dot, [(70_000,), (70_000,)]),
}


@pytest.fixture(autouse=True)
def planned(monkeypatch):
    """The products that were given to the library."""
    found, plan = [], planning._plan_library
    monkeypatch.setattr(planning, "_plan_library", lambda *a: found.append(a) or plan(*a))
    _shared_function.cache_clear()
    with using_target(LIBRARY_ROUTES):
        yield found


def operands(shapes, dtype):
    return [(leaf(*shape).detach() / 4).to(dtype).requires_grad_() for shape in shapes]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_products(name, dtype, planned):
    function, shapes = PRODUCTS[name]
    assert_jits_like_eager(function, operands(shapes, dtype))
    assert bool(planned) != ("mv" in name or (name, dtype) == ("dot", torch.bfloat16))


def test_sizes_that_cross_from_our_kernels_to_the_library(planned):
    def program(x, weight):
        for _ in range(10):
            x = (x @ weight).tanh()
        return x

    jitted = thunder_like.jit(program, fullgraph=True, dynamic=True)
    for rows in [6] * 9 + [200] * 9:
        assert_call_like_eager(
            jitted, program, (torch.randn(rows, 130), torch.randn(130, 130) / 16)
        )
        assert bool(planned) == (rows == 200)
    assert thunder_like.cache_misses(jitted) == 1 and "cpu_sequence" in forward_text(jitted)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_convolutions_around_ours(dtype):
    def program(x, wide, narrow):
        y = F.conv2d(F.conv2d(x, wide, padding=1).tanh(), narrow, groups=24)
        return F.conv_transpose2d(F.avg_pool2d(y, 2), wide, stride=2)

    shapes = (2, 20, 8, 8), (24, 20, 3, 3), (24, 1, 3, 3)
    text = forward_text(assert_jits_like_eager(program, operands(shapes, dtype)))
    assert [len(calls(text, name)) for name in ("aten.convolution", "cpu_convolution")] == [2, 1]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_attention(dtype, planned):
    def program(query, key, value):
        spelt_out = (query @ key.mT / 4).softmax(-1) @ value
        return spelt_out + F.scaled_dot_product_attention(query, key, value, is_causal=True)

    jitted = assert_jits_like_eager(program, operands([(2, 4, 24, 16)] * 3, dtype))
    assert planned and "cpu_attention" not in forward_text(jitted)


@pytest.mark.parametrize(
    ("precision", "features", "is_ours"),
    [
        ("highest", {"amx-bf16"}, True),
        ("high", {"amx-bf16"}, True),
        ("medium", {"amx-bf16"}, False),
        ("medium", set(), True),
    ],
)
def test_a_lower_precision_for_float32_is_the_librarys_to_use(precision, features, is_ours):
    def program(x, weight):
        for _ in range(4):
            x = (x @ weight).clamp(-2, 2)
        return x

    others = LIBRARY_ROUTES.features - {"avx512bf16", "amx-bf16", "amx-fp16", "bf16"}
    torch.set_float32_matmul_precision(precision)
    try:
        with using_target(replace(LIBRARY_ROUTES, features=others | features)):
            jitted = assert_jits_like_eager(program, [*torch.randint(-2, 3, (2, 32, 32)).float()])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(calls(forward_text(jitted), "aten.mm")) == (0 if is_ours else 4)
