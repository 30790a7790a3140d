"""The persistent batch: each running request keeps a slot, and a step names only what changed."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.kernels.interface import Draws, Rows, Span

PENDING = -1  # stands for a token that has been sampled but has not reached the host


class Resident:
    """A request in a slot."""

    def __init__(self, arrival: Arrival) -> None:
        self.request = arrival.request
        self.tokens = unpack_ids(self.request.prompt)
        self.prompt_length = len(self.tokens)
        self.tokens += unpack_ids(arrival.output)
        self.computed = arrival.computed_tokens
        self.blocks = len(arrival.blocks)
        self.drafts: list[int] = []  # guesses at the next tokens
        # The prompt rows whose logits are still to be scored: row p scores token p + 1.
        scoring = self.request.HasField("prompt_logprobs")
        self.unscored = range(arrival.scored_tokens, self.prompt_length - 1) if scoring else range(0)
        sampling = self.request.sampling
        digest = hashlib.blake2b(struct.pack("<QI", sampling.seed, sampling.choice), digest_size=8).digest()
        self.keys = struct.unpack("<2I", digest)

    @property
    def samples(self) -> bool:
        return self.computed == len(self.tokens) and self.request.max_tokens > 0


class Slots:
    def __init__(self, count: int, max_blocks: int) -> None:
        self.residents: dict[int, Resident] = {}
        self.block_tables = np.zeros((count, max_blocks), np.int32)

    def update(self, batch: Batch) -> list[tuple[int, range]]:
        """Returns the entries of `block_tables` that were written: a slot, and columns."""
        written = []
        for slot in batch.vacated_slots:
            del self.residents[slot]
        for arrival in batch.arrivals:
            self.residents[arrival.slot] = Resident(arrival)
            self.block_tables[arrival.slot, : len(arrival.blocks)] = arrival.blocks
            written.append((arrival.slot, range(len(arrival.blocks))))
        for slot, block in zip(batch.growing_slots, batch.new_blocks, strict=True):
            resident = self.residents[slot]
            self.block_tables[slot, resident.blocks] = block
            written.append((slot, range(resident.blocks, resident.blocks + 1)))
            resident.blocks += 1
        return written

    def advance(self, slots: Sequence[int], counts: Sequence[int]) -> Rows[NDArray[np.int32]]:
        """Lay out the next `counts` positions of `slots` as rows, and count them as computed."""
        spans: list[Span] = []
        tokens: list[int] = []
        for slot, count in zip(slots, counts, strict=True):
            resident = self.residents[slot]
            first, resident.computed = resident.computed, resident.computed + count
            spans.append(Span(len(tokens), count, first, slot))
            tokens += resident.tokens[first : resident.computed]
        return self.rows(spans, tokens)

    def rows(self, spans: Sequence[Span], tokens: Sequence[int]) -> Rows[NDArray[np.int32]]:
        first_rows, counts, first_positions, slots = np.array(spans, np.int32).T
        return Rows(
            tokens=np.array(tokens, np.int32),
            positions=np.arange(len(tokens), dtype=np.int32)
            + np.repeat(first_positions - first_rows, counts),
            slots=np.repeat(slots, counts),
            block_tables=self.block_tables,
            spans=spans,
            longest=max(span.first_position + span.rows for span in spans),
        )

    def draws(self, slots: Sequence[int], ahead: int = 0) -> Draws:
        """For each slot's next token, or the one `ahead` of it."""
        residents = [self.residents[slot] for slot in slots]
        sampling = [resident.request.sampling for resident in residents]
        return Draws(
            temperature=np.array([each.temperature for each in sampling], np.float32),
            top_k=np.array([min(each.top_k, 2**31 - 1) for each in sampling], np.int32),
            top_p=np.array([each.top_p for each in sampling], np.float32),
            min_p=np.array([each.min_p for each in sampling], np.float32),
            keys=np.array([resident.keys for resident in residents], np.uint32),
            positions=np.array([resident.computed + ahead for resident in residents], np.int32),
        )
