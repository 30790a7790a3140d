"""The decoder of GLM-5.2, and of every relative."""

from dataclasses import replace
from typing import Generic

import numpy as np

from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.shard_spec import Share
from fourstroke.worker.distributed.parallel_groups import ALONE, Peers
from fourstroke.worker.kernels.interface import A, Kernels, Rows, Vocabulary
from fourstroke.worker.kernels.weights import Weights
from fourstroke.worker.model.attention import AttentionLayer, LayerCache
from fourstroke.worker.model.dcp import Stripe
from fourstroke.worker.model.draft import DraftLayer, Reuse
from fourstroke.worker.model.grouped_attention import GroupedAttentionLayer
from fourstroke.worker.model.kv_cache import PagedCache
from fourstroke.worker.model.mlp import feed_forward
from fourstroke.worker.model.pipeline_io import Handover
from fourstroke.worker.model.rope import rotary_frequencies
from fourstroke.worker.model.vocab_parallel import SplitVocabulary


class DecoderLayer(Generic[A]):
    def __init__(
        self,
        share: Share,
        layer: int,
        weights: Weights,
        kernels: Kernels[A],
        peers: Peers,
        stripe: Stripe[A] | None,
    ) -> None:
        prefix, eps = f"model.layers.{layer}", share.config.norm_eps
        self.attention_norm = kernels.norm(weights.vector(f"{prefix}.input_layernorm.weight"), eps)
        self.attention: GroupedAttentionLayer[A] | AttentionLayer[A]
        if isinstance(share.config.attention, GroupedConfig):
            self.attention = GroupedAttentionLayer(share, layer, weights, kernels)
        else:
            self.attention = AttentionLayer(share, layer, weights, kernels, stripe)
        self.mlp_norm = kernels.norm(weights.vector(f"{prefix}.post_attention_layernorm.weight"), eps)
        self.mlp = feed_forward(share, layer, weights, kernels, peers.data)
        self.lanes = peers.tensor

    def __call__(
        self,
        x: A | None,
        residual: A,
        picks: A | None,
        turns: A,
        cache: LayerCache[A],
        rows: Rows[A],
        frozen: bool = False,
    ) -> tuple[A, A | None]:
        """`x`, like the result, is still to be added to `residual`."""
        x = self.attention_norm(residual) if x is None else self.attention_norm.add(x, residual)
        x, picks = self.attention(x, picks, turns, cache, rows, frozen)
        x = self.mlp(self.mlp_norm.add(self.lanes.sum(x), residual), rows)
        return self.lanes.sum(x), picks


class GlmModel(Generic[A]):
    """One rank's share of it. Only the last pipeline stage has `norm`, `head` and `draft`."""

    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels[A], peers: Peers = ALONE
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.peers = peers
        self.share = share = peers.share(config)
        self.block_tokens = kernels.formats.block_size * peers.context.size  # as the scheduler counts
        stripe: Stripe[A] | None = Stripe(peers.context) if peers.context.size > 1 else None
        if share.embeds:
            self.embedding = self._vocabulary(weights, "model.embed_tokens")
        if peers.pipeline.size > 1:
            self.handover = Handover(share, kernels, peers.pipeline)
        self.rotary = kernels.rotary(*rotary_frequencies(config.rope, config.attention.rope_dim))
        self.layers = [
            DecoderLayer(share, layer, weights, kernels, peers, stripe) for layer in share.main_layers
        ]
        self.draft = None
        if not share.is_last:
            return
        self.norm = kernels.norm(weights.vector("model.norm.weight"), config.norm_eps)
        self.head = self.embedding if config.tied_embeddings else self._vocabulary(weights, "lm_head")
        if config.drafting:
            layer = DecoderLayer(share, config.main_layers, weights, kernels, peers, stripe)
            self.draft = DraftLayer(config, layer, weights, kernels)

    def forward(self, rows: Rows[A], cache: PagedCache[A]) -> A:
        """Fill the cache for `rows`. The last stage returns their final hidden states, for `head`."""
        turns, x = self.rotary(rows.positions), None
        residual, picks = (
            (self.embedding.embed(rows.tokens), None) if self.share.is_first else self.handover.receive(rows)
        )
        for layer, layer_cache in zip(self.layers, cache.layers[: len(self.layers)], strict=True):
            if layer is self.layers[-1] and x is not None and self._may_narrow(rows):
                return self._finish_wanted(x, residual, picks, turns, layer_cache, rows)
            x, picks = layer(x, residual, picks, turns, layer_cache, rows)
        assert x is not None
        if self.share.is_last:
            return self.norm.add(x, residual)
        return self.handover.send(x, residual, picks, rows)

    def forward_draft(
        self, rows: Rows[A], states: A, cache: PagedCache[A], reuse: Reuse[A] | None = None
    ) -> tuple[A, A | None]:
        """Each row holds the token after its position, and `states` that position's final hidden state."""
        assert self.draft is not None
        picks, positions = reuse or (None, rows.positions)
        embeddings, turns = self.embedding.embed(rows.tokens), self.rotary(positions)
        return self.draft(embeddings, states, picks, turns, cache.layers[-1], rows, frozen=reuse is not None)

    def _may_narrow(self, rows: Rows[A]) -> bool:
        latent = isinstance(self.layers[-1].attention, AttentionLayer)
        return (
            self.share.is_last
            and latent
            and 0 < 2 * sum(span.rows for span in rows.wanted) <= len(rows.tokens)
        )

    def _finish_wanted(
        self, x: A, residual: A, picks: A | None, turns: A, cache: LayerCache[A], rows: Rows[A]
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
        layer.attention.store(layer.attention_norm.add(x, residual), turns, cache, rows)
        own = residual[kept]
        x, _ = layer(None, own, None if picks is None else picks[kept], turns[kept], cache, few)
        residual[kept] = self.norm.add(x, own)
        return residual

    def _vocabulary(self, weights: Weights, module: str) -> Vocabulary[A]:
        own, lanes = self.kernels.vocabulary(weights.matrix(module)), self.peers.tensor
        return SplitVocabulary(own, self.config.vocab_size, lanes) if lanes.size > 1 else own
