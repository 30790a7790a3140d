"""The numbers that a quantised weight can be before it is scaled."""

from enum import Enum

_E2M1_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Code(Enum):
    E4M3 = "E4M3"
    E2M1 = "E2M1"
    UINT4 = "UINT4"
    UINT8 = "UINT8"

    @property
    def bits(self) -> int:
        return 4 if self in (Code.E2M1, Code.UINT4) else 8

    @property
    def is_packed(self) -> bool:
        """E4M3 is a type of torch and of the hardware. The others are held in bytes."""
        return self is not Code.E4M3

    @property
    def levels(self) -> tuple[float, ...]:
        """What each packed code stands for."""
        if self is Code.E2M1:
            return *_E2M1_SIZES, *(-size for size in _E2M1_SIZES)
        return tuple(map(float, range(1 << self.bits)))

    @property
    def zero_point(self) -> int:
        """The level that means zero, unless a block has its own."""
        return 1 << self.bits - 1 if self in (Code.UINT4, Code.UINT8) else 0
