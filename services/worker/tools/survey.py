"""Finds every launch that a worker would make, by running its start-up on the meta device."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.v1.request_pb2 import Request
from fourstroke.worker.config.architectures import Architecture
from fourstroke.worker.config.engine import StepLimits, choose_formats, read_model
from fourstroke.worker.config.families import Family
from fourstroke.worker.config.memory import CacheSize, wanted_context
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import StepSettings
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.kernels.triton.meta_device import Launch, MetaDevice
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.profile_run import profile_run

_PARTS = ("self_attn.indexer", "self_attn", "mlp")  # of a layer


class NoLogitsProcessors(LogitsProcessors):
    """Real ones need the tokenizer, and launch none of Triton's kernels."""

    def __init__(self) -> None:
        self._by_slot = {}

    def add(self, slot: int, request: Request, output: Sequence[int]) -> None:
        pass


def survey(checkpoint: Checkpoint, settings: StepSettings, family: Family) -> list[Launch]:
    _, config = read_model(checkpoint, settings)
    meta_device = MetaDevice(family, getattr(torch, choose_formats(settings, config).dtype))
    runner, limits = (
        shape_only_runner(checkpoint, settings, meta_device),
        StepLimits.of(settings, on_gpu=True),
    )
    context = wanted_context(config, settings)
    profile_run(runner, limits, context)
    runner.capture_graphs()
    return list(meta_device.variants.values())


def shape_only_runner(
    checkpoint: Checkpoint, settings: StepSettings, meta_device: MetaDevice
) -> ModelRunner[Tensor]:
    """The first rank of a model that is cut down to one layer of each kind."""
    architecture, config = read_model(checkpoint, settings)
    parallel = ParallelConfig.of(settings)
    parallel.check(config)
    groups = ParallelGroups.of(replace(parallel, pipeline=1), 0)  # stages launch the same kernels
    return meta_runner(
        architecture, _one_layer_of_each_kind(architecture, config), settings, meta_device, groups
    )


def meta_runner(
    architecture: Architecture,
    config: ModelConfig,
    settings: StepSettings,
    meta_device: MetaDevice,
    groups: ParallelGroups,
) -> ModelRunner[Tensor]:
    limits = StepLimits.of(settings, on_gpu=True)
    kernels = TritonKernels(choose_formats(settings, config), limits.score_budget, meta_device)
    weights = DummyWeights(groups.shard(config), architecture.tensors(config), meta_device.place)
    model = GlmModel(config, weights, kernels, groups)
    size = CacheSize(1, wanted_context(config, settings))
    return ModelRunner(model, size, limits, NoLogitsProcessors(), config.vocab_size)


def _one_layer_of_each_kind(architecture: Architecture, config: ModelConfig) -> ModelConfig:
    """Keeps each layer whose attention, indexer or MLP is the first with its matrices and their formats."""
    matrices: defaultdict[tuple[int, str], set[object]] = defaultdict(set)
    for name in architecture.tensors(config):
        if inner := re.fullmatch(rf"model\.layers\.(\d+)\.({'|'.join(_PARTS)})\.(.+)\.weight", name):
            stated = config.quantization.stated_format(name.removesuffix(".weight"))
            matrices[int(inner[1]), inner[2]].add((inner[3], stated))
    firsts = {
        (part, frozenset(matrices[layer, part])): layer
        for layer in reversed(range(config.main_layers))
        for part in _PARTS
    }
    kept = (*sorted(set(firsts.values())), *range(config.main_layers, config.layers))
    return replace(
        config,
        has_experts=tuple(config.has_experts[layer] for layer in kept),
        owns_indexer=tuple(config.owns_indexer[layer] for layer in kept),
        quantization=replace(config.quantization, layers=kept),
    )
