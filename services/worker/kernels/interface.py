"""The operations that a model is written in.

A set of kernels turns weights into operators. `A` is the set's own array type, which the model only
passes on and slices by column. Activations are [rows, width], in whatever precision the set likes.
"""

import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import AttentionConfig, ExpertsConfig, GroupedConfig, IndexerConfig
from fourstroke.worker.device.stream import Stream
from fourstroke.worker.kernels.weights import ExpertReader, MlpWeights, Weight


class Array(Protocol):
    """What torch's tensors and NumPy's arrays have in common, and all that a model may rely on."""

    def __getitem__(self, index: Any, /) -> Any: ...

    def __setitem__(self, index: Any, value: Any, /) -> None: ...

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


A = TypeVar("A", bound=Array)


class Span(NamedTuple):
    """Consecutive rows that hold consecutive positions of one request."""

    first_row: int
    rows: int
    first_position: int
    slot: int  # the request's row of `block_tables`


@dataclass(frozen=True)
class ForwardBatch(Generic[A]):
    """The token rows of one step. A padding row has position -1.

    Spans are only advice on how to group the work, and one of a single row may overstate its position.
    A graph has none, so that its launches depend only on the number of rows and on `longest`.
    """

    tokens: A  # [rows] int32
    positions: A  # [rows] int32
    slots: A  # [rows] int32
    block_tables: A  # [slots, blocks] int32; entries past a request's length are junk
    spans: Sequence[Span]
    longest: int  # no row sees more tokens than this
    widest: int = 0  # the most rows that any DP rank has in this pass, if there are others
    wanted: Sequence[Span] = ()  # if any, only these rows' final states will be read
    dp_rows: Sequence[int] = ()  # each DP rank's rows, if they differ too much to be padded alike
    # What kernels work out from the rows, once for all layers.
    memo: dict[Hashable, Any] = field(default_factory=dict, init=False, compare=False)


SAMPLING_WORDS = 6


class SamplingMetadata(NamedTuple):
    """How each row of logits is sampled. Both are int32, and on the device."""

    settings: Tensor  # [SAMPLING_WORDS, rows], from `pack_sampling`
    positions: Tensor  # [rows], of the token being drawn

    def on_host(self) -> tuple[NDArray[Any], ...]:
        """Temperature, top_k, top_p, min_p, keys [rows, 2] and positions."""
        words = self.settings.numpy()
        floats, keys = words.view(np.float32), np.ascontiguousarray(words[4:].T).view(np.uint32)
        return floats[0], words[1], floats[2], floats[3], keys, self.positions.numpy()


def pack_sampling(
    temperature: float, top_k: int, top_p: float, min_p: float, keys: Sequence[int]
) -> NDArray[np.int32]:
    """Zero switches a limit off. The two keys are made from the request's seed and choice."""
    return np.frombuffer(struct.pack("=fiff2I", temperature, top_k, top_p, min_p, *keys), np.int32)


class Vocabulary(ABC, Generic[A]):
    """A [vocabulary, hidden] matrix, as an embedding or an output head, or as both."""

    @abstractmethod
    def embed(self, tokens: A) -> A: ...

    @abstractmethod
    def logits(self, hidden: A) -> Tensor:
        """[rows, vocabulary] float32."""


class Norm(ABC, Generic[A]):
    @abstractmethod
    def __call__(self, x: A) -> A:
        """RMS norm."""

    @abstractmethod
    def add(self, x: A, residual: A) -> A:
        """Add `x` to `residual` in place, and return the norm of the sum."""


class Indexer(ABC, Generic[A]):
    @abstractmethod
    def store(self, keys: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> None:
        """Layer-normalise, rotate, quantise and cache keys [rows, dim]."""

    @abstractmethod
    def select(self, queries: A, weights: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        """The best positions for queries [rows, heads * dim] with head weights [rows, heads].

        Returns [rows, top_k] int32 positions within the request, ascending; -1 pads a short history.
        Among equal scores the later position wins.
        """

    @abstractmethod
    def local_topk(
        self, queries: A, weights: A, cos_sin: A, cache: A, rows: ForwardBatch[A]
    ) -> tuple[A, Tensor]:
        """What `select` gives, and the float32 score of each pick. Padding may have any score."""


class Attention(ABC, Generic[A]):
    def expect(self, input_sizes: Tensor, down: Weight, bias: Tensor | None) -> None:
        """Advice, before the first `store`: its latents are `down` and `bias` of inputs about this large."""

    @abstractmethod
    def store(self, latents: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> None:
        """Normalise, rotate and cache latents [rows, latent_rank + rope_dim]."""

    @abstractmethod
    def attend(self, queries: A, topk_indices: A | None, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        """Unrotated queries [rows, heads * (nope_dim + rope_dim)] to values [rows, heads * value_dim].

        A row sees its first min(position + 1, top_k) top-k indices or, without any, its whole history.
        A padding row gives zeros.
        """

    @abstractmethod
    def attend_part(
        self, queries: A, topk_indices: A | None, cos_sin: A, cache: A, rows: ForwardBatch[A]
    ) -> tuple[A, Tensor]:
        """What `attend` gives, and each softmax's log-sum-exp, [rows, heads] float32.

        A row that sees nothing gets -inf, and any values.
        """


class AbsorbingAttention(Attention[A]):
    """Can also take `attend` in three steps, between which ranks may swap rows for heads."""

    @abstractmethod
    def absorb(self, queries: A) -> Tensor:
        """[rows, heads, latent_rank | rope_dim]: each query in the latent space, still unrotated."""

    @abstractmethod
    def mix(
        self, absorbed: Tensor, topk_indices: A | None, cos_sin: A, cache: A, rows: ForwardBatch[A]
    ) -> Tensor:
        """The attended latents [rows, heads, latent_rank], for any number of heads."""

    @abstractmethod
    def project(self, mixed: Tensor) -> A:
        """From this operator's own heads of `mix` to what `attend` gives."""


class CacheWriter(Protocol[A]):
    """Reads a layer's down projections: `down` is [rows, query_rank | latent_rank + rope_dim]."""

    def __call__(
        self,
        down: A,
        keys: A | None,
        cos_sin: A,
        latent_cache: A,
        key_cache: A | None,
        rows: ForwardBatch[A],
        /,
    ) -> A | None:
        """Store the latents and, if the layer has an indexer, its keys. Returns `query_latents`."""

    def query_latents(self, down: A) -> A | None:
        """The normalised query latents, if the model has them."""


class SeparateCacheWriter(Generic[A]):
    """A `CacheWriter` that calls each operator in turn."""

    def __init__(
        self, query_rank: int, attention: Attention[A], indexer: Indexer[A] | None, query_norm: Norm[A] | None
    ) -> None:
        self._query_rank = query_rank
        self._attention = attention
        self._indexer = indexer
        self._query_norm = query_norm

    def __call__(
        self, down: A, keys: A | None, cos_sin: A, latent_cache: A, key_cache: A | None, rows: ForwardBatch[A]
    ) -> A | None:
        self._attention.store(down[:, self._query_rank :], cos_sin, latent_cache, rows)
        if self._indexer is not None:
            assert keys is not None and key_cache is not None
            self._indexer.store(keys, cos_sin, key_cache, rows)
        return self.query_latents(down)

    def query_latents(self, down: A) -> A | None:
        return self._query_norm(down[:, : self._query_rank]) if self._query_norm else None


class GroupedAttention(ABC, Generic[A]):
    @abstractmethod
    def __call__(self, projected: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
        """Cache each row's keys and values, then attend over its history. Gives [rows, heads * dim].

        `projected` is [rows, queries | keys | values], not yet normalised or rotated. Padding gives zeros.
        """


class GroupedBlock(Protocol[A]):
    def __call__(self, x: A | None, residual: A, cos_sin: A, cache: A, rows: ForwardBatch[A], /) -> A:
        """Add any `x` to `residual` in place; then normalise the sum, project, attend and project back."""


class ExpertsOperator(Protocol[A]):
    def __call__(self, x: A, choices: list[A] | None = None, /) -> A:
        """`choices` gains the experts of each row, [rows, chosen] int32, best first, whoever holds them."""


class Kernels(ABC, Generic[A]):
    stream = Stream()

    def __init__(self, formats: Formats, score_budget: int) -> None:
        self.formats = formats
        self.score_budget = score_budget  # bytes of indexer scores held at once

    @property
    def device(self) -> torch.device:
        return self.stream.place

    @property
    def activation_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.formats.dtype)
        return dtype

    @abstractmethod
    def describe(self) -> str:
        """What was chosen, for the log."""

    @abstractmethod
    def array(self, host: NDArray[Any]) -> A:
        """Integers as they are; floats in the precision of activations."""

    def give_way(self) -> None:
        """A step has been answered, so the other services are about to need the processor."""

    def wrap(self, tensor: Tensor) -> A:
        """The set's own array, on the same memory."""
        return cast(A, tensor)

    @abstractmethod
    def latent_cache(self, config: AttentionConfig, layers: int, blocks: int) -> A:
        """[layers, blocks, ...]. A slot that was never stored to may hold anything, NaN too."""

    @abstractmethod
    def index_cache(self, config: IndexerConfig, layers: int, blocks: int) -> A:
        """[layers, blocks, ...], under the same block numbers as the latent cache."""

    @abstractmethod
    def grouped_cache(self, config: GroupedConfig, layers: int, blocks: int) -> A:
        """[layers, blocks, ...] of keys and values, in place of the latent cache. It has no FP8 form."""

    @abstractmethod
    def vocabulary(self, weight: Weight) -> Vocabulary[A]: ...

    @abstractmethod
    def linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[A], A]: ...

    def split_linear(self, weight: Weight, bias: Tensor | None = None) -> Callable[[A], A]:
        """Its result may be left as partial sums, which only a `CacheWriter` and an `Indexer` can read."""
        return self.linear(weight, bias)

    @abstractmethod
    def norm(self, weight: Tensor, eps: float) -> Norm[A]: ...

    @abstractmethod
    def rotary(self, frequencies: Tensor, gain: float) -> Callable[[A], A]:
        """Positions to `cos_sin`: [rows, 2, pairs] float32 cosines and sines, times `gain`."""

    @abstractmethod
    def indexer(self, config: IndexerConfig, norm_weight: Tensor, norm_bias: Tensor) -> Indexer[A]: ...

    @abstractmethod
    def attention(self, config: AttentionConfig, norm_weight: Tensor, eps: float, up: Weight) -> Attention[A]:
        """`up` holds, for each head, nope_dim rows that make keys and then value_dim that make values."""

    def cache_writer(
        self,
        config: AttentionConfig,
        attention: Attention[A],
        indexer: Indexer[A] | None,
        query_norm: Norm[A] | None,
    ) -> CacheWriter[A]:
        return SeparateCacheWriter(config.query_rank, attention, indexer, query_norm)

    @abstractmethod
    def grouped_attention(
        self, config: GroupedConfig, norms: Tensor | None, eps: float
    ) -> GroupedAttention[A]:
        """`norms` is [2, dim]: the weights of the RMS norms of query heads and of key heads."""

    def grouped_block(
        self, norm: Norm[A], project: Callable[[A], A], attention: GroupedAttention[A], out: Callable[[A], A]
    ) -> GroupedBlock[A]:
        """Joins four of this set's operators. By default they are called in turn."""

        def run(x: A | None, residual: A, cos_sin: A, cache: A, rows: ForwardBatch[A]) -> A:
            normed = norm(residual) if x is None else norm.add(x, residual)
            return out(attention(project(normed), cos_sin, cache, rows))

        return run

    @abstractmethod
    def mlp(self, weights: MlpWeights) -> Callable[[A], A]: ...

    @abstractmethod
    def experts(
        self,
        config: ExpertsConfig,
        gate: Weight,
        bias: Tensor,
        routed: ExpertReader,
        shared: MlpWeights | None,
        held: range | None = None,
    ) -> ExpertsOperator[A]:
        """Routing, the chosen experts and the shared one. Among equal scores the lower expert wins.

        If a rank has only the experts `held`, the others add nothing, and rows of zeros cost next to nothing.
        """

    @abstractmethod
    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """One int32 token per row, as `reference.sampling` defines it."""
