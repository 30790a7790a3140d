"""Messages between rank 0 and each other rank, with a pulse that shows when one has died or frozen."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch.distributed as dist
from torch import Tensor

from fourstroke.v1.group_pb2 import RankMessage
from fourstroke.worker.distributed.framing import read_message, split_message
from fourstroke.worker.distributed.network import FOR_EVER

PULSE_SECONDS = 1.0


class Links:
    def __init__(
        self, group: dist.ProcessGroup, others: Sequence[int], lose: Callable[[int, str], None]
    ) -> None:
        """`group` is a gloo group of all ranks. `lose` hears of a rank and its fate."""
        self._group = group
        self._lose = lose
        self._sending = {rank: threading.Lock() for rank in others}
        self._silent_pulses = dict.fromkeys(others, 0)

    def listen(self, receive: Callable[[int, RankMessage], None], patience: float) -> None:
        for rank in self._sending:
            threading.Thread(target=self._read, args=(rank, receive), daemon=True).start()
        threading.Thread(target=self._pulse, daemon=True).start()
        threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def send(self, ranks: Sequence[int], message: RankMessage) -> None:
        parts = split_message(message.SerializeToString())
        for rank in ranks:
            with self._sending[rank], contextlib.suppress(RuntimeError):  # the reader reports the loss
                for part in parts:
                    _finish(dist.isend(part, group=self._group, group_dst=rank))

    def _read(self, rank: int, receive: Callable[[int, RankMessage], None]) -> None:
        fate = "sent what could not be handled"
        try:
            while (body := read_message(partial(self._fill, rank))) is not None:
                self._silent_pulses[rank] = 0
                receive(rank, RankMessage.FromString(body))
            fate = "has ended"
        finally:
            self._lose(rank, fate)

    def _fill(self, rank: int, part: Tensor) -> None:
        _finish(dist.irecv(part, group=self._group, group_src=rank))

    def _pulse(self) -> None:
        while True:
            self.send(list(self._sending), RankMessage())
            time.sleep(PULSE_SECONDS)

    def _watch(self, patience: float) -> None:
        """Counts its own wakings, so that a machine that was suspended as a whole blames nobody."""
        while True:
            time.sleep(PULSE_SECONDS)
            for rank in self._silent_pulses:
                self._silent_pulses[rank] += 1
                if (self._silent_pulses[rank] - 1) * PULSE_SECONDS > patience:
                    self._lose(rank, f"has been silent for {patience:g} s")


def _finish(work: dist.Work | None) -> None:
    assert work is not None, "This rank is not in the group."
    work.wait(FOR_EVER)
