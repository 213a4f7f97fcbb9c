"""A user's program: it trains a small model beside eager, and may export it and load the file.

It needs only torch and thunder_like. The lanes for other systems and installs run it as a script.
"""

import copy
import sys
import warnings

import torch
from torch import nn

import thunder_like


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches = nn.Sequential(
            nn.Conv2d(3, 16, 3, bias=False), nn.BatchNorm2d(16), nn.SiLU(), nn.AvgPool2d(2)
        )
        self.norm, self.mix, self.head = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 5)

    def forward(self, images):
        tokens = self.patches(images).flatten(2).mT
        query, key, value = self.mix(self.norm(tokens))[:, None].chunk(3, -1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value)
        return self.head((tokens + attended[:, 0]).mean(1))


def assert_ran_kernels(compiled):
    trace = str(thunder_like.last_traces(compiled)[-1])
    for kernel in ("cpu_convolution", "cpu_fusion", "cpu_attention"):
        assert kernel in trace, trace


def train(model, run, images, labels):
    losses = []
    for _ in range(4):
        losses.append(nn.functional.cross_entropy(run(images), labels))
        gradients = torch.autograd.grad(losses[-1], [*model.parameters()])
        with torch.no_grad():  # an optimizer would import Dynamo, which takes minutes under qemu
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter -= 0.1 * gradient
    return torch.stack(losses).detach()


def main(path=None):
    warnings.filterwarnings("error", "thunder_like|the file has no kernels")
    torch.manual_seed(0)
    model, images, labels = Classifier(), torch.randn(4, 3, 18, 18), torch.randint(5, (4,))
    twin, jitted = copy.deepcopy(model), thunder_like.jit(model, fullgraph=True)
    losses = train(model, jitted, images, labels)
    torch.testing.assert_close(losses, train(twin, twin, images, labels))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert losses[-1] < losses[0]
    assert_ran_kernels(jitted)
    print(f"trained with {thunder_like.__file__}")
    if path:
        thunder_like.export(model.eval(), path, (images,))
        loaded = thunder_like.load(path)
        for batch in (images, torch.randn_like(images)):
            torch.testing.assert_close(loaded(batch), twin.eval()(batch))
        assert_ran_kernels(loaded)
        print("exported and loaded")


if __name__ == "__main__":
    main(*sys.argv[1:])
