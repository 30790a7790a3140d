"""Numba kernels on packed BF16 weights. Activations are float32 NumPy arrays.

A row's bits depend on nothing but its own request's tokens: not on the batch, on chunking, on
cache hits or on the number of threads.
"""

import logging
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig, ExpertsConfig, GroupedConfig, IndexerConfig
from fourstroke.worker.kernels.cpu import sampling, target
from fourstroke.worker.kernels.cpu.attention import CpuAttention
from fourstroke.worker.kernels.cpu.basics import CpuNorm, CpuRotary, CpuVocabulary
from fourstroke.worker.kernels.cpu.experts import CpuExperts, CpuMlps
from fourstroke.worker.kernels.cpu.grouped import CpuGroupedAttention
from fourstroke.worker.kernels.cpu.grouped_block import CpuGroupedBlock
from fourstroke.worker.kernels.cpu.grouped_cache import Heads
from fourstroke.worker.kernels.cpu.indexer import CpuIndexer, Index
from fourstroke.worker.kernels.cpu.latents import Latent
from fourstroke.worker.kernels.cpu.machine import Array, Machine, aligned_bytes
from fourstroke.worker.kernels.cpu.matmul import Matrix
from fourstroke.worker.kernels.cpu.pool import has_openmp, start_pool
from fourstroke.worker.kernels.interface import (
    Attention,
    GroupedAttention,
    Indexer,
    Kernels,
    Norm,
    SamplingMetadata,
    Vocabulary,
)
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight

log = logging.getLogger(__name__)


class CpuKernels(Kernels[Array]):
    def __init__(self, formats: Formats, score_budget: int) -> None:
        super().__init__(formats, score_budget)
        pool = start_pool()
        if not has_openmp():
            log.warning(
                "OpenMP is missing, so decoding may be several times slower: install libgomp or libomp"
            )
        self.machine = Machine(pool, exact=formats.dtype == "float32")

    def describe(self) -> str:
        machine = self.machine
        products = "BF16 dot" if machine.paired else "16-bit integer" if machine.integer else "float32"
        return f"cpu kernels: {target.INSTRUCTIONS}, {products} products, {machine.threads} threads"

    def give_way(self) -> None:
        self.machine.pool.give_way()

    def array(self, host: Array) -> Array:
        return host.astype(np.float32) if host.dtype.kind == "f" else host

    @property
    def activation_dtype(self) -> torch.dtype:
        return torch.float32

    def wrap(self, tensor: Tensor) -> Array:
        return tensor.numpy()

    def latent_cache(self, config: AttentionConfig, layers: int, blocks: int) -> Array:
        latent = Latent.of(config, self.formats, self.machine)
        return _cache(layers, blocks, self.formats.block_size, latent.entry_bytes)

    def index_cache(self, config: IndexerConfig, layers: int, blocks: int) -> Array:
        index = Index.of(config, self.formats)
        return _cache(layers, blocks, index.block_pages, index.page_bytes)

    def grouped_cache(self, config: GroupedConfig, layers: int, blocks: int) -> Array:
        return Heads.of(config, self.formats, self.machine).allocate(layers, blocks)

    def vocabulary(self, weight: Weight) -> Vocabulary[Array]:
        return CpuVocabulary(Matrix(self.machine, lambda _: weight.dense()))

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[Array], Array]:
        return Matrix(self.machine, lambda _: weight.dense(), bias=bias)

    def norm(self, weight: Tensor, eps: float) -> Norm[Array]:
        return CpuNorm(weight, eps)

    def rotary(self, frequencies: Tensor, gain: float) -> Callable[[Array], Array]:
        return CpuRotary(frequencies, gain)

    def indexer(self, config: IndexerConfig, norm_weight: Tensor, norm_bias: Tensor) -> Indexer[Array]:
        index = Index.of(config, self.formats)
        return CpuIndexer(self.machine, index, norm_weight, norm_bias, config.norm_eps, self.score_budget)

    def attention(
        self, config: AttentionConfig, norm_weight: Tensor, eps: float, up: Weight
    ) -> Attention[Array]:
        latent = Latent.of(config, self.formats, self.machine)
        return CpuAttention(self.machine, config, latent, norm_weight, eps, up.dense())

    def grouped_attention(
        self, config: GroupedConfig, norms: Tensor | None, eps: float
    ) -> GroupedAttention[Array]:
        return CpuGroupedAttention(self.machine, Heads.of(config, self.formats, self.machine), norms, eps)

    def grouped_block(
        self,
        norm: Norm[Array],
        project: Callable[[Array], Array],
        attention: GroupedAttention[Array],
        out: Callable[[Array], Array],
    ) -> CpuGroupedBlock:
        assert isinstance(norm, CpuNorm) and isinstance(attention, CpuGroupedAttention)
        assert isinstance(project, Matrix) and isinstance(out, Matrix)
        return CpuGroupedBlock(norm, project, attention, out)

    def mlp(self, weights: MlpWeights) -> CpuMlps:
        return CpuMlps(self.machine, lambda _: weights)

    def experts(
        self,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: ExpertReader,
        shared: MlpWeights | None,
        held: range | None = None,
    ) -> CpuExperts:
        numbers = held or range(config.count)
        experts = CpuMlps(self.machine, lambda index: routed(numbers[index]), len(numbers))
        return CpuExperts(
            self.machine, config, gate, bias, experts, self.mlp(shared) if shared else None, held
        )

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        threads = min(self.machine.threads, len(logits))
        tokens, scratch = np.empty(len(logits), np.int32), self.machine.scratch(2 * logits.shape[1] * threads)
        sampling.sample(logits.numpy(), *metadata.on_host(), scratch, tokens, threads)
        return torch.from_numpy(tokens)


def _cache(*shape: int) -> Array:
    return aligned_bytes(math.prod(shape)).reshape(shape)
