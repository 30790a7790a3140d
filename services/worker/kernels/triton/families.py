"""Tile settings for each family of GPU. `fourstroke kernels` shows what a change does to a kernel."""

from dataclasses import dataclass, replace

KIB = 1024


@dataclass(frozen=True)
class Tile:
    """One program's share of the work. `Tiles` says what rows and columns are for each kernel."""

    rows: int = 1
    columns: int = 1
    warps: int = 4
    stages: int = 1  # of the software pipeline; loads that depend on other loads share them
    depth_bytes: int = 0  # of each activation row, per step of a matmul


@dataclass(frozen=True)
class Tiles:
    # Tokens x outputs, each with the most tokens that it is used for. `matmul` takes the rest.
    small_matmuls: tuple[tuple[int, Tile], ...]
    matmul: Tile
    decode_scores: Tile  # keys x indexer heads of one token
    prefill_scores: Tile  # keys x indexer heads of several tokens
    absorbed: Tile  # keys x heads
    absorbed_fp8: Tile  # the same over the packed cache, whose values are widened in registers
    expanded: Tile  # tokens x keys; at most 64 keys, which share a word of the mask
    store: Tile = Tile(rows=16, warps=8)  # tokens written to a cache
    scan: Tile = Tile(columns=4096, warps=8)  # scores or logits per step of a selection


# Exact products use no tensor cores, so one modest setting serves every family.
_FLOAT32 = Tiles(
    small_matmuls=((16, Tile(16, 64, stages=2, depth_bytes=128)),),
    matmul=Tile(64, 64, stages=2, depth_bytes=128),
    decode_scores=Tile(64),
    prefill_scores=Tile(32, 64),
    absorbed=Tile(16, 16, warps=8),
    absorbed_fp8=Tile(16, 16, warps=8),
    expanded=Tile(32, 16, warps=8),
)


@dataclass(frozen=True)
class Family:
    name: str
    capability: int  # 10 * major + minor
    shared_bytes: int  # the most that one program may use
    processors: int  # of a typical card; a worker asks its own
    fp8: bool  # whether FP8 is a type of the hardware
    tiles: Tiles
    float32_tiles: Tiles = _FLOAT32


_SMALL_MATMULS = (
    (16, Tile(16, 64, warps=4, stages=5, depth_bytes=256)),
    (256, Tile(64, 64, warps=4, stages=4, depth_bytes=128)),
)
_AMPERE = Tiles(
    small_matmuls=_SMALL_MATMULS,
    matmul=Tile(128, 128, warps=8, stages=4, depth_bytes=128),
    decode_scores=Tile(128, warps=4, stages=5),
    prefill_scores=Tile(64, 128, warps=4, stages=5),
    absorbed=Tile(64, 16, warps=8, stages=4),
    absorbed_fp8=Tile(64, 16, warps=8, stages=4),
    expanded=Tile(128, 32, warps=8, stages=2),
)
_SMALL_SHARED_MEMORY = replace(
    _AMPERE,
    matmul=Tile(128, 128, warps=8, stages=3, depth_bytes=128),
    absorbed=Tile(32, 16, warps=4, stages=4),
    absorbed_fp8=Tile(32, 16, warps=4, stages=4),
    expanded=Tile(64, 32, warps=4, stages=2),
)
_HOPPER = replace(
    _AMPERE,
    absorbed=Tile(64, 32, warps=8, stages=4),
    absorbed_fp8=Tile(64, 32, warps=8, stages=4),
    expanded=Tile(128, 64, warps=8, stages=2),
)
_BLACKWELL = replace(
    _HOPPER,
    absorbed=Tile(64, 32, warps=8),  # with a pipeline, Triton 3.6 asks for 346 KiB
    expanded=Tile(128, 32, warps=8, stages=2),
)

FAMILIES = {
    family.name: family
    for family in (
        Family("sm80", 80, 163 * KIB, 108, False, _AMPERE),
        Family("sm86", 86, 99 * KIB, 84, False, _SMALL_SHARED_MEMORY),
        Family("sm89", 89, 99 * KIB, 142, True, _SMALL_SHARED_MEMORY),
        Family("sm90", 90, 227 * KIB, 132, True, _HOPPER),
        Family("sm100", 100, 227 * KIB, 148, True, _BLACKWELL),
        Family("sm120", 120, 99 * KIB, 188, True, _SMALL_SHARED_MEMORY),
    )
}

# Large tiles on a small imaginary card, because the interpreter's time goes with the number of steps.
INTERPRETER = replace(FAMILIES["sm90"], processors=8, float32_tiles=_BLACKWELL)

# By major version of the compute capability. The compact tiles serve cards with less shared memory.
_PRIORITIES = {
    8: ("sm89", "sm80", "sm86"),
    9: ("sm90", "sm89"),
    10: ("sm100", "sm89"),
    11: ("sm100", "sm89"),
    12: ("sm120",),
}


def families_for(capability: int) -> list[Family]:
    """The tiles to try on a GPU, best first."""
    nearest = min(max(capability // 10, min(_PRIORITIES)), max(_PRIORITIES))
    return [FAMILIES[name] for name in _PRIORITIES[nearest]]
