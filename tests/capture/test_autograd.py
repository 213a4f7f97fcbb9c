"""Custom functions, checkpoints, hooks, optimizers and `torch.func` in a traced program."""

import pytest
import torch
from torch import nn
from torch.autograd import Function
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, leaf, saved_for_backward

STRENGTH = 1.0


class Exponential(Function):
    @staticmethod
    def forward(ctx, x):
        result = x.exp()
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class Reverse(Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.neg() * ctx.scale, None


class Split(Function):
    @staticmethod
    def forward(x, weight):
        return x * weight, x.argmax(-1), x + weight

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, product, _, total):
        x, weight = ctx.saved_tensors
        first = product.clone()
        first[x < 0] = 0
        return first * weight + total, (product * x).sum(0) if ctx.needs_input_grad[1] else None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: Exponential.apply(x * w).sin(),
        lambda x, w, apply=Reverse.apply: apply(x, x.shape[0] / 2) * w,
        lambda x, w: Split.apply(x, w)[0] * 2,
        lambda x, w: Split.apply(x.t().contiguous().t(), w.detach())[2] * w,
    ],
)
def test_custom_function_is_one_trace_and_twice_differentiable(function):
    def scenario(jit):
        f, results = jit(function), []
        for rows in (3, 3, 4, 5):
            x, w = leaf(rows, 2, dtype=torch.float64), leaf(2, dtype=torch.float64)
            first = torch.autograd.grad(f(x, w).square().sum(), (x, w))
            (slope,) = torch.autograd.grad(f(x, w).square().sum(), x, create_graph=True)
            results.append((first, torch.autograd.grad(slope.square().sum(), (x, w))))
        return results

    assert thunder_like.cache_misses(assert_like_eager(scenario, fullgraph=True)) == 2


def test_second_derivative_of_a_custom_function_whose_sizes_are_rounded():
    def f(x):
        return Exponential.apply(nn.functional.interpolate(x, scale_factor=1.5)).sum()

    def scenario(jit):
        step, results = jit(f), []
        for x in (leaf(2, 3, 6), leaf(2, 3, 9)):
            (first,) = torch.autograd.grad(step(x), x, create_graph=True)
            results += torch.autograd.grad(first.sum(), x)
        return results

    assert_like_eager(scenario, dynamic=True, fullgraph=True)


class Stashing(Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state, ctx.result = state, x * 2
        return ctx.result

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.state[0] * ctx.result.detach(), None


class Counting(Stashing):
    @staticmethod
    def backward(ctx, grad):
        ctx.state = [ctx.state[0] + 1]
        return grad * ctx.state[0], None


def leaves_it(x, outside):
    return Stashing.apply(x, [outside, {"a": x.shape}]), None


def changes_a_list(x, outside):
    y = Stashing.apply(x, state := [1.0])
    state[0] = 5.0
    return y, None


def changes_a_tensor(x, outside):
    y = Stashing.apply(x, (outside,))
    outside.mul_(5)
    return y, None


def changes_the_result(x, outside):
    return Stashing.apply(x, [1.0]).mul_(3), None


def returns_the_list(x, outside):
    return Stashing.apply(x, state := [1.0]), state


def counts_backwards(x, outside):
    return Counting.apply(x, [1.0]), None


@pytest.mark.parametrize(
    "function",
    [
        leaves_it, changes_a_list, changes_a_tensor, changes_the_result, returns_the_list,
        counts_backwards,
    ],
)  # fmt: skip
def test_backward_sees_its_ctx_as_it_is_when_it_runs(function):
    def scenario(jit):
        step, results = jit(function), []
        for x in (leaf(3), leaf(3)):
            y, state = step(x, torch.ones(3))
            if state:
                state[0] = 4.0
            results += [torch.autograd.grad(y.sum(), x, retain_graph=True) for _ in range(2)]
        return results

    breaks = thunder_like.explain(assert_like_eager(scenario)).breaks
    assert any("its ctx holds" in stop.reason for stop in breaks) == (function is not leaves_it)


def test_backward_sees_state_as_it_is_when_it_runs():
    calls = []

    class Late(Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * STRENGTH

    class Logged(Late):
        @staticmethod
        def backward(ctx, grad):
            calls.append("backward")
            return grad

    def scenario(jit):
        global STRENGTH
        calls.clear()
        f, results = jit(lambda x: Logged.apply(Late.apply(x.sin()).cos()).tanh()), []
        for strength in (2.0, 3.0):
            STRENGTH = 1.0
            x = leaf(3, dtype=torch.float64)
            y = f(x)
            STRENGTH = strength
            calls.append("between")
            results.append(torch.autograd.grad(y.sum(), x))
        return results, list(calls)

    assert compiled_lines(assert_like_eager(scenario))


class Affine(Function):
    @staticmethod
    def forward(ctx, x, y):
        return x * 2, y * 3

    @staticmethod
    def backward(ctx, first, second):
        return first + (second + 1), second.exp()


class AuxiliaryLoss(Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient, torch.ones_like(gradient)


def with_auxiliary_loss(x, y):
    hidden = x * y
    return AuxiliaryLoss.apply(hidden, hidden.sin()), hidden.cos()


@pytest.mark.parametrize("function", [lambda x, y: Affine.apply(x, y), with_auxiliary_loss])
def test_unused_result_beside_a_backward_that_is_not_linear(function):
    def scenario(jit):
        tensors, jitted = [leaf(3), leaf(3)], jit(function)
        return [torch.autograd.grad(jitted(*tensors)[used].sum(), tensors) for used in (0, 1)]

    assert_like_eager(scenario, fullgraph=True)


class PartlyConstant(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            factor = 3 * x
        return gradient * factor * x


def test_no_grad_in_a_backward_holds_for_the_second_derivative():
    def scenario(jit):
        x, function = leaf(3), jit(lambda x: PartlyConstant.apply(x.sin()).sum())
        for _ in range(2):
            torch.autograd.grad(function(x), x, create_graph=True)[0].sum().backward()
        return x.grad

    assert compiled_lines(assert_like_eager(scenario))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_is_compiled_and_saves_memory(reentrant):
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 8)) for _ in range(3)]
    model = nn.Sequential(*blocks).double()

    def checkpointed(x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    f = thunder_like.jit(checkpointed, fullgraph=True)
    x = torch.randn(512, 8, dtype=torch.float64, requires_grad=True)
    plain, y = saved_for_backward(thunder_like.jit(model, fullgraph=True), x)
    y.square().sum().backward()
    want = gradients(model)
    for _ in range(2):
        few, y = saved_for_backward(f, x)
        y.square().sum().backward()
        torch.testing.assert_close(gradients(model), want)
        assert sum(few.values()) < sum(plain.values()) / 4


def test_checkpoint_repeats_its_effects_as_eager_does():
    def scenario(jit):
        block = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Tanh())
        f = jit(lambda x: checkpoint(block, x.sin(), use_reentrant=False).square().sum())
        for _ in range(2):
            f(torch.randn(8, 3)).backward()
        return dict(block.named_buffers())

    assert compiled_lines(assert_like_eager(scenario))


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, lr=0.01),
    "Adam, foreach": lambda parameters: torch.optim.Adam(parameters, foreach=True, amsgrad=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, momentum=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_whole_training_step_with_a_schedule(name):
    misses = []

    def scenario(jit):
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()
        optimizer = OPTIMIZERS[name](model.parameters())
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

        @jit
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            return loss.detach(), norm

        results = []
        for _ in range(12):
            results.append(step(torch.randn(4, 3, dtype=torch.float64)))
            schedule.step()
            if hasattr(step, "_jit_compiler"):
                misses.append(thunder_like.cache_misses(step))
        return results, list(model.parameters()), optimizer.state_dict()["state"]

    step = assert_like_eager(scenario)
    assert misses[-1] == misses[2] <= 3
    assert len(step._jit_compiler.latest) == 2  # the one break is backward()


@pytest.mark.parametrize("transform", ["grad", "vmap", "jvp"])
def test_torch_func_transforms_are_right(transform):
    def scenario(jit):
        f, x = jit(lambda x: (x.sin() * x).sum()), torch.randn(3)
        run = {
            "grad": lambda: torch.func.grad(f)(x),
            "vmap": lambda: torch.func.vmap(f)(torch.stack([x, -x])),
            "jvp": lambda: torch.func.jvp(f, (x,), (x,)),
        }[transform]
        return f(x), run(), run(), f(x)

    assert compiled_lines(assert_like_eager(scenario))


def test_dual_tensors_keep_their_tangents():
    def scenario(jit):
        f, x = jit(lambda x: x.sin() * 2), torch.randn(3)
        f(x)
        with torch.autograd.forward_ad.dual_level():
            y = f(torch.autograd.forward_ad.make_dual(x, x))
            inside = tuple(torch.autograd.forward_ad.unpack_dual(y)), f(x)
        return inside, f(x)

    assert compiled_lines(assert_like_eager(scenario))


def test_module_and_parameter_hooks_added_later_fire():
    def scenario(jit):
        model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)), []
        f, x = jit(model), torch.randn(2, 3, requires_grad=True)
        additions = [
            lambda: None,
            lambda: model[0].weight.register_hook(lambda grad: grad * 2),
            lambda: model[2].register_forward_pre_hook(lambda module, args: args[0] + 1),
            lambda: model[1].register_full_backward_hook(lambda m, i, o: seen.append(i[0].clone())),
            lambda: model.register_forward_hook(lambda module, args, output: output * 3),
        ]
        for add in additions:
            add()
            for _ in range(2):
                f(x).sum().backward()
                seen.append(gradients(model))
        return seen

    assert compiled_lines(assert_like_eager(scenario))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_around_jitted_blocks_and_over_a_sequence(reentrant):
    def scenario(jit):
        model = nn.Sequential(
            *(nn.Sequential(nn.Linear(3, 3), nn.GELU()) for _ in range(4))
        ).double()
        block = jit(model[0])
        whole = jit(lambda x: checkpoint_sequential(model, 2, x, use_reentrant=reentrant))
        results = []
        for rows in (2, 2, 3):
            x = leaf(rows, 3, dtype=torch.float64)
            whole(checkpoint(block, x, use_reentrant=reentrant)).sum().backward()
            results.append((x.grad, gradients(model)))
        return results

    assert_like_eager(scenario, fullgraph=True)
