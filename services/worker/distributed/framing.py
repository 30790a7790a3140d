"""Messages of any length as tensors. A receiver must know a tensor's size, so the first one's is fixed."""

import struct
from collections.abc import Callable

import torch
from torch import Tensor

FRAME_BYTES = 4096
LENGTH = struct.Struct("<Q")


def split_message(body: bytes) -> list[Tensor]:
    """Gives the frame, and then whatever does not fit into it."""
    packet = bytearray((LENGTH.pack(len(body)) + body).ljust(FRAME_BYTES, b"\0"))
    whole = torch.frombuffer(packet, dtype=torch.uint8)
    return [whole] if len(packet) == FRAME_BYTES else [whole[:FRAME_BYTES], whole[FRAME_BYTES:]]


def read_message(fill: Callable[[Tensor], object]) -> bytes | None:
    """`fill` receives the next tensor over gloo. Gives None once the sender has gone."""

    def take(size: int) -> bytes:
        buffer = bytearray(size)
        fill(torch.frombuffer(buffer, dtype=torch.uint8))
        return bytes(buffer)

    try:
        packet = take(FRAME_BYTES)
        end = LENGTH.size + LENGTH.unpack_from(packet)[0]
        if end > FRAME_BYTES:
            packet += take(end - FRAME_BYTES)
    except RuntimeError:  # all that gloo raises
        return None
    return packet[LENGTH.size : end]
