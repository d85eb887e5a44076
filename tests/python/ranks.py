"""Four gloo ranks that last for the whole test run, as starting a process is slow."""

import multiprocessing.connection
import os
import pickle
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

# Two and three ranks are subgroups, whose ranks differ from those of the world.
MEMBERS = {1: [2], 2: [1, 3], 3: [0, 2, 3], 4: [0, 1, 2, 3]}
PATIENCE = 120  # Seconds after which a rank counts as hung.

# One fresh process imports torch, and all others are forks of it.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "networkx", "torch._dynamo", "torch._inductor.sizevars", "torch.distributed.tensor"]
)
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def _serve(rank, store, pipe):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=PATIENCE)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=4, rank=rank)
    groups = {size: dist.new_group(members, timeout) for size, members in MEMBERS.items()}
    while True:
        request = pipe.recv_bytes()
        try:
            function, size, arguments = pickle.loads(request)
            reply = (function(groups[size], *arguments), None)
        except Exception:
            reply = (None, f"rank {rank}: {traceback.format_exc()}")
        pipe.send_bytes(pickle.dumps(reply))


class Ranks:
    def __init__(self, folders):
        self._folders, self._processes, self._pipes = folders, [], []

    def run(self, size, function, *arguments):
        """What `function(group, *arguments)` returns on each rank of a group of that size."""
        if not self._processes:
            self._start()
        pipes = [self._pipes[rank] for rank in MEMBERS[size]]
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((function, size, arguments)))
        results = {}
        try:
            while waiting := [pipe for pipe in pipes if pipe not in results]:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, f"{len(waiting)} of {size} ranks hang"
                results[ready[0]], failure = pickle.loads(ready[0].recv_bytes())
                assert failure is None, failure
        except BaseException:
            self.stop()  # The others may be waiting for it.
            raise
        return [results[pipe] for pipe in pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        store = self._folders.mktemp("ranks") / "store"
        for rank in range(4):
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(rank, store, theirs), daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)
