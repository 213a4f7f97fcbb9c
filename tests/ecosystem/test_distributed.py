"""Runs the cases of `distributed_cases.py` in two gloo processes on the loopback interface."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")

WORKER = Path(__file__).with_name("distributed_cases.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
CASES = [x.name for x in ast.parse(WORKER.read_text()).body if getattr(x, "decorator_list", None)]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    environment = os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1"}
    processes = [
        subprocess.Popen([sys.executable, WORKER, str(rank), folder], env=environment)
        for rank in range(2)
    ]
    try:
        assert [process.wait(timeout=600) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_processes(outcomes, case):
    for outcome in outcomes:
        assert outcome[case] == "passed", outcome[case]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_torchrun_example(strategy):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launcher, *rendezvous, EXAMPLES / "distributed_training.py", strategy]
    done = subprocess.run(
        command, env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    losses = [float(x.split()[-1]) for x in done.stdout.splitlines() if x.startswith("step")]
    assert losses[-1] < losses[0] / 2 and "0 breaks" in done.stdout
