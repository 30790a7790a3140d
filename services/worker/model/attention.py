"""Latent attention over the positions that an indexer picks."""

from functools import reduce
from typing import Generic, NamedTuple

import torch

from fourstroke.worker.config.model import AttentionConfig, IndexerConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.kernels.interface import A, AbsorbingAttention, ForwardBatch, Kernels
from fourstroke.worker.kernels.weights import Weight, Weights
from fourstroke.worker.model.dcp import DcpAttention, DcpIndexer, DcpTranslator
from fourstroke.worker.model.sequence_parallel import RowSplit


class LayerCache(NamedTuple, Generic[A]):
    latents: A  # under grouped-query attention, keys and values
    index_keys: A | None  # only where the layer owns an indexer


class IndexerLayer(Generic[A]):
    def __init__(
        self,
        config: IndexerConfig,
        weights: Weights,
        prefix: str,
        kernels: Kernels[A],
        dcp: DcpTranslator[A] | None,
    ) -> None:
        self.top_k = config.top_k
        self.to_queries = kernels.linear(weights.matrix(f"{prefix}.wq_b"))
        self.to_keys = kernels.split_linear(weights.matrix(f"{prefix}.wk"))
        self.to_head_weights = kernels.split_linear(weights.matrix(f"{prefix}.weights_proj"))
        self.own = kernels.indexer(
            config, weights.vector(f"{prefix}.k_norm.weight"), weights.vector(f"{prefix}.k_norm.bias")
        )
        self.indexer = DcpIndexer(self.own, dcp, kernels.score_budget) if dcp else self.own

    def __call__(self, head_weights: A, query_latents: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        return self.indexer.select(self.to_queries(query_latents), head_weights, cos_sin, cache, rows)


class AttentionLayer(Generic[A]):
    def __init__(
        self,
        shard: ShardSpec,
        layer: int,
        weights: Weights,
        kernels: Kernels[A],
        dcp: DcpTranslator[A] | None,
    ) -> None:
        """The layer's output is this rank's heads' part of a sum."""
        config = shard.own_config
        prefix, dims = f"model.layers.{layer}.self_attn", config.attention
        assert isinstance(dims, AttentionConfig)
        downs = [f"{prefix}.q_a_proj"] * bool(dims.query_rank) + [f"{prefix}.kv_a_proj_with_mqa"]
        down_bias = out_bias = None
        if dims.has_bias:
            down_bias = torch.cat([weights.vector(f"{module}.bias") for module in downs])
            out_bias = weights.vector(f"{prefix}.o_proj.bias") if shard.adds_output_bias else None

        self.dcp = dcp
        self.has_query_latents, self.dtype = bool(dims.query_rank), kernels.activation_dtype
        self.down = kernels.split_linear(reduce(Weight.above, map(weights.matrix, downs)), down_bias)
        query_norm = None
        if dims.query_rank:
            query_norm = kernels.norm(weights.vector(f"{prefix}.q_a_layernorm.weight"), config.norm_eps)
        to_queries = f"{prefix}.q_b_proj" if dims.query_rank else f"{prefix}.q_proj"
        self.to_queries = kernels.linear(weights.matrix(to_queries))
        attention = kernels.attention(
            dims,
            weights.vector(f"{prefix}.kv_a_layernorm.weight"),
            config.norm_eps,
            weights.matrix(f"{prefix}.kv_b_proj"),
        )
        attention.expect(
            weights.vector(f"model.layers.{layer}.input_layernorm.weight"),
            weights.matrix(downs[-1]),
            None if down_bias is None else down_bias[dims.query_rank :],
        )
        self.attention = DcpAttention(attention, dcp) if dcp else attention
        self.out = kernels.linear(weights.matrix(f"{prefix}.o_proj"), out_bias)
        self.indexer = None
        if config.indexer and config.owns_indexer[layer]:
            self.indexer = IndexerLayer(config.indexer, weights, f"{prefix}.indexer", kernels, dcp)
        own_indexer = self.indexer.own if self.indexer else None
        self.writer = kernels.cache_writer(dims, attention, own_indexer, query_norm)

    def __call__(
        self,
        x: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
        frozen: bool = False,
    ) -> tuple[A, A | None]:
        """Only a layer with an indexer replaces `topk_indices`. If `frozen`, they and the cache are kept."""
        query_latents = (
            self.writer.query_latents(self.down(x)) if frozen else self.store(x, cos_sin, cache, rows)
        )
        if query_latents is None:
            query_latents = x
        if self.indexer is not None and not frozen:
            topk_indices = None  # in a short history, every position would be picked
            if rows.longest > self.indexer.top_k:
                assert cache.index_keys is not None
                head_weights = self.indexer.to_head_weights(x)
                topk_indices = self.indexer(head_weights, query_latents, cos_sin, cache.index_keys, rows)
        values = self.attention.attend(
            self.to_queries(query_latents), topk_indices, cos_sin, cache.latents, rows
        )
        return self.out(values), topk_indices

    def for_own_rows(
        self,
        x: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
        split: RowSplit[A],
    ) -> tuple[A, A | None]:
        """Like a call, but `x` has only this rank's rows. The output has them all."""
        indexer, own = self.indexer, {"down": self.down(x)}
        selects = indexer is not None and rows.longest > indexer.top_k
        if indexer:
            own["keys"], topk_indices = indexer.to_keys(x), None
            if selects and self.dcp:  # each rank scores every row, over its part of the history
                own["head_weights"] = indexer.to_head_weights(x)
        if not self.has_query_latents:
            own["x"] = x
        every = dict(zip(own, split.all_gather_together(self.dtype, *own.values()), strict=True))
        query_latents = self._write(every["down"], every.get("keys"), cos_sin, cache, rows)
        if query_latents is None:
            query_latents = every["x"]

        if indexer and selects:
            assert cache.index_keys is not None
            if self.dcp:
                topk_indices = indexer(every["head_weights"], query_latents, cos_sin, cache.index_keys, rows)
            else:
                inputs = indexer.to_head_weights(x), split.own(query_latents), split.own(cos_sin)
                topk_indices = indexer(*inputs, cache.index_keys, split.rows)
                topk_indices = topk_indices if split.exchanges else split.all_gather(topk_indices)
        queries = self.to_queries(query_latents)
        if split.exchanges:
            assert isinstance(self.attention, AbsorbingAttention)
            values = split.attend(self.attention, queries, topk_indices, cos_sin, cache.latents)
        else:
            values = self.attention.attend(queries, topk_indices, cos_sin, cache.latents, rows)
        return self.out(values), topk_indices

    def store(self, x: A, cos_sin: A, cache: LayerCache[A], rows: ForwardBatch[A]) -> A | None:
        """Fill the cache. Returns the query latents, if the model has them."""
        keys = self.indexer.to_keys(x) if self.indexer else None
        return self._write(self.down(x), keys, cos_sin, cache, rows)

    def _write(
        self, down: A, keys: A | None, cos_sin: A, cache: LayerCache[A], rows: ForwardBatch[A]
    ) -> A | None:
        written = self.dcp.view(rows).written if self.dcp else rows
        return self.writer(down, keys, cos_sin, cache.latents, cache.index_keys, written)
