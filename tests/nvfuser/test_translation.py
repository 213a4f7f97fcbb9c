"""Each prim in each dtype, with static and with symbolic sizes, checked by nvFuser's evaluator."""

import itertools
import math

import pytest
import torch

from tests.cuda.simulation import GPU, on_gpu
from tests.nvfuser.evaluating import not_evaluated, validate
from thunder_like.executors.nvfuser import NvFuserExecutor, library, translation
from thunder_like.executors.nvfuser.layouts import layout_of
from thunder_like.ir import Names, TensorProxy, Trace, building
from thunder_like.ir.numbers import Environment
from thunder_like.ir.proxies import tensors_in
from thunder_like.ops import prims
from thunder_like.ops.recording import proxy_like, record

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int32, torch.int64]
NUMBERS, BITS = FLOATS + INTEGERS, [*INTEGERS, torch.bool]
ALL = FLOATS + BITS

_UNARY = "sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tanh sigmoid erf floor ceil trunc round"
_BINARY = {
    **dict.fromkeys(["add", "sub", "mul", "lt", "le", "gt", "ge"], NUMBERS),
    **dict.fromkeys(["div", "pow"], FLOATS),
    **dict.fromkeys(["maximum", "minimum", "eq", "ne"], ALL),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], BITS),
}


def _unary(prim):
    return lambda x, y, n, f: prim(x)


def _binary(prim):
    def case(x, y, n, f):
        numbers = [True] if x.dtype == torch.bool else [3, n]
        numbers += [0.3, f] if x.dtype.is_floating_point else []
        return prim(x, y), [(prim(x, number), prim(number, x)) for number in numbers]

    return case


def _reduction(prim):
    return lambda x, y, n, f: [prim(x, dims) for dims in ([0], [2], [0, 1], [0, 1, 2])]


# x and y have the shape (n, 1, 6), and f is a float.
CASES = {
    **{name: (FLOATS, _unary(getattr(prims, name))) for name in _UNARY.split()},
    **{name: (NUMBERS, _unary(getattr(prims, name))) for name in ("abs", "neg")},
    "bitwise_not": (BITS, _unary(prims.bitwise_not)),
    **{name: (dtypes, _binary(getattr(prims, name))) for name, dtypes in _BINARY.items()},
    "quotient": (INTEGERS, lambda x, y, n, f: [prims.quotient(x, k) for k in (3, -2, n)]),
    "shift_right": (INTEGERS, lambda x, y, n, f: prims.shift_right(x, 2)),
    "where": (
        ALL,
        lambda x, y, n, f: [prims.where(prims.ne(x, 1), *p) for p in [(x, y), (1, y), (y, n)]],
    ),
    "convert": (ALL, lambda x, y, n, f: [prims.convert(x, dtype) for dtype in ALL]),
    "relayout": (ALL, lambda x, y, n, f: prims.relayout(x, (1, 1, n))),
    "full": (
        ALL,
        lambda x, y, n, f: [
            prims.full(s, v, x.dtype, GPU) for s in [(), (n + 1, 1, 2)] for v in (2, n, f)
        ],
    ),
    "iota": (
        [torch.int64],
        lambda x, y, n, f: [prims.iota(length, GPU) for length in (1, 5, 2 * n)],
    ),
    "broadcast": (
        ALL,
        lambda x, y, n, f: [
            prims.broadcast(x, s) for s in [(n, 3, 6), (2, 1, n, n + 1, 6), (1, n, 1, 6)]
        ],
    ),
    "reshape": (
        ALL,
        lambda x, y, n, f: [
            prims.reshape(x, s) for s in [(n, 6), (1, n, 6, 1), (6 * n,), (2 * n, 1, 3), (6, n)]
        ],
    ),
    "permute": (ALL, lambda x, y, n, f: prims.permute(x, (2, 0, 1))),
    "slice": (
        ALL,
        lambda x, y, n, f: [
            prims.slice(x, *a, 1)
            for a in [(2, 1, 3), (2, 5, 1), (0, 1, n - 1), (0, n - 1, 1), (1, 0, 1)]
        ],
    ),
    "cat": (ALL, lambda x, y, n, f: [prims.cat([x, y, x], dim) for dim in range(3)]),
    "pad": (
        ALL,
        lambda x, y, n, f: [prims.pad(x, *a) for a in [(0, 1, n, 1), (1, 2, 0, 0), (2, 0, 1, n)]],
    ),
    "sum": (NUMBERS, _reduction(prims.sum)),
    "amax": (ALL, _reduction(prims.amax)),
    "amin": (ALL, _reduction(prims.amin)),
    "var_mean": (FLOATS, _reduction(prims.var_mean)),
}


def build(case, dtype, is_symbolic):
    environment, names = Environment(), Names()
    numbers = [environment.integer("n", 4, lower=2), environment.float("f", 1.7)] * is_symbolic
    n, f = numbers or (4, 1.7)
    operands = [TensorProxy((n, 1, 6), dtype, GPU, name=name) for name in "xy"]
    with building(names) as built:
        output = tuple(tensors_in(case(*operands, n, f)))
    assert all(map(translation.is_translatable, built.lines))
    region = Trace("region", [*operands, *numbers], built.lines, output, names)
    return region, NvFuserExecutor().compile(region)


def draw_inputs(dtype, n, is_symbolic):
    if dtype.is_floating_point:
        tensors = (torch.rand(2, n, 1, 6) * 2.5 + 0.25).to(dtype)
    else:
        tensors = torch.randint(*((0, 2) if dtype == torch.bool else (-9, 9)), (2, n, 1, 6)).to(
            dtype
        )
    return [on_gpu(x.clone()) for x in tensors] + [n, 1.3 + n / 10] * is_symbolic


def test_every_translation_has_a_case():
    assert {symbol.name.removeprefix("prims.") for symbol in translation._RULES} == set(CASES)


def pairs(evaluated):
    found = [(name, dtype) for name, (dtypes, _) in CASES.items() for dtype in dtypes]
    return [pair for pair in found if (pair[0] not in not_evaluated(pair[1])) == evaluated]


@pytest.mark.parametrize("is_symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize(("name", "dtype"), pairs(evaluated=True), ids=str)
def test_values(name, dtype, is_symbolic):
    region, fusion = build(CASES[name][1], dtype, is_symbolic)
    for n in (4, 3)[: 1 + is_symbolic]:
        inputs = draw_inputs(dtype, n, is_symbolic)
        first, *others = region(*inputs)
        validate(fusion, inputs, [first, *others])
    wrong = ~first if first.dtype == torch.bool else first.abs() * 2 + 1
    with pytest.raises(RuntimeError, match="Validation error"):
        validate(fusion, inputs, [wrong, *others])


@pytest.mark.parametrize(("name", "dtype"), pairs(evaluated=False), ids=str)
def test_what_the_evaluator_cannot_compute_is_the_operation_of_that_name(name, dtype):
    region, fusion = build(CASES[name][1], dtype, True)
    text = not_evaluated(dtype)[name]
    text = text.replace("f(", "(") if dtype == torch.float64 else text
    assert text in fusion.definition.fusion.print_math()
    inputs = draw_inputs(dtype, 4, True)
    results = region(*inputs)
    with pytest.raises(RuntimeError, match=r"Unexpected operator|not convertible|Validation error"):
        validate(fusion, inputs, results)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan, 1e-45, 2**40 + 1])
def test_extreme_constants(value):
    for dtype in (torch.float32, torch.bfloat16):
        region, fusion = build(
            lambda x, y, n, f: prims.where(prims.gt(x, 1), x, value), dtype, False
        )
        inputs = draw_inputs(dtype, 4, False)
        validate(fusion, inputs, region(*inputs))


def test_the_variance_over_an_expanded_axis():
    def case(x, y, n, f):
        return prims.var_mean(prims.broadcast(x, (n, 3, 6)), [1, 2])

    region, fusion = build(case, torch.float32, True)
    inputs = draw_inputs(torch.float32, 4, True)
    validate(fusion, inputs, region(*inputs))


def _layouts():
    for order in itertools.permutations(range(3)):
        dense = torch.empty_permuted((4, 6, 8), order)
        yield from (dense, dense[:, ::2], dense[1:, :, :5], dense[:, :1], dense[:1].expand(3, 6, 8))


def test_layouts_are_described_as_nvfuser_would():
    """Where an axis is broadcast, its place in memory is a matter of taste."""

    def spanning(contiguity, stride_order):
        order = sorted(range(3), key=lambda dim: -stride_order[dim])
        return [pair for pair in zip(order, contiguity, strict=True) if pair[1] is not None]

    for x in _layouts():
        ours = layout_of(proxy_like(x, "x"))
        theirs = library.load().compute_tensor_descriptor(x.shape, x.stride())
        assert spanning(ours.contiguity, ours.stride_order) == spanning(*theirs)
        region = record(lambda x: (x.sum(0), x + 1), on_gpu(x))
        validate(NvFuserExecutor().compile(region), [on_gpu(x)], region(on_gpu(x)))


def test_results_are_given_the_strides_of_their_proxies():
    x = on_gpu(torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last))
    fusion = NvFuserExecutor().compile(record(lambda x: (x.exp(),), x))
    assert fusion.code.count("stride_order=[3, 0, 2, 1]") == 2


DECLINED = {
    "int8": (torch.neg, torch.ones(3, dtype=torch.int8)),
    "uint8": (lambda x: x.to(torch.uint8), torch.ones(3)),
    "complex": (torch.exp, torch.ones(3, dtype=torch.complex64)),
    "rank 9": (torch.exp, torch.ones([2] * 9)),
    "empty": (torch.exp, torch.ones(0, 3)),
    "strided slice": (lambda x: x[::2], torch.ones(6)),
    "flip": (lambda x: x.flip(0), torch.ones(6)),
    "unchecked index": (lambda x: x.gather(0, x), torch.zeros(6, dtype=torch.int64)),
    "to the host": (lambda x: x.cpu(), torch.ones(3)),
}


@pytest.mark.parametrize("name", DECLINED)
def test_the_checker_declines(name):
    function, x = DECLINED[name]
    (line,) = record(function, on_gpu(x)).lines
    assert not NvFuserExecutor().can_fuse(line)


def test_the_checker_declines_cpu_tensors():
    x, scale = torch.ones([2] * 8), torch.tensor(2.0)
    pairs = [(x, scale), (on_gpu(x), scale), (on_gpu(x), on_gpu(scale))]
    lines = [record(torch.mul, *pair).lines[0] for pair in pairs]
    assert list(map(NvFuserExecutor().can_fuse, lines)) == [False, False, True]
