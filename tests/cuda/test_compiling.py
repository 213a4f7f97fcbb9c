"""Kernels compile for GPUs that are not here, and the machine code is of the kind intended."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch.torch_version import TorchVersion

import thunder_like
from benchmarks.scoreboard.gpu_workloads import WORKLOADS
from tests.checking import leaf
from tests.cuda import full_size
from tests.cuda.comparing import final_traces
from tests.cuda.simulation import on_gpu
from thunder_like.executors.triton import library

pytestmark = [pytest.mark.filterwarnings("ignore")]


def assert_compiles_well(launches):
    """Returns the PTX of each variant."""
    assert launches
    for target, code in [("sm_80", "cubin"), ("gfx942", "hsaco"), ("sm_90", "cubin")]:
        binaries = full_size.binaries(launches, target)
        assert all(binary.asm[code] for binary in binaries.values())
    if TorchVersion(library.load().__version__) >= "3.8":  # the assembler of 3.6 may spill a word
        assert not [v.kernel.name for v, binary in binaries.items() if full_size.spills(binary)]
    return {variant: binary.asm["ptx"] for variant, binary in binaries.items()}


def is_contiguous(launch):
    """Whether it loads floats at consecutive addresses, in rows that start at multiples of 16."""
    body, (rows, columns, _, _, *others) = launch.kernel.body, launch.sizes
    runs = re.findall(r"(i\d+) = (?:row \* n(\d+) \+ column|row \+ column \* n(\d+))\n", body.text)
    indices = ["column"] + [name for name, *step in runs if others[int("".join(step))] % 8 == 0]
    loads = re.findall(rf"tl.load\(p(\d+) \+ (?:{'|'.join(indices)}),", body.text)
    has_floats = any(body.pointers[int(pointer)] in ("*fp32", "*bf16") for pointer in loads)
    return has_floats and (rows if body.shape.runs_down else columns) % 8 == 0


def test_every_form_compiles_and_keeps_eagers_arithmetic(simulated_gpu):
    def f(x, weight, labels):
        y = F.layer_norm(x.bfloat16().float() * weight + weight, (256,), weight)
        return F.cross_entropy(y, labels), (x / x.T.reshape(x.shape)).sqrt(), x.var(0)

    jitted = thunder_like.jit(f, executors=[full_size.Planning()], fullgraph=True)
    jitted(*map(on_gpu, (leaf(1024, 256), leaf(256), torch.zeros(1024, dtype=torch.int64))))
    code = assert_compiles_well(full_size.launches_in(final_traces(jitted)))
    forms = {variant.kernel.body.shape.form.value for variant in code}
    assert forms >= {"tiled", "rows", "looped", "two_way"}
    everything = "".join(code.values())
    assert "div.rn.f32" in everything and "sqrt.rn.f32" in everything
    assert "__assertfail" in everything and "div.full" not in everything


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the simulation must find no GPU")
@pytest.mark.parametrize("name", WORKLOADS)
def test_the_scoreboard_at_full_size(name):
    traces = full_size.traces_of(name, full_size.Planning())
    launches = full_size.launches_in(traces)
    code = assert_compiles_well(launches)
    contiguous = {full_size.variant_of(launch) for launch in launches if is_contiguous(launch)}
    assert len(contiguous) >= len(code) / 4
    wide = re.compile(r"ld\.global\S*\.v4\.b32|cp\.async\S* .*, 0x10")
    assert not [variant.kernel.name for variant in contiguous if not wide.search(code[variant])]
    if name == "resnet50_train":
        others = {line.symbol.name for line in full_size.other_work(traces)}
        assert others == {"aten.convolution", "aten.convolution_backward", "aten.addmm", "aten.mm"}
