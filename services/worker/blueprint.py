"""What can be decided from the config alone. `serve` does this too, to refuse before it starts anything."""

from dataclasses import dataclass

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.backend import Backend, choose_backend
from fourstroke.worker.kernels.formats import Formats
from fourstroke.worker.memory import CacheSize, host_room_for_cache, size_cache
from fourstroke.worker.models import Architecture, find_architecture
from fourstroke.worker.models.config import ModelConfig
from fourstroke.worker.models.tensors import Shapes
from fourstroke.worker.settings import WorkerSettings


@dataclass(frozen=True)
class Blueprint:
    architecture: Architecture
    config: ModelConfig
    tensors: Shapes
    formats: Formats
    backend: Backend
    cache: CacheSize


def draw_blueprint(checkpoint: Checkpoint, settings: WorkerSettings) -> Blueprint:
    architecture = find_architecture(checkpoint.config)
    config = architecture.read_config(checkpoint.config)
    tensors = architecture.tensors(config)
    dtype = "bfloat16" if settings.dtype == "auto" else settings.dtype
    formats = Formats(dtype, settings.kv_cache_dtype == "fp8", settings.block_size)
    backend = choose_backend(settings.attention_backend, formats)
    cache = size_cache(config, formats, settings, host_room_for_cache(tensors, formats))
    return Blueprint(architecture, config, tensors, formats, backend, cache)
