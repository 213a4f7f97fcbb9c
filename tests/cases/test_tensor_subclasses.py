"""Tensor subclasses as arguments, parameters and results."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, leaf, small_network

aten = torch.ops.aten


def whole(scenario):
    def test():
        assert_like_eager(lambda jit: opened(scenario(jit)), fullgraph=True)

    return test


def opened(value):
    """Each instance of a subclass as its class's name, its attributes and its values."""
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(opened, value)]
    if isinstance(value, dict):
        return {key: opened(item) for key, item in value.items()}
    if not isinstance(value, torch.Tensor) or type(value) is torch.Tensor:
        return value
    with torch._C.DisableTorchFunctionSubclass():
        is_wrapper = isinstance(value, Scaled | Pair)
        values = (value.shape, value.dtype) if is_wrapper else value.as_subclass(torch.Tensor)
    return type(value).__name__, opened(vars(value)), values


class Image(torch.Tensor):
    pass


class Photo(Image):
    def __neg__(self):
        return 1 - self


class Measured(torch.Tensor):
    """Keeps a unit, and notes each function that it is asked about."""

    heard: list[str]

    def __new__(cls, data, unit):
        self = torch.Tensor._make_subclass(cls, data)
        self.unit = unit
        return self

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        cls.heard.append(f"{function.__name__} {len(types)} {len(args)} {sorted(kwargs or ())}")
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.unit = "*".join([x.unit for x in args if isinstance(x, cls)])
        return result


class Scaled(torch.Tensor):
    """Integers and a scale that stand for a float tensor, as quantised weights do."""

    def __new__(cls, codes, scale):
        return cls._make_wrapper_subclass(cls, codes.shape, codes.stride(), dtype=scale.dtype)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    def __repr__(self):
        return "Scaled"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is aten.detach.default:
            return cls(args[0].codes, args[0].scale)
        plain = tree_map_only(Scaled, lambda x: x.codes * x.scale, args)
        return operator(*plain, **(kwargs or {}))


class Rounding(Scaled):
    """It also rounds what it is multiplied with, which autograd does not see."""

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is aten.mm.default:
            args = args[0].round(), args[1]
        return super().__torch_dispatch__(operator, types, args, kwargs)


class Pair(torch.Tensor):
    """Runs each operator on two tensors."""

    def __new__(cls, left, right):
        return cls._make_wrapper_subclass(cls, left.shape, left.stride(), dtype=left.dtype)

    def __init__(self, left, right):
        self.left, self.right = left, right

    def __repr__(self):
        return "Pair"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        left = operator(*[x.left if isinstance(x, cls) else x for x in args], **kwargs)
        right = operator(*[x.right if isinstance(x, cls) else x for x in args], **kwargs)
        return return_and_correct_aliasing(operator, args, kwargs, cls(left, right))


def scaled(*shape, kind=Scaled):
    return kind(torch.randint(-9, 9, shape, dtype=torch.int8), torch.rand(shape[-1]) / 9)


@whole
def test_subclass_that_only_tags_a_tensor(jit):
    f = jit(lambda x: ((x * 2).tanh() + 1, x.max(0), x.shape, isinstance(x[1:], Image), -x))
    return [f(torch.randn(4).as_subclass(kind)) for kind in (Image, torch.Tensor, Photo, Image)]


@whole
def test_a_tag_goes_through_a_network_and_its_backward(jit):
    net, results = small_network(), []
    f = jit(lambda x: F.softmax(net(x), 1).square())
    for rows in (2, 3, 4):
        x = torch.randn(rows, 3).as_subclass(Image).requires_grad_()
        out = f(x)
        out.sum().backward()
        results.append((out, x.grad, gradients(net)))
    return results


@whole
def test_tagged_tensors_are_made_mixed_and_written(jit):
    def function(image, photo):
        made = Image(torch.ones(3))
        made.source = "here"
        same = image.add_(made)
        return same is image, torch.cat([image, photo]), made, photo[1:], len(photo), [*made]

    f, image, photo = jit(function), Image(torch.randn(3)), Photo(torch.randn(3))
    results = [f(image, photo), f(image, photo)]
    photo.add_(1)
    return results, image


@whole
def test_an_override_hears_what_it_does_in_eager(jit):
    def function(x, y):
        z = F.relu(2 * x / y, inplace=True) - 1
        return torch.sum(z[1:] ** 2, dim=0), x.T.shape, (1 - x).unit, torch.ones(2) < y

    f, Measured.heard = jit(function), []
    inputs = [[Measured(torch.rand(3, 2), unit), Measured(torch.rand(2), "s")] for unit in "mmg"]
    return [f(*pair) for pair in inputs], Measured.heard


@whole
def test_an_override_that_is_replaced_is_seen(jit):
    class Tag(torch.Tensor):
        pass

    f, x = jit(lambda x: x.sin()), torch.randn(3).as_subclass(Tag)
    first = f(x)
    with torch._C.DisableTorchFunctionSubclass():
        second = f(x)
    Tag.__torch_function__ = classmethod(lambda cls, function, types, args: function.__name__)
    return first, second, f(x)


@whole
def test_tagged_parameters_are_trained(jit):
    class Weight(torch.Tensor):
        pass

    weight = nn.Parameter(torch.randn(3).as_subclass(Weight))
    optimizer = torch.optim.SGD([weight], 0.1, momentum=0.9)
    f, step = jit(lambda x: (x * weight).sin().sum()), jit(optimizer.step)
    for _ in range(3):
        optimizer.zero_grad()
        f(torch.randn(3)).backward()
        step()
    return weight


@whole
def test_subclass_that_wraps_other_tensors(jit):
    f, weight = jit(lambda x, weight: (x @ weight).relu()), scaled(4, 3)
    results = [f(torch.randn(2, 4), w) for w in (weight, scaled(4, 3), scaled(4, 5))]
    weight.scale = weight.scale * 2
    weight.codes.neg_()
    return results, f(torch.randn(2, 4), weight)


@pytest.mark.parametrize("kind", [Scaled, Rounding])
def test_gradients_pass_a_wrapper_as_in_eager(kind):
    def scenario(jit):
        layer, other, results = nn.Linear(4, 3), scaled(3, 2, kind=kind), []
        layer.weight = nn.Parameter(scaled(3, 4, kind=kind), requires_grad=False)
        other.scale.requires_grad_()
        f = jit(lambda x: (layer(x).tanh() @ other).sin())
        for x in (leaf(2, 5, 4), leaf(2, 5, 4)):
            wanted = x, layer.bias, other.scale
            results.append(torch.autograd.grad(f(x).sum(), wanted, allow_unused=True))
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        return results, torch.autograd.grad(slope.square().sum(), x)

    assert_like_eager(scenario, fullgraph=True)


@whole
def test_wrappers_are_made_written_and_returned(jit):
    def function(pair, x):
        same = pair.mul_(2)
        return same is pair, (pair + Pair(x, -x)).t().exp(), pair[0], pair.shape

    f, pair = jit(function), Pair(torch.randn(2, 3), torch.randn(2, 3))
    results = [f(pair, torch.randn(2, 3)) for _ in range(2)]
    pair.left.add_(1)
    return results, pair, pair._version


def test_what_cannot_be_kept_runs_natively():
    class Printing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                heard.append(repr(args[0].as_subclass(torch.Tensor)))
                return function(*args, **(kwargs or {}))

    def scenario(jit):
        heard.clear()
        f = jit(lambda x, weight, y: (F.relu(x.sin()).cos() @ weight, (y * 2).exp()))
        weight, results = nn.Parameter(scaled(4, 3)), []
        for _ in range(2):
            out, other = f(torch.randn(2, 4).as_subclass(Printing), weight, Image(torch.randn(2)))
            results.append((out, other, torch.autograd.grad(out.sum(), weight)))
        return opened(results), list(heard)

    heard = []
    assert compiled_lines(assert_like_eager(scenario))


def test_an_error_of_a_subclass_is_eagers():
    class Refusing(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            raise KeyError(function.__name__)

    f = thunder_like.jit(lambda x: x.sin(), fullgraph=True)
    for _ in range(2):
        with pytest.raises(KeyError, match="sin"):
            f(torch.ones(2).as_subclass(Refusing))


@whole
def test_torchvision_transforms(jit):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    v2 = pytest.importorskip("torchvision.transforms.v2")
    steps = [v2.ToDtype(torch.float32, scale=True), v2.CenterCrop(6), v2.Pad(1)]
    pipeline = v2.Compose([*steps, v2.Normalize([0.5] * 3, [0.2] * 3)])

    def function(sample):
        sample = pipeline(sample)
        with tv_tensors.set_return_type("TVTensor"):
            moved = sample["boxes"] + 1
        return sample, moved, sample["image"] * 2, v2.functional.horizontal_flip(moved)

    def sample():
        boxes = torch.tensor([[1.0, 2, 5, 6]]) + torch.rand(1, 4)
        return {
            "image": tv_tensors.Image(torch.randint(0, 256, (3, 8, 8), dtype=torch.uint8)),
            "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(8, 8)),
            "mask": tv_tensors.Mask(torch.rand(8, 8) > 0.5),
        }

    f = jit(function)
    return [f(sample()) for _ in range(2)]


@pytest.mark.parametrize("bits", [8, 4])
def test_torchao_weights(bits):
    ao = pytest.importorskip("torchao.quantization")

    def scenario(jit):
        net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16))
        four = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
        ao.quantize_(net, ao.Int8WeightOnlyConfig() if bits == 8 else four)
        f = jit(net)
        with torch.no_grad():
            results = [f(torch.randn(3, 64)) for _ in range(2)]
        x = leaf(3, 64)
        return results, torch.autograd.grad(f(x).sum(), x)

    assert_like_eager(scenario, fullgraph=True)
