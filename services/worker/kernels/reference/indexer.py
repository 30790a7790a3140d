"""score(t, s) = sum over heads of weight * relu(query . key); attention sees the top_k best s <= t."""

import torch
from torch import Tensor
from torch.nn import functional

from fourstroke.worker.config.formats import INDEX_SCALE_FLOOR
from fourstroke.worker.config.model import IndexerConfig
from fourstroke.worker.kernels.interface import ForwardBatch, Indexer
from fourstroke.worker.kernels.reference import basics


class ReferenceIndexer(Indexer[Tensor]):
    def __init__(
        self, config: IndexerConfig, norm_weight: Tensor, norm_bias: Tensor, fp8: bool, budget: int
    ) -> None:
        self.config = config
        self.norm_weight, self.norm_bias = norm_weight.float(), norm_bias.float()
        self.fp8 = fp8
        self.budget = budget

    def store(self, keys: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]) -> None:
        config = self.config
        keys = functional.layer_norm(
            keys.float(), (config.dim,), self.norm_weight, self.norm_bias, config.norm_eps
        )
        keys = self._rotate(keys[:, None], cos_sin)[:, 0]
        if self.fp8:
            keys = torch.cat(
                [basics.as_bytes(part) for part in basics.quantise(keys, INDEX_SCALE_FLOOR)], dim=1
            )
        basics.write_pages(cache, keys, rows)

    def select(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> Tensor:
        return self.local_topk(queries, weights, cos_sin, cache, rows)[0]

    def local_topk(
        self, queries: Tensor, weights: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        queries = self._rotate(queries.unflatten(1, (config.heads, config.dim)), cos_sin)
        weights = weights.float() * (config.heads * config.dim) ** -0.5
        if self.fp8:
            codes, scales = basics.quantise(queries, INDEX_SCALE_FLOOR)
            queries, weights = codes.float(), weights * scales[..., 0]

        topk_indices = torch.full((len(queries), config.top_k), -1, dtype=torch.int32)
        topk_scores = torch.zeros(topk_indices.shape)
        for span in basics.runs(rows):
            history = torch.arange(span.first_position + span.rows)
            keys = self._decode(basics.read_pages(cache, rows.block_tables[span.slot], history))
            for chunk in basics.chunks(span, 4 * (config.heads + 4) * len(history), self.budget):
                scores = torch.einsum("rh,rhs->rs", weights[chunk], (queries[chunk] @ keys.T).relu_())
                best = top_positions(scores, rows.positions[chunk], config.top_k)
                topk_indices[chunk, : best.shape[1]] = best
                topk_scores[chunk, : best.shape[1]] = scores.gather(1, best.clamp(min=0))
        return topk_indices, topk_scores

    def _rotate(self, heads: Tensor, cos_sin: Tensor) -> Tensor:
        rope_dim = self.config.rope_dim
        rotated = basics.rotate(heads[..., :rope_dim], cos_sin, self.config.interleaved)
        return torch.cat([rotated, heads[..., rope_dim:]], dim=-1)

    def _decode(self, entries: Tensor) -> Tensor:
        if not self.fp8:
            return entries
        codes, scales = entries.split([self.config.dim, 4], dim=1)
        return basics.from_bytes(codes, torch.float8_e4m3fn) * basics.from_bytes(scales, torch.float32)


def top_positions(scores: Tensor, positions: Tensor, top_k: int) -> Tensor:
    """Takes scores [rows, history], and gives each row's best positions up to its own, ascending, then -1."""
    future = torch.arange(scores.shape[1]) > positions[:, None]
    ranked = scores.masked_fill(future, -torch.inf).argsort(dim=1, stable=True)  # ties go to the later
    best = ranked[:, -top_k:].sort(dim=1).values
    return best.masked_fill(best > positions[:, None], -1)
