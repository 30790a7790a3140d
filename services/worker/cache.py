"""The paged caches. A block number means the same tokens in every layer, and in both caches."""

from typing import Generic

from fourstroke.worker.kernels.interface import A, Kernels
from fourstroke.worker.layers.attention import LayerCache
from fourstroke.worker.models.config import GroupedConfig, ModelConfig


class PagedCache(Generic[A]):
    def __init__(self, config: ModelConfig, blocks: int, kernels: Kernels[A]) -> None:
        if isinstance(config.attention, GroupedConfig):
            self.arrays = [kernels.grouped_cache(config.attention, config.layers, blocks)]
        else:
            self.arrays = [kernels.latent_cache(config.attention, config.layers, blocks)]
        if config.indexer:
            self.arrays.append(kernels.index_cache(config.indexer, sum(config.owns_indexer), blocks))
        index_keys = iter(self.arrays[-1])
        self.layers = [
            LayerCache(latents, next(index_keys) if owner else None)
            for latents, owner in zip(self.arrays[0], config.owns_indexer, strict=True)
        ]

    def copy(self, sources: A, targets: A) -> None:
        for array in self.arrays:
            array[:, targets] = array[:, sources]
