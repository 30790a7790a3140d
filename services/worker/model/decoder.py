"""The decoder of GLM-5.2, and of every relative."""

from dataclasses import replace
from typing import Generic

import numpy as np

from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.distributed.parallel_groups import ALONE, ParallelGroups
from fourstroke.worker.kernels.interface import (
    A,
    AbsorbingAttention,
    ForwardBatch,
    GroupedBlock,
    Kernels,
    Vocabulary,
)
from fourstroke.worker.kernels.weights import Weights
from fourstroke.worker.model.attention import AttentionLayer, LayerCache
from fourstroke.worker.model.dcp import DcpTranslator
from fourstroke.worker.model.draft import DraftLayer, Reuse
from fourstroke.worker.model.grouped_attention import grouped_block
from fourstroke.worker.model.kv_cache import KVCache
from fourstroke.worker.model.mlp import feed_forward
from fourstroke.worker.model.pipeline_io import PipelineIO
from fourstroke.worker.model.rope import rotary_frequencies
from fourstroke.worker.model.sequence_parallel import LEAST_EXCHANGED_HISTORY, RowSplit
from fourstroke.worker.model.vocab_parallel import VocabParallel


class DecoderLayer(Generic[A]):
    def __init__(
        self,
        shard: ShardSpec,
        layer: int,
        weights: Weights,
        kernels: Kernels[A],
        groups: ParallelGroups,
        dcp: DcpTranslator[A] | None,
    ) -> None:
        prefix, eps = f"model.layers.{layer}", shard.config.norm_eps
        self.attention_norm = kernels.norm(weights.vector(f"{prefix}.input_layernorm.weight"), eps)
        self.attention: GroupedBlock[A] | AttentionLayer[A]
        if isinstance(shard.config.attention, GroupedConfig):
            self.attention = grouped_block(shard, layer, weights, kernels, self.attention_norm)
        else:
            self.attention = AttentionLayer(shard, layer, weights, kernels, dcp)
        self.mlp_norm = kernels.norm(weights.vector(f"{prefix}.post_attention_layernorm.weight"), eps)
        self.mlp = feed_forward(shard, layer, weights, kernels, groups.dp)
        self.tp_group = groups.tp

    def __call__(
        self,
        x: A | None,
        residual: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
        frozen: bool = False,
        split: RowSplit[A] | None = None,
    ) -> tuple[A, A | None]:
        """`x`, like the result, is still to be added to `residual`. A `split` cuts down their rows."""
        if isinstance(self.attention, AttentionLayer):
            x = self.attention_norm(residual) if x is None else self.attention_norm.add(x, residual)
            if split:
                x, topk_indices = self.attention.for_own_rows(x, topk_indices, cos_sin, cache, rows, split)
                x = split.all_gather(self.mlp_norm.add(split.reduce_scatter(x), residual))
                return split.reduce_scatter(self.mlp(x, rows)), topk_indices
            x, topk_indices = self.attention(x, topk_indices, cos_sin, cache, rows, frozen)
        else:
            assert not frozen, "only a draft layer is ever frozen, and this family has none"
            x = self.attention(x, residual, cos_sin, cache.latents, rows)
        x = self.mlp(self.mlp_norm.add(self.tp_group.all_reduce(x), residual), rows)
        return self.tp_group.all_reduce(x), topk_indices


class GlmModel(Generic[A]):
    """One rank's shard of the model. Only the last pipeline stage has `norm`, `head` and `draft`."""

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels[A], groups: ParallelGroups = ALONE
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.groups = groups
        self.shard = shard = groups.shard(config)
        self.block_tokens = kernels.formats.block_size * groups.dcp.world_size  # as the scheduler counts
        dcp: DcpTranslator[A] | None = DcpTranslator(groups.dcp) if groups.dcp.world_size > 1 else None
        if shard.embeds:
            self.embedding = self._vocabulary(weights, "model.embed_tokens")
        if groups.pp.world_size > 1:
            self.pipeline_io = PipelineIO(shard, kernels, groups.pp)
        self.rotary = kernels.rotary(*rotary_frequencies(config.rope, config.attention.rope_dim))
        self.layers = [
            DecoderLayer(shard, layer, weights, kernels, groups, dcp) for layer in shard.main_layers
        ]
        self.draft = None
        if not shard.is_last:
            return
        self.norm = kernels.norm(weights.vector("model.norm.weight"), config.norm_eps)
        self.head = self.embedding if config.tied_embeddings else self._vocabulary(weights, "lm_head")
        if config.drafting:
            layer = DecoderLayer(shard, config.main_layers, weights, kernels, groups, dcp)
            self.draft = DraftLayer(config, layer, weights, kernels)

    def forward(self, rows: ForwardBatch[A], cache: KVCache[A]) -> A:
        """Fill the cache for `rows`. The last stage returns their final hidden states, for `head`."""
        cos_sin, x = self.rotary(rows.positions), None
        residual, topk_indices = (
            (self.embedding.embed(rows.tokens), None)
            if self.shard.is_first
            else self.pipeline_io.receive(rows)
        )
        if split := self._split(rows):
            return self._forward_split(residual, topk_indices, cos_sin, cache, rows, split)
        for layer, layer_cache in zip(self.layers, cache.layers[: len(self.layers)], strict=True):
            if layer is self.layers[-1] and x is not None and self._may_narrow(rows):
                return self._finish_wanted(x, residual, topk_indices, cos_sin, layer_cache, rows)
            x, topk_indices = layer(x, residual, topk_indices, cos_sin, layer_cache, rows)
        assert x is not None
        if self.shard.is_last:
            return self.norm.add(x, residual)
        as_tensor(residual).add_(as_tensor(x))
        return self.pipeline_io.send(residual, topk_indices, rows)

    def forward_draft(
        self, rows: ForwardBatch[A], states: A, cache: KVCache[A], reuse: Reuse[A] | None = None
    ) -> tuple[A, A | None]:
        """Each row holds the token after its position, and `states` that position's final hidden state."""
        assert self.draft is not None
        topk_indices, positions = reuse or (None, rows.positions)
        embeddings, cos_sin = self.embedding.embed(rows.tokens), self.rotary(positions)
        if reuse or not (split := self._split(rows)):
            return self.draft(embeddings, states, topk_indices, cos_sin, cache.layers[-1], rows, bool(reuse))
        own = split.own(embeddings), split.own(states)
        states, topk_indices = self.draft(*own, None, cos_sin, cache.layers[-1], rows, False, split)
        return split.all_gather(states), split.all_topk_indices(topk_indices)

    def _split(self, rows: ForwardBatch[A]) -> RowSplit[A] | None:
        least, attention, indexer = (
            self.groups.parallel.least_split_rows,
            self.layers[0].attention,
            self.config.indexer,
        )
        if (
            self.groups.tp.world_size == 1
            or len(rows.positions) < least
            or not isinstance(attention, AttentionLayer)
        ):
            return None
        long = indexer is not None and rows.longest > LEAST_EXCHANGED_HISTORY * indexer.top_k
        return RowSplit(self.groups.tp, rows, long and isinstance(attention.attention, AbsorbingAttention))

    def _forward_split(
        self,
        residual: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: KVCache[A],
        rows: ForwardBatch[A],
        split: RowSplit[A],
    ) -> A:
        x, residual = None, split.own(residual)
        if topk_indices is not None and split.exchanges:
            topk_indices = split.own(topk_indices)
        for layer, layer_cache in zip(self.layers, cache.layers[: len(self.layers)], strict=True):
            x, topk_indices = layer(x, residual, topk_indices, cos_sin, layer_cache, rows, split=split)
        assert x is not None
        if self.shard.is_last:
            return split.all_gather(self.norm.add(x, residual))
        as_tensor(residual).add_(as_tensor(x))
        return self.pipeline_io.send(split.all_gather(residual), split.all_topk_indices(topk_indices), rows)

    def _may_narrow(self, rows: ForwardBatch[A]) -> bool:
        latent = isinstance(self.layers[-1].attention, AttentionLayer)
        return (
            self.shard.is_last
            and latent
            and 0 < 2 * sum(span.rows for span in rows.wanted) <= len(rows.tokens)
        )

    def _finish_wanted(
        self,
        x: A,
        residual: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
    ) -> A:
        """The last layer. No layer follows, so of the other rows only their cache entries matter."""
        layer, spans = self.layers[-1], []
        numbers: list[int] = []
        assert isinstance(layer.attention, AttentionLayer)
        for span in rows.wanted:
            spans.append(span._replace(first_row=len(numbers)))
            numbers += range(span.first_row, span.first_row + span.rows)
        kept = self.kernels.array(np.array(numbers, np.int64))
        few = replace(
            rows,
            tokens=rows.tokens[kept],
            positions=rows.positions[kept],
            slots=rows.slots[kept],
            spans=spans,
        )
        layer.attention.store(layer.attention_norm.add(x, residual), cos_sin, cache, rows)
        own = residual[kept]
        x, _ = layer(
            None, own, None if topk_indices is None else topk_indices[kept], cos_sin[kept], cache, few
        )
        residual[kept] = self.norm.add(x, own)
        return residual

    def _vocabulary(self, weights: Weights, module: str) -> Vocabulary[A]:
        own, tp_group = self.kernels.vocabulary(weights.matrix(module)), self.groups.tp
        return VocabParallel(own, self.config.vocab_size, tp_group) if tp_group.world_size > 1 else own
