"""Makes torch.distributed's process groups: NCCL for tensors on GPUs, gloo for the rest."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed

from fourstroke.worker.distributed.group_coordinator import GroupCoordinator

# Ranks may wait for each other through a whole download. Links and the step's watchdog notice a lost one.
FOR_EVER = timedelta(days=365)
MEETING_TIME = timedelta(minutes=10)

_distributed: Any = torch.distributed  # its annotations lack the groups' options and methods


def open_store(path: str | None, ranks: int) -> Any:
    """Where ranks leave their addresses: a private file, or else torchrun's store."""
    if path:
        return _distributed.FileStore(path, ranks)
    store, _, _ = next(_distributed.rendezvous("env://", timeout=MEETING_TIME))
    return _distributed.PrefixStore(f"fourstroke/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Network:
    def __init__(self, store: Any, rank: int, one_machine: bool) -> None:
        self.rank = rank
        self._store = store
        self._groups: dict[tuple[range, bool], Any] = {}
        gloo = _distributed.ProcessGroupGloo
        if one_machine:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            self._device = gloo.create_device(hostname="127.0.0.1")
        elif interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
            self._device = gloo.create_device(interface=interfaces.split(",")[0])
        else:
            self._device = gloo.create_default_device()

    def connect(self, members: range, on_gpu: bool) -> Any:
        """Coordinators of the same ranks share a process group, because one thread makes all their calls."""
        if (members, on_gpu) not in self._groups:
            make = self._nccl if on_gpu else self.gloo
            self._groups[members, on_gpu] = make(f"{members} {on_gpu}", members, FOR_EVER)
        return self._groups[members, on_gpu]

    def everyone(self, ranks: int) -> GroupCoordinator:
        return GroupCoordinator(self.rank, ranks, self.connect(range(ranks), False))

    def gloo(self, name: str, members: range, timeout: timedelta) -> Any:
        options = _distributed.ProcessGroupGloo._Options()
        options._devices, options._threads, options._timeout = [self._device], 1, timeout
        return _distributed.ProcessGroupGloo(*self._place(name, members), options)

    def _nccl(self, name: str, members: range, timeout: timedelta) -> Any:
        options = _distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return _distributed.ProcessGroupNCCL(*self._place(name, members), options)

    def _place(self, name: str, members: range) -> tuple[Any, int, int]:
        return _distributed.PrefixStore(name, self._store), members.index(self.rank), len(members)
