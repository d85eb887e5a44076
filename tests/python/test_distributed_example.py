import os
import re
import runpy
import socket
from pathlib import Path

import pytest

from ranks import CONTEXT, LOOPBACK, PATIENCE

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "sequence_parallel.py")
ARGUMENTS = ["--steps", "5", "--tokens", "601"]


def train(group, device):
    example = runpy.run_path(EXAMPLE)
    return example["train"](example["parse"]([*ARGUMENTS, "--device", device]), group)


def torchrun(arguments, log):
    from torch.distributed.run import main

    os.environ.update(LOOPBACK)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 1)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    main(["--master-addr=127.0.0.1", f"--master-port={port}", *arguments])


def test_torchrun_learns_as_one_rank_does(ranks, device, tmp_path):
    # Forks need not import torch again. NCCL takes one rank for each GPU.
    options = ["--nproc-per-node=1"]
    if device == "cpu":
        options = ["--nproc-per-node=3", "--run-path", "--start-method=fork"]
    arguments = [*options, EXAMPLE, *ARGUMENTS, "--device", device]
    launcher = CONTEXT.Process(target=torchrun, args=(arguments, tmp_path / "log"))
    launcher.start()
    launcher.join(2 * PATIENCE)
    launcher.terminate()
    assert launcher.exitcode == 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", (tmp_path / "log").read_text())]
    assert losses[-1] < losses[0] - 1
    for size in (1, 4):
        limit = 1e-5 if device == "cpu" else 5e-3  # On a GPU it trains in bfloat16.
        assert ranks.run(size, train, device)[0] == pytest.approx(losses, rel=limit)
