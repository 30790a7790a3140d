"""The Gumbel-max draw of `reference.sampling`, one program for each row, with no sort.

Whoever wins a draw also wins among any subset that holds it. So top-p needs no cut-off: a winner outside
the nucleus is barred with all that are no likelier, and the draw is made again.
"""

import torch
import triton.language as tl
from torch import Tensor

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import SamplingMetadata
from fourstroke.worker.kernels.reference import sampling
from fourstroke.worker.kernels.triton.jit import follow, helper, kernel
from fourstroke.worker.kernels.triton.numerics import score_of
from fourstroke.worker.kernels.triton.topk import kth_key

MIX_FIRST, MIX_SECOND = tl.constexpr(sampling.MIX_FIRST), tl.constexpr(sampling.MIX_SECOND)
BELOW_ONE = tl.constexpr(sampling.BELOW_ONE)


@helper
def _mix(words: tl.tensor) -> tl.tensor:
    words = (words ^ (words >> 16)) * MIX_FIRST
    words = (words ^ (words >> 13)) * MIX_SECOND
    return words ^ (words >> 16)


@helper
def _waits(tokens: tl.tensor, first_salt: tl.tensor, second_salt: tl.tensor) -> tl.tensor:
    noise = _mix(_mix(tokens.to(tl.uint32) ^ first_salt) + second_salt)
    chance = tl.minimum((noise.to(tl.float32) + 0.5) * 2.0**-32, BELOW_ONE)
    rest = 1.0 - chance
    # -log1p(-chance): the quotient undoes the rounding of `rest`.
    return tl.where(rest == 1.0, chance, -tl.log(rest) * chance / (1.0 - rest))


@helper
def _weigh(logits: tl.tensor, top: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp(tl.div_rn(logits - top, temperature))


@helper
def _load(logits: tl.tensor, tokens: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + tokens, mask=tokens < VOCABULARY, other=-float("inf"))


@helper
def _first_best(best: tl.tensor, holders: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(best == tl.max(best), holders, 1 << 30))


@kernel
def sample_tokens(
    logits: tl.tensor,
    settings: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    stride: int,
    VOCABULARY: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    follow()
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCABULARY
    settings += row
    lanes = tl.arange(0, STEP)
    best, holders = tl.full((STEP,), -float("inf"), tl.float32), tl.full((STEP,), 0, tl.int32)
    for start in range(0, VOCABULARY, STEP):
        values = _load(logits, start + lanes, VOCABULARY)
        holders = tl.where(values > best, start + lanes, holders)
        best = tl.where(values > best, values, best)
    top, winner = tl.max(best), _first_best(best, holders)

    temperature = tl.load(settings).to(tl.float32, bitcast=True)
    if temperature > 0:
        top_k = tl.load(settings + stride)
        top_p = tl.load(settings + 2 * stride).to(tl.float32, bitcast=True)
        least = tl.load(settings + 3 * stride).to(tl.float32, bitcast=True)  # the lowest weight that may run
        where = _mix(tl.load(positions + row).to(tl.uint32, bitcast=True))
        first_salt = _mix(where ^ tl.load(settings + 4 * stride).to(tl.uint32, bitcast=True))
        second_salt = _mix(where + tl.load(settings + 5 * stride).to(tl.uint32, bitcast=True))
        if (top_k > 0) & (top_k < VOCABULARY):
            key, _ = kth_key(logits, VOCABULARY, top_k, STEP)
            least = tl.maximum(least, _weigh(score_of(key), top, temperature))

        barred = 0.0  # this weight and all below it are outside the nucleus
        racing = True
        while racing:
            best, holders = tl.full((STEP,), 0, tl.float32), tl.full((STEP,), winner, tl.int32)
            for start in range(0, VOCABULARY, STEP):
                weights = _weigh(_load(logits, start + lanes, VOCABULARY), top, temperature)
                speeds = weights / _waits(start + lanes, first_salt, second_salt)
                ahead = (weights >= least) & (weights > barred) & (speeds > best)
                holders, best = tl.where(ahead, start + lanes, holders), tl.where(ahead, speeds, best)
            winner = _first_best(best, holders)
            racing = (top_p > 0) & (top_p < 1) & (tl.max(best) > 0)
            if racing:
                barred = _weigh(tl.load(logits + winner), top, temperature)
                mass, likelier = tl.full((STEP,), 0, tl.float32), tl.full((STEP,), 0, tl.float32)
                for start in range(0, VOCABULARY, STEP):
                    weights = _weigh(_load(logits, start + lanes, VOCABULARY), top, temperature)
                    mass += tl.where(weights >= least, weights, 0.0)
                    likelier += tl.where(weights > barred, weights, 0.0)
                racing = tl.sum(likelier) >= top_p * tl.sum(mass)
    tl.store(out + row, winner)


def sample(device: Device, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
    """int32 [rows]. Even logits that are all NaN give a token of the vocabulary."""
    (rows, vocabulary), tile = logits.shape, device.tiles.scan
    tokens, stride = device.empty(rows, dtype=torch.int32), metadata.settings.stride(0)
    device.launch(
        sample_tokens, (rows,), tile, logits.contiguous(), *metadata, tokens, stride, vocabulary, tile.columns
    )
    return tokens
