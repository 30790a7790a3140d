"""Runs steps. Each is launched before the last one's tokens are back, so that the device never idles."""

from collections import deque
from collections.abc import Callable, Sequence
from queue import Empty, SimpleQueue
from typing import Generic

import numpy as np
import torch

from fourstroke.v1.group_pb2 import Report
from fourstroke.v1.worker_pb2 import Batch, BatchResult
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.memory import CacheSize
from fourstroke.worker.kernels.interface import A
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.runner.device_step import DeviceStep
from fourstroke.worker.runner.graph_runner import GraphRunner, PhaseShape
from fourstroke.worker.runner.input_batch import InputBatch
from fourstroke.worker.runner.logits_processors.batch import LogitsProcessors
from fourstroke.worker.runner.offloader import Offloader
from fourstroke.worker.runner.pending_step import AwaitedStep, Downloads, PendingStep, SampledStep
from fourstroke.worker.runner.routed_experts import RoutedExpertsCache, RoutedExpertsStep
from fourstroke.worker.runner.scoring import Scorer
from fourstroke.worker.runner.spec_decode.mtp import MtpDrafter
from fourstroke.worker.runner.step import Step
from fourstroke.worker.runner.step_plan import StepPlan

POLL_SECONDS = 1e-4


class ModelRunner(Generic[A]):
    def __init__(
        self,
        model: GlmModel[A],
        size: CacheSize,
        limits: StepLimits,
        logits_processors: LogitsProcessors,
        text_tokens: int,
    ) -> None:
        config, stream, context = model.config, model.kernels.stream, size.max_model_len
        self.model = model
        self.kernels = model.kernels
        self.logits_processors = logits_processors
        self.cache = KVCache(model.shard, size.blocks, model.kernels)
        self.reports: SimpleQueue[Report] = SimpleQueue()  # from the last stage, for an earlier one
        self._speculation = limits.speculation
        self._stages = model.groups.pp.world_size
        # Tokens reach a pipeline's first stage through the host, which is also where `ngram` drafts.
        runs_ahead = not stream.is_host and self._stages == 1 and (config.drafting or not limits.speculation)
        self.input_batch = InputBatch(limits, context, model.block_tokens, runs_ahead)
        top_k = config.indexer.top_k if config.indexer else None
        self.graphs = GraphRunner(stream, limits.graphs and not stream.is_host, top_k, context)
        text_tokens = min(text_tokens, config.vocab_size)
        self.on_device = DeviceStep(model, self.cache, self.input_batch, limits, self.graphs, text_tokens)
        self.drafter = MtpDrafter(self.on_device, limits, self.graphs, context) if model.draft else None
        self._scorer = Scorer(self.on_device, self.input_batch, limits.logprobs_mode)
        reports = model.shard.is_last and model.groups.tp.rank_in_group == 0
        keeps_experts = config.returns_experts and reports
        self.offloader: Offloader | None = None
        self.routed_experts = (
            RoutedExpertsCache(config, size.blocks, model.block_tokens) if keeps_experts else None
        )
        self._pending: deque[PendingStep] = deque()  # oldest first

    @torch.inference_mode()
    def run(self, steps: SimpleQueue[Step | None]) -> None:
        """Answer each step, in order, until None arrives."""
        while step := self._await(steps):
            self.step(step)
        if self.model.shard.is_last:
            self._retire(keeping=0)

    @torch.inference_mode()
    def execute(self, batch: Batch) -> BatchResult:
        """One step, with no overlap. A stage before the last does not wait to hear of its tokens."""
        reports = [Report()]
        self.step(Step(batch, reports.append))
        if self.model.shard.is_last:
            self._retire(keeping=0)
        self._pending.clear()
        return reports[-1].result

    @torch.inference_mode()
    def capture_graphs(self, pet: Callable[[], None] = lambda: None) -> int:
        """Returns their number. They are captured on padding, which writes to no cache."""
        self.on_device.upload(StepPlan(), self.on_device.forward.most_rows)
        return self.graphs.capture(pet)

    def step(self, step: Step) -> None:
        batch, on_device = step.batch, self.on_device
        if self.offloader:
            self.offloader.submit(batch)
        self._retire(keeping=self._may_stay_pending(batch))
        on_device.update_tables(self.input_batch.update(batch))
        if batch.copy_sources:
            self.cache.copy(self._indices(batch.copy_sources), self._indices(batch.copy_targets))
        plan = self.input_batch.plan(batch)
        shape, requests, drafts = self._agree(plan)
        if shape.widest:
            on_device.upload(plan, shape.widest)
            on_device.forward(shape)
        if not self.model.shard.is_last:
            self._pending.append(AwaitedStep(plan.draws, self.reports))
            return

        self._retire(keeping=0)  # the model is running meanwhile, and goes on while masks are filled
        downloads = self._sample(batch, plan)
        if self.drafter and shape.widest:
            self.drafter.propose(shape, requests, drafts)
            downloads.slot_tokens = on_device.stream.download(on_device.slot_tokens)
        downloads.prompt_scores = self._scorer.score_prompts(plan)
        if self.routed_experts:
            rows = len(plan.tokens)
            ids = on_device.stream.download(on_device.routed_experts.value[:rows]) if rows else None
            downloads.routed_experts = RoutedExpertsStep(
                self.routed_experts, batch, plan, self.input_batch, ids
            )
        event, pipelined = on_device.stream.record_event(), self._stages > 1
        self._pending.append(
            SampledStep(
                plan, downloads, event, step.reply, self.logits_processors, self._speculation, pipelined
            )
        )

    def _sample(self, batch: Batch, plan: StepPlan) -> Downloads:
        """Penalties, grammars and log-probabilities come between two graphs, for the rows that want them."""
        on_device, download, shape = (
            self.on_device,
            self.kernels.stream.download,
            PhaseShape(len(plan.sample_rows)),
        )
        self.logits_processors.update(batch)
        if not plan.draws:
            return Downloads()
        on_device.compute_logits(shape)
        logits = on_device.logits.value[: shape.rows]
        logprobs = self._scorer.output_logprobs(plan, logits)
        drafts = {slot: request.drafts[: count - 1] for request, slot, _, count in plan.draws}
        failures, refused = self.logits_processors.apply(logits, drafts)
        if refused:
            on_device.reject([plan.sample_rows[sample] for sample in refused])
        on_device.sample(shape)
        return Downloads(
            sampled=download(on_device.sampled.value[: shape.rows]),
            logit_sums=download(on_device.logit_sums.value[: shape.rows]),
            accepted=download(on_device.accepted.value[: len(plan.draws)]) if self._speculation else None,
            failures=failures,
            output_scores=self._scorer.score_outputs(logprobs),
        )

    def _agree(self, plan: StepPlan) -> tuple[PhaseShape, PhaseShape, int]:
        """The shapes of the step's rows and of its sampling requests, and the drafts to propose.

        Data-parallel ranks share their experts, so all run the same passes, if need be on a padding row.
        """
        rows, requests = len(plan.tokens), len(plan.draws)
        everyone: list[tuple[int, ...]] = [(rows, plan.longest, requests, plan.drafts if requests else 0)]
        if self.model.config.experts and self.model.groups.dp.world_size > 1:
            everyone = self.model.groups.dp_cpu.compare(*everyone[0])
        most_rows, longest, most_requests, drafts = map(max, zip(*everyone, strict=True))
        dp_rows = [max(each[0], 1) for each in everyone]
        # Unpadded rows travel twice as far, and cannot be replayed from a graph.
        uneven = (
            2 * sum(dp_rows) <= len(dp_rows) * (most_rows + 1) and most_rows > self.graphs.most_padded_rows
        )
        narrows = self.kernels.stream.is_host and not self.drafter and rows > len(plan.sample_rows)
        wanted = self._scorer.wanted_rows(plan) if narrows and not self.model.config.returns_experts else ()
        shape = PhaseShape(max(rows, 1), longest, most_rows, plan.spans, wanted, dp_rows if uneven else ())
        return shape, PhaseShape(requests, widest=most_requests), drafts

    def _may_stay_pending(self, batch: Batch) -> int:
        """How many of the latest steps this one can be planned without."""
        if not self.input_batch.runs_ahead:
            slots = set(batch.slots).difference(arrival.slot for arrival in batch.arrivals)
            for age, pending in enumerate(reversed(self._pending)):
                if any(draw.slot in slots for draw in pending.draws):
                    return age
        return self._stages

    def _retire(self, keeping: int) -> None:
        while len(self._pending) > keeping:
            self._pending.popleft().retire()

    def _await(self, steps: SimpleQueue[Step | None]) -> Step | None:
        """The next step. The last one is answered as soon as the device has finished it."""
        while self._pending and isinstance(last := self._pending[-1], SampledStep) and not last.landed:
            if last.event.query():
                last.land()
                self.kernels.give_way()
                break
            try:
                return steps.get(timeout=POLL_SECONDS)
            except Empty:
                continue
        return steps.get()

    def _indices(self, values: Sequence[int]) -> A:
        return self.kernels.array(np.array(values, np.int64))
