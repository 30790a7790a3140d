"""Number formats and cache sizes that all sets of kernels agree on."""

from dataclasses import dataclass

from fourstroke.worker.config.model import AttentionConfig, GroupedConfig, IndexerConfig

FP8_MAX = 448.0  # the largest E4M3 value
FP8_GROUP = 128  # latent values under one scale
# Scales are the next power of two above max(largest value / FP8_MAX, floor). The floors are vLLM's.
LATENT_SCALE_FLOOR = 1e-4
INDEX_SCALE_FLOOR = 1e-4 / FP8_MAX


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@dataclass(frozen=True)
class PackedLatent:
    """Byte offsets in an FP8 latent: E4M3 codes from 0, then float32 scales, then the BF16 rotary key."""

    scales: int
    rope: int
    size: int  # 656 for GLM-5.2

    @classmethod
    def of(cls, config: AttentionConfig) -> "PackedLatent":
        scales = round_up(config.latent_rank, 4)
        rope = scales + 4 * -(-config.latent_rank // FP8_GROUP)
        return cls(scales, rope, round_up(rope + 2 * config.rope_dim, 16))


@dataclass(frozen=True)
class Formats:
    dtype: str  # bfloat16, float16 or float32
    fp8_latents: bool
    block_size: int
    weight_group: int = 0  # inputs under one scale of the model's FP8 weights, if it has any

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def fp8_index(self) -> bool:
        """Whether indexer keys and queries are quantised: E4M3 codes, and a scale for each head."""
        return self.dtype != "float32"

    def latent_bytes(self, config: AttentionConfig) -> int:
        if self.fp8_latents:
            return PackedLatent.of(config).size
        return (config.latent_rank + config.rope_dim) * self.value_bytes

    def attention_bytes(self, config: AttentionConfig | GroupedConfig) -> int:
        """What one layer's attention caches for a token."""
        if isinstance(config, GroupedConfig):
            return 2 * config.kv_heads * config.dim * self.value_bytes
        return self.latent_bytes(config)

    def index_bytes(self, config: IndexerConfig) -> int:
        return config.dim + 4 if self.fp8_index else config.dim * 4
