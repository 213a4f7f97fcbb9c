"""How the work of one launch would be shared out on a computer with 64 cores."""

import pytest
import torch
import torch.nn.functional as F

import thunder_like
from tests.cpu.processors import OUR_ROUTES
from thunder_like.executors.cpu import CpuExecutor
from thunder_like.executors.cpu.machine import Machine
from thunder_like.executors.cpu.products import gemm, planning
from thunder_like.executors.cpu.toolkit.division import parts
from thunder_like.launch.plan import Buffer

THREADS = 64
MACHINE = Machine(OUR_ROUTES, THREADS, has_tuned_libraries=False)


@pytest.mark.parametrize(
    "rows, depth, columns",
    [(512, 768, 3072), (512, 3072, 768), (1500, 384, 384), (768, 8192, 768), (256, 576, 49152)],
)
def test_the_busiest_thread_of_a_product_does_little_more_than_its_share(rows, depth, columns):
    left = Buffer.contiguous((rows, depth), torch.float32)
    right = Buffer((depth, columns), (1, depth), torch.float32)
    (launch,) = planning.plan_product(MACHINE, left, right).launches
    sizes = gemm.Sizes(*launch.arguments[1].entries[: len(gemm.Sizes._fields)])
    blocks = parts(sizes.rows, sizes.block_rows) * parts(sizes.columns, sizes.block_columns)
    busiest = parts(blocks, sizes.workers) * sizes.block_rows * sizes.block_columns
    assert busiest <= 1.25 * rows * columns / THREADS


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_a_decoding_step_is_right_when_it_is_planned_for_them(bits):
    layers = torch.nn.ModuleList([torch.nn.Linear(1024, 1024, bias=False) for _ in range(2)])
    first, second = thunder_like.quantize(layers, bits) if bits else layers

    def step(x, keys):
        query = first(x).view(1, 16, 1, 64)
        return second(F.scaled_dot_product_attention(query, keys, keys).view(1, -1))

    jitted = thunder_like.jit(step, executors=[CpuExecutor(MACHINE)], fullgraph=True)
    args = torch.randn(1, 1024), torch.randn(1, 16, 500, 64)
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(jitted(*args), step(*args))
    lines = [
        n for line in thunder_like.last_traces(jitted)[-1].lines for n in (line, *line.children)
    ]
    tasks = {
        line.symbol.name.split("_")[1]: line.symbol.function.plan.launches[0].arguments[0]
        for line in lines
        if line.symbol.name.startswith(("cpu_mm", "cpu_quantized", "cpu_attention"))
    }
    assert len(tasks) == 2 and min(tasks.values()) >= 16
