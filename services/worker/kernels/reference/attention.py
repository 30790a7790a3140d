"""Absorbed latent attention: queries move into the latent space, so the cache is never expanded."""

import torch
from torch import Tensor

from fourstroke.worker.config.formats import FP8_GROUP, LATENT_SCALE_FLOOR, PackedLatent
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.kernels.interface import AbsorbingAttention, ForwardBatch, Norm
from fourstroke.worker.kernels.reference import basics


class ReferenceAttention(AbsorbingAttention[Tensor]):
    def __init__(self, config: AttentionConfig, norm: Norm[Tensor], up: Tensor, budget: int) -> None:
        self.config = config
        self.norm = norm
        self.key_up, self.value_up = up.unflatten(0, (config.heads, -1)).split(
            [config.nope_dim, config.value_dim], 1
        )
        self.budget = budget

    def store(self, latents: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]) -> None:
        config = self.config
        latent = self.norm(latents[:, : config.latent_rank].float())
        rope_key = basics.rotate(latents[:, None, config.latent_rank :], cos_sin, config.interleaved)[:, 0]
        if cache.dtype == torch.uint8:
            basics.write_pages(cache, pack_latents(latent, rope_key, config), rows)
        else:
            basics.write_pages(cache, torch.cat([latent, rope_key], dim=1).to(cache.dtype), rows)

    def attend(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> Tensor:
        return self.attend_part(queries, topk_indices, cos_sin, cache, rows)[0]

    def attend_part(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> tuple[Tensor, Tensor]:
        mixed, log_sums = self._mix(self.absorb(queries), topk_indices, cos_sin, cache, rows)
        return self.project(mixed), log_sums

    def absorb(self, queries: Tensor) -> Tensor:
        config = self.config
        nope, rope = queries.unflatten(1, (config.heads, -1)).split([config.nope_dim, config.rope_dim], dim=2)
        return torch.cat([torch.einsum("rhn,hnl->rhl", nope, self.key_up), rope], dim=2)

    def mix(
        self,
        absorbed: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> Tensor:
        return self._mix(absorbed, topk_indices, cos_sin, cache, rows)[0]

    def project(self, mixed: Tensor) -> Tensor:
        return torch.einsum("rhl,hvl->rhv", mixed, self.value_up).flatten(1)

    def _mix(
        self,
        absorbed: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        absorbed, rope = absorbed.split([config.latent_rank, config.rope_dim], dim=2)
        wide = torch.cat([absorbed.float(), basics.rotate(rope, cos_sin, config.interleaved)], dim=2)

        mixed, log_sums = absorbed.new_zeros(absorbed.shape), torch.full(absorbed.shape[:2], -torch.inf)
        for span in basics.runs(rows):
            history = torch.arange(span.first_position + span.rows)
            seen = len(history) if topk_indices is None else topk_indices.shape[1]
            row_bytes = 4 * seen * (3 * wide.shape[1] + (0 if topk_indices is None else 2 * wide.shape[2]))
            for chunk in basics.chunks(span, row_bytes, self.budget):
                unseen = torch.arange(seen) > rows.positions[chunk, None]
                # Padding is replaced by a position that exists, because NaN survives a weight of zero.
                positions = history if topk_indices is None else topk_indices[chunk].masked_fill(unseen, 0)
                entries = basics.read_pages(cache, rows.block_tables[span.slot], positions)
                keys = unpack_latents(entries, config) if cache.dtype == torch.uint8 else entries.float()
                scores = (wide[chunk] @ keys.mT * config.softmax_scale).masked_fill(
                    unseen[:, None], -torch.inf
                )
                mixed[chunk] = scores.softmax(dim=2) @ keys[..., : config.latent_rank]
                log_sums[chunk] = scores.logsumexp(dim=2)
        return mixed, log_sums


def pack_latents(latent: Tensor, rope_key: Tensor, config: AttentionConfig) -> Tensor:
    layout = PackedLatent.of(config)
    groups = [basics.quantise(group, LATENT_SCALE_FLOOR) for group in latent.split(FP8_GROUP, dim=1)]
    packed = torch.zeros(len(latent), layout.size, dtype=torch.uint8)
    packed[:, : config.latent_rank] = torch.cat([basics.as_bytes(codes) for codes, _ in groups], dim=1)
    packed[:, layout.scales : layout.rope] = torch.cat([basics.as_bytes(scale) for _, scale in groups], dim=1)
    packed[:, layout.rope : layout.rope + 2 * config.rope_dim] = basics.as_bytes(rope_key.bfloat16())
    return packed


def unpack_latents(packed: Tensor, config: AttentionConfig) -> Tensor:
    layout = PackedLatent.of(config)
    codes = basics.from_bytes(packed[..., : config.latent_rank], torch.float8_e4m3fn)
    scales = basics.from_bytes(packed[..., layout.scales : layout.rope], torch.float32)
    rope_key = basics.from_bytes(packed[..., layout.rope : layout.rope + 2 * config.rope_dim], torch.bfloat16)
    return torch.cat(
        [codes * scales.repeat_interleave(FP8_GROUP, -1)[..., : config.latent_rank], rope_key], -1
    )
