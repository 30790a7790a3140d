"""The decoder of GLM-5.2, and of every relative."""

from typing import Generic

from fourstroke.worker.cache import PagedCache
from fourstroke.worker.kernels.interface import A, Kernels, Rows
from fourstroke.worker.layers.attention import AttentionLayer
from fourstroke.worker.layers.grouped import GroupedAttentionLayer
from fourstroke.worker.layers.mlp import feed_forward
from fourstroke.worker.layers.rope import rotary_frequencies
from fourstroke.worker.models.config import GroupedConfig, ModelConfig
from fourstroke.worker.models.draft import DraftLayer, Reuse
from fourstroke.worker.weights import Weights


class DecoderLayer(Generic[A]):
    def __init__(self, config: ModelConfig, layer: int, weights: Weights, kernels: Kernels[A]) -> None:
        prefix = f"model.layers.{layer}"
        self.attention_norm = kernels.norm(
            weights.vector(f"{prefix}.input_layernorm.weight"), config.norm_eps
        )
        kind = GroupedAttentionLayer[A] if isinstance(config.attention, GroupedConfig) else AttentionLayer[A]
        self.attention = kind(config, layer, weights, kernels)
        self.mlp_norm = kernels.norm(
            weights.vector(f"{prefix}.post_attention_layernorm.weight"), config.norm_eps
        )
        self.mlp = feed_forward(config, layer, weights, kernels)


class GlmModel(Generic[A]):
    def __init__(self, config: ModelConfig, weights: Weights, kernels: Kernels[A]) -> None:
        self.config = config
        self.kernels = kernels
        self.embedding = kernels.vocabulary(weights.matrix("model.embed_tokens"))
        self.rotary = kernels.rotary(*rotary_frequencies(config.rope, config.attention.rope_dim))
        self.layers = [DecoderLayer(config, layer, weights, kernels) for layer in range(config.main_layers)]
        self.norm = kernels.norm(weights.vector("model.norm.weight"), config.norm_eps)
        self.head = (
            self.embedding if config.tied_embeddings else kernels.vocabulary(weights.matrix("lm_head"))
        )
        self.draft = None
        if config.drafting:
            layer = DecoderLayer(config, config.main_layers, weights, kernels)
            self.draft = DraftLayer(config, layer, weights, kernels)

    def forward(self, rows: Rows[A], cache: PagedCache[A]) -> A:
        """Fill the cache for `rows`, and return their final hidden states, ready for `head`."""
        turns = self.rotary(rows.positions)
        residual = self.embedding.embed(rows.tokens)
        x = picks = None
        for layer, layer_cache in zip(self.layers, cache.layers[: len(self.layers)], strict=True):
            x = layer.attention_norm(residual) if x is None else layer.attention_norm.add(x, residual)
            x, picks = layer.attention(x, picks, turns, layer_cache, rows)
            x = layer.mlp(layer.mlp_norm.add(x, residual))
        assert x is not None
        return self.norm.add(x, residual)

    def forward_draft(
        self, rows: Rows[A], states: A, cache: PagedCache[A], reuse: Reuse[A] | None = None
    ) -> tuple[A, A | None]:
        """Each row holds the token after its position, and `states` that position's final hidden state."""
        assert self.draft is not None
        picks, positions = reuse or (None, rows.positions)
        embeddings, turns = self.embedding.embed(rows.tokens), self.rotary(positions)
        return self.draft(embeddings, states, picks, turns, cache.layers[-1], rows, frozen=reuse is not None)
