"""For each operator that has a rule, a way to draw its arguments. Some draws are invalid."""

import math

import torch

from tests.ops.comparing import map_tensors
from tests.ops.drawing import DTYPES, FLOATS, INTEGERS
from thunder_like.ir import Names, Trace, building
from thunder_like.ir.proxies import leaves, tensors_in
from thunder_like.ops import symbol_for
from thunder_like.ops.recording import proxy_like

aten = torch.ops.aten
CALLS = {}


def calls(names):
    """Register a function that returns arguments. A dictionary at their end holds keywords."""

    def register(function):
        for name in names.split():
            packet, _, overload = name.partition(".")
            CALLS[getattr(getattr(aten, packet), overload or "default")] = function
        return function

    return register


# What these give for NaN or infinity depends on which of eager's loops an element falls to.
_FINITE_ONLY = (
    "_norm",
    "hardswish_back",
    "hardtanh_back",
    "elu_back",
    "log_sigmoid_back",
    "_mean.corr",
)


def draw_call(operator, draw):
    name = str(operator).replace("vector_norm", "")
    draw.special = draw.special and not any(part in name for part in _FINITE_ONLY)
    *args, last = CALLS[operator](draw)
    return (args, last) if isinstance(last, dict) else ([*args, last], {})


def one_line(operator, args, kwargs):
    """A trace of one call, whose inputs are the tensors among the arguments."""
    names = Names()
    arguments = map_tensors(lambda x: proxy_like(x, names.numbered("x")), args)
    with building(names) as built:
        output = symbol_for(operator)(*arguments, **kwargs)
    return Trace("call", tensors_in(arguments), built.lines, tuple(leaves(output)), names)


def overloads(names, overload="Scalar"):
    return " ".join(f"{name}.{overload}" for name in names.split())


def pair(draw, dtypes=DTYPES):
    x = draw.tensor(dtypes=dtypes)
    y = draw.broadcastable(x, None if dtypes is DTYPES else x.dtype)
    return (y, x) if draw.flag() else (x, y)


def twins(draw, shape=None):
    x = draw.floats(shape)
    return x, draw.like(x)


# Pointwise operators

_COMPARISONS = "eq ne lt le gt ge"
_BITS = "bitwise_and bitwise_or bitwise_xor"
calls(
    "exp2 "
    "sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan tanh erf neg abs floor ceil trunc round "
    "frac reciprocal sign sgn isnan isinf isposinf isneginf logical_not bitwise_not relu sigmoid"
)(lambda d: (d.tensor(),))
calls("silu hardsigmoid hardswish mish log_sigmoid_forward")(lambda d: (d.floats(),))
calls(
    overloads(f"fmod remainder clamp_min clamp_max {_COMPARISONS} {_BITS}", "Tensor")
    + " maximum minimum logical_and logical_or logical_xor pow.Tensor_Tensor"
)(pair)
calls(overloads(f"mul div {_COMPARISONS} {_BITS}") + " clamp_min clamp_max pow.Tensor_Scalar")(
    lambda d: (d.tensor(), d.number())
)
calls(overloads("fmod remainder floor_divide"))(lambda d: (d.tensor(d.shape()), d.number()))
calls("pow.Scalar remainder.Scalar_Tensor")(lambda d: (d.number(), d.tensor()))
calls(overloads("add sub rsub"))(lambda d: (d.tensor(), d.number(), d.choice(1, 2, 0.5)))
calls("rsub.Tensor")(lambda d: (*pair(d), {"alpha": d.choice(1, 2, 0.5)}))


def operands(draw):
    return pair(draw) if draw.flag() else (draw.tensor(draw.shape()), draw.number())


calls(overloads("mul div", "Tensor") + " floor_divide")(operands)
calls(overloads("add sub", "Tensor"))(
    lambda d: (*operands(d), {"alpha": d.choice(1, 1, 2, 0.5, True)})
)
calls("div.Tensor_mode")(lambda d: (*operands(d), {"rounding_mode": d.choice("floor", "trunc")}))
calls("div.Scalar_mode")(
    lambda d: (d.tensor(d.shape()), d.number(), {"rounding_mode": d.choice("floor", "trunc", None)})
)
calls("logaddexp xlogy.Tensor polar complex")(lambda d: pair(d, FLOATS))
calls("clamp")(lambda d: (d.tensor(), d.maybe(d.number()), d.maybe(d.number())))
calls("clamp.Tensor")(
    lambda d: (x := d.tensor(), d.maybe(d.broadcastable(x)), d.maybe(d.broadcastable(x)))
)
calls("nan_to_num")(lambda d: (d.tensor(), d.maybe(1.5), d.maybe(7.0), d.maybe(-7.0)))
calls("addcmul addcdiv")(
    lambda d: (x := d.tensor(), d.broadcastable(x), d.broadcastable(x), {"value": d.choice(1, -2)})
)
calls("lerp.Scalar")(lambda d: (*pair(d, FLOATS), d.choice(0.1, 0.9, 0, 1, -2)))
calls("lerp.Tensor")(lambda d: (*(xs := pair(d, FLOATS)), d.broadcastable(xs[0], xs[0].dtype)))
calls("where.self")(lambda d: (d.broadcastable((xs := pair(d))[0], torch.bool), *xs))
calls("masked_fill.Scalar")(lambda d: (x := d.tensor(), d.broadcastable(x, torch.bool), d.number()))
calls("masked_fill.Tensor")(
    lambda d: (x := d.tensor(), d.broadcastable(x, torch.bool), d.tensor((), x.dtype))
)

# Activations

calls("gelu")(lambda d: (d.floats(), {"approximate": d.choice("none", "tanh")}))
calls("gelu_backward")(lambda d: (*twins(d), {"approximate": d.choice("none", "tanh")}))
calls(
    "sigmoid_backward tanh_backward silu_backward mish_backward hardsigmoid_backward "
    "hardswish_backward"
)(twins)
calls("_prelu_kernel")(lambda d: (x := d.floats(), d.broadcastable(x, x.dtype)))
calls("_prelu_kernel_backward")(lambda d: (*(xs := twins(d)), d.broadcastable(xs[0], xs[0].dtype)))
calls("threshold")(lambda d: (d.tensor(), d.choice(0, 1, 0.5), d.choice(0, 2, -1.5)))
calls("threshold_backward")(lambda d: (*twins(d), d.choice(0, 0.5)))
calls("hardtanh")(lambda d: (d.tensor(), d.choice(-1, 0.0, -0.1), d.choice(1, 6.0, 0.3)))
calls("hardtanh_backward")(lambda d: (*twins(d), d.choice(-1, 0.0), d.choice(1, 3.0)))
calls("leaky_relu celu")(lambda d: (d.floats(), d.choice(0.01, 0.2, 2)))
calls("leaky_relu_backward")(lambda d: (*twins(d), d.choice(0.01, 2, -1), d.flag()))
calls("elu")(lambda d: (d.floats(), d.choice(1, 1.7), d.choice(1, 1.05), d.choice(1, 0.5)))
calls("elu_backward")(
    lambda d: (x := d.floats(), d.choice(1, 1.7), d.choice(1, 1.05), 0.5, d.flag(), d.like(x))
)
calls("softplus")(lambda d: (d.floats(), d.choice(1, 2, 0.5), d.choice(20, 1)))
calls("softplus_backward")(lambda d: (*twins(d), d.choice(1, 2, 0.5), d.choice(20, 1)))
calls("log_sigmoid_backward")(
    lambda d: (*(xs := twins(d)), aten.log_sigmoid_forward.default(xs[1])[1])
)
calls("native_dropout_backward")(lambda d: (x := d.floats(), d.tensor(x.shape, torch.bool), 1.25))

# Factories and copies


def options(draw):
    return {"dtype": draw.maybe(draw.choice(*DTYPES))}


def memory_format(draw):
    formats = (None, torch.preserve_format, torch.contiguous_format, torch.channels_last)
    return {"memory_format": draw.choice(*formats)}


calls("zeros ones")(lambda d: (d.shape(empty=True), options(d)))
calls("full")(lambda d: (d.shape(empty=True), d.number(), options(d)))
calls("new_zeros new_ones")(lambda d: (d.tensor(), d.shape(), options(d)))
calls("new_full")(lambda d: (d.tensor(), d.shape(), d.number(), options(d)))
calls("zeros_like ones_like _to_copy")(lambda d: (d.tensor(), options(d) | memory_format(d)))
calls("full_like")(lambda d: (d.tensor(), d.number(), options(d) | memory_format(d)))
calls("scalar_tensor")(lambda d: (d.number(), options(d)))
calls("clone")(lambda d: (d.tensor(), memory_format(d)))
calls("zero")(lambda d: (dense(d.tensor()),))
calls("fill.Scalar")(lambda d: (d.tensor(), d.number()))
calls("fill.Tensor")(lambda d: (x := d.tensor(), d.tensor((), x.dtype)))
calls("copy")(lambda d: (x := dense(d.tensor()), d.broadcastable(x)))
calls("arange")(lambda d: (d.choice(5, 0, 37, 2.5, -1), options(d)))
calls("arange.start")(lambda d: (d.choice(1, -3, 0.5), d.choice(5, 1, 20.5), options(d)))
calls("arange.start_step")(
    lambda d: (d.choice(1, 9, 0.5), d.choice(20, -4), d.choice(2, -3, 0.3, 0), options(d))
)


def dense(x):
    """The recorder only ever writes whole tensors, whose elements are distinct."""
    return x.clone()


# Reductions


def reduction(draw, dtypes=DTYPES):
    x = draw.tensor(dtypes=dtypes)
    return x, draw.dims(x), draw.flag()


def along(draw, dtypes=DTYPES):
    x = draw.tensor(dtypes=dtypes)
    return x, draw.dim(x)


calls("max min any all")(lambda d: (d.tensor(),))
calls("sum mean prod")(lambda d: (d.tensor(), options(d)))
calls("sum.dim_IntList mean.dim")(lambda d: (*reduction(d), options(d)))
calls("amax amin any.dims all.dims logsumexp")(reduction)
calls("any.dim all.dim max.dim min.dim argmax argmin prod.dim_int")(lambda d: (*along(d), d.flag()))
calls("var.correction std.correction var_mean.correction std_mean.correction")(
    lambda d: (*reduction(d, FLOATS)[:2], {"correction": d.choice(1, 0, 2.5), "keepdim": d.flag()})
)
calls("linalg_vector_norm")(
    lambda d: (x := d.floats(), d.choice(2, 1, 0, 3, math.inf, -math.inf, -1), d.dims(x), d.flag())
)
calls("cumsum cumprod")(lambda d: (*along(d), options(d)))
calls("sort")(lambda d: (*along(d), d.flag()))
calls("sort.stable")(lambda d: (x := d.tensor(), {"stable": True, "dim": d.dim(x)}))
calls("topk")(lambda d: (x := d.tensor(dtypes=FLOATS + INTEGERS), d.integer(0, 3), d.dim(x)))
calls("_softmax _log_softmax")(lambda d: (*along(d, FLOATS), False))
calls("_safe_softmax")(lambda d: (*along(d, FLOATS), d.maybe(torch.float32)))
calls("_softmax_backward_data _log_softmax_backward_data")(
    lambda d: (*(xs := twins(d)), d.dim(xs[0]), xs[0].dtype)
)

# Normalisation


def parameters(draw, x, shape, count):
    mixed = x.dtype.itemsize == 2 and draw.flag()
    return [draw.tensor(shape, torch.float32 if mixed else x.dtype) for _ in range(count)]


def batch_norm(draw):
    x = draw.floats([draw.integer(2, 4), *draw.shape(1, 4)])
    weight, bias, mean, variance = parameters(draw, x, x.shape[1:2], 4)
    return x, draw.maybe(weight), draw.maybe(bias), dense(mean), variance.abs() + 0.5


calls("native_batch_norm")(lambda d: (*batch_norm(d)[:3], None, None, True, 0.1, 1e-3))
calls("_native_batch_norm_legit_functional")(lambda d: (*batch_norm(d), True, 0.3, 1e-3))
calls("_native_batch_norm_legit_no_training")(lambda d: (*batch_norm(d), 0.1, 1e-3))


@calls("native_batch_norm_backward")
def batch_norm_backward(draw):
    x, weight, bias, mean, variance = batch_norm(draw)
    training = draw.flag()
    _, *saved = aten.native_batch_norm(x, weight, bias, mean, variance, training, 0.1, 1e-3)
    mask = [draw.flag(), weight is not None, draw.flag()]
    return draw.like(x), x, weight, mean, variance, *saved, training, 1e-3, mask


@calls("native_layer_norm")
def layer_norm(draw):
    x = draw.floats(draw.shape(1))
    shape = list(x.shape[draw.integer(0, x.ndim - 1) :])
    return x, shape, *map(draw.maybe, parameters(draw, x, shape, 2)), 1e-3


@calls("native_layer_norm_backward")
def layer_norm_backward(draw):
    x, shape, weight, bias, eps = layer_norm(draw)
    bias = None if weight is None else bias
    _, *saved = aten.native_layer_norm(x, shape, weight, bias, eps)
    mask = [draw.flag(), weight is not None, bias is not None]
    return draw.like(x), x, shape, *saved, weight, bias, mask


@calls("_fused_rms_norm")
def rms_norm(draw):
    x = draw.floats(draw.shape(1)).contiguous()
    shape = list(x.shape[draw.integer(0, x.ndim - 1) :])
    return x, shape, draw.maybe(draw.tensor(shape, x.dtype).contiguous()), draw.maybe(1e-3)


@calls("native_group_norm")
def group_norm(draw):
    groups = draw.integer(1, 3)
    x = draw.floats([draw.integer(1, 3), groups * draw.integer(3, 5), *draw.shape(0, 2)])
    last = x.ndim == 4 and draw.flag()
    x = torch.empty_like(
        x, memory_format=torch.channels_last if last else torch.contiguous_format
    ).copy_(x)
    weight, bias = (draw.maybe(p.contiguous()) for p in parameters(draw, x, x.shape[1:2], 2))
    return x, weight, bias, *x.shape[:2], math.prod(x.shape[2:]), groups, 1e-3


@calls("native_group_norm_backward")
def group_norm_backward(draw):
    x, weight, bias, *sizes, eps = group_norm(draw)
    y, *saved = aten.native_group_norm(x, weight, bias, *sizes, eps)
    mask = [draw.flag(), weight is not None, weight is not None and draw.flag()]
    return y.copy_(draw.like(x)), x, *saved, weight, *sizes, mask


# Joining, padding and scattering


@calls("cat")
def cat(draw):
    x = draw.tensor(draw.shape(1))
    dim = draw.dim(x)
    parts = [x]
    for _ in range(draw.integer(0, 2)):
        shape = list(x.shape)
        shape[dim] = draw.choice(2, 1, 0, 9)
        parts.append(draw.tensor(draw.choice(shape, shape, [0]), draw.choice(x.dtype, DTYPES)))
    return parts[:: draw.choice(1, -1)], dim


calls("stack")(
    lambda d: ([x := d.tensor(), d.like(x), d.tensor(x.shape)][: d.integer(1, 3)], d.integer(-2, 3))
)
calls("constant_pad_nd")(
    lambda d: (d.tensor(), [d.integer(-1, 3) for _ in range(2 * d.integer(0, 2))], d.number())
)
calls("flip")(lambda d: (x := d.tensor(), d.dims(x)))
calls("repeat")(lambda d: (x := d.tensor(), [d.integer(0, 3) for _ in range(x.ndim + d.flag())]))
calls("tril triu")(lambda d: (d.tensor(d.shape(1)), d.integer(-3, 3)))


@calls("roll")
def roll(draw):
    x = draw.tensor()
    dims = draw.dims(x)
    return x, [draw.integer(-7, 7) for _ in dims or [0]], dims


def region(draw, view):
    x = dense(draw.tensor(draw.shape(2 if view is aten.diagonal else 1)))
    dim = draw.dim(x)
    if view is aten.slice:
        rest = dim, draw.integer(-3, 2), draw.choice(2**63 - 1, -1, 3), draw.choice(1, 1, 2, 3)
    elif view is aten.select:
        rest = dim, draw.integer(-x.shape[dim], x.shape[dim] - 1)
    else:
        rest = draw.integer(-1, 1), *draw.permutation(x.ndim)[:2]
    return x, draw.like(view(x, *rest)), *rest


def region_gradient(draw, view):
    x, part, *rest = region(draw, view)
    return part, list(x.shape), *rest


for _name in ("slice", "select", "diagonal"):
    calls(f"{_name}_scatter")(lambda d, name=_name: region(d, getattr(aten, name)))
    calls(f"{_name}_backward")(lambda d, name=_name: region_gradient(d, getattr(aten, name)))

# Indexing. One index in a few is out of range.


def indices(draw, shape, size, negative=False):
    index = draw.indices(shape, size + (draw.integer(0, 7) == 7), negative)
    return index.int() if draw.integer(0, 3) == 3 else index


calls("embedding")(lambda d: (w := d.floats(d.shape(2, 2)), indices(d, d.shape(0, 2), len(w))))
calls("embedding_dense_backward")(
    lambda d: (g := d.floats(d.shape(1, 3)), d.indices(g.shape[:-1], 6), 6, d.choice(-1, 1), False)
)
calls("index_select")(
    lambda d: (x := d.tensor(d.shape(1)), k := d.dim(x), indices(d, d.shape(0, 1), x.shape[k]))
)


@calls("gather")
def gather(draw):
    x = draw.tensor(draw.shape(1))
    dim = draw.dim(x)
    shape = [draw.choice(size, 1, max(size - 1, 1)) for size in x.shape]
    shape[dim] = draw.integer(1, 4)
    return x, dim, indices(draw, shape, x.shape[dim])


@calls("scatter.src scatter_add")
def scatter(draw):
    x = draw.tensor(draw.shape(1))
    dim = draw.dim(x)
    return x, dim, draw.like(x).argsort(dim=dim), draw.like(x)


calls("scatter.value")(lambda d: (*scatter(d)[:3], 1))
calls("scatter_reduce.two")(lambda d: (*scatter(d), d.choice("sum", "amax")))


@calls("index_copy index_add")
def index_copy(draw):
    x = draw.tensor(draw.shape(1))
    dim = draw.dim(x)
    index = torch.tensor(draw.permutation(x.shape[dim])[:2])
    return x, dim, index, draw.like(x.index_select(dim, index))


@calls("index.Tensor")
def index(draw):
    x, shape = draw.tensor(draw.shape(1)), draw.shape(0, 2)
    chosen = [
        indices(draw, draw.choice(shape, shape[1:]), size, negative=True)
        for size in x.shape[: draw.integer(1, x.ndim)]
    ]
    return x, [*map(draw.maybe, chosen[:-1]), chosen[-1]]


@calls("index_put _index_put_impl")
def index_put(draw):
    x = dense(draw.tensor(draw.shape(1)))
    skipped = draw.integer(0, x.ndim - 1)
    mask = draw.tensor(x.shape[skipped : draw.integer(skipped + 1, x.ndim)], torch.bool)
    chosen = draw.choice(mask, torch.tensor(draw.permutation(x.shape[skipped])[:2]))
    return x, [None] * skipped + [chosen], draw.tensor((), x.dtype), draw.flag()


# Losses


def classification(draw, ranks):
    rank = draw.choice(*ranks)
    x = draw.floats(draw.shape(rank, rank))
    dim = min(rank - 1, 1)
    target = indices(draw, x.select(dim, 0).shape, x.shape[dim]).long()
    weight = draw.maybe(draw.tensor([x.shape[dim]], x.dtype).abs())
    return x, target, weight, draw.integer(0, 2), draw.choice(-100, 0, 1)


def classification_gradient(draw, forward, ranks):
    x, target, *rest = classification(draw, ranks)
    target = target % x.shape[min(x.ndim - 1, 1)]
    loss, total = forward(x, target, *rest)
    return draw.like(loss), x.contiguous(), target, *rest, total


def distance_gradient(draw, *rest):
    x, target = twins(draw)
    reduction = draw.integer(0, 2)
    return draw.tensor(() if reduction else x.shape, x.dtype), x, target, reduction, *rest


calls("nll_loss_forward")(lambda d: classification(d, (2, 2, 1)))
calls("nll_loss2d_forward")(lambda d: classification(d, (4,)))
calls("nll_loss_backward")(lambda d: classification_gradient(d, aten.nll_loss_forward, (2, 2, 1)))
calls("nll_loss2d_backward")(lambda d: classification_gradient(d, aten.nll_loss2d_forward, (4,)))
calls("mse_loss")(lambda d: (*twins(d), d.integer(0, 2)))
calls("huber_loss smooth_l1_loss")(lambda d: (*twins(d), d.integer(0, 2), d.choice(1.0, 0.5, 0.0)))
calls("mse_loss_backward")(distance_gradient)
calls("huber_loss_backward smooth_l1_loss_backward")(lambda d: distance_gradient(d, 0.5))


@calls("binary_cross_entropy_with_logits")
def logistic_loss(draw):
    x, target = twins(draw)
    weights = (draw.maybe(draw.broadcastable(x, x.dtype)) for _ in range(2))
    return x, target.sigmoid(), *weights, draw.integer(0, 2)


# Resampling


def resizing(draw, rank, nearest):
    x = draw.floats(draw.shape(rank + 2, rank + 2))
    scales = [draw.choice(2, 2, 1, 3, 1.5) for _ in range(rank)]
    sizes = [int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    given = [float(scale) for scale in scales] if draw.flag() else [None] * rank
    return x, sizes, *([] if nearest else [draw.flag()]), *given


def resizing_gradient(draw, rank, nearest):
    x, sizes, *rest = resizing(draw, rank, nearest)
    return draw.tensor([*x.shape[:2], *sizes], x.dtype), sizes, list(x.shape), *rest


for _name in (
    *(f"{kind}{n}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for n in "123"),
    "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d",
):  # fmt: skip
    _kind = int(_name[-2]), "nearest" in _name
    calls(_name)(lambda d, kind=_kind: resizing(d, *kind))
    calls(f"{_name}_backward")(lambda d, kind=_kind: resizing_gradient(d, *kind))


def border(draw, rank):
    x = draw.floats(draw.shape(rank + 1, rank + 2))
    return x, [draw.choice(1, 0, 2) for _ in range(2 * rank)]


def border_gradient(draw, rank):
    x, padding = border(draw, rank)
    padding = [min(width, x.shape[-1 - side // 2] - 1) for side, width in enumerate(padding)]
    return draw.like(aten.constant_pad_nd(x, padding)), x, padding


for _rank in (1, 2, 3):
    for _name in (f"reflection_pad{_rank}d", f"replication_pad{_rank}d"):
        calls(_name)(lambda d, rank=_rank: border(d, rank))
        calls(f"{_name}_backward")(lambda d, rank=_rank: border_gradient(d, rank))


# Operators that are recorded as others


def divisible(draw, *factors):
    shape = [*draw.shape(0, 1), *(factor * draw.integer(1, 3) for factor in factors)]
    return draw.tensor(shape)


calls("pixel_shuffle")(lambda d: (divisible(d, 4, 1, 1), d.choice(2, 1, 3)))
calls("pixel_unshuffle")(lambda d: (divisible(d, 1, 2, 2), d.choice(2, 1, 3)))
calls("channel_shuffle")(lambda d: (d.tensor([2, 6, *d.shape(1, 3)]), d.choice(2, 3, 4)))
calls("glu")(lambda d: (x := d.floats([2 * size for size in d.shape(1, 3)]), d.dim(x)))
calls("norm.ScalarOpt_dim")(lambda d: (x := d.floats(), d.choice(2, 1, 3), d.dims(x), d.flag()))


@calls("_weight_norm_interface")
def weight_norm(draw):
    direction = draw.floats(draw.shape(2)).contiguous()
    dim = draw.choice(0, direction.ndim - 1)
    return direction, draw.like(torch.norm_except_dim(direction, 2, dim)).contiguous(), dim
