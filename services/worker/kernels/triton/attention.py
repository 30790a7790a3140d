"""Latent attention, and the choice of route for each span.

A decode is absorbed. A prefill is absorbed too (sparse MQA) or expanded (dense MHA while every position is
picked, masked MHA after that), whichever costs less.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from fourstroke.worker.config.formats import Formats, round_up
from fourstroke.worker.config.model import AttentionConfig
from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.interface import AbsorbingAttention, ForwardBatch, Span
from fourstroke.worker.kernels.triton.absorbed import AbsorbedAttention
from fourstroke.worker.kernels.triton.activations import Output
from fourstroke.worker.kernels.triton.cache_writer import TritonCacheWriter
from fourstroke.worker.kernels.triton.expanded import ExpandedAttention, Expansion
from fourstroke.worker.kernels.triton.jit import ceil_div, padded, power_of_two_within
from fourstroke.worker.kernels.triton.latents import LatentEntry, LatentLayout, Latents
from fourstroke.worker.kernels.triton.linear import Linear
from fourstroke.worker.kernels.triton.locating import Locator
from fourstroke.worker.kernels.triton.matmul import HeadProduct, Matrices
from fourstroke.worker.kernels.triton.merging import MERGE_TILE, merge_attention, merge_values
from fourstroke.worker.kernels.weights import Weight

# What a product costs on gathered entries, against one on contiguous keys. An estimate, not a measurement.
GATHER_COST = 1.5

Route = range | Expansion  # a range of rows is absorbed


class Router:
    """Splits a step's rows among the routes, once for all layers."""

    def __init__(self, device: Device, budget: int) -> None:
        self.device = device
        self.budget = budget  # bytes of expanded keys and values held at once
        self._always_expand: bool | None = None
        self._step: tuple[ForwardBatch[Tensor], AttentionConfig, int | None] | None = None
        self._routes: list[Route] = []

    def routes(self, rows: ForwardBatch[Tensor], config: AttentionConfig, top_k: int | None) -> list[Route]:
        if self._step is None or self._step[0] is not rows or self._step[1:] != (config, top_k):
            self._step, self._routes = (rows, config, top_k), self._plan(rows, config, top_k)
        return self._routes

    @contextmanager
    def overruled(self, expand: bool) -> Iterator[None]:
        """Ignore the costs, so that a profile run reaches every kernel."""
        self._always_expand = expand
        try:
            yield
        finally:
            self._always_expand = None

    def capacity(self, config: AttentionConfig) -> int:
        """The most tokens of history that are expanded at once."""
        values = config.heads * (config.nope_dim + config.value_dim) + config.latent_rank + config.rope_dim
        return self.budget // (values * self.device.dtype.itemsize)

    def _plan(self, rows: ForwardBatch[Tensor], config: AttentionConfig, top_k: int | None) -> list[Route]:
        capacity, count = self.capacity(config), len(rows.positions)
        if not rows.spans and self.device.tiles.least_to_expand <= count <= capacity:
            return [range(count), Expansion.of_new_prompts(self.device, rows, top_k)]
        groups: list[list[Span]] = []
        room = end = 0
        for span in rows.spans:
            length = span.first_position + span.rows
            if length <= capacity and self._expands(span, config, top_k):
                if length > room or span.first_row != end:
                    groups.append([])
                    room = capacity
                groups[-1].append(span)
                room, end = room - length, span.first_row + span.rows

        routes: list[Route] = []
        done = 0
        for spans in groups:
            expansion = Expansion.of(self.device, spans)
            routes += [range(done, expansion.rows.start), expansion]
            done = expansion.rows.stop
        return [route for route in (*routes, range(done, len(rows.positions))) if route]

    def _expands(self, span: Span, config: AttentionConfig, top_k: int | None) -> bool:
        if self._always_expand is not None:
            return self._always_expand
        history = span.first_position + span.rows / 2  # of the middle row
        up = config.heads * config.latent_rank * (config.nope_dim + config.value_dim)
        per_key = config.heads * (config.nope_dim + config.rope_dim + config.value_dim)
        tiled_rows = round_up(span.rows, self.device.tiles.expanded.rows)
        expanded = (span.first_position + span.rows) * up + tiled_rows * history * per_key
        per_entry = padded(config.heads) * (2 * config.latent_rank + config.rope_dim) * GATHER_COST
        absorbed = span.rows * (up + min(history, top_k or history) * per_entry)
        return span.rows > 1 and expanded < absorbed


class TritonAttention(AbsorbingAttention[Tensor]):
    def __init__(
        self,
        router: Router,
        locator: Locator,
        config: AttentionConfig,
        formats: Formats,
        norm: Tensor,
        eps: float,
        up: Weight,
        group: int,
    ) -> None:
        """With a `group`, the values of few rows are quantised too."""
        self.router = router
        self.locator = locator
        self.device = device = router.device
        self.config = config
        entry = LatentEntry.of(config, formats)
        self.latents = Latents(
            norm.to(device.place, torch.float32, copy=True), LatentLayout(config, entry, eps)
        )
        self.writer = TritonCacheWriter(device, formats.block_size, self.latents)
        # FP8 blocks straddle heads, so this matrix is held dequantised.
        self.up = Matrices.of(device, Weight(up.dense()))
        by_head = self.up.values.view(config.heads, -1, config.latent_rank)
        query_dim = config.nope_dim + config.rope_dim
        self.key_up = HeadProduct(device, Matrices(by_head[:, : config.nope_dim].mT), query_dim)
        self.value_up = HeadProduct(device, Matrices(by_head[:, config.nope_dim :]), config.latent_rank)
        self.absorbed = AbsorbedAttention(device, config, entry)
        self._by_heads: dict[int, AbsorbedAttention] = {}  # for `mix`
        self.expanded = ExpandedAttention(device, config, entry, Linear(device, self.up))

        tile = device.tiles.merged_values
        depth, columns = min(tile.rows, entry.padded_latent), min(tile.columns, padded(config.value_dim))
        self.merge_tile = replace(tile, rows=depth, columns=columns)
        self.group = group if group and config.value_dim % columns == columns % group == 0 else 0
        # Each row reads the weights again, so this pays only until the rows fill the GPU.
        programs = config.heads * ceil_div(config.value_dim, columns)
        self.few_rows = power_of_two_within(tile.waves * device.family.processors // programs)
        row_bytes = config.latent_rank * device.dtype.itemsize
        self.prefetch_bytes = row_bytes if device.family.pdl and row_bytes % 16 == 0 else 0

    def store(self, latents: Tensor, cos_sin: Tensor, cache: Tensor, rows: ForwardBatch[Tensor]) -> None:
        self.writer(latents, None, cos_sin, cache, None, rows)

    def attend(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> Tensor:
        routes = self.router.routes(
            rows, self.config, None if topk_indices is None else topk_indices.shape[1]
        )
        out, cache = self._room_for(queries, routes), self.device.as_codes(cache)
        rest = routes[-1].rest if isinstance(routes[-1], Expansion) else None
        for route in routes:
            if isinstance(route, Expansion):
                self.expanded(queries, topk_indices, cos_sin, cache, rows, route, out.values)
            else:
                self._absorb(queries, topk_indices, cos_sin, cache, rest or rows, route, out)
        all_quantised = len(routes) == 1 or out.codes is None
        return out.values if all_quantised else out.values.detach()

    def attend_part(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> tuple[Tensor, Tensor]:
        """Always absorbed: the expanded route needs a span's positions to be consecutive."""
        run, cache = range(queries.shape[0]), self.device.as_codes(cache)
        out = Output.of(self.device, len(run), self.config.heads * self.config.value_dim, group=0)
        return out.values, self._absorb(queries, topk_indices, cos_sin, cache, rows, run, out)

    def absorb(self, queries: Tensor) -> Tensor:
        config, count = self.config, queries.shape[0]
        latents = self.device.empty(count, config.heads, config.latent_rank)
        self.key_up(queries, latents, range(count))
        return torch.cat([latents, queries.view(count, config.heads, -1)[..., config.nope_dim :]], dim=2)

    def mix(
        self,
        absorbed: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
    ) -> Tensor:
        (count, heads, _), device, rank = absorbed.shape, self.device, self.config.latent_rank
        if heads not in self._by_heads:  # to the kernel, the absorbed query is the part that does not rotate
            self._by_heads[heads] = AbsorbedAttention(
                device, replace(self.config, heads=heads, nope_dim=rank), self.absorbed.entry
            )
        entries = None if topk_indices is None else self.locator(topk_indices, rows)
        parts = self._by_heads[heads](
            absorbed, absorbed, entries, cos_sin, device.as_codes(cache), rows, range(count)
        )
        if parts[0].shape[1] == 1:
            return parts[0][:, 0]
        mixed = device.empty(count, heads, rank)
        self._merge(parts, mixed, device.empty(count, heads, dtype=torch.float32), range(count))
        return mixed

    def project(self, mixed: Tensor) -> Tensor:
        count = mixed.shape[0]
        values = self.device.empty(count, self.config.heads * self.config.value_dim)
        self.value_up(mixed, values, range(count))
        return values

    def _merge(self, parts: tuple[Tensor, Tensor], mixed: Tensor, log_sums: Tensor, run: range) -> None:
        _, split, heads, rank = parts[0].shape
        grid = len(run) * heads, ceil_div(rank, MERGE_TILE.columns)
        self.device.launch(
            merge_attention,
            grid,
            MERGE_TILE,
            *parts,
            mixed,
            log_sums,
            run.start,
            split,
            heads,
            rank,
            MERGE_TILE,
        )

    def _room_for(self, queries: Tensor, routes: list[Route]) -> Output:
        """A route of few rows quantises them even beside other routes, so its kernel has one variant."""
        few = any(isinstance(route, range) and len(route) <= self.few_rows for route in routes)
        width = self.config.heads * self.config.value_dim
        return Output.of(self.device, queries.shape[0], width, self.group if few else 0)

    def _absorb(
        self,
        queries: Tensor,
        topk_indices: Tensor | None,
        cos_sin: Tensor,
        cache: Tensor,
        rows: ForwardBatch[Tensor],
        run: range,
        out: Output,
    ) -> Tensor:
        """Fills the rows `run` of `out`. Returns [rows, heads], with those rows' log-sum-exps."""
        device, config, count = self.device, self.config, queries.shape[0]
        latents = device.empty(count, config.heads * config.latent_rank)
        self.key_up(queries, latents, run)
        entries = None if topk_indices is None else self.locator(topk_indices, rows)
        parts = self.absorbed(latents, queries, entries, cos_sin, cache, rows, run)
        split = parts[0].shape[1]
        few = len(run) <= self.few_rows
        if split == 1 and len(run) == count and not few:  # there is nothing to merge or to move
            self.value_up(parts[0].view(count, -1), out.values, run)
            return parts[1].view(count, -1)
        log_sums = device.empty(count, config.heads, dtype=torch.float32)
        if few:
            tile = self.merge_tile
            device.launch(
                merge_values, (len(run) * config.heads, ceil_div(config.value_dim, tile.columns)), tile,
                *parts, self.up.values, log_sums, out.values, out.codes, out.scales,
                out.scale_stride, run.start, split, out.group, self.prefetch_bytes, config, tile,
            )  # fmt: skip
            return log_sums
        self._merge(parts, latents, log_sums, run)
        self.value_up(latents, out.values, run)
        return log_sums
