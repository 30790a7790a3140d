"""From a checkpoint to a warm runner. Everything is chosen, checked and compiled here."""

import logging
import time
from dataclasses import replace
from typing import Any

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch, DescribeResponse
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed.agreement import check_alike, smallest_cache
from fourstroke.worker.distributed.network import Network
from fourstroke.worker.distributed.parallel_groups import ALONE, ParallelGroups
from fourstroke.worker.kernels.loading import load_kernels
from fourstroke.worker.loader.checkpoint_weights import open_weights
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)


def start_runner(
    checkpoint: Checkpoint, settings: WorkerSettings, network: Network | None = None
) -> tuple[ModelRunner[Any], DescribeResponse]:
    """With a `network`, all ranks of the group call this together."""
    engine_config, parallel, groups = (
        make_engine_config(checkpoint, settings),
        ParallelConfig.of(settings),
        ALONE,
    )
    if network is not None:
        check_alike(engine_config, parallel, network.everyone(parallel.ranks))
        groups = ParallelGroups.of(
            parallel, network.rank, network.connect, on_gpu=engine_config.backend.gpu is not None
        )
    assert groups.parallel.ranks == parallel.ranks
    engine_config = replace(engine_config, cache=smallest_cache(engine_config.cache, groups))
    config, size = engine_config.config, engine_config.cache
    block_tokens = settings.block_size * parallel.context
    text_tokens = checkpoint.count_text_tokens()
    kernels = load_kernels(engine_config.backend, engine_config.formats, engine_config.step.score_budget)
    log.info("Using %s", kernels.describe())
    logits_processors = LogitsProcessors(checkpoint, config.vocab_size, kernels.device)

    def load_model() -> GlmModel[Any]:
        shard = groups.shard(config)
        if settings.load_format == "dummy":
            log.warning("The weights are random, so every answer will be nonsense")
            return GlmModel(
                config, DummyWeights(shard, engine_config.tensors, kernels.device), kernels, groups
            )
        paths, plain_tokens = checkpoint.weight_files(), checkpoint.count_plain_tokens()
        with open_weights(paths, shard, engine_config.tensors, plain_tokens) as weights:
            return GlmModel(config, weights, kernels, groups)

    runner: ModelRunner[Any]
    if engine_config.backend.family:
        from fourstroke.worker.runner.gpu_startup import start_gpu_runner  # Triton exists on Linux only

        runner, size = start_gpu_runner(engine_config, settings, load_model, logits_processors, text_tokens)
    else:
        runner = ModelRunner(load_model(), size, engine_config.step, logits_processors, text_tokens)
        started = time.monotonic()
        _warm_up(runner, size.max_model_len)
        log.info("Warmed up in %.1f s", time.monotonic() - started)

    groups.world_cpu.compare(0)  # DP ranks that share nothing may still be warming up
    log.info("The cache holds %d blocks of %d tokens", size.blocks, block_tokens)
    if groups.rank == 0 and not settings.max_model_len and size.max_model_len < config.max_positions:
        log.warning("The context is %d tokens, all that the cache holds", size.max_model_len)
    speculation = engine_config.step.speculation
    drafts = speculation.drafts if speculation else 0
    description = DescribeResponse(
        pools=parallel.data,
        pipeline_stages=parallel.pipeline,
        num_blocks=size.blocks,
        block_size=block_tokens,
        max_num_seqs=settings.max_num_seqs,
        max_num_batched_tokens=engine_config.step.rows,
        max_model_len=size.max_model_len,
        vocab_size=config.vocab_size,
        draft_tokens=drafts,
        drafts_per_batch_size=speculation.drafts_per_batch_size(settings.max_num_seqs) if speculation else (),
        # Later drafts write to the cache unless they reuse the first one's top-k indices.
        lookahead=drafts - 1 if config.drafting and not config.drafts_share_topk else 0,
    )
    description.identity.block_overlap = int(config.drafting)
    return runner, description


def _warm_up(runner: ModelRunner[Any], context: int) -> None:
    """Reach every kernel: one row past the indexer's top-k, in a request whose pages are all block 0."""
    indexer = runner.model.config.indexer
    length = min(indexer.top_k + 1 if indexer else 1, context)
    request = Request(
        prompt=pack_ids([0] * length), max_tokens=4, sampling=Sampling(temperature=1), logprobs=1
    )
    blocks = [0] * -(-length // runner.model.block_tokens)
    arrival = Arrival(request=request, computed_tokens=length - 1, blocks=blocks)
    for array in runner.cache.arrays:
        array[:, 0] = 0
    runner.execute(Batch(arrivals=[arrival], slots=[0], counts=[1]))
    runner.execute(Batch(vacated_slots=[0]))
