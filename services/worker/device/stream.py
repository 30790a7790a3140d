"""A device's queue of work. On the host, work is done at once and a graph is a plain call."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

T = TypeVar("T")


class Event(Protocol):
    """A point in the device's queue of work."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Stream:
    place = torch.device("cpu")
    is_host = True  # otherwise the device has memory of its own, and runs behind the host

    def upload(self, host: NDArray[Any]) -> Tensor:
        """The array on the device. The host's own shares its memory; any other has a copy."""
        return torch.from_numpy(host)

    def download(self, tensor: Tensor) -> Tensor:
        """The tensor on the host, which may be read once a later event has been passed."""
        return tensor

    def pinned(self, like: Tensor) -> Tensor:
        """Host memory of this shape and type, which the device can copy to and from by itself."""
        return torch.empty_like(like, device="cpu")

    def copy(self, source: Tensor, target: Tensor) -> None:
        """Between the device and pinned memory. It has been made once a later event has been passed."""
        target.copy_(source, non_blocking=True)

    def for_copies(self) -> "Stream":
        """A queue for the calling thread alone, which runs beside this one."""
        return self

    def capture(self, works: Sequence[Callable[[], T]]) -> list[Callable[[], T]]:
        """Functions that repeat each work on the same buffers. A result lasts until any of them is called."""
        return list(works)

    def record_event(self) -> Event:
        return _Passed()
