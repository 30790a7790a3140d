"""Drafts with the checkpoint's draft layer, drawing with the noise that the model will use."""

from typing import Generic

import torch

from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.kernels.interface import A
from fourstroke.worker.model.draft import Reuse
from fourstroke.worker.runner.device_step import DeviceStep
from fourstroke.worker.runner.graph_runner import GraphRunner, PhaseShape
from fourstroke.worker.runner.step_plan import (
    NEXT_TOKEN,
    POSITION,
    REQUEST_FIRST,
    REQUEST_LIMIT,
    REQUEST_SLOT,
    SETTINGS,
)


class MtpDrafter(Generic[A]):
    """Its phases are the same for every draft, so a step may propose any number."""

    def __init__(self, step: DeviceStep[A], limits: StepLimits, graphs: GraphRunner, context: int) -> None:
        config, requests = step.model.config, min(limits.requests, limits.rows)
        self._step = step
        self._context = context
        self._most_requests = requests
        self._shared_top_k = config.indexer.top_k if config.indexer and config.drafts_share_topk else 0
        # For each request: its latest draft's state and token, and what its last row saw and where.
        self.states = graphs.carried(requests, config.hidden_size, dtype=step.kernels.activation_dtype)
        self.tokens = graphs.carried(requests)
        self._topk_indices = graphs.carried(requests, self._shared_top_k)
        self._positions = graphs.carried(requests)
        self._slots = graphs.carried(requests)
        self._drafted = torch.zeros(
            1, dtype=torch.int32, device=step.stream.place
        )  # before the one being drawn
        self.first_pass = graphs.phase(self._first_pass, limits.rows, attends=True)
        self.later_pass = graphs.phase(self._later_pass, requests, attends=True)
        self.draw = graphs.phase(self._draw, requests)

    def propose(self, shape: PhaseShape, requests: PhaseShape, drafts: int) -> None:
        """Leaves `drafts` tokens after each sampling request's last, in the step's `slot_tokens`."""
        self.first_pass(shape)
        longest = shape.longest if self._shared_top_k else min(shape.longest + drafts, self._context)
        for number in range(drafts):
            if number:  # other data-parallel ranks' rows visit this one's experts, even if it has none
                self.later_pass(PhaseShape(max(requests.rows, 1), longest, requests.widest))
            if requests.rows:
                self.draw(PhaseShape(requests.rows))

    def _first_pass(self, shape: PhaseShape) -> None:
        """Fills the draft layer's cache. Entries of rejected rows lie past the request's end."""
        step, wrap = self._step, self._step.kernels.wrap
        positions, slots, following = step.inputs[POSITION : NEXT_TOKEN + 1, : shape.rows]
        drawn = step.sampled.value.index_select(0, (-1 - following).clamp_(min=0))
        rows = step.forward_batch(torch.where(following < 0, drawn, following), positions, slots, shape)
        states, topk_indices = step.model.forward_draft(
            rows, wrap(step.hidden.value[: shape.rows]), step.cache
        )

        # Past the requests that sampled, the rows are left from an earlier step.
        last = step.last_rows.value[: min(shape.rows, self._most_requests)].clamp(max=shape.rows - 1)
        self.states.put(as_tensor(states).index_select(0, last))
        self._positions.put(positions.index_select(0, last))
        self._slots.put(slots.index_select(0, last))
        if self._shared_top_k and topk_indices is not None:
            self._topk_indices.put(as_tensor(topk_indices).index_select(0, last))
        self._drafted.zero_()

    def _later_pass(self, shape: PhaseShape) -> None:
        step, wrap, count = self._step, self._step.kernels.wrap, shape.rows
        last = self._positions.value[:count]
        own = last + self._drafted.add_(1)
        idle = (last < 0) | (own > step.inputs[REQUEST_LIMIT, :count])
        reuse = None
        if self._shared_top_k:
            sparse = shape.longest > self._shared_top_k
            reuse = Reuse(wrap(self._topk_indices.value[:count]) if sparse else None, wrap(own))
        positions = (last if reuse else own).masked_fill(idle, -1)
        rows = step.forward_batch(self.tokens.value[:count], positions, self._slots.value[:count], shape)
        states, _ = step.model.forward_draft(rows, wrap(self.states.value[:count]), step.cache, reuse)
        self.states.put(as_tensor(states))

    def _draw(self, shape: PhaseShape) -> None:
        """Penalties and grammars are left out: a draft that breaks them is merely rejected."""
        step, count = self._step, shape.rows
        logits = step.model.head.logits(step.kernels.wrap(self.states.value[:count]))
        settings = step.inputs[SETTINGS].index_select(1, step.inputs[REQUEST_FIRST, :count])
        tokens = step.draw(logits, settings, self._positions.value[:count] + (self._drafted + 2))
        self.tokens.put(tokens)
        width = step.slot_tokens.shape[1]
        column = (self._drafted + 1).clamp_(max=width - 1)  # capturing runs the phases in any order
        step.slot_tokens.view(-1).index_copy_(
            0, (step.inputs[REQUEST_SLOT, :count] * width + column).long(), tokens
        )
