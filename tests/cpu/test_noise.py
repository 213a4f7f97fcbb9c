"""Where Winograd's method may be used, and what `exact=True` leaves out."""

import pytest
import torch
import torch.nn.functional as F

from tests.cpu.convolving import backward_text, calls, compare, forward_text, tensors


def trained(y):
    return F.batch_norm(y, None, None, training=True)


def evaluated(y):
    return F.batch_norm(y, torch.zeros(8), torch.ones(8))


def by_pixel(y):
    return F.layer_norm(y.permute(0, 2, 3, 1), (8,)).permute(0, 3, 1, 2)


# What follows the convolution, and whether its noise is harmless without and with a backward.
READERS = {
    "nothing": (lambda y: y, False, False),
    "an activation": (torch.relu, False, False),
    "a norm in training": (lambda y: trained(y).relu(), True, True),
    "a norm and the caller": (lambda y: (trained(y), y), False, False),
    "a norm and a sum": (lambda y: trained(y) + y, False, False),
    "a sum and then a norm": (lambda y: F.silu(F.group_norm(y + 1, 2)), True, True),
    "an instance norm": (F.instance_norm, True, True),
    "a norm in evaluation": (lambda y: evaluated(y).relu(), True, False),
    "a layer norm": (lambda y: F.gelu(by_pixel(y)), True, True),
    "a sign": (lambda y: by_pixel(y).sign(), False, False),
    "a comparison": (lambda y: trained(y) * (evaluated(y) > 0), False, False),
    "a maximum": (lambda y: F.max_pool2d(trained(y).relu(), 2), True, False),
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", READERS)
def test_winograd_is_allowed_where_only_norms_see_it(name, training):
    finish, *allowed = READERS[name]
    inputs = tensors((2, 5, 6, 6), (8, 5, 3, 3), grad=training)
    jitted = compare(lambda x, weight: finish(F.conv2d(x, weight)), *inputs)
    (call,) = calls(forward_text(jitted), "cpu_convolution")
    assert ("winograd" in call) == allowed[training]
    assert not training or backward_text(jitted).count("winograd") == 2


def test_exact_leaves_out_every_reordered_method():
    def program(x, weight, matrix):
        y = evaluated(F.conv2d(x, weight)).flatten(2).detach() + F.conv2d(x, -weight).flatten(2)
        y = ((y @ y.mT / 4).softmax(-1) @ y)[0, :2]
        for _ in range(4):
            y = (y @ matrix).tanh()
        return y

    def methods(**options):
        jitted = compare(program, *tensors((2, 5, 6, 6), (8, 5, 3, 3), (16, 16)), **options)
        text = forward_text(jitted) + backward_text(jitted)
        return [name in text for name in ("winograd", "sparse", "scale=t", "attention", "aten.cat")]

    assert methods() == [True] * 5
    assert methods(exact=True) == [False] * 5
