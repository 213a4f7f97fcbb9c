"""Checkpoints, hooks, optimizers and `torch.func` in a traced program."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import thunder_like
from tests.checking import assert_like_eager, compiled_lines, gradients, leaf, saved_for_backward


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

    assert_like_eager(scenario, fullgraph=True)
    assert misses[-1] == misses[2] <= 3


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


@pytest.mark.parametrize("way", ["in a dictionary", "through a list"])
def test_only_the_results_of_a_reentrant_checkpoint_have_a_history(way):
    def f(x):
        losses = []

        def block(h):
            if way == "through a list":
                losses.append(h * 3)
                return h * 2, None
            return h * 2, {"loss": h * 3}

        y, more = checkpoint(block, x, use_reentrant=True)
        return (y + (more["loss"] if more else losses[0])).sum()

    def scenario(jit):
        step, x = jit(f), leaf(3)
        for _ in range(2):
            step(x).backward()
        return x.grad

    assert compiled_lines(assert_like_eager(scenario))
