"""The paged caches. A block number means the same tokens in every layer, and in both caches."""

from typing import Generic

from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.kernels.interface import A, Kernels
from fourstroke.worker.model.attention import LayerCache


class KVCache(Generic[A]):
    def __init__(self, shard: ShardSpec, blocks: int, kernels: Kernels[A]) -> None:
        config = shard.own_config
        owners = [config.owns_indexer[layer] for layer in shard.layers]
        if isinstance(config.attention, GroupedConfig):
            self.arrays = [kernels.grouped_cache(config.attention, len(owners), blocks)]
        else:
            self.arrays = [kernels.latent_cache(config.attention, len(owners), blocks)]
        if config.indexer and any(owners):
            self.arrays.append(kernels.index_cache(config.indexer, sum(owners), blocks))
        index_keys = iter(self.arrays[-1])
        self.layers = [
            LayerCache(latents, next(index_keys) if owner else None)
            for latents, owner in zip(self.arrays[0], owners, strict=True)
        ]

    def copy(self, sources: A, targets: A) -> None:
        for array in self.arrays:
            array[:, targets] = array[:, sources]
