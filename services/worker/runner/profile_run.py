"""Made-up steps that launch every variant of every kernel, and that need as much memory as any real step."""

from collections.abc import Iterator
from typing import NamedTuple

from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.kernels.triton.topk import longest_in_one_round
from fourstroke.worker.runner.gpu_runner import GpuRunner

ALTERNATIVES = 20


class Scene(NamedTuple):
    rows: int
    length: int  # of the first request's history; the others are as short as they can be
    decode: bool = False
    expand: bool = False


def rehearse(runner: GpuRunner, limits: StepLimits, context: int) -> None:
    """Every page is block 0, so a cache of one block will do. Graphs must not have been captured yet."""
    for array in runner.cache.arrays:
        array[:, 0].zero_()
    for scene in _scenes(runner, limits, context):
        with runner.kernels.router.overruled(scene.expand):
            batch = _batch(scene, limits, context, runner.model.block_tokens)
            runner.execute(batch)
            if scene.decode and limits.speculation:
                runner.execute(_with_drafts(runner, limits, context))
        runner.execute(Batch(vacated_slots=batch.slots))


def _with_drafts(runner: GpuRunner, limits: StepLimits, context: int) -> Batch:
    """The slots' next step, with as many drafts as it can hold: each needs a row of logits."""
    assert limits.speculation is not None
    residents = runner.slots.residents
    rows = min(limits.decode_rows // len(residents), 1 + limits.speculation.drafts)
    for resident in residents.values():
        resident.drafts = [0] * min(rows - 1, context - len(resident.tokens) - 1)
    return Batch(slots=residents, counts=[rows] * len(residents))


def _scenes(runner: GpuRunner, limits: StepLimits, context: int) -> Iterator[Scene]:
    config, stripes = runner.model.share.own_config, runner.model.peers.context.size
    top_k = config.indexer.top_k if config.indexer else context
    sparse = top_k + 1 if config.indexer else 1
    requests = min(limits.requests, limits.rows)
    long = stripes * max(longest_in_one_round(top_k) + 1, limits.score_budget // (4 * limits.rows))

    yield Scene(limits.rows, long if config.indexer else 1)
    yield from (Scene(rows, sparse) for rows in _halvings(limits.rows))
    yield from (Scene(rows, sparse, decode=True) for rows in _halvings(requests))
    yield from (Scene(1, length, decode=True) for length in (1, top_k, long))
    if isinstance(config.attention, GroupedConfig):
        return
    expandable = runner.kernels.router.capacity(config.attention)
    yield from (Scene(rows, length, expand=True) for rows, length in ((1, 1), (1, sparse)))
    yield Scene(min(limits.rows, expandable), expandable, expand=True)


def _halvings(count: int) -> Iterator[int]:
    """Each tile serves at least a doubling of the rows, so these meet them all."""
    while count > 1:
        yield count
        count = -(-count // 2)
    yield 1


def _batch(scene: Scene, limits: StepLimits, context: int, block_size: int) -> Batch:
    """A prefill scores all its rows; a decode samples and scores the token."""
    batch, left = Batch(), scene.rows
    for slot in range(limits.requests):
        if (count := min(left, 1 if scene.decode else context)) == 0:
            break
        length = min(max(count, scene.length if slot == 0 else 0), context)
        request = Request(max_tokens=context, sampling=Sampling(temperature=1), logprobs=ALTERNATIVES)
        request.prompt = bytes(4 * (length if scene.decode else length + 1))
        if not scene.decode:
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
