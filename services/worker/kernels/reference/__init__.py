"""Plain torch: the specification that the other sets of kernels are tested against."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.formats import PackedLatent
from fourstroke.worker.config.model import AttentionConfig, ExpertsConfig, GroupedConfig, IndexerConfig
from fourstroke.worker.kernels.interface import (
    Attention,
    GroupedAttention,
    Indexer,
    Kernels,
    Norm,
    SamplingMetadata,
    Vocabulary,
)
from fourstroke.worker.kernels.reference import sampling
from fourstroke.worker.kernels.reference.attention import ReferenceAttention
from fourstroke.worker.kernels.reference.basics import ReferenceNorm, ReferenceVocabulary, cos_sin_at
from fourstroke.worker.kernels.reference.experts import ReferenceExperts, ReferenceMlp
from fourstroke.worker.kernels.reference.grouped import ReferenceGroupedAttention
from fourstroke.worker.kernels.reference.indexer import ReferenceIndexer
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight


class ReferenceKernels(Kernels[Tensor]):
    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.formats.dtype)
        return dtype

    def describe(self) -> str:
        return f"reference kernels in {self.formats.dtype}"

    def array(self, host: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(host)
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def latent_cache(self, config: AttentionConfig, layers: int, blocks: int) -> Tensor:
        pages = (layers, blocks, self.formats.block_size)
        if self.formats.fp8_latents:
            return torch.empty(*pages, PackedLatent.of(config).size, dtype=torch.uint8)
        return torch.empty(*pages, config.latent_rank + config.rope_dim, dtype=self.dtype)

    def index_cache(self, config: IndexerConfig, layers: int, blocks: int) -> Tensor:
        pages = (layers, blocks, self.formats.block_size)
        if self.formats.fp8_index:
            return torch.empty(*pages, self.formats.index_bytes(config), dtype=torch.uint8)
        return torch.empty(*pages, config.dim)

    def grouped_cache(self, config: GroupedConfig, layers: int, blocks: int) -> Tensor:
        pages = (layers, blocks, self.formats.block_size)
        return torch.empty(*pages, 2, config.kv_heads, config.dim, dtype=self.dtype)

    def vocabulary(self, weight: Weight) -> Vocabulary[Tensor]:
        return ReferenceVocabulary(weight.dense().to(self.dtype))

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        bias = None if bias is None else bias.to(self.dtype)
        return partial(functional.linear, weight=weight.dense().to(self.dtype), bias=bias)

    def norm(self, weight: Tensor, eps: float) -> Norm[Tensor]:
        return ReferenceNorm(weight, eps)

    def rotary(self, frequencies: Tensor, gain: float) -> Callable[[Tensor], Tensor]:
        return partial(cos_sin_at, frequencies=frequencies, gain=gain)

    def indexer(self, config: IndexerConfig, norm_weight: Tensor, norm_bias: Tensor) -> Indexer[Tensor]:
        return ReferenceIndexer(config, norm_weight, norm_bias, self.formats.fp8_index, self.score_budget)

    def attention(
        self, config: AttentionConfig, norm_weight: Tensor, eps: float, up: Weight
    ) -> Attention[Tensor]:
        return ReferenceAttention(
            config, ReferenceNorm(norm_weight, eps), up.dense().to(self.dtype), self.score_budget
        )

    def grouped_attention(
        self, config: GroupedConfig, norms: Tensor | None, eps: float
    ) -> GroupedAttention[Tensor]:
        return ReferenceGroupedAttention(config, norms, eps, self.score_budget)

    def mlp(self, weights: MlpWeights) -> Callable[[Tensor], Tensor]:
        return ReferenceMlp(weights, self.dtype)

    def experts(
        self,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: ExpertReader,
        shared: MlpWeights | None,
        held: range | None = None,
    ) -> ReferenceExperts:
        experts = {expert: self.mlp(routed(expert)) for expert in held or range(config.count)}
        return ReferenceExperts(config, gate.dense(), bias, experts, self.mlp(shared) if shared else None)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        return sampling.sample(logits, metadata)
