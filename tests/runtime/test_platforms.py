"""What differs between builds of torch, and between devices."""

import pytest
import torch

from tests.checking import assert_like_eager
from thunder_like import torch_internals
from thunder_like.ir import BoundSymbol, TensorProxy
from thunder_like.ops import aten
from thunder_like.ops.recording.generators import generators_of

# Their C++ reads a tensor's values directly, which must raise for a traced tensor and not crash.
READERS = {
    "tensor_split": lambda x, sizes: torch.tensor_split(x, sizes),
    "packing": lambda x, sizes: torch._pack_padded_sequence(x, sizes, False),
    "ctc_loss": lambda x, sizes: torch.ctc_loss(
        x[..., None].expand(4, 2, 3), torch.ones(2, 3, dtype=torch.int64), sizes, sizes - 1
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_traced_tensors_cannot_be_read(name):
    def scenario(jit):
        f = jit(lambda x, sizes: READERS[name](x.sin(), sizes + 1))
        return [f(torch.randn(4, 2), torch.tensor([2, 1])) for _ in range(2)]

    assert assert_like_eager(scenario, executors=["torch"])._jit_compiler.latest[0].program


def test_autocast_on_mps_is_seen_and_turned_off():
    is_enabled = torch_internals._is_autocast_enabled_with_mps
    assert not is_enabled()
    torch.set_autocast_enabled("mps", True)
    try:
        assert is_enabled()
        with torch_internals.without_autocast():
            assert not is_enabled()
    finally:
        torch.set_autocast_enabled("mps", False)


def test_a_draw_on_mps_can_be_replayed(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_get_default_mps_generator", lambda: generator)
    result = TensorProxy((2,), torch.float32, torch.device("mps", 0), (1,))
    assert generators_of([BoundSymbol(aten.rand.default, ([2],), {}, result)]) == [generator]
