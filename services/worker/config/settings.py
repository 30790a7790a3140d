"""The worker's flags."""

import contextlib
import re
from dataclasses import dataclass

from fourstroke.common.hosts import ip_address
from fourstroke.common.settings import ModelSettings, integer, one_of, option, positive_number, size, switch
from fourstroke.worker.config.speculative import SpeculativeConfig, read_speculative_config


def _fraction(text: str) -> float:
    try:
        if 0 < float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number above 0 and at most 1")


def _gibibytes(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) == 0 or 1e-6 <= float(text) <= 1e6:
            return float(text)
    raise ValueError("expected 0, or a number of GiB from 0.000001 to 1000000")


def _context(text: str) -> int | None:
    if text in ("auto", "-1"):
        return None
    with contextlib.suppress(ValueError):
        if (tokens := size(text)) > 1:
            return tokens
    raise ValueError("expected auto, or a number of at least 2 such as 131072 or 128K")


def _host(text: str) -> str:
    if not (ip_address(text) or re.fullmatch(r"\w[\w-]{0,62}(\.[\w-]{1,63})*\.?", text, re.ASCII)):
        raise ValueError("expected a host name or an IP address, with no port")
    return text.strip("[]")


def _dtype(text: str) -> str:
    return one_of("auto", "bfloat16", "float16", "float32")(
        {"half": "float16", "float": "float32"}.get(text, text)
    )


def _cache_dtype(text: str) -> str:
    return one_of("auto", "fp8")({"fp8_e4m3": "fp8", "fp8_ds_mla": "fp8", "bfloat16": "auto"}.get(text, text))


@dataclass(frozen=True)
class StepSettings(ModelSettings):
    """The flags that decide which kernels a step launches."""

    dtype: str = option(
        "auto",
        _dtype,
        "of products and caches: auto (bfloat16), float16, or float32 for exact comparisons",
    )
    kv_cache_dtype: str = option("auto", _cache_dtype, "of the latent cache: auto (as --dtype) or fp8")
    max_model_len: int | None = option(
        None, _context, "most tokens of prompt plus output; if absent or auto, the model's limit or what fits"
    )
    max_num_seqs: int = option(256, integer(1), "most requests that run at once")
    max_num_batched_tokens: int | None = option(
        None, size, "most token rows in one step; if absent, 8192 on a GPU and 512 on a CPU"
    )
    block_size: int = option(16, integer(16, 128), "tokens per cache block")
    score_budget_mb: int | None = option(
        None,
        integer(1),
        "MiB of indexer scores, or of prompt logits, held at once; if absent, 512 on a GPU and 64 on a CPU",
    )
    enforce_eager: bool = option(False, switch, "launch every kernel anew in each step, with no CUDA graphs")
    enable_pdl: bool = option(False, switch, "let a kernel start while the last one ends, on sm90 and later")
    speculative_config: SpeculativeConfig | None = option(
        None, read_speculative_config, 'as JSON: {"method": "mtp" or "ngram", "num_speculative_tokens": 5}'
    )
    enable_return_routed_experts: bool = option(
        False, switch, "give each token's chosen experts with every completion that is not streamed"
    )
    logprobs_mode: str = option(
        "raw_logprobs",
        one_of("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"),
        "raw_logprobs or raw_logits of the model; processed_logprobs or processed_logits as sampled from",
    )
    tensor_parallel_size: int = option(1, integer(1), "ranks that share out each layer's heads and channels")
    sequence_parallel_rows: int = option(
        512, integer(1), "fewest rows of a step that tensor-parallel ranks share out by rows"
    )
    pipeline_parallel_size: int = option(1, integer(1), "stages that share out the layers")
    data_parallel_size: int = option(
        1, integer(1), "copies of attention, each with its own cache and requests"
    )
    enable_expert_parallel: bool = option(False, switch, "give each rank whole experts, not a slice of each")
    decode_context_parallel_size: int = option(
        1, integer(1), "tensor-parallel ranks that stripe one cache between them, instead of each holding it"
    )


@dataclass(frozen=True)
class WorkerSettings(StepSettings):
    worker_listen: str = option("127.0.0.1:8102", str, "HOST:PORT or unix:PATH that the worker listens on")
    step_timeout: float = option(120.0, positive_number, "seconds after which one step counts as a hang")
    startup_stall_timeout: float = option(
        600.0, positive_number, "seconds without progress after which a start counts as a hang"
    )
    allreduce_use_symm_mem: bool = option(
        False, switch, "sum small tensors in symmetric memory instead of NCCL; never yet run on a GPU"
    )
    attention_backend: str = option(
        "auto",
        one_of("auto", "reference", "cpu", "triton"),
        "set of kernels: auto, reference, cpu or triton; auto uses a GPU if there is one",
    )
    load_format: str = option(
        "auto", one_of("auto", "safetensors", "dummy"), "auto reads safetensors; dummy makes random weights"
    )
    gpu_memory_utilization: float = option(0.9, _fraction, "share of the GPU's memory that the worker takes")
    num_gpu_blocks_override: int | None = option(
        None, integer(1), "size of the cache in blocks, on any device"
    )
    kv_cache_memory_bytes: int | None = option(None, size, "size of each rank's cache in bytes, such as 10G")
    kv_offloading_size: float = option(
        0.0, _gibibytes, "GiB of each machine's memory that keep copies of cache blocks; 0 keeps none"
    )
    kv_offloading_path: str = option("/dev/shm", str, "folder of that memory's file, on a tmpfs")

    nnodes: int = option(1, integer(1), "machines that share out the ranks evenly")
    node_rank: int = option(0, integer(0), "this machine's number among them, from 0")
    master_addr: str = option("127.0.0.1", _host, "address at which the others reach the first machine")
    master_port: int = option(29501, integer(1, 65535), "port at which the machines of --nnodes meet")
    headless: bool = option(False, switch, "run only this machine's ranks, which join the first machine")
    data_parallel_size_local: int | None = option(
        None, integer(0), "data-parallel ranks that this machine runs; all of them if absent"
    )
    data_parallel_start_rank: int | None = option(None, integer(0), "the first of those; 0 if absent")
    data_parallel_address: str | None = option(None, _host, "the same as --master-addr")
    data_parallel_rpc_port: int = option(
        29550, integer(1, 65535), "port at which the machines meet, without --nnodes"
    )
