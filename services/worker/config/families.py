"""Tile settings for each family of GPU. `fourstroke kernels` shows what a change does to a kernel."""

import math
from dataclasses import dataclass, replace

from fourstroke.worker.config.probe import triton_version

KIB = 1024
ANY = math.inf


@dataclass(frozen=True)
class Tile:
    """One program's share of the work. `Tiles` says what rows and columns are for each kernel."""

    rows: int = 1
    columns: int = 1
    warps: int = 4
    stages: int = 1  # of the software pipeline; loads that depend on other loads share them
    depth_bytes: int = 0  # of each activation row, per step of a matmul
    tokens_left: bool = False  # tokens, or heads, are the left operand of a product
    ahead: bool = False  # latents are prefetched into registers, not by the pipeline
    span: int = 0  # outputs or keys for one program, if it takes several tiles
    slices: int = 1  # the most that an expert's inputs are cut into
    registers: int | None = None  # of a thread; without it, ptxas may spill to stay at a round number
    waves: int = 0  # programs for each processor that work is split to reach


@dataclass(frozen=True)
class ExpertTiles:
    """Tokens x outputs. Both have the same rows."""

    up: Tile
    down: Tile


# Each tile, after the most tokens or heads that it is used for.
Tiers = tuple[tuple[float, Tile], ...]


@dataclass(frozen=True)
class Tiles:
    matmuls: Tiers  # tokens x outputs
    lone_experts: ExpertTiles  # for one row
    few_experts: ExpertTiles  # while an expert's rows fit one tile
    many_experts: ExpertTiles
    decode_scores: Tile  # keys x indexer heads of one token
    prefill_scores: Tile  # keys x indexer heads of several tokens
    # Keys x heads. Keep two stages or more: with one, a tile once gave other sums on an H200, cause unknown.
    absorbed: Tiers
    absorbed_fp8: Tiers  # the same over the packed cache, whose values are widened in registers
    merged_values: Tile  # latent values x a head's values
    expanded: Tile  # tokens x keys; at most 64 keys, which share a word of the mask
    cache_rows: Tile = Tile(rows=1)  # tokens written to the latent and index caches
    store: Tile = Tile(rows=16, warps=8)  # tokens written to a grouped cache
    scan: Tile = Tile(columns=4096, warps=8)  # scores or logits per step of a selection
    norm_warps: int = 8  # at most
    least_to_expand: int = 768  # rows of a graph that looks for new prompts to expand
    least_to_tile: int = 64  # rows of a graph that looks for prefills under grouped-query attention
    most_without_cublas: int = 256  # rows of a dense product


# Exact products use no tensor cores, so one modest setting serves every family.
_FEW_FLOAT32 = Tile(16, 64, stages=2, depth_bytes=128, waves=2)
_MANY_FLOAT32 = Tile(64, 64, stages=2, depth_bytes=128)
_FEW_FLOAT32_EXPERTS = ExpertTiles(_FEW_FLOAT32, replace(_FEW_FLOAT32, span=256))
_FLOAT32 = Tiles(
    matmuls=((16, _FEW_FLOAT32), (ANY, _MANY_FLOAT32)),
    lone_experts=_FEW_FLOAT32_EXPERTS,
    few_experts=_FEW_FLOAT32_EXPERTS,
    many_experts=ExpertTiles(_MANY_FLOAT32, replace(_MANY_FLOAT32, span=256)),
    decode_scores=Tile(64, span=256, waves=16),
    prefill_scores=Tile(32, 64, span=128, waves=16),
    absorbed=((ANY, Tile(16, 16, warps=8, stages=2, waves=1)),),
    absorbed_fp8=((ANY, Tile(16, 16, warps=8, stages=2, waves=1)),),
    merged_values=Tile(16, 64, warps=8, stages=2, waves=1),
    expanded=Tile(32, 16, warps=8),
)


def _packed_tiles(few: Tile, many: Tile, most: Tile) -> Tiles:
    """Only the products' tiles count. A step over packed weights takes 128 inputs or more."""
    few_down = replace(few, span=768, slices=16)
    lone = replace(few, rows=8, slices=3 * few.columns // 32), replace(few_down, rows=8, stages=3, span=128)
    return replace(
        _FLOAT32,
        matmuls=((16, replace(few, waves=2)), (256, replace(many, waves=2)), (ANY, most)),
        lone_experts=ExpertTiles(*lone),
        few_experts=ExpertTiles(few, few_down),
        many_experts=ExpertTiles(many, Tile(64, few.columns, stages=3, depth_bytes=512, span=3072)),
    )


_FEW_PACKED = Tile(16, 64, stages=4, depth_bytes=512)
_MANY_PACKED = Tile(64, 128, warps=8, stages=4, depth_bytes=256)
_MOST_PACKED = Tile(128, 128, warps=8, stages=3, depth_bytes=256)
_PACKED = _packed_tiles(_FEW_PACKED, _MANY_PACKED, _MOST_PACKED)
_HOPPER_PACKED = _packed_tiles(_FEW_PACKED, replace(_MANY_PACKED, stages=3, depth_bytes=512), _MOST_PACKED)
# Left to itself, Triton 3.7's ptxas spills asymmetric INT8 to stay at 80 registers.
_SM120_PACKED = replace(
    _PACKED, few_experts=replace(_PACKED.few_experts, down=replace(_PACKED.few_experts.down, registers=255))
)
# With any other shape the widened weights pass through shared memory, and not straight to tensor memory.
_BLACKWELL_PACKED = _packed_tiles(
    *(replace(tile, columns=128, warps=4) for tile in (_FEW_PACKED, _MANY_PACKED, _MOST_PACKED))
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
    packed_tiles: Tiles = _PACKED
    cublas_fp8: bool = False  # whether cuBLAS multiplies block-scaled FP8
    pdl: bool = False  # --enable-pdl: a kernel starts before the last one has ended


_FEW_ROWS = Tile(16, 64, stages=5, depth_bytes=256)
_MANY_ROWS = Tile(64, 128, stages=4, depth_bytes=128, tokens_left=True)
_FEW_DOWN = Tile(16, 64, stages=4, depth_bytes=256, span=768, slices=16)
_MATMULS = (
    (16, replace(_FEW_ROWS, waves=2)),
    (256, Tile(64, 64, stages=4, depth_bytes=128, waves=2)),
    (ANY, _MANY_ROWS),
)
_AMPERE = Tiles(
    matmuls=((16, replace(_FEW_ROWS, waves=2, registers=255)), *_MATMULS[1:]),
    lone_experts=ExpertTiles(replace(_FEW_ROWS, slices=3), replace(_FEW_DOWN, stages=3, span=256)),
    few_experts=ExpertTiles(_FEW_ROWS, _FEW_DOWN),
    many_experts=ExpertTiles(
        _MANY_ROWS, Tile(64, 64, stages=3, depth_bytes=256, tokens_left=True, span=3072)
    ),
    decode_scores=Tile(128, stages=5, span=512, waves=16),
    prefill_scores=Tile(64, 128, stages=5, span=256, waves=16),
    absorbed=((ANY, Tile(64, 16, warps=8, stages=3, waves=1)),),
    absorbed_fp8=((ANY, Tile(64, 16, warps=8, stages=3, waves=1)),),
    merged_values=Tile(64, 128, warps=8, stages=4, waves=1),
    expanded=Tile(128, 32, warps=8, stages=2),
)
_SMALL_SHARED_MEMORY = replace(
    _AMPERE,
    absorbed=((ANY, Tile(32, 16, stages=3, waves=1)),),
    absorbed_fp8=((ANY, Tile(32, 16, stages=3, waves=1)),),
    expanded=Tile(64, 32, stages=2),
)
_FEW_HEADS = 16, Tile(64, 16, stages=4, waves=3)
_MANY_HEADS = Tile(64, 64, warps=8, stages=3, waves=1)
_HOPPER = replace(
    _AMPERE,
    matmuls=_MATMULS,
    prefill_scores=Tile(64, 256, stages=3, span=256, waves=16),
    absorbed=(_FEW_HEADS, (32, _MANY_HEADS), (ANY, replace(_MANY_HEADS, tokens_left=True))),
    # With 64 heads over FP8, 64 keys spill registers.
    absorbed_fp8=(_FEW_HEADS, (32, _MANY_HEADS), (ANY, replace(_MANY_HEADS, rows=32, tokens_left=True))),
    expanded=Tile(128, 64, warps=8, stages=2),
)
if triton_version() >= (3, 8):  # The tile that was timed spills registers under later compilers.
    _HOPPER = replace(_HOPPER, prefill_scores=_AMPERE.prefill_scores)
_BLACKWELL = replace(
    _AMPERE,
    matmuls=_MATMULS,
    # For a pipeline of plain latents, Triton 3.6 asks for 345 KiB.
    absorbed=((ANY, Tile(64, 32, warps=8, stages=2, ahead=True, waves=1)),),
    absorbed_fp8=((ANY, Tile(64, 32, warps=8, stages=2, waves=1)),),
)

FAMILIES = {
    family.name: family
    for family in (
        Family("sm80", 80, 163 * KIB, 108, False, _AMPERE),
        Family("sm86", 86, 99 * KIB, 84, False, _SMALL_SHARED_MEMORY),
        Family("sm89", 89, 99 * KIB, 142, True, _SMALL_SHARED_MEMORY),
        Family("sm90", 90, 227 * KIB, 132, True, _HOPPER, packed_tiles=_HOPPER_PACKED, cublas_fp8=True),
        Family("sm100", 100, 227 * KIB, 148, True, _BLACKWELL, packed_tiles=_BLACKWELL_PACKED),
        Family("sm120", 120, 99 * KIB, 188, True, _SMALL_SHARED_MEMORY, packed_tiles=_SM120_PACKED),
    )
}

# Large tiles on a small imaginary card, because the interpreter's time goes with the number of steps.
_INTERPRETED = replace(_HOPPER, cache_rows=Tile(rows=16))
INTERPRETER = replace(FAMILIES["sm90"], processors=8, tiles=_INTERPRETED, float32_tiles=_INTERPRETED)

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
