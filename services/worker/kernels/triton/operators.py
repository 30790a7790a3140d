"""The `triton` set of kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.families import Family
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig, ExpertsConfig, GroupedConfig, IndexerConfig
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.device.device import CudaDevice, Device
from fourstroke.worker.kernels.interface import (
    Attention,
    CacheWriter,
    GroupedAttention,
    Indexer,
    Kernels,
    Norm,
    SamplingMetadata,
    Vocabulary,
)
from fourstroke.worker.kernels.reference.basics import cos_sin_at
from fourstroke.worker.kernels.triton import sampling
from fourstroke.worker.kernels.triton.attention import Router, TritonAttention
from fourstroke.worker.kernels.triton.cache_writer import TritonCacheWriter
from fourstroke.worker.kernels.triton.experts import Experts
from fourstroke.worker.kernels.triton.grouped import Tiler, TritonGroupedAttention
from fourstroke.worker.kernels.triton.index_keys import IndexPage
from fourstroke.worker.kernels.triton.indexer import TritonIndexer
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from fourstroke.worker.kernels.triton.latents import LatentEntry
from fourstroke.worker.kernels.triton.linear import Linear, Mlp
from fourstroke.worker.kernels.triton.locating import Locator
from fourstroke.worker.kernels.triton.matmul import Matrices, fits_a_tile
from fourstroke.worker.kernels.triton.norm import TritonNorm
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight


class TritonVocabulary(Vocabulary[Tensor]):
    def __init__(self, device: Device, weight: Weight) -> None:
        self.head = Linear(device, Matrices.of(device, Weight(weight.dense())), result=torch.float32)

    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.head.matrix.values[0])

    def logits(self, hidden: Tensor) -> Tensor:
        # A slice of rows may be unaligned, and Triton would compile another kernel for it.
        return self.head(hidden.clone() if hidden.storage_offset() else hidden)


class TritonKernels(Kernels[Tensor]):
    def __init__(self, formats: Formats, score_budget: int, gpu: Device) -> None:
        super().__init__(formats, score_budget)
        self.stream = self.gpu = gpu
        self.router = Router(gpu, score_budget)
        self.locator = Locator(gpu, formats.block_size)
        self.tiler = Tiler(gpu)
        # Kernels that feed FP8 weights quantise their results on the way.
        self.group = formats.weight_group if gpu.quantises and fits_a_tile(formats.weight_group) else 0

    def describe(self) -> str:
        where = "the interpreter" if INTERPRETED else f"the {torch.cuda.get_device_name()}"
        return f"Triton kernels in {self.formats.dtype} with {self.gpu.family.name} tiles, on {where}"

    def array(self, host: NDArray[Any]) -> Tensor:
        tensor = self.gpu.upload(host)
        return tensor.to(self.gpu.dtype) if tensor.is_floating_point() else tensor

    def latent_cache(self, config: AttentionConfig, layers: int, blocks: int) -> Tensor:
        entry = LatentEntry.of(config, self.formats)
        dtype = torch.uint8 if entry.packed else None
        return self.gpu.empty(layers, blocks, entry.page_tokens, entry.size, dtype=dtype)

    def index_cache(self, config: IndexerConfig, layers: int, blocks: int) -> Tensor:
        dtype = torch.uint8 if self.formats.fp8_index else torch.float32
        return self.gpu.empty(layers, blocks, IndexPage.of(config, self.formats).size, dtype=dtype)

    def grouped_cache(self, config: GroupedConfig, layers: int, blocks: int) -> Tensor:
        return self.gpu.empty(layers, blocks, config.kv_heads, 2, self.formats.block_size, config.dim)

    def vocabulary(self, weight: Weight) -> Vocabulary[Tensor]:
        return TritonVocabulary(self.gpu, weight)

    def linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        return Linear(self.gpu, Matrices.of(self.gpu, weight), bias)

    def split_linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        return Linear(self.gpu, Matrices.of(self.gpu, weight), bias, in_parts=True)

    def norm(self, weight: Tensor, eps: float) -> Norm[Tensor]:
        return TritonNorm(self.gpu, weight, eps, self.group)

    def rotary(self, frequencies: Tensor, gain: float) -> Callable[[Tensor], Tensor]:
        return partial(cos_sin_at, frequencies=frequencies.to(self.device), gain=gain)  # once a step

    def indexer(self, config: IndexerConfig, norm_weight: Tensor, norm_bias: Tensor) -> Indexer[Tensor]:
        norm = torch.cat([norm_weight, norm_bias])
        return TritonIndexer(self.gpu, config, self.formats, norm, self.score_budget)

    def attention(
        self, config: AttentionConfig, norm_weight: Tensor, eps: float, up: Weight
    ) -> Attention[Tensor]:
        return TritonAttention(
            self.router, self.locator, config, self.formats, norm_weight, eps, up, self.group
        )

    def cache_writer(
        self,
        config: AttentionConfig,
        attention: Attention[Tensor],
        indexer: Indexer[Tensor] | None,
        query_norm: Norm[Tensor] | None,
    ) -> CacheWriter[Tensor]:
        assert isinstance(attention, TritonAttention)
        assert isinstance(indexer, TritonIndexer | None) and isinstance(query_norm, TritonNorm | None)
        keys = indexer.keys if indexer else None
        return TritonCacheWriter(self.gpu, self.formats.block_size, attention.latents, keys, query_norm)

    def grouped_attention(
        self, config: GroupedConfig, norms: Tensor | None, eps: float
    ) -> GroupedAttention[Tensor]:
        return TritonGroupedAttention(self.tiler, config, norms, eps)

    def mlp(self, weights: MlpWeights) -> Callable[[Tensor], Tensor]:
        return Mlp(self.gpu, weights)

    def experts(
        self,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: ExpertReader,
        shared: MlpWeights | None,
        held: range | None = None,
    ) -> Experts:
        return Experts(self.gpu, config, gate, bias, routed, shared, held)

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        return sampling.sample(self.gpu, logits, metadata)


def open_kernels(formats: Formats, score_budget: int, family: Family, gpu: Gpu | None) -> TritonKernels:
    """Opens the kernels on `gpu` or, without one, in the interpreter."""
    dtype = getattr(torch, formats.dtype)
    device = CudaDevice(replace(family, processors=gpu.processors), dtype) if gpu else Device(family, dtype)
    return TritonKernels(formats, score_budget, device)
