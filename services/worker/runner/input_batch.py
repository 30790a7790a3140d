"""The persistent batch: each running request keeps a slot, and a step names only what changed."""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fourstroke.common.tokens import unpack_ids
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.kernels.interface import ForwardBatch, SamplingMetadata, Span

PENDING = -1  # stands for a token that has been sampled but has not reached the host


class RequestState:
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


class InputBatch:
    def __init__(self, count: int, max_blocks: int) -> None:
        self.requests: dict[int, RequestState] = {}
        self.block_tables = np.zeros((count, max_blocks), np.int32)

    def update(self, batch: Batch) -> list[tuple[int, range]]:
        """Returns the entries of `block_tables` that were written: a slot, and columns."""
        written = []
        for slot in batch.vacated_slots:
            del self.requests[slot]
        for arrival in batch.arrivals:
            self.requests[arrival.slot] = RequestState(arrival)
            self.block_tables[arrival.slot, : len(arrival.blocks)] = arrival.blocks
            written.append((arrival.slot, range(len(arrival.blocks))))
        for slot, block in zip(batch.growing_slots, batch.new_blocks, strict=True):
            request_state = self.requests[slot]
            self.block_tables[slot, request_state.blocks] = block
            written.append((slot, range(request_state.blocks, request_state.blocks + 1)))
            request_state.blocks += 1
        return written

    def advance(self, slots: Sequence[int], counts: Sequence[int]) -> ForwardBatch[NDArray[np.int32]]:
        """Lay out the next `counts` positions of `slots` as rows, and count them as computed."""
        spans: list[Span] = []
        tokens: list[int] = []
        for slot, count in zip(slots, counts, strict=True):
            request_state = self.requests[slot]
            first, request_state.computed = request_state.computed, request_state.computed + count
            spans.append(Span(len(tokens), count, first, slot))
            tokens += request_state.tokens[first : request_state.computed]
        return self.rows(spans, tokens)

    def rows(self, spans: Sequence[Span], tokens: Sequence[int]) -> ForwardBatch[NDArray[np.int32]]:
        first_rows, counts, first_positions, slots = np.array(spans, np.int32).T
        return ForwardBatch(
            tokens=np.array(tokens, np.int32),
            positions=np.arange(len(tokens), dtype=np.int32)
            + np.repeat(first_positions - first_rows, counts),
            slots=np.repeat(slots, counts),
            block_tables=self.block_tables,
            spans=spans,
            longest=max(span.first_position + span.rows for span in spans),
        )

    def sampling_metadata(self, slots: Sequence[int], ahead: int = 0) -> SamplingMetadata:
        """For each slot's next token, or the one `ahead` of it."""
        requests = [self.requests[slot] for slot in slots]
        sampling = [request_state.request.sampling for request_state in requests]
        return SamplingMetadata(
            temperature=np.array([each.temperature for each in sampling], np.float32),
            top_k=np.array([min(each.top_k, 2**31 - 1) for each in sampling], np.int32),
            top_p=np.array([each.top_p for each in sampling], np.float32),
            min_p=np.array([each.min_p for each in sampling], np.float32),
            keys=np.array([request_state.keys for request_state in requests], np.uint32),
            positions=np.array([request_state.computed + ahead for request_state in requests], np.int32),
        )
