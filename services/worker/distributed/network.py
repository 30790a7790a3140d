"""Makes torch.distributed's process groups: NCCL for tensors on GPUs, gloo for the rest."""

import os
import sys
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from fourstroke.worker.distributed.collectives import TorchCollectives
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.distributed.parallel_groups import group_of

# Ranks may wait for each other through a whole download. Links and the watchdogs notice a lost one.
FOR_EVER = timedelta(days=365)
MEETING_TIME = timedelta(minutes=10)
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


class Network:
    """All ranks must ask for the same kinds of group, in the same order."""

    def __init__(self, rank: int, ranks: int) -> None:
        self.rank = rank
        self.ranks = ranks
        self._connected: dict[tuple[range, bool], TorchCollectives] = {}

    @classmethod
    def join(cls, store_path: str | None, rank: int, ranks: int, one_machine: bool) -> "Network":
        """Waits for the other ranks. A process can join only one network."""
        if one_machine:
            os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
            os.environ.setdefault("NCCL_SOCKET_IFNAME", LOOPBACK)
        store = _open_store(store_path, ranks)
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


def _open_store(path: str | None, ranks: int) -> Any:
    """Where ranks leave their addresses: a private file, or else torchrun's store."""
    stores: Any = dist  # its annotations lack them
    if path:
        store = stores.FileStore(path, ranks)
        store.set_timeout(MEETING_TIME)
        return store
    store, _, _ = next(stores.rendezvous("env://", timeout=MEETING_TIME))
    return stores.PrefixStore(f"fourstroke/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
