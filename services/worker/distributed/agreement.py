"""What all ranks must see alike before they step together. Each call waits for them all."""

import zlib
from collections.abc import Mapping

from fourstroke.common.errors import StartupError
from fourstroke.v1.identity_pb2 import Identity
from fourstroke.worker.config.engine import EngineConfig
from fourstroke.worker.config.memory import CacheSize
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.distributed.parallel_groups import ParallelGroups


def check_alike(engine_config: EngineConfig, parallel: ParallelConfig, everyone: GroupCoordinator) -> None:
    """Each machine has its own command line. Ranks that differ would hang, or be wrong."""
    parts = {
        "parallel sizes": parallel,
        "model config": engine_config.config,
        "number formats or block size": engine_config.formats,
        "kernels": str(engine_config.backend),
        "--logprobs-mode": engine_config.step.logprobs_mode,
        "step limits or speculation": engine_config.step,
        "--allreduce-use-symm-mem": engine_config.symmetric_memory,
        "use of --kv-offloading-size": engine_config.offloads,
    }
    _compare(parts, everyone)


def check_same_files(identity: Identity, everyone: GroupCoordinator) -> None:
    """Each machine has its own copy of the model, which may be of another revision."""
    _compare({"tokenizer": identity.tokenizer, "weights": identity.weights}, everyone)


def _compare(parts: Mapping[str, object], everyone: GroupCoordinator) -> None:
    digests = everyone.compare(*(zlib.crc32(repr(part).encode()) for part in parts.values()))
    for rank, own in enumerate(digests):
        for name, theirs, first in zip(parts, own, digests[0], strict=True):
            if theirs != first:
                raise StartupError(f"Rank {rank} differs from rank 0 in its {name}.")


def smallest_cache(size: CacheSize, groups: ParallelGroups) -> CacheSize:
    """Block numbers mean the same on all ranks, so the one with least room decides."""
    blocks, lengths = zip(*groups.world_cpu.compare(size.blocks, size.max_model_len), strict=True)
    return CacheSize(min(blocks), min(lengths))
