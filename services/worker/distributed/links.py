"""Messages between rank 0 and each other rank, with a pulse that shows when one has died or frozen."""

import contextlib
import struct
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fourstroke.v1.group_pb2 import RankMessage
from fourstroke.worker.distributed.network import FOR_EVER

PULSE_SECONDS = 1.0
FRAME_BYTES = 4096  # a receiver must know the size, so a longer message's rest follows by itself
LENGTH = struct.Struct("<Q")


class Links:
    def __init__(self, wire: Any, others: Sequence[int], lose: Callable[[int, str], None]) -> None:
        """`lose` hears of a rank and its fate."""
        self._wire = wire
        self._lose = lose
        self._sending = {rank: threading.Lock() for rank in others}
        self._silent_pulses = dict.fromkeys(others, 0)

    def listen(self, receive: Callable[[int, RankMessage], None], patience: float) -> None:
        for rank in self._sending:
            threading.Thread(target=self._read, args=(rank, receive), daemon=True).start()
        threading.Thread(target=self._pulse, daemon=True).start()
        threading.Thread(target=self._watch, args=(patience,), daemon=True).start()

    def send(self, ranks: Sequence[int], message: RankMessage) -> None:
        body = message.SerializeToString()
        packet = bytearray((LENGTH.pack(len(body)) + body).ljust(FRAME_BYTES, b"\0"))
        whole = torch.frombuffer(packet, dtype=torch.uint8)
        parts = [whole] if len(packet) == FRAME_BYTES else [whole[:FRAME_BYTES], whole[FRAME_BYTES:]]
        for rank in ranks:
            with self._sending[rank], contextlib.suppress(RuntimeError):  # the reader reports the loss
                for part in parts:
                    self._wire.send([part], rank, 0).wait(FOR_EVER)

    def _read(self, rank: int, receive: Callable[[int, RankMessage], None]) -> None:
        fate = "sent what could not be handled"
        try:
            while (body := self._next_body(rank)) is not None:
                self._silent_pulses[rank] = 0
                receive(rank, RankMessage.FromString(body))
            fate = "has ended"
        finally:
            self._lose(rank, fate)

    def _next_body(self, rank: int) -> bytes | None:
        try:
            packet = self._take(rank, FRAME_BYTES)
            end = LENGTH.size + LENGTH.unpack_from(packet)[0]
            if end > FRAME_BYTES:
                packet += self._take(rank, end - FRAME_BYTES)
        except RuntimeError:  # all that gloo raises
            return None
        return packet[LENGTH.size : end]

    def _take(self, rank: int, size: int) -> bytes:
        buffer = bytearray(size)
        self._wire.recv([torch.frombuffer(buffer, dtype=torch.uint8)], rank, 0).wait(FOR_EVER)
        return bytes(buffer)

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
