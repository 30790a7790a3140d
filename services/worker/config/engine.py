"""What can be decided before any weight loads. `serve` does this too, to refuse before it starts anything."""

import contextlib
from dataclasses import dataclass, replace

from fourstroke.common.checkpoint import MODELOPT_CONFIG, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.architectures import Architecture, find_architecture
from fourstroke.worker.config.backend import Backend, Workload, choose_backend
from fourstroke.worker.config.fields import UnsupportedCheckpoint
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.memory import CacheSize, gpu_room_for_cache, host_room_for_cache, size_cache
from fourstroke.worker.config.model import GroupedConfig, ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.config.quantization import stated_config
from fourstroke.worker.config.safetensors_header import stores_own_head
from fourstroke.worker.config.settings import StepSettings, WorkerSettings
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.config.tensors import Shapes


@dataclass(frozen=True)
class StepLimits:
    rows: int
    requests: int
    score_budget: int  # bytes
    graphs: bool  # whether Triton's small steps are padded and replayed
    speculation: SpeculativeConfig | None = None
    logprobs_mode: str = "raw_logprobs"

    @property
    def decode_rows(self) -> int:
        """The most in a step without prefills."""
        return min(self.requests * (1 + (self.speculation.drafts if self.speculation else 0)), self.rows)

    @classmethod
    def of(cls, settings: StepSettings, on_gpu: bool) -> "StepLimits":
        rows = settings.max_num_batched_tokens or (8192 if on_gpu else 512)
        budget_mb = settings.score_budget_mb or (512 if on_gpu else 64)
        return cls(
            rows,
            settings.max_num_seqs,
            budget_mb << 20,
            not settings.enforce_eager,
            settings.speculative_config,
            settings.logprobs_mode,
        )


@dataclass(frozen=True)
class EngineConfig:
    architecture: Architecture
    config: ModelConfig
    tensors: Shapes
    formats: Formats
    backend: Backend
    step: StepLimits
    cache: CacheSize  # on a GPU, an upper bound: the worker measures what a step needs beside it
    symmetric_memory: bool = False
    offloads: bool = False


def choose_formats(settings: StepSettings, config: ModelConfig) -> Formats:
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    weight_group = config.quantization.fp8.columns if config.quantization.fp8 else 0
    return Formats(dtype, settings.kv_cache_dtype == "fp8", settings.block_size, weight_group)


def read_model(checkpoint: Checkpoint, settings: StepSettings) -> tuple[Architecture, ModelConfig]:
    """The config has the draft layer only if speculation uses it."""
    architecture, config = _read_config(checkpoint)
    if isinstance(config.attention, GroupedConfig) and choose_formats(settings, config).fp8_latents:
        raise StartupError("--kv-cache-dtype fp8 needs latent attention; this model has grouped-query heads.")
    if settings.enable_return_routed_experts:
        if config.experts is None:
            raise StartupError("--enable-return-routed-experts needs routed experts; this model has none.")
        config = replace(config, returns_experts=True)
    drafting = settings.speculative_config and settings.speculative_config.method == "mtp"
    return architecture, config.with_draft_layer() if drafting else config


def idle_overrides(checkpoint: Checkpoint) -> list[str]:
    """The fields that --hf-overrides adds to config.json to no effect on the model, as a slip would."""
    overrides, built = checkpoint.overrides or {}, _read_config(checkpoint)
    idle = []
    for name in sorted(overrides.keys() - checkpoint.read_json("config.json").keys()):
        others = {other: value for other, value in overrides.items() if other != name}
        with contextlib.suppress(UnsupportedCheckpoint):
            if _read_config(replace(checkpoint, overrides=others)) == built:
                idle.append(name)
    return idle


def _read_config(checkpoint: Checkpoint) -> tuple[Architecture, ModelConfig]:
    try:
        architecture = find_architecture(checkpoint.config)
        stated = stated_config(checkpoint.config, checkpoint.read_json(MODELOPT_CONFIG))
        return architecture, architecture.read_config(stated)
    except UnsupportedCheckpoint as error:
        if not checkpoint.overrides:
            raise
        raise UnsupportedCheckpoint(f"{error} That is with --hf-overrides applied.") from None


def make_engine_config(
    checkpoint: Checkpoint, settings: WorkerSettings, gpu: Gpu | None = None
) -> EngineConfig:
    """`gpu` stands in for this machine's."""
    architecture, config = read_model(checkpoint, settings)
    engine_config = _make(architecture, config, settings, gpu)  # first, so that a refusal costs no download
    reads_weights = settings.load_format != "dummy" and checkpoint.has_weights
    if config.tied_embeddings and reads_weights and stores_own_head(checkpoint.weight_files()):
        # Merging tools store a head that was trained apart, and leave the config as it was.
        return _make(architecture, replace(config, tied_embeddings=False), settings, gpu)
    return engine_config


def _make(
    architecture: Architecture, config: ModelConfig, settings: WorkerSettings, gpu: Gpu | None
) -> EngineConfig:
    tensors = architecture.tensors(config)
    formats = choose_formats(settings, config)
    parallel = ParallelConfig.of(settings)
    parallel.check(config)
    backend = choose_backend(settings.attention_backend, Workload.of(config, formats, parallel), gpu)
    backend = backend.with_pdl(settings.enable_pdl)
    if backend.gpu:
        room = gpu_room_for_cache(config, tensors, formats, settings, backend.gpu)
    else:
        room = host_room_for_cache(config, tensors, formats, parallel)
    on_gpu = backend.gpu is not None
    if (symmetric_memory := settings.allreduce_use_symm_mem) and not (on_gpu and parallel.tensor > 1):
        raise StartupError("--allreduce-use-symm-mem needs GPUs, and a --tensor-parallel-size above 1.")
    step, cache = StepLimits.of(settings, on_gpu), size_cache(config, formats, settings, room, on_gpu)
    return EngineConfig(
        architecture,
        config,
        tensors,
        formats,
        backend,
        step,
        cache,
        symmetric_memory,
        bool(settings.kv_offloading_size),
    )
