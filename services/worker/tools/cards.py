"""Cards that `fourstroke plan` knows. Memory is about what the driver leaves; bandwidth is the peak."""

from typing import NamedTuple

from fourstroke.worker.config.probe import Gpu


class Card(NamedTuple):
    capability: int
    shared_kib: int
    processors: int
    memory_gib: float
    gigabytes_per_second: int

    def as_gpu(self, name: str, count: int) -> Gpu:
        memory = int(self.memory_gib * 2**30)
        return Gpu(name.upper(), self.capability, self.shared_kib << 10, self.processors, memory, count)


CARDS = {
    "a10": Card(86, 99, 72, 22.0, 600),
    "a100-40gb": Card(80, 163, 108, 39.4, 1555),
    "a100": Card(80, 163, 108, 79.2, 2039),
    "l4": Card(89, 99, 58, 22.0, 300),
    "l40s": Card(89, 99, 142, 44.4, 864),
    "rtx4090": Card(89, 99, 128, 23.5, 1008),
    "h20": Card(90, 227, 78, 95.0, 4000),
    "h100": Card(90, 227, 132, 79.1, 3350),
    "h200": Card(90, 227, 132, 139.8, 4800),
    "b200": Card(100, 227, 148, 178.3, 7700),
    "b300": Card(103, 227, 148, 267.7, 7700),
    "rtx5090": Card(120, 99, 170, 31.3, 1792),
    "rtxpro6000": Card(120, 99, 188, 95.0, 1792),
}


def card_like(gpu: Gpu) -> Card | None:
    """The known card of the same generation and size, if there is one."""
    alike = [
        card
        for card in CARDS.values()
        if (card.capability, card.processors) == (gpu.capability, gpu.processors)
    ]
    return min(alike, key=lambda card: abs(card.memory_gib * 2**30 - gpu.memory_bytes), default=None)
