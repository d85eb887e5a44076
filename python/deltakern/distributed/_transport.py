"""All that passes between the ranks of a group."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# A tensor, and the rank in the group that it goes to or comes from.
Message = tuple[Tensor, int]


def digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest(), "little")


class Transport:
    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self.group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("SequencePlan: group: expected one that holds this rank, got another")
        pairs = (pair.partition(":") for pair in dist.get_backend_config(group).split(","))
        self._backends = {device: backend for device, _, backend in pairs}
        self._connected = False

    def carries(self, device: torch.device) -> bool:
        return device.type in self._backends or "cpu" in self._backends

    def gather(self, value: object) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.group)
        return values

    def agree(self, call: str, inspect: Callable[[], Mapping[str, object]]) -> None:
        """Raises on every rank if `inspect` raises on any, or if what it returns differs."""
        failure: Exception | None = None
        facts = {"function": call}
        try:
            facts |= {name: str(fact) for name, fact in inspect().items()}
        except Exception as error:
            failure = error
        mark = digest(facts)
        # On the host, where the group allows it, so that nothing waits for a device.
        device = "cpu" if "cpu" in self._backends else next(iter(self._backends))
        marks = torch.tensor([mark, -mark, failure is not None], device=device)
        dist.all_reduce(marks, dist.ReduceOp.MAX, self.group)
        if marks.tolist() == [mark, -mark, 0]:
            return

        reports = self.gather((facts, None if failure is None else str(failure)))
        if failure is not None:
            raise failure
        for rank, (_, message) in enumerate(reports):
            if message is not None:
                raise ValueError(f"{message} (on rank {rank})")
        first = reports[0][0]
        rank, other = next(
            (rank, other) for rank, (other, _) in enumerate(reports) if other != first
        )
        name = next(name for name in first if first[name] != other.get(name))
        raise ValueError(
            f"{call}: {name}: expected the same on every rank, "
            f"got {first[name]} on rank 0 and {other.get(name)} on rank {rank}"
        )

    def connect(self, device: torch.device) -> None:
        """NCCL needs every rank in a group's first operation, and an exchange may have only two."""
        if not self._connected and not self._through_host(device):
            dist.all_reduce(torch.zeros(1, device=device), group=self.group)
            self._connected = True

    def exchange(self, send: Message | None, receive: Message | None) -> None:
        """Fills the tensor of `receive`, which must be contiguous."""
        operations = []
        if send is not None:
            tensor, peer = send
            tensor = tensor.cpu() if self._through_host(tensor.device) else tensor
            operations.append(self._operation(dist.isend, tensor.contiguous(), peer))
        if receive is not None:
            target, peer = receive
            staged = self._through_host(target.device) and not target.is_cpu
            buffer = torch.empty_like(target, device="cpu") if staged else target
            operations.append(self._operation(dist.irecv, buffer, peer))
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        if receive is not None and staged:
            target.copy_(buffer)

    def _through_host(self, device: torch.device) -> bool:
        """gloo's sends and receives take host memory alone."""
        return self._backends.get(device.type, "gloo") == "gloo"

    def _operation(self, kind: Callable[..., Any], tensor: Tensor, peer: int) -> dist.P2POp:
        return dist.P2POp(kind, tensor, group=self.group, group_peer=peer)
