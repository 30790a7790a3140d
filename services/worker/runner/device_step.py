"""The phases of a step on the device: forward, logits and sample. None of them needs the host."""

from collections.abc import Sequence
from typing import Generic

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.formats import round_up
from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.kernels.interface import A, ForwardBatch, SamplingMetadata
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.model.routed_experts import gather_choices
from fourstroke.worker.runner.graph_runner import GraphRunner, PhaseShape
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.step_plan import (
    POSITION,
    REQUEST_FIRST,
    REQUEST_LAST,
    REQUEST_SLOT,
    SAMPLE_FIRST,
    SAMPLE_ROW,
    SETTINGS,
    SLOT,
    TOKEN,
    StepPlan,
)

ENDED = 1 << 30  # the position of a request that has drawn its last token


class DeviceStep(Generic[A]):
    """Holds each slot's last token, drafts and position, so that the next step can start from them."""

    def __init__(
        self,
        model: GlmModel[A],
        cache: KVCache[A],
        batch: InputBatch,
        limits: StepLimits,
        graphs: GraphRunner,
        text_tokens: int,
    ) -> None:
        self.model = model
        self.cache = cache
        self.kernels = model.kernels
        self.stream = stream = model.kernels.stream
        self.text_tokens = text_tokens
        self._batch = batch
        self._fixed_inputs = graphs.enabled
        self._drafts = limits.speculation.drafts if limits.speculation else 0
        # Triton compiles anew for a pointer that is not 16-byte aligned.
        self.inputs = stream.upload(batch.pack(StepPlan(), round_up(limits.rows, 4)))
        self.block_tables = stream.upload(batch.block_tables)
        self.slot_tokens = torch.zeros(
            limits.requests + 1, 1 + self._drafts, dtype=torch.int32, device=stream.place
        )
        self._slot_positions = torch.zeros_like(self.slot_tokens[:, 0])

        config, samples = model.config, limits.decode_rows
        self.forward = graphs.phase(self._forward, limits.rows, attends=True)
        if not model.shard.is_last:
            return
        self.hidden = graphs.carried(limits.rows, config.hidden_size, dtype=self.kernels.activation_dtype)
        self.logits = graphs.carried(samples, config.vocab_size, dtype=torch.float32)
        self.logit_sums = graphs.carried(samples, dtype=torch.float32)  # finite only if all logits are
        self.sampled = graphs.carried(samples)
        self.accepted = graphs.carried(samples)  # drafts, of each request
        self.last_rows = graphs.carried(samples)  # of each request, the one whose token was drawn last
        if config.experts and config.returns_experts:
            expert_layers = sum(config.has_experts[: config.main_layers])
            self.routed_experts = graphs.carried(limits.rows, expert_layers, config.experts.chosen)
        self.compute_logits = graphs.phase(self._compute_logits, samples)
        self.sample = graphs.phase(self._sample, samples)

    def upload(self, plan: StepPlan, rows: int) -> None:
        """`rows` is the most that any data-parallel rank has."""
        inputs = self.stream.upload(self._batch.pack(plan, round_up(self.forward.padded(rows), 4)))
        if self._fixed_inputs:
            self.inputs[:, : inputs.shape[1]] = inputs
        else:
            self.inputs = inputs

    def update_tables(self, written: list[tuple[int, range]]) -> None:
        host = self._batch.block_tables
        if written and not self.stream.is_host:
            places = np.concatenate(
                [np.arange(run.start, run.stop) + slot * host.shape[1] for slot, run in written]
            )
            self.block_tables.view(-1)[self.stream.upload(places)] = self.stream.upload(host.take(places))

    def reject(self, rows: Sequence[int]) -> None:
        """After the forward pass: the drafts in these rows are not to be accepted, whatever is drawn."""
        self.inputs[TOKEN].index_fill_(0, self.stream.upload(np.array(rows, np.int64)), -1)

    def forward_batch(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, shape: PhaseShape
    ) -> ForwardBatch[A]:
        tokens_, positions_, slots_, tables = map(
            self.kernels.wrap, (tokens, positions, slots, self.block_tables)
        )
        return ForwardBatch(
            tokens_,
            positions_,
            slots_,
            tables,
            shape.spans,
            shape.longest,
            shape.widest,
            shape.wanted,
            shape.dp_rows,
        )

    def draw(self, logits: Tensor, settings: Tensor, positions: Tensor) -> Tensor:
        """One token for each row of `logits`, to stand at its position."""
        if self.text_tokens < logits.shape[1]:
            logits[:, self.text_tokens :].fill_(-torch.inf)
        return self.kernels.sample(logits, SamplingMetadata(settings, positions))

    def _forward(self, shape: PhaseShape) -> None:
        tokens, positions, slots = self.inputs[TOKEN : SLOT + 1, : shape.rows]
        if self._batch.runs_ahead:
            self._fill_in(tokens, positions, slots)
        rows = self.forward_batch(tokens, positions, slots, shape)
        hidden = self.model.forward(rows, self.cache)
        if self.model.shard.is_last:
            self.hidden.put(as_tensor(hidden))
            if self.model.config.returns_experts:
                self.routed_experts.put(gather_choices(rows))

    def _fill_in(self, tokens: Tensor, positions: Tensor, slots: Tensor) -> None:
        """Complete the rows that the host planned without knowing what the last step drew."""
        unknown, places = tokens < 0, slots
        if self._batch.device_counts:
            offsets = (-1 - tokens).clamp_(min=0)
            places = slots * self.slot_tokens.shape[1] + offsets
            own = self._slot_positions.index_select(0, slots) + offsets
            torch.where(unknown, own.masked_fill_(own > positions, -1), positions, out=positions)
        torch.where(unknown, self.slot_tokens.view(-1).index_select(0, places), tokens, out=tokens)

    def _compute_logits(self, shape: PhaseShape) -> None:
        hidden = self.hidden.value.index_select(0, self.inputs[SAMPLE_ROW, : shape.rows])
        logits = self.model.head.logits(self.kernels.wrap(hidden))
        self.logit_sums.put(logits.sum(dim=1))
        self.logits.put(logits)

    def _sample(self, shape: PhaseShape) -> None:
        inputs = self.inputs[:, : shape.rows]
        positions = self.inputs[POSITION].index_select(0, inputs[SAMPLE_ROW])
        last = sampled = self.draw(self.logits.value[: shape.rows], inputs[SETTINGS], positions + 1)
        self.sampled.put(sampled)
        if self._drafts:
            last = self._accept(inputs, sampled, positions)
        if self._batch.runs_ahead:
            self.slot_tokens[:, 0].index_copy_(0, inputs[REQUEST_SLOT].long(), last)

    def _accept(self, inputs: Tensor, sampled: Tensor, positions: Tensor) -> Tensor:
        """A draft stands if the model drew that very token, and all drafts before it stand.

        Returns each request's last token.
        """
        drafts = self.inputs[TOKEN].index_select(0, inputs[SAMPLE_ROW])
        misses = ((drafts != sampled.roll(1)) | (positions < 0)).cumsum(0, dtype=torch.int32)
        standing = (misses == misses.index_select(0, inputs[SAMPLE_FIRST])).cumsum(0, dtype=torch.int32)
        accepted = standing.index_select(0, inputs[REQUEST_LAST]) - standing.index_select(
            0, inputs[REQUEST_FIRST]
        )
        last = inputs[REQUEST_FIRST] + accepted
        self.accepted.put(accepted)
        self.last_rows.put(inputs[SAMPLE_ROW].index_select(0, last))
        if self._batch.device_counts:
            ends = positions.index_select(0, last)
            self._slot_positions.index_copy_(
                0, inputs[REQUEST_SLOT].long(), (ends + 1).masked_fill_(ends < 0, ENDED)
            )
        return sampled.index_select(0, last)
