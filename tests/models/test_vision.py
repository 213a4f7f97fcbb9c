"""One model of each family. The fuser's kernels meet them in `benchmarks/models`."""

import pytest
import torch

from tests.models.comparing import assert_one_accurate_trace

timm = pytest.importorskip("timm")
torchvision = pytest.importorskip("torchvision")

pytestmark = [pytest.mark.slow, pytest.mark.long]

TORCHVISION = {
    "alexnet": 64, "convnext_tiny": 32, "densenet121": 32, "efficientnet_b0": 32, "googlenet": 32,
    "inception_v3": 299, "maxvit_t": 224, "mnasnet0_5": 32, "mobilenet_v2": 32,
    "mobilenet_v3_small": 32, "regnet_y_400mf": 32, "resnext50_32x4d": 32,
    "shufflenet_v2_x0_5": 32, "squeezenet1_1": 32, "swin_t": 32, "swin_v2_t": 32, "vgg11_bn": 32,
    "vit_b_32": 224,
}  # fmt: skip
TIMM = {
    "test_vit": 160, "test_byobnet": 32, "test_nfnet": 32, "test_mambaout": 32,
    "poolformer_s12": 32, "mobilevit_xxs": 64, "xcit_nano_12_p16_224": 32, "ghostnet_050": 32,
    "edgenext_xx_small": 32, "pvt_v2_b0": 32,
}  # fmt: skip


def check(model, size):
    assert_one_accurate_trace(model, [torch.randn(2, 3, size, size)], {}, executors=["torch"])


@pytest.mark.parametrize("name", TORCHVISION)
def test_torchvision(name):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    check(torchvision.models.get_model(name, **options), TORCHVISION[name])


@pytest.mark.parametrize("name", TIMM)
def test_timm(name):
    check(timm.create_model(name), TIMM[name])
