"""The product kernels, on whole numbers so that every sum is exact in any order."""

import random

import pytest
import torch

from tests.cpu import processors
from tests.cpu.processors import LOOKALIKES, assembly, current_target, using_pairs
from thunder_like.executors.cpu.machine import machine_with
from thunder_like.executors.cpu.planning import planned
from thunder_like.executors.cpu.products import gemm, panels, planning
from thunder_like.executors.cpu.toolkit.tiles import choose_tile

LAYOUTS = ["rows", "columns", "padded rows", "padded columns", "sparse", "repeated"]


@pytest.fixture(autouse=True)
def _no_library(monkeypatch):
    monkeypatch.setattr(planning, "prefers_library", lambda *_: False)


def operand(shape, layout="rows", dtype=torch.float32):
    """What a kernel must not read is NaN."""
    if "columns" in layout and len(shape) > 1:
        return operand((*shape[:-2], shape[-1], shape[-2]), layout[:-7] + "rows", dtype).mT
    values = torch.randint(-3, 4, shape).to(dtype)
    if layout == "repeated":
        return values[..., :1].expand(shape)
    if layout == "rows":
        return values
    step = 2 if layout == "sparse" else 1
    room = torch.full((*shape[:-1], shape[-1] * step + 3), torch.nan, dtype=dtype)
    return room[..., 1:-2:step].copy_(values)


def product(*tensors, on=None):
    machine = machine_with(on or current_target(), 3)
    return planned("product", planning.plan_product, machine, tensors, {})(*tensors)


def check(*tensors, on=None):
    *addends, left, right = tensors
    actual = product(*tensors, on=on)
    expected = sum(addends, left.double() @ right.double()).to(left.dtype)
    assert actual.is_contiguous()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(40))
def test_random_products(seed):
    choose = random.Random(seed).choice
    sizes = [1, 2, 3, 5, 8, 16, 17, 33, 64, 97, 130, 300]
    rows, columns, depth, batch = choose(sizes), choose(sizes), choose(sizes), choose([(), (3,)])
    dtype = choose([torch.float32] * 4 + [torch.bfloat16, torch.float16])
    shapes = choose([[], [], [(columns,)], [(*batch, rows, columns), (1, columns)], [(rows, 1)]])
    check(
        *(operand(shape, choose(["rows", "padded rows"]), dtype) for shape in shapes),
        operand((*batch, rows, depth), choose(LAYOUTS), dtype),
        operand((*batch, depth, columns), choose(LAYOUTS), dtype),
    )


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "left", "right"),
    [
        (1301, 40, 300, "rows", "columns"),  # several blocks down
        (100, 1100, 1100, "columns", "rows"),  # several slabs, and several blocks across
        (601, 40, 300, "padded columns", "rows"),  # several runs of strips are packed
        (30, 4500, 100, "rows", "columns"),  # transposed, with several slabs
        (50, 4099, 70, "columns", "rows"),  # the sum is split among workers
        (70, 4099, 17, "rows", "rows"),  # likewise, transposed
        (7, 1030, 4200, "rows", "rows"),  # `right` streams
        (1, 1031, 421, "rows", "padded rows"),  # its rows are weighted
        (4, 1031, 421, "columns", "rows"),
        (100, 100, 1, "columns", "sparse"),  # panels of one lane
    ],
)
def test_products_of_many_blocks(rows, depth, columns, left, right):
    left, right = operand((rows, depth), left), operand((depth, columns), right)
    check(left, right)
    check(operand((columns,)), left, right)


@pytest.mark.parametrize(("rows", "columns"), [(32, 512), (200, 20)])
def test_long_sums_round_little(rows, columns):
    """Adding the 4096 terms one after another would be off by 1e-6."""
    left, right = torch.randn(rows, 4096), torch.randn(columns, 4096).T
    exact = left.double() @ right.double()
    assert (product(left, right) - exact).norm() < 4e-7 * exact.norm()


def test_vectors():
    check(operand((37,)), operand((37,), "sparse"))
    check(operand((21, 37)), operand((37,)))
    check(operand((21,)), operand((21, 37), "columns"), operand((37,)))


@pytest.mark.parametrize("shape", [(0, 3, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_products(shape):
    check(operand(shape[2:]), operand(shape[:2]), operand(shape[1:]))


def test_nan_and_infinity_reach_only_their_own_sums():
    left, right = operand((19, 21)), operand((21, 23))
    left[18, 3], right[20, 22], right[0, 0] = torch.nan, torch.inf, -torch.inf
    check(left, right)


@pytest.mark.parametrize("on", LOOKALIKES)
def test_the_tiles_of_other_processors(on):
    check(operand((70,)), operand((50, 37), "columns"), operand((37, 70), "columns"), on=on)
    check(operand((17, 70)), operand((70, 150), "columns"), on=on)


@pytest.mark.parametrize("left", ["padded rows", "padded columns"])
@pytest.mark.parametrize("right", ["padded rows", "padded columns"])
def test_pairs_of_bfloat16(left, right):
    with using_pairs():
        check(operand((75, 86), left, torch.bfloat16), operand((86, 70), right, torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threads", [1, 3, 64])
def test_products_with_panels(dtype, threads):
    with using_pairs():
        machine = machine_with(current_target(), threads)
        tile = choose_tile(machine.target, 1000, 1000, dtype == torch.bfloat16)
        for rows, depth, columns in [(1, 2, 1), (7, 600, 70), (400, 3300, 130), (700, 30, 333)]:
            right = operand((depth, columns), "padded columns", dtype)
            packed = planned("pack", panels.plan_packing, machine, (right,), {}, tile)(right)
            bias, left = (
                operand((columns,), dtype=dtype),
                operand((rows, depth), "padded rows", dtype),
            )
            operands, settings = (bias, left, packed), (tile, columns, False)
            product = planned("mm", panels.plan_packed_product, machine, operands, {}, *settings)
            expected = (bias + left.double() @ right.double()).to(dtype)
            assert torch.equal(product(*operands), expected)


@pytest.mark.parametrize(
    ("processor", "dtype", "instruction"),
    [
        (processors.AVX512, torch.float32, "vfmadd231ps"),
        (processors.NEON, torch.float32, "fmla"),
        (processors.AVX512_BFLOAT16, torch.bfloat16, "vdpbf16ps"),
    ],
)
def test_code_for_other_processors(processor, dtype, instruction):
    tile = choose_tile(processor, 1000, 1000, pairs=dtype == torch.bfloat16)
    variant = gemm.Variant(tile, gemm.Dtypes(dtype, dtype, dtype), 0, 0, False, 1, True, True)
    code = assembly(str(gemm.write_gemm(variant)), processor)
    assert code.count(instruction) >= tile.rows * tile.vectors
