"""From a checkpoint to a warm runner. Everything is chosen, checked and compiled here."""

import logging
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch, DescribeResponse
from fourstroke.worker.config.engine import EngineConfig, idle_overrides, make_engine_config
from fourstroke.worker.config.memory import CacheSize
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.agreement import check_alike, smallest_cache
from fourstroke.worker.distributed.collectives import TorchCollectives
from fourstroke.worker.distributed.network import Network
from fourstroke.worker.distributed.parallel_groups import ALONE, ParallelGroups
from fourstroke.worker.kernels.loading import load_kernels
from fourstroke.worker.kernels.weights import Weights
from fourstroke.worker.loader.checkpoint_weights import open_weights
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.startup_watchdog import UNWATCHED, StartupWatchdog, WatchedWeights
from fourstroke.worker.runner.tier_startup import reserve_tier, start_offloader

log = logging.getLogger(__name__)


# Starts compiling the GPU's kernels. Going through the result waits for each of them.
Precompile = Callable[[Checkpoint, WorkerSettings, EngineConfig], Iterable[str]]


def start_runner(
    checkpoint: Checkpoint,
    settings: WorkerSettings,
    network: Network | None = None,
    watchdog: StartupWatchdog = UNWATCHED,
    precompile: Precompile | None = None,
) -> tuple[ModelRunner[Any], DescribeResponse]:
    """With a `network`, all ranks of the group call this together."""
    engine_config = make_engine_config(checkpoint, settings)
    compiling = precompile(checkpoint, settings, engine_config) if precompile else ()
    with watchdog.watching():
        groups = _connect(engine_config, ParallelConfig.of(settings), network)
        engine_config = replace(engine_config, cache=smallest_cache(engine_config.cache, groups))
        config, size = engine_config.config, engine_config.cache
        if groups.rank == 0 and (idle := idle_overrides(checkpoint)):
            log.warning("--hf-overrides adds %s, which changes nothing in this model", ", ".join(idle))
        with watchdog.paused():  # hundreds of GiB take minutes
            tier = reserve_tier(engine_config, settings, groups) if engine_config.offloads else None
        text_tokens = checkpoint.count_text_tokens()
        kernels = load_kernels(engine_config.backend, engine_config.formats, engine_config.step.score_budget)
        log.info("Using %s", kernels.describe())
        logits_processors = LogitsProcessors(checkpoint, config.vocab_size, kernels.device)

        def load_model() -> GlmModel[Any]:
            with watchdog.paused():  # this may download them
                paths = None if settings.load_format == "dummy" else checkpoint.weight_files()
            with _open(checkpoint, paths, groups.shard(config), engine_config, kernels.device) as weights:
                model = GlmModel(config, WatchedWeights(weights, watchdog), kernels, groups)
            for _ in compiling:
                watchdog.pet()
            with watchdog.paused():  # no rank may wait for a slower disk inside a collective on the GPU
                groups.world_cpu.barrier()
            return model

        runner: ModelRunner[Any]
        if engine_config.backend.family:
            from fourstroke.worker.runner.gpu_startup import start_gpu_runner  # Triton exists on Linux only

            runner, size = start_gpu_runner(
                engine_config, settings, load_model, logits_processors, text_tokens, watchdog.pet
            )
        else:
            runner = ModelRunner(load_model(), size, engine_config.step, logits_processors, text_tokens)
            started = time.monotonic()
            _warm_up(runner, size.max_model_len)
            log.info("Warmed up in %.1f s", time.monotonic() - started)
    groups.world_cpu.barrier()  # DP ranks that share nothing may still be warming up
    description = _describe(engine_config, settings, groups, size)
    if tier is not None:
        with watchdog.watching():
            weight_files = [] if settings.load_format == "dummy" else checkpoint.weight_files()
            start_offloader(runner, tier, engine_config, weight_files, description)
    return runner, description


def _connect(
    engine_config: EngineConfig, parallel: ParallelConfig, network: Network | None
) -> ParallelGroups:
    """Connects before loading, while the ranks are still abreast and a failure has cost nothing."""
    if network is None:
        assert parallel.ranks == 1
        return ALONE
    check_alike(engine_config, parallel, network.everyone())
    on_gpu = engine_config.backend.gpu is not None
    place = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    groups = ParallelGroups.of(parallel, network.rank, network.connect, on_gpu)
    groups.warm_up(place)
    if not engine_config.symmetric_memory:
        return groups
    from fourstroke.worker.distributed.symmetric_memory import SymmetricBuffer, try_symmetric_memory

    assert isinstance(groups.tp.collectives, TorchCollectives)
    buffer = SymmetricBuffer(groups.tp.collectives.group, getattr(torch, engine_config.formats.dtype), place)
    return replace(groups, tp=try_symmetric_memory(groups.tp, groups.world_cpu, buffer))


def _open(
    checkpoint: Checkpoint,
    paths: list[Path] | None,
    shard: ShardSpec,
    engine_config: EngineConfig,
    place: torch.device,
) -> AbstractContextManager[Weights]:
    """Without `paths`, the weights are dummies."""
    if paths is None:
        log.warning("The weights are random, so every answer will be nonsense")
        return nullcontext(DummyWeights(shard, engine_config.tensors, place))
    return open_weights(paths, shard, engine_config.tensors, checkpoint.count_plain_tokens())


def _describe(
    engine_config: EngineConfig, settings: WorkerSettings, groups: ParallelGroups, size: CacheSize
) -> DescribeResponse:
    config, parallel = engine_config.config, groups.parallel
    block_tokens = settings.block_size * parallel.context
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
        routed_experts_bytes=config.routed_experts_bytes,
        draft_tokens=drafts,
        drafts_per_batch_size=speculation.drafts_per_batch_size(settings.max_num_seqs) if speculation else (),
        # Later drafts write to the cache unless they reuse the first one's top-k indices.
        lookahead=drafts - 1 if config.drafting and not config.drafts_share_topk else 0,
    )
    description.identity.block_overlap = int(config.drafting)
    return description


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
