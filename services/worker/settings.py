"""The worker's flags."""

from dataclasses import dataclass

from fourstroke.common.settings import ModelSettings, integer, one_of, option


@dataclass(frozen=True)
class WorkerSettings(ModelSettings):
    worker_listen: str = option("127.0.0.1:8102", str, "HOST:PORT or unix:PATH that the worker listens on")
    dtype: str = option(
        "auto",
        one_of("auto", "bfloat16", "float16", "float32"),
        "precision of products and caches; auto is bfloat16, and float32 is for exact comparisons",
    )
    kv_cache_dtype: str = option("auto", one_of("auto", "fp8"), "format of the latent cache; auto is --dtype")
    attention_backend: str = option("auto", one_of("auto", "reference", "cpu"), "set of kernels")
    max_model_len: int | None = option(
        None, integer(2), "most tokens of prompt plus output; if absent, the model's limit or what fits"
    )
    max_num_seqs: int = option(256, integer(1), "most requests that run at once")
    max_num_batched_tokens: int = option(512, integer(1), "most token rows in one step")
    block_size: int = option(16, integer(16, 128), "tokens per cache block")
    num_gpu_blocks_override: int | None = option(
        None, integer(1), "size of the cache in blocks, on any device"
    )
    kv_cache_memory_bytes: int | None = option(None, integer(1), "size of the cache in bytes")
    score_budget_mb: int = option(64, integer(1), "MiB of indexer scores, or of prompt logits, held at once")
