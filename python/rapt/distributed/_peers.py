"""The calls into torch.distributed."""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

Message = tuple[int, torch.Tensor]  # the other rank, and the tensor to send or to fill

_connected: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()


class Peers:
    """The ranks of a process group."""

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        if not dist.is_initialized():
            raise RuntimeError(
                "rapt.distributed needs a process group: start the program with torchrun, and "
                "call torch.distributed.init_process_group()"
            )
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("group does not include this process")
        # Autograd keeps this object. If that kept a destroyed group, its threads would outlive it,
        # and could abort the process as Python exits.
        self._group = weakref.ref(group or dist.group.WORLD)
        config = dist.get_backend_config(group)
        self.backends = dict(entry.split(":") for entry in config.split(","))

    @property
    def group(self) -> Any:
        if (group := self._group()) is None:
            raise RuntimeError("the process group that forward used has been destroyed")
        return group

    def carrier(self, device: torch.device) -> torch.device:
        """Where a tensor must be to travel: gloo moves host memory, NCCL only a GPU's."""
        if self.backends.get(device.type, "gloo") != "gloo":
            return device
        if "cpu" in self.backends:
            return torch.device("cpu")
        return torch.device("cuda", torch.cuda.current_device())

    def outgoing(self, x: torch.Tensor) -> torch.Tensor:
        return x.resolve_neg().contiguous().to(self.carrier(x.device))

    def connect(self, device: torch.device) -> None:
        """NCCL's first call on a group must involve every rank, which a transfer may not."""
        if self.carrier(device).type != "cpu" and self.group not in _connected:
            dist.all_reduce(torch.zeros(1, device=self.carrier(device)), group=self.group)
            _connected.add(self.group)

    def from_first(self, x: torch.Tensor) -> torch.Tensor:
        shared = self.outgoing(x)
        dist.broadcast(shared, dist.get_global_rank(self.group, 0), self.group)
        return shared.to(x.device)

    def all_gather(self, x: torch.Tensor) -> list[torch.Tensor]:
        mine = self.outgoing(x)
        every = [torch.empty_like(mine) for _ in range(self.count)]
        dist.all_gather(every, mine, self.group)
        return [each.to(x.device) for each in every]

    def all_to_all(self, x: torch.Tensor) -> torch.Tensor:
        """Entry r goes to rank r, and entry r of the result comes from it."""
        sent = self.outgoing(x)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received.to(x.device)

    def agree(self, facts: dict[str, str], error: Exception | None = None) -> None:
        """Raises on every rank if any has an error, or if their facts differ."""
        failure = f"{type(error).__name__}: {error}" if error else None
        digest = hashlib.sha256(repr((sorted(facts.items()), failure)).encode()).digest()
        digests = self.all_gather(torch.tensor(list(digest), dtype=torch.uint8))
        if all(each.equal(digests[0]) for each in digests):
            if error:
                raise error
            return
        reports: list[Any] = [None] * self.count
        dist.all_gather_object(reports, (facts, failure), self.group)
        if error:
            raise error
        for rank, (_, failure) in enumerate(reports):
            if failure:
                raise ValueError(f"rank {rank} refused its arguments: {failure}")
        first = reports[0][0]
        for rank, (theirs, _) in enumerate(reports):
            for name in first:
                if first.get(name) != theirs.get(name):
                    raise ValueError(
                        f"the ranks disagree about {name}: rank 0 has {first.get(name)!s:.200}, "
                        f"but rank {rank} has {theirs.get(name)!s:.200}"
                    )


class Transfer:
    """Sends and receives that run until `wait`. Two ranks list their messages in the same order.
    Two transfers may be under way at once if their `lane`, 0 or 1, differs."""

    def __init__(
        self, peers: Peers, sends: Sequence[Message], receives: Sequence[Message], lane: int = 0
    ) -> None:
        self.copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.operations = []
        for function, messages in ((dist.isend, sends), (dist.irecv, receives)):
            for index, (rank, x) in enumerate(messages):
                carrier = peers.carrier(x.device)
                if function is dist.isend:
                    x = peers.outgoing(x)
                elif carrier != x.device:
                    self.copies.append((x, torch.empty_like(x, device=carrier)))
                    x = self.copies[-1][1]
                peer = dist.get_global_rank(peers.group, rank)
                self.operations.append(dist.P2POp(function, x, peer, peers.group, 2 * index + lane))
        self.requests = dist.batch_isend_irecv(self.operations) if self.operations else []

    def wait(self) -> None:
        for request in self.requests:
            request.wait()
        for x, staged in self.copies:
            x.copy_(staged)
        self.requests, self.operations, self.copies = [], [], []
