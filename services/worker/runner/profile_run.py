"""Made-up steps that launch every variant of every kernel, and that need as much memory as any real step."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.kernels.triton.attention import Router
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.kernels.triton.topk import longest_in_one_round
from fourstroke.worker.model.sequence_parallel import LEAST_EXCHANGED_HISTORY
from fourstroke.worker.runner.graph_runner import PhaseShape
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.step_plan import StepPlan

ALTERNATIVES = 20


class DummyBatch(NamedTuple):
    rows: int
    length: int  # of the first request's history; the others are as short as they can be
    decode: bool = False
    expand: bool = False


def profile_run(
    runner: ModelRunner[Tensor], limits: StepLimits, context: int, pet: Callable[[], None] = lambda: None
) -> None:
    """Every page is block 0, so a cache of one block will do. Graphs must not have been captured yet."""
    for array in runner.cache.arrays:
        array[:, 0].zero_()
    router = cast(TritonKernels, runner.kernels).router
    for dummy in _dummy_batches(runner, router, limits, context):
        pet()
        with router.overruled(dummy.expand):
            batch = _batch(dummy, limits, context, runner.model.block_tokens)
            runner.execute(batch)
        runner.execute(Batch(vacated_slots=batch.slots))
    if runner.model.shard.is_last:
        _sample_padding(runner, limits)


@torch.inference_mode()
def run_largest_graphs(runner: ModelRunner[Tensor], pet: Callable[[], None]) -> None:
    """Runs them as plain calls, which take the memory that all graphs will share."""
    runner.on_device.upload(StepPlan(), runner.on_device.forward.most_rows)
    for phase, size, length in runner.graphs.shapes():
        if size == phase.sizes[-1]:
            pet()
            phase.run(PhaseShape(size, length))


@torch.inference_mode()
def _sample_padding(runner: ModelRunner[Tensor], limits: StepLimits) -> None:
    """With drafts, a step has more rows of logits than requests."""
    on_device = runner.on_device
    on_device.upload(StepPlan(), limits.rows)
    for samples in _halvings(limits.decode_rows):
        on_device.compute_logits(PhaseShape(samples))
        on_device.sample(PhaseShape(samples))


def _dummy_batches(
    runner: ModelRunner[Tensor], router: Router, limits: StepLimits, context: int
) -> Iterator[DummyBatch]:
    config, dcp_size = runner.model.shard.own_config, runner.model.groups.dcp.world_size
    top_k = config.indexer.top_k if config.indexer else context
    sparse = top_k + 1 if config.indexer else 1
    requests = min(limits.requests, limits.rows)
    long = dcp_size * max(longest_in_one_round(top_k) + 1, limits.score_budget // (4 * limits.rows))

    yield DummyBatch(limits.rows, long if config.indexer else 1)
    yield from (DummyBatch(rows, sparse) for rows in _halvings(limits.rows))
    if (
        config.indexer and runner.model.groups.tp.world_size > 1
    ):  # rows are exchanged, and may be too few to fill the GPU
        least = min(runner.model.groups.parallel.least_split_rows, limits.rows)
        sizes = (rows for rows in (*_halvings(limits.rows), least) if rows >= least)
        yield from (DummyBatch(rows, LEAST_EXCHANGED_HISTORY * top_k + 1) for rows in sizes)
    yield from (DummyBatch(rows, sparse, decode=True) for rows in _halvings(requests))
    yield from (DummyBatch(1, length, decode=True) for length in (1, top_k, long))
    if isinstance(config.attention, GroupedConfig):
        return
    expandable = router.capacity(config.attention)
    yield from (DummyBatch(rows, length, expand=True) for rows, length in ((1, 1), (1, sparse)))
    yield DummyBatch(min(limits.rows, expandable), expandable, expand=True)


def _halvings(count: int) -> Iterator[int]:
    """Each tile serves at least a doubling of the rows, so these meet them all."""
    while count > 1:
        yield count
        count = -(-count // 2)
    yield 1


def _batch(dummy: DummyBatch, limits: StepLimits, context: int, block_size: int) -> Batch:
    """A prefill scores all its rows; a decode samples and scores the token."""
    batch, left = Batch(), dummy.rows
    sampling = Sampling(temperature=1, top_p=0.9)  # processed scores take most memory under top_p
    for slot in range(limits.requests):
        if (count := min(left, 1 if dummy.decode else context)) == 0:
            break
        length = min(max(count, dummy.length if slot == 0 else 0), context)
        request = Request(max_tokens=context, sampling=sampling, logprobs=ALTERNATIVES)
        request.prompt = bytes(4 * (length if dummy.decode else length + 1))
        if not dummy.decode:
            request.prompt_logprobs = ALTERNATIVES
        blocks = [0] * -(-length // block_size)
        batch.arrivals.append(
            Arrival(slot=slot, request=request, computed_tokens=length - count, blocks=blocks)
        )
        batch.slots.append(slot)
        batch.counts.append(count)
        left -= count
    batch.copy_sources[:] = batch.copy_targets[:] = [0] * len(batch.slots)
    return batch
