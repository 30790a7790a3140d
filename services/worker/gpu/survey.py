"""Finds every launch that a worker would make, by running its start-up on the meta device."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.v1.request_pb2 import Request
from fourstroke.worker.blueprint import StepLimits, choose_formats, read_model
from fourstroke.worker.gpu.rehearsal import rehearse
from fourstroke.worker.gpu.runner import GpuRunner
from fourstroke.worker.gpu.startup import assemble_runner, capture_graphs
from fourstroke.worker.kernels.triton.families import Family
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.kernels.triton.recorder import Launch, Recorder
from fourstroke.worker.layout import Layout
from fourstroke.worker.memory import CacheSize, held_in_fp8, wanted_context
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.models.tensors import Shapes
from fourstroke.worker.parallel.peers import ALONE, Peers
from fourstroke.worker.parallel.share import Cut, scale_block
from fourstroke.worker.rules import LogitRules
from fourstroke.worker.settings import StepSettings
from fourstroke.worker.weights import Weight


class ShapeOnlyWeights:
    """BF16, or FP8 where the published checkpoints have it."""

    def __init__(self, config: ModelConfig, shapes: Shapes, peers: Peers = ALONE) -> None:
        self._config = config
        self._shapes = shapes
        self._share = peers.share(config)

    def vector(self, name: str) -> Tensor:
        return torch.empty(*map(len, self.cut(name)), dtype=torch.bfloat16, device="meta")

    def matrix(self, module: str) -> Weight:
        name, block = f"{module}.weight", self._config.fp8_block
        if block is None or not held_in_fp8(self._config, module):
            return Weight(self.vector(name))
        cut = self.cut(name)
        (rows, columns), block = map(len, cut), scale_block(cut, self._shapes[name], block)
        codes = torch.empty(rows, columns, dtype=torch.float8_e4m3fn, device="meta")
        return Weight(codes, torch.empty(-(-rows // block[0]), -(-columns // block[1]), device="meta"), block)

    def cut(self, name: str) -> Cut:
        cut = self._share.cut(name, self._shapes[name])
        assert cut is not None, f"{name} belongs to other ranks."
        return cut


class NoRules(LogitRules):
    """Real rules need the tokenizer, and launch none of Triton's kernels."""

    def __init__(self) -> None:
        pass

    def add(self, slot: int, request: Request, output: Sequence[int]) -> None:
        pass

    def remove(self, slot: int) -> None:
        pass

    def apply(self, logits: Tensor, slots: Sequence[int]) -> dict[int, str]:
        return {}

    def advance(self, slots: Sequence[int], tokens: Sequence[int]) -> dict[int, str]:
        return {}


def survey(checkpoint: Checkpoint, settings: StepSettings, family: Family) -> list[Launch]:
    recorder = Recorder(family, getattr(torch, choose_formats(settings).dtype))
    runner, limits = shape_only_runner(checkpoint, settings, recorder), StepLimits.of(settings, on_gpu=True)
    context = wanted_context(runner.model.config, settings)
    rehearse(runner, limits, context)
    capture_graphs(runner, limits, context)
    return list(recorder.variants.values())


def shape_only_runner(checkpoint: Checkpoint, settings: StepSettings, recorder: Recorder) -> GpuRunner:
    architecture, config = read_model(checkpoint, settings)
    layout = Layout.of(settings)
    layout.check(config)
    config = _one_layer_of_each_kind(config)
    limits = StepLimits.of(settings, on_gpu=True)
    kernels = TritonKernels(choose_formats(settings), limits.score_budget, recorder)
    peers = Peers.of(replace(layout, pipeline=1), 0)  # stages launch the same kernels
    weights = ShapeOnlyWeights(config, architecture.tensors(config), peers)
    model = architecture.model_class()(config, weights, kernels, peers)
    size = CacheSize(1, wanted_context(config, settings))
    return assemble_runner(model, size, limits, NoRules(), config.vocab_size)


def _one_layer_of_each_kind(config: ModelConfig) -> ModelConfig:
    """Layers of a kind launch the same kernels, and those that borrow picks launch no others."""
    has_experts = tuple(dict.fromkeys(config.has_experts))
    owns_indexer = (config.indexer is not None, False)[: len(has_experts)]
    reduced = replace(config, has_experts=has_experts, owns_indexer=owns_indexer, drafting=False)
    return reduced.with_draft_layer() if config.drafting else reduced
