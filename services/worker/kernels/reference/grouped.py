"""Grouped-query attention over a cache of [blocks, block_size, keys and values, kv_heads, dim]."""

import torch
from torch import Tensor

from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.kernels.interface import ForwardBatch, GroupedAttention
from fourstroke.worker.kernels.reference import basics


class ReferenceGroupedAttention(GroupedAttention[Tensor]):
    def __init__(self, config: GroupedConfig, norms: Tensor | None, eps: float, budget: int) -> None:
        self.config = config
        self.norms = None if norms is None else [basics.ReferenceNorm(weight, eps) for weight in norms]
        self.budget = budget

    def __call__(
        self, projected: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]
    ) -> Tensor:
        config = self.config
        heads = projected.float().unflatten(1, (-1, config.dim))
        queries, keys, values = heads.split([config.heads, config.kv_heads, config.kv_heads], dim=1)
        if self.norms:
            queries, keys = self.norms[0](queries), self.norms[1](keys)
        queries, keys = (basics.rotate(each, cos_sin, interleaved=False) for each in (queries, keys))
        basics.write_pages(cache, torch.stack([keys, values], dim=1).to(cache.dtype), rows)

        queries = queries.unflatten(1, (config.kv_heads, config.group)) * config.dim**-0.5
        mixed = torch.zeros_like(queries)
        for span in basics.runs(rows):
            history = torch.arange(span.first_position + span.rows)
            keys, values = basics.read_pages(cache, rows.block_tables[span.slot], history).float().unbind(1)
            for chunk in basics.chunks(span, 12 * config.heads * len(history), self.budget):
                unseen = history > rows.positions[chunk, None, None, None]
                scores = torch.einsum("rkgd,tkd->rkgt", queries[chunk], keys).masked_fill(unseen, -torch.inf)
                mixed[chunk] = torch.einsum("rkgt,tkd->rkgd", scores.softmax(dim=3), values)
        return mixed.flatten(1).to(projected.dtype)
