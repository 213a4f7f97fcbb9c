"""Trains a jitted model in several processes, with DDP or with FSDP2.

torchrun --standalone --nproc-per-node=2 examples/distributed_training.py ddp
torchrun --standalone --nproc-per-node=2 examples/distributed_training.py fsdp
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import thunder_like

WIDTH = 64


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a jitted model in several processes.")
    parser.add_argument("strategy", choices=["ddp", "fsdp"])
    strategy = parser.parse_args().strategy
    dist.init_process_group("gloo")

    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(4)))
    if strategy == "ddp":
        jitted = thunder_like.jit(model)
        model = DistributedDataParallel(jitted)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for block in model:
            # FSDP's hooks gather the weights around the forward, so they stay outside the trace.
            jitted = block.forward = thunder_like.jit(block.forward)
            fully_shard(block, mesh=mesh)
        fully_shard(model, mesh=mesh)

    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    torch.manual_seed(dist.get_rank())
    for step in range(41):
        x = torch.randn(128, WIDTH)
        loss = nn.functional.mse_loss(model(x), x.roll(1, dims=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % 10 == 0:
            print(f"step {step}: loss {loss.item():.3f}")

    if dist.get_rank() == 0:
        print(thunder_like.explain(jitted))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
