"""What each of two processes runs for `test_distributed.py`: `RANK FOLDER [CASE...]`."""

import contextlib
import copy
import datetime
import json
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from thunder_like import cache_misses, explain, jit, last_backward_traces, last_traces

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def network(width=32, depth=3):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU()) for _ in range(depth)
    ]
    torch.manual_seed(1 + dist.get_rank())
    return nn.Sequential(*blocks)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


def train_both(ours, eager):
    for model in (ours, eager):
        torch.manual_seed(dist.get_rank())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.randn(4, 32)).square().mean().backward()
            optimizer.step()


@case
def ddp_gives_eagers_gradients():
    model = network().append(nn.BatchNorm1d(32))
    jitted = jit(copy.deepcopy(model), fullgraph=True)
    ours, eager = DistributedDataParallel(jitted), DistributedDataParallel(model)
    train_both(ours, eager)
    assert_close(gradients(ours), gradients(eager))
    assert_close(ours.state_dict(), eager.state_dict())
    assert cache_misses(jitted) == 1


@case
def ddp_accumulates_under_no_sync():
    model = network()
    jitted = jit(copy.deepcopy(model), fullgraph=True)
    pair = DistributedDataParallel(jitted), DistributedDataParallel(model)
    for is_last in (False, False, True):
        x = torch.randn(4, 32)
        for wrapper in pair:
            with contextlib.nullcontext() if is_last else wrapper.no_sync():
                wrapper(x).square().mean().backward()
        assert_close(*map(gradients, pair))
        both = [torch.empty(32, 32), torch.empty(32, 32)]
        dist.all_gather(both, gradients(jitted)[0])
        assert torch.equal(*both) == is_last


@case
def ddp_communicates_during_the_backward():
    jitted = jit(network(64, depth=4), fullgraph=True)
    wrapper = DistributedDataParallel(jitted, bucket_cap_mb=64 * 64 * 4 / 2**20)
    first_weight = next(jitted.parameters())
    events = []

    def noting(state, bucket):
        events.append("bucket")
        return allreduce_hook(None, bucket)

    wrapper.register_comm_hook(None, noting)
    for _ in range(3):  # DDP settles on its buckets after the first step
        events.clear()
        output = wrapper(torch.randn(4, 64))
        nodes, seen = [output.grad_fn], set()
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [following for following, _ in node.next_functions]
                if node.name() == "CompiledBackward":
                    node.register_prehook(lambda cotangents: events.append("backward"))
        output.sum().backward()
    assert first_weight.grad is not None and events.count("backward") >= 4
    assert "backward" in events[events.index("bucket") :], events


@case
def ddp_finds_unused_parameters():
    class Choosing(nn.ModuleList):
        def forward(self, x):
            return self[self.choice](x)

    model = Choosing(network())
    model.choice = dist.get_rank()
    jitted = jit(copy.deepcopy(model), fullgraph=True)
    pair = [DistributedDataParallel(x, find_unused_parameters=True) for x in (jitted, model)]
    train_both(*pair)
    assert_close(*map(gradients, pair))
    assert jitted[2][0].weight.grad is None


@case
def jit_around_ddp_is_right():
    model = network()
    ours = jit(DistributedDataParallel(copy.deepcopy(model)))
    eager = DistributedDataParallel(model)
    train_both(ours, eager)
    assert_close(gradients(ours), gradients(eager))
    assert "cpu" in explain(ours).shares, explain(ours)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for block in model:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def assert_shards_agree(ours, eager):
    train_both(ours, eager)
    assert list(ours.state_dict()) == list(eager.state_dict())
    for mine, theirs in zip(ours.parameters(), eager.parameters(), strict=True):
        assert mine.to_local().numel() == mine.numel() // 2
        assert_close(mine.full_tensor(), theirs.full_tensor())
        assert_close(mine.grad.full_tensor(), theirs.grad.full_tensor())


@case
def fsdp_shards_jitted_blocks():
    ours = sharded(nn.Sequential(*map(jit, network())))
    assert_shards_agree(ours, sharded(network()))
    for block in ours:
        report = explain(block)
        assert all("fsdp" in stop.reason for stop in report.breaks), report
        assert sum(bool(segment.regions) for segment in report.segments) == 1, report
        assert cache_misses(block) == 1


@case
def fsdp_shards_jitted_blocks_as_one_group():
    def grouped(model):
        mesh = init_device_mesh("cpu", (2,))
        fully_shard([model[0], model[1]], mesh=mesh)
        return fully_shard(model, mesh=mesh)

    ours = grouped(nn.Sequential(*map(jit, network())))
    assert_shards_agree(ours, grouped(network()))
    assert all("cpu" in explain(block).shares for block in ours)


@case
def fsdp_blocks_with_a_jitted_forward():
    ours = sharded(network())
    for block in ours:
        block.forward = jit(block.forward, fullgraph=True)
    assert_shards_agree(ours, sharded(network()))
    for block in ours:
        assert "cpu" in explain(block).shares and cache_misses(block) == 1


@case
def jit_around_fsdp_is_right():
    ours = jit(sharded(network()))
    assert_shards_agree(ours, sharded(network()))
    assert "cpu" in explain(ours).shares, explain(ours)


@case
def functional_collectives_are_in_the_trace():
    def f(x):
        total = collectives.all_reduce(x.sin(), "sum", dist.group.WORLD)
        whole = collectives.all_gather_tensor(total * x, 0, dist.group.WORLD)
        return collectives.reduce_scatter_tensor(whole.cos(), "sum", 0, dist.group.WORLD) + 1

    jitted = jit(f, fullgraph=True)
    for _ in range(2):
        x = torch.randn(4, 3) + dist.get_rank()
        assert_close(jitted(x), f(x))
    text = str(last_traces(jitted)[-1])
    for name in ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "cpu_fusion"):
        assert name in text, text


@case
def gradients_pass_through_collectives():
    def f(x):
        whole = collectives.all_gather_tensor(x.sin(), 0, dist.group.WORLD)
        return collectives.all_reduce(whole * (1 + dist.get_rank()), "sum", dist.group.WORLD).cos()

    jitted = jit(f, fullgraph=True)
    for _ in range(2):
        x = (torch.randn(4, 3) + dist.get_rank()).requires_grad_()
        assert_close(*[torch.autograd.grad(function(x).sum(), x) for function in (jitted, f)])
    assert "all_gather_into_tensor" in str(last_backward_traces(jitted)[-1])


@case
def a_collective_in_flight_is_waited_for():
    jitted, name = jit(lambda x: collectives.wait_tensor(x) * 2), dist.group.WORLD.group_name
    for _ in range(2):
        started = torch.ops._c10d_functional.all_reduce(torch.ones(1 << 16), "sum", name)
        assert_close(jitted(started), torch.full((1 << 16,), 4.0))
        pending = collectives.all_reduce(torch.ones(1 << 16), "sum", dist.group.WORLD)
        assert_close(jit(lambda x: x * 2)(pending), torch.full((1 << 16,), 4.0))


@case
def collectives_over_a_mesh():
    mesh = init_device_mesh("cpu", (2,))

    def f(x):
        exchanged = collectives.all_to_all_single(x.exp(), None, None, mesh)
        return collectives.all_reduce(exchanged.t(), "max", (mesh, 0)) * mesh.size()

    jitted = jit(f, fullgraph=True)
    for rows in (4, 4, 6, 8):
        x = torch.randn(rows, 3) + dist.get_rank()
        assert_close(jitted(x), f(x))


@case
def a_collective_whose_result_is_unused_still_runs():
    def f(x, wanted):
        total = collectives.all_reduce(x, "sum", dist.group.WORLD)
        return total + 1 if wanted else x + 1

    jitted, is_first = jit(f, fullgraph=True), dist.get_rank() == 0
    for _ in range(2):
        assert_close(jitted(torch.ones(2), is_first), torch.full((2,), 3.0 if is_first else 2.0))


@case
def collectives_in_place_are_breaks():
    def f(x):
        y = x.sin()
        dist.all_reduce(y)
        return y / dist.get_world_size()

    jitted = jit(f)
    for _ in range(2):
        x = torch.randn(5) + dist.get_rank()
        assert_close(jitted(x), f(x))
    assert len(explain(jitted).breaks) == 1, explain(jitted)


def main(rank, folder, *names):
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(Path(folder, "store")), 2),
        rank=int(rank),
        world_size=2,
        timeout=datetime.timedelta(seconds=60),
    )
    outcomes = {}
    for name in names or CASES:
        try:
            CASES[name]()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
