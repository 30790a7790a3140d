"""Latent attention, and the choice of route for each span.

A decode is absorbed. A prefill is absorbed too (sparse MQA) or expanded (dense MHA while every position is
picked, masked MHA after that), whichever costs less.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from fourstroke.worker.kernels.formats import Formats, round_up
from fourstroke.worker.kernels.interface import Attention, Rows, Span
from fourstroke.worker.kernels.triton.absorbed import AbsorbedAttention
from fourstroke.worker.kernels.triton.device import Device, ceil_div, padded
from fourstroke.worker.kernels.triton.expanded import ExpandedAttention, Expansion
from fourstroke.worker.kernels.triton.latents import LatentEntry, store_latents
from fourstroke.worker.kernels.triton.matmul import Matrices, Operand, choose_tile, multiply
from fourstroke.worker.kernels.triton.numerics import paging
from fourstroke.worker.models.config import AttentionConfig
from fourstroke.worker.weights import Weight

# What a product costs on gathered entries, against one on contiguous keys. An estimate, not a measurement.
GATHER_COST = 1.5

Route = range | Expansion  # a range of rows is absorbed


class Router:
    """Splits a step's rows among the routes, once for all layers."""

    def __init__(self, device: Device, budget: int) -> None:
        self.device = device
        self.budget = budget  # bytes of expanded keys and values held at once
        self._always_expand: bool | None = None
        self._step: tuple[Rows[Tensor], AttentionConfig, int | None] | None = None
        self._routes: list[Route] = []

    def routes(self, rows: Rows[Tensor], config: AttentionConfig, top_k: int | None) -> list[Route]:
        if self._step is None or self._step[0] is not rows or self._step[1:] != (config, top_k):
            self._step, self._routes = (rows, config, top_k), self._plan(rows, config, top_k)
        return self._routes

    @contextmanager
    def overruled(self, expand: bool) -> Iterator[None]:
        """Ignore the costs, so that a rehearsal reaches every kernel."""
        self._always_expand = expand
        try:
            yield
        finally:
            self._always_expand = None

    def capacity(self, config: AttentionConfig) -> int:
        """The most tokens of history that are expanded at once."""
        values = config.heads * (config.nope_dim + config.value_dim) + config.latent_rank + config.rope_dim
        return self.budget // (values * self.device.dtype.itemsize)

    def _plan(self, rows: Rows[Tensor], config: AttentionConfig, top_k: int | None) -> list[Route]:
        capacity = self.capacity(config)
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
            expansion = Expansion(self.device, spans)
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


class TritonAttention(Attention[Tensor]):
    def __init__(
        self, router: Router, config: AttentionConfig, formats: Formats, norm: Tensor, eps: float, up: Weight
    ) -> None:
        self.router = router
        self.device = device = router.device
        self.config = config
        self.entry = LatentEntry.of(config, formats)
        self.norm = norm.to(device.place, torch.float32, copy=True)
        self.eps = eps
        # FP8 blocks straddle heads, so this matrix is held dequantised.
        whole = Matrices.of(device, Weight(up.dense()))
        by_head = whole.values.view(config.heads, -1, config.latent_rank)
        self.key_up = Matrices(by_head[:, : config.nope_dim].mT)
        self.value_up = Matrices(by_head[:, config.nope_dim :])
        self.absorbed = AbsorbedAttention(device, config, self.entry)
        self.expanded = ExpandedAttention(device, config, self.entry, whole)

    def store(self, latents: Tensor, turns: Tensor, cache: Tensor, rows: Rows[Tensor]) -> None:
        arrays = latents, self.norm, turns, self._typed(cache), *paging(rows)
        count, tile = len(latents), self.device.tiles.store
        constants = latents.stride(0), self.eps, self.config, self.entry, tile
        self.device.launch(store_latents, (ceil_div(count, tile.rows),), tile, *arrays, count, *constants)

    def attend(
        self, queries: Tensor, picks: Tensor | None, turns: Tensor, cache: Tensor, rows: Rows[Tensor]
    ) -> Tensor:
        out = self.device.empty(len(queries), self.config.heads, self.config.value_dim)
        for route in self.router.routes(rows, self.config, None if picks is None else picks.shape[1]):
            if isinstance(route, Expansion):
                self.expanded(queries, picks, turns, self._typed(cache), rows, route, out)
            else:
                mixed, _ = self.mix(queries, picks, turns, cache, rows, route)
                tile = choose_tile(self.device.tiles, len(route))
                multiply(self.device, Operand(mixed), self.value_up, out, tile, route)
        return out.view(len(queries), -1)

    def attend_part(
        self, queries: Tensor, picks: Tensor | None, turns: Tensor, cache: Tensor, rows: Rows[Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Always absorbed: the expanded route needs a span's positions to be consecutive."""
        device, run = self.device, range(len(queries))
        out = device.empty(len(run), self.config.heads, self.config.value_dim)
        mixed, log_sums = self.mix(queries, picks, turns, cache, rows, run)
        multiply(device, Operand(mixed), self.value_up, out, choose_tile(device.tiles, len(run)), run)
        return out.view(len(run), -1), log_sums

    def mix(
        self,
        queries: Tensor,
        picks: Tensor | None,
        turns: Tensor,
        cache: Tensor,
        rows: Rows[Tensor],
        run: range,
    ) -> tuple[Tensor, Tensor]:
        """The absorbed route short of its last product: mixed latents, and each softmax's log-sum-exp."""
        device, config, count = self.device, self.config, len(queries)
        head = config.nope_dim + config.rope_dim
        by_head = queries.as_strided((count, config.heads, head), (queries.stride(0), head, 1))
        absorbed = device.empty(count, config.heads, config.latent_rank)
        multiply(device, Operand(by_head), self.key_up, absorbed, choose_tile(device.tiles, len(run)), run)
        return self.absorbed(absorbed, queries, picks, turns, self._typed(cache), rows, run)

    def _typed(self, cache: Tensor) -> Tensor:
        return cache.view(self.device.codes) if self.entry.packed else cache
