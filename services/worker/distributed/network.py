"""Makes torch.distributed's process groups: NCCL for tensors on GPUs, gloo for the rest."""

import os
import socket
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fourstroke.common.hosts import split_address
from fourstroke.worker.distributed.collectives import TorchCollectives
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.distributed.interfaces import use_loopback
from fourstroke.worker.distributed.parallel_groups import group_of

# Ranks may wait for each other through a whole download. Links and the watchdogs notice a lost one.
FOR_EVER = timedelta(days=365)
MEETING_TIME = timedelta(minutes=10)
TCP = "tcp://"


class Network:
    """All ranks must ask for the same kinds of group, in the same order."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self._connected: dict[tuple[range, bool], TorchCollectives] = {}

    @classmethod
    def join(cls, store_place: str | None, rank: int, ranks: int, one_machine: bool) -> "Network":
        """Waits for the other ranks. A process can join only one network."""
        if one_machine:
            use_loopback()
        store = _open_store(store_place, ranks)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=MEETING_TIME)
        return cls(rank, ranks)

    def connect(self, members: range, on_gpu: bool) -> TorchCollectives:
        """Coordinators of the same ranks share a process group, because one thread makes all their calls."""
        if (members, on_gpu) not in self._connected:
            self._connected[members, on_gpu] = TorchCollectives(self.new_group(members, on_gpu))
        return self._connected[members, on_gpu]

    def everyone(self) -> GroupCoordinator:
        return GroupCoordinator(self.rank, self.ranks, self.connect(range(self.ranks), False))

    def new_group(self, members: range, on_gpu: bool = False) -> dist.ProcessGroup:
        """torch wants every rank to make every group, so this makes the other ranks' groups too."""
        siblings = dict.fromkeys(group_of(rank, len(members), members.step) for rank in range(self.ranks))
        groups: dict[range, dist.ProcessGroup] = {
            each: dist.new_group(list(each), FOR_EVER, "nccl" if on_gpu else "gloo") for each in siblings
        }
        return groups[members]


def host_store(address: str) -> Any:
    """The store of several machines, on a free port. Left to itself, it would listen on every address."""
    stores: Any = dist
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    port = listener.getsockname()[1]
    return stores.TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _open_store(place: str | None, ranks: int) -> Any:
    """Where ranks leave their addresses: tcp://HOST:PORT, a private file, or else torchrun's store."""
    stores: Any = dist  # its annotations lack them
    if place and place.startswith(TCP):
        host, port = split_address(place.removeprefix(TCP))
        return stores.TCPStore(host, int(port), timeout=MEETING_TIME)
    if place:
        store = stores.FileStore(place, ranks)
        store.set_timeout(MEETING_TIME)
        return store
    store, _, _ = next(stores.rendezvous("env://", timeout=MEETING_TIME))
    return stores.PrefixStore(f"fourstroke/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
