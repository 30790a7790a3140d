"""The checkpoint's draft (MTP) layer: from a position's state and the next token, the token after that."""

from typing import TYPE_CHECKING, Generic, NamedTuple

from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.kernels.interface import A, Kernels, Rows
from fourstroke.worker.kernels.weights import Weight, Weights
from fourstroke.worker.model.attention import LayerCache

if TYPE_CHECKING:
    from fourstroke.worker.model.decoder import DecoderLayer


class Reuse(NamedTuple, Generic[A]):
    """A later draft sees exactly what its row's position saw, and adds nothing to the cache."""

    picks: A | None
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
        picks: A | None,
        turns: A,
        cache: LayerCache[A],
        rows: Rows[A],
        frozen: bool,
    ) -> tuple[A, A | None]:
        """States for the main model's head, and picks. If `frozen`, it reads `picks` and writes no cache."""
        residual = self.from_embedding(self.embedding_norm(embeddings))
        x = self.from_state(self.state_norm(states))
        x, picks = self.layer(x, residual, picks, turns, cache, rows, frozen)
        return self.norm.add(x, residual), picks
