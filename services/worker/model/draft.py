"""The checkpoint's draft (MTP) layer: from a position's state and the next token, the token after that."""

from typing import TYPE_CHECKING, Generic, NamedTuple

from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.kernels.interface import A, ForwardBatch, Kernels
from fourstroke.worker.kernels.weights import Weight, Weights
from fourstroke.worker.model.attention import LayerCache
from fourstroke.worker.model.sequence_parallel import RowSplit

if TYPE_CHECKING:
    from fourstroke.worker.model.decoder import DecoderLayer


class Reuse(NamedTuple, Generic[A]):
    """A later draft sees exactly what its row's position saw, and adds nothing to the cache."""

    topk_indices: A | None
    positions: A  # where the draft stands, for the rotation of its queries


class DraftLayer(Generic[A]):
    def __init__(
        self, config: ModelConfig, layer: "DecoderLayer[A]", weights: Weights, kernels: Kernels[A]
    ) -> None:
        prefix, width = f"model.layers.{config.main_layers}", config.hidden_size
        self.layer = layer
        self.embedding_norm = kernels.norm(weights.vector(f"{prefix}.enorm.weight"), config.norm_eps)
        self.state_norm = kernels.norm(weights.vector(f"{prefix}.hnorm.weight"), config.norm_eps)
        self.norm = kernels.norm(weights.vector(f"{prefix}.shared_head.norm.weight"), config.norm_eps)
        # A product with two vectors end to end is the sum of a product with each.
        joining = weights.matrix(f"{prefix}.eh_proj").dense()
        self.from_embedding = kernels.linear(Weight(joining[:, :width].contiguous()))
        self.from_state = kernels.linear(Weight(joining[:, width:].contiguous()))

    def __call__(
        self,
        embeddings: A,
        states: A,
        topk_indices: A | None,
        cos_sin: A,
        cache: LayerCache[A],
        rows: ForwardBatch[A],
        frozen: bool,
        split: RowSplit[A] | None = None,
    ) -> tuple[A, A | None]:
        """Gives states for the head, and top-k indices. If `frozen`, it reuses those and caches nothing."""
        residual = self.from_embedding(self.embedding_norm(embeddings))
        x = self.from_state(self.state_norm(states))
        x, topk_indices = self.layer(x, residual, topk_indices, cos_sin, cache, rows, frozen, split)
        return self.norm.add(x, residual), topk_indices
