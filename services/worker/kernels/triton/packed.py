"""Products with packed weights, which are widened in registers, two at a time in each 32-bit word.

A run is 16 words of a row. The same field of each of its half words makes 32 neighbouring inputs, so that a
thread widens exactly the values that it hands to the tensor core. `repacking` lays the weights out so.

Triton keeps the widened values out of shared memory only while they come from loads and constants alone. A
range or a scalar among their operands costs a trip through it, and the results stay right, so a test looks.
"""

import triton.language as tl

from fourstroke.worker.config.weight_formats import packing
from fourstroke.worker.kernels.triton.jit import COMPILED, helper
from fourstroke.worker.kernels.triton.numerics import oriented_product

GRAIN = tl.constexpr(packing.GRAIN)
RUN_WORDS = tl.constexpr(16)
BOTH_HALVES = tl.constexpr(0x10001)
SIGNS = tl.constexpr(-0x7FFF8000)  # of both halves


@helper
def _side_by_side(parts: tl.tuple) -> tl.tensor:
    """One matrix from up to eight that are alike."""
    for _ in tl.static_range(3):
        if len(parts) > 1:
            joined: tl.tuple = ()
            for pair in tl.static_range(len(parts) // 2):
                both = tl.permute(tl.join(parts[2 * pair], parts[2 * pair + 1]), (0, 2, 1))
                joined += (tl.reshape(both, (both.shape[0], 2 * both.shape[2])),)
            parts = joined
    return parts[0]


@helper
def _halves(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """From [outputs, words] to the 16-bit floats that they hold."""
    both = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return tl.reshape(both, (pairs.shape[0], 2 * pairs.shape[1])).to(HALF, bitcast=True)


@helper
def _constant(VALUE: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    return tl.full((1, 1), VALUE, tl.float32).to(HALF)


@helper
def _fused(left: tl.tensor, right: tl.tensor, added: tl.tensor) -> tl.tensor:
    """left * right + added in 16 bits, as one instruction for two values on every family."""
    if COMPILED:
        KIND: tl.constexpr = "bf16x2" if left.dtype == tl.bfloat16 else "f16x2"
        total = tl.inline_asm_elementwise(
            "fma.rn." + KIND + " $0, $1, $2, $3;", "=r,r,r,r", [left, right, added], left.dtype, True, 2
        )
    else:
        total = (left.to(tl.float32) * right.to(tl.float32) + added.to(tl.float32)).to(left.dtype)
    return total


@helper
def _e2m1(words: tl.tensor, FIELD: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """A code's bits in a float's places, where it reads 2^-126 of its value in BF16 and 2^-14 in float16."""
    LOW: tl.constexpr = 4 * (FIELD % 2)
    codes = (words >> (8 * (FIELD // 2))) & (BOTH_HALVES * (0xF << LOW))
    if tl.bfloat16 == HALF:  # one product makes both shifts, whose bits do not meet
        pairs = (codes * (0x1040 >> LOW)) & (SIGNS | 0x01C001C0)
    else:
        pairs = ((codes << (12 - LOW)) & SIGNS) | ((codes << (9 - LOW)) & 0x0E000E00)
    return _halves(pairs, HALF)


@helper
def _integers(words: tl.tensor, FIELD: tl.constexpr, BITS: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Codes as the fraction of a float whose steps are 1, which adds 1,024 in float16 and 128 in BF16.

    BF16's fraction is one bit short of a byte. There the top bit is dealt with apart, which takes 128 off.
    """
    codes = words >> (BITS * FIELD)
    if tl.float16 == HALF:
        values = _halves((codes & (BOTH_HALVES * ((1 << BITS) - 1))) | 0x64006400, HALF)
    elif BITS == 4:
        values = _halves((codes & 0x000F000F) | 0x43004300, HALF)
    else:
        rest = _halves((codes & 0x007F007F) | 0x43004300, HALF)
        values = _fused(_halves((codes & 0x00800080) ^ 0x43804380, HALF), _constant(-1.0, HALF), rest)
    return values


@helper
def _scale(word: tl.tensor, BIT: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """Decodes the field at BIT. E2M1's has five bits of exponent, and makes up for all but 2^-7."""
    if K.scale_bits == 32:
        scale = word.to(tl.float32, bitcast=True)
    else:
        if K.floating:  # in both halves at once, which the compiler shares with the other half's group
            if tl.bfloat16 == HALF:
                word = ((word >> 4 if BIT % 16 else word << 4) & 0x0FF00FF0) | 0x70007000
            else:
                word = (word >> 1 if BIT % 16 else word << 7) & 0x7F807F80
        scale = (word >> (BIT // 16 * 16)).to(tl.int16).to(HALF, bitcast=True)
    return scale


@helper
def _offset(word: tl.tensor, BIT: tl.constexpr, K: tl.constexpr, HALF: tl.constexpr) -> tl.tensor:
    """What takes `_integers` to the code less the zero point at BIT."""
    zero_point = (word >> BIT) & 0xFF
    if K.bits == 8 and tl.bfloat16 == HALF:
        offset = (128 - zero_point).to(tl.float32).to(HALF)
    else:
        negative = zero_point | (0xC300 if tl.bfloat16 == HALF else 0xE400)
        offset = negative.to(tl.int16).to(HALF, bitcast=True)
    return offset


@helper
def _by_group(
    DECODE: tl.constexpr,
    entry: tl.tuple,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
    K: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """[outputs, GRAIN] from each group's field of BITS. The fields begin at bit FIRST of the `entry`."""
    parts: tl.tuple = ()
    for group in tl.static_range(GRAIN // K.group):
        value = DECODE(entry[(FIRST + group * BITS) // 32], (FIRST + group * BITS) % 32, K, HALF)
        parts += (tl.broadcast_to(value[:, None], (value.shape[0], K.group)),)
    return _side_by_side(parts)


@helper
def load_widened(
    w: tl.tensor,
    table: tl.tensor,
    grain: tl.tensor,
    OUTPUTS: tl.constexpr,
    K: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """One grain's weights [outputs, GRAIN], but for their gains. `w` and `table` are by output."""
    HALF: tl.constexpr = tl.bfloat16 if tl.float32 == DTYPE else DTYPE
    RUNS: tl.constexpr = GRAIN * K.bits // (32 * RUN_WORDS)
    fields: tl.tuple = ()
    for run in tl.static_range(RUNS):
        words = tl.load(w[:, None] + (grain * RUNS + run) * RUN_WORDS + tl.arange(0, RUN_WORDS)[None, :])
        for field in tl.static_range(16 // K.bits):
            fields += (_e2m1(words, field, HALF) if K.floating else _integers(words, field, K.bits, HALF),)
    entry: tl.tuple = ()
    ENTRY_WORDS: tl.constexpr = K.entry_words
    for word in tl.static_range(ENTRY_WORDS):
        entry += (tl.load(table + (grain * ENTRY_WORDS + word) * OUTPUTS),)

    levels, one = _side_by_side(fields), _constant(1.0, HALF)
    if K.has_zero_points:
        levels = _fused(levels, one, _by_group(_offset, entry, GRAIN // K.group * K.scale_bits, 8, K, HALF))
    elif not K.floating and (K.bits == 4 or tl.float16 == HALF):
        ADDED: tl.constexpr = 128 if tl.bfloat16 == HALF else 1024
        levels = _fused(levels, one, _constant(-ADDED - (1 << (K.bits - 1)), HALF))
    scales = _by_group(_scale, entry, 0, K.scale_bits, K, HALF)
    if K.scale_bits == 32:
        weights = levels.to(DTYPE) * scales
    else:
        weights = _fused(levels, scales, _constant(0.0, HALF)).to(DTYPE)
    return weights


@helper
def load_row_gains(table: tl.tensor, OUTPUTS: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    return tl.load(table + (K.table_rows - 1) * OUTPUTS).to(tl.float32, bitcast=True)[:, None]


@helper
def multiply_packed(
    x: tl.tensor,
    real: tl.tensor,
    w: tl.tensor,
    table: tl.tensor,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """[outputs, tokens] over this program's slice of the inputs, given a pointer for each token and output.

    The weights are always the left operand, the only one that a warpgroup takes from registers.
    """
    K: tl.constexpr = S.packing
    GRAINS: tl.constexpr = S.depth // GRAIN
    columns = tl.arange(0, GRAIN)[None, :]
    x = x[:, None] + columns
    entries = table + tl.program_id(1) * (S.inputs // GRAIN * K.entry_words * S.outputs)
    total = tl.full((TILE.columns, TILE.rows), 0, tl.float32)
    for step in tl.range(0, (S.inputs + S.depth - 1) // S.depth, num_stages=TILE.stages):
        for within in tl.static_range(GRAINS):
            grain, wanted = step * GRAINS + within, real[:, None]
            if S.inputs % S.depth != 0:
                wanted &= grain * GRAIN + columns < S.inputs
            tokens = tl.load(x + grain * GRAIN, mask=wanted, other=0.0)
            weights = load_widened(w, entries, grain, S.outputs, K, tokens.dtype)
            total = oriented_product(tokens, weights, total, False)
    return total * load_row_gains(table, S.outputs, K)
