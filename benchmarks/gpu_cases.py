"""The operations that `benchmarks.gpu` times, each with the least work that it must do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig, ModelConfig
from fourstroke.worker.kernels.interface import ForwardBatch, Kernels, SamplingMetadata, Span, pack_sampling
from fourstroke.worker.kernels.reference.basics import cos_sin_at
from fourstroke.worker.kernels.weights import MlpWeights, Weight

BLOCK_SIZE = 64
PLAIN, PACKED = Formats("bfloat16", False, BLOCK_SIZE), Formats("bfloat16", True, BLOCK_SIZE)

Run = Callable[[], Any]


@dataclass(frozen=True)
class Sizes:
    batch: int = 64
    prefill: int = 2048
    history: int = 32768
    ranks: int = 8  # that share the heads and the width of each expert


class Case(NamedTuple):
    name: str
    prepare: Callable[[Kernels[Tensor]], Run]  # makes its inputs on torch's default device
    bytes: float = 0  # if bandwidth bounds it
    operations: float = 0  # if products do
    formats: Formats = PLAIN
    expand: bool = False  # the route of attention


def all_cases(config: ModelConfig, sizes: Sizes) -> Iterator[Case]:
    yield from _layer_cases(config, sizes)
    yield from _indexer_cases(config, sizes)
    for heads in (config.attention.heads // sizes.ranks, config.attention.heads):
        yield from _attention_cases(config, replace(config.attention, heads=heads), sizes)
    logit_bytes = sizes.batch * config.vocab_size * 4
    yield Case("sampling, top-p", partial(_sampling, config, sizes.batch), logit_bytes)


def _layer_cases(config: ModelConfig, sizes: Sizes) -> Iterator[Case]:
    assert config.experts
    hidden, inputs = config.hidden_size, config.attention.heads * config.attention.value_dim
    experts = replace(config.experts, width=config.experts.width // sizes.ranks)
    expert_values = 3 * hidden * experts.width
    read = 1 + experts.count * (1 - (1 - experts.chosen / experts.count) ** sizes.batch)  # on average
    yield Case("add and norm, prefill", partial(_norm, sizes.prefill, hidden), 8 * sizes.prefill * hidden)
    for name, size in (("BF16", 2), ("FP8", 1)):
        linear = partial(_linear, inputs, hidden, size == 1)
        yield Case(f"{name} linear, decode", partial(linear, sizes.batch), size * inputs * hidden)
        yield Case(
            f"{name} linear, prefill", partial(linear, sizes.prefill), 0, 2 * sizes.prefill * inputs * hidden
        )
        routed = partial(_experts, replace(config, experts=experts), size == 1)
        yield Case(f"{name} experts, decode", partial(routed, sizes.batch), size * read * expert_values)
        operations = 2 * sizes.prefill * (experts.chosen + 1) * expert_values
        yield Case(f"{name} experts, prefill", partial(routed, sizes.prefill), 0, operations)


def _indexer_cases(config: ModelConfig, sizes: Sizes) -> Iterator[Case]:
    dims, history = config.indexer, sizes.history
    assert dims
    key_bytes = history * PLAIN.index_bytes(dims)
    yield Case("indexer, decode", partial(_indexer, config, sizes.batch, history, 1), sizes.batch * key_bytes)
    yield Case("indexer, one long request", partial(_indexer, config, 1, 32 * history, 1), 32 * key_bytes)
    operations = 2 * sizes.prefill * (history - sizes.prefill / 2) * dims.heads * dims.dim
    yield Case("indexer, prefill", partial(_indexer, config, 1, history, sizes.prefill), 0, operations)


def _attention_cases(config: ModelConfig, dims: AttentionConfig, sizes: Sizes) -> Iterator[Case]:
    assert config.indexer
    top_k, rows = config.indexer.top_k, sizes.prefill
    attention, heads = partial(_attention, dims, top_k), f"{dims.heads} heads"
    up = dims.heads * dims.latent_rank * (dims.nope_dim + dims.value_dim)
    for name, formats in (("BF16", PLAIN), ("FP8", PACKED)):
        entry = formats.latent_bytes(dims)
        for batch in (1, sizes.batch):
            read = batch * top_k * entry + 2 * up
            decode = partial(attention, batch, 4 * top_k, 1)
            yield Case(f"sparse decode of {batch}, {heads}, {name}", decode, read, 0, formats)
        operations = 2 * rows * (up + top_k * dims.heads * (2 * dims.latent_rank + dims.rope_dim))
        yield Case(
            f"sparse prefill, {heads}, {name}",
            partial(attention, 1, sizes.history, rows),
            0,
            operations,
            formats,
        )
        if dims.heads == config.attention.heads:
            written = rows * (entry + PLAIN.latent_bytes(dims))
            yield Case(
                f"cache write, {name}", partial(attention, 1, rows, rows, write=True), written, 0, formats
            )
    per_key = dims.heads * (dims.nope_dim + dims.rope_dim + dims.value_dim)
    for name, length in (("dense", top_k), ("masked", 2 * top_k)):
        operations = 2 * (length * up + top_k * (length - top_k / 2) * per_key)
        yield Case(
            f"{name} prefill, {heads}", partial(attention, 1, length, top_k), 0, operations, expand=True
        )


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _matrix(rows: int, columns: int, fp8: bool = False) -> Weight:
    if not fp8:
        return Weight(_noise(rows, columns) * columns**-0.5)
    scales = torch.full((-(-rows // 128), -(-columns // 128)), columns**-0.5)
    return Weight(_noise(rows, columns).to(torch.float8_e4m3fn), scales)


def _rows(
    requests: int, length: int, count: int, tables: Tensor, rope_dim: int
) -> tuple[ForwardBatch[Tensor], Tensor]:
    """The last `count` positions of each request, and their cosines and sines."""
    positions = torch.arange(length - count, length, dtype=torch.int32).repeat(requests)
    slots = torch.arange(requests, dtype=torch.int32).repeat_interleave(count)
    spans = [Span(slot * count, count, length - count, slot) for slot in range(requests)]
    cos_sin = cos_sin_at(positions, 1e4 ** -(torch.arange(0, rope_dim, 2) / rope_dim), 1.0)
    return ForwardBatch(positions, positions, slots, tables, spans, length), cos_sin


def _shuffled_tables(requests: int, length: int) -> Tensor:
    return torch.randperm(requests * -(-length // BLOCK_SIZE), dtype=torch.int32).view(requests, -1)


def _norm(rows: int, width: int, kernels: Kernels[Tensor]) -> Run:
    return partial(kernels.norm(_noise(width), 1e-5).add, _noise(rows, width), _noise(rows, width))


def _linear(inputs: int, outputs: int, fp8: bool, rows: int, kernels: Kernels[Tensor]) -> Run:
    return partial(kernels.linear(_matrix(outputs, inputs, fp8)), _noise(rows, inputs))


def _experts(config: ModelConfig, fp8: bool, rows: int, kernels: Kernels[Tensor]) -> Run:
    dims, hidden = config.experts, config.hidden_size
    assert dims

    def mlp(_: int) -> MlpWeights:
        shapes = (dims.width, hidden), (dims.width, hidden), (hidden, dims.width)
        return MlpWeights(*(_matrix(*shape, fp8) for shape in shapes))

    experts = kernels.experts(dims, _matrix(dims.count, hidden), torch.zeros(dims.count), mlp, mlp(0))
    return partial(experts, _noise(rows, hidden))


def _indexer(config: ModelConfig, requests: int, length: int, count: int, kernels: Kernels[Tensor]) -> Run:
    dims, tables = config.indexer, _shuffled_tables(requests, length)
    assert dims
    indexer = kernels.indexer(dims, torch.ones(dims.dim), torch.zeros(dims.dim))
    cache = kernels.index_cache(dims, 1, tables.numel())[0]
    history, cos_sin = _rows(requests, length, length, tables, dims.rope_dim)
    indexer.store(_noise(requests * length, dims.dim), cos_sin, cache, history)
    rows, cos_sin = _rows(requests, length, count, tables, dims.rope_dim)
    queries, weights = _noise(requests * count, dims.heads * dims.dim), _noise(requests * count, dims.heads)
    return partial(indexer.select, queries, weights, cos_sin, cache, rows)


def _attention(
    dims: AttentionConfig,
    top_k: int,
    requests: int,
    length: int,
    count: int,
    kernels: Kernels[Tensor],
    write: bool = False,
) -> Run:
    tables, up = (
        _shuffled_tables(requests, length),
        _matrix(dims.heads * (dims.nope_dim + dims.value_dim), dims.latent_rank),
    )
    attention = kernels.attention(dims, torch.ones(dims.latent_rank), 1e-5, up)
    cache = kernels.latent_cache(dims, 1, tables.numel())[0]
    history, cos_sin = _rows(requests, length, length, tables, dims.rope_dim)
    store = partial(
        attention.store, _noise(requests * length, dims.latent_rank + dims.rope_dim), cos_sin, cache, history
    )
    store()
    if write:
        return store
    rows, cos_sin = _rows(requests, length, count, tables, dims.rope_dim)
    topk_indices = None
    if length > top_k:
        merit = torch.rand(requests * count, length).masked_fill(
            torch.arange(length) > rows.positions[:, None], -1
        )
        topk_indices = merit.topk(top_k).indices.sort().values.int()
    queries = _noise(requests * count, dims.heads * (dims.nope_dim + dims.rope_dim))
    return partial(attention.attend, queries, topk_indices, cos_sin, cache, rows)


def _sampling(config: ModelConfig, rows: int, kernels: Kernels[Tensor]) -> Run:
    words = torch.tensor(pack_sampling(1, 0, 0.95, 0, (1, 1)))
    metadata = SamplingMetadata(words[:, None].repeat(1, rows), torch.arange(rows, dtype=torch.int32))
    return partial(kernels.sample, 3 * torch.randn(rows, config.vocab_size), metadata)
