"""What a model would take and give on some hardware, from its config alone. Needs no torch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config import memory
from fourstroke.worker.config.backend import Workload, choose_backend
from fourstroke.worker.config.engine import choose_formats, read_model
from fourstroke.worker.config.machines import ONE_MACHINE
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.probe import Gpu
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.weight_formats.base import TensorSpec
from fourstroke.worker.tools.cards import CARDS, Card, card_like
from fourstroke.worker.tools.estimate import CONVERSATION_TOKENS, decode_pace

# A guess at one step, the graphs, NCCL and CUDA itself. A worker measures this once its weights are loaded.
GPU_WORKING_BYTES = 4 * memory.GIB
GPUS_PER_MACHINE = 8
_GROUP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_USUAL_CONTEXT = 32768


@dataclass(frozen=True)
class CheckpointSize:
    parameters: int
    tensors: int
    bytes: int  # if what is not quantised has 16 bits
    formats: list[str]


@dataclass(frozen=True)
class Fit:
    weight_bytes_per_rank: int
    problem: str | None = None
    cache_tokens: int = 0  # of one DP rank
    longest_context: int = 0


@dataclass(frozen=True)
class Comparison:
    parallel: ParallelConfig
    fit: Fit
    conversations: int
    pace_alone: float | None  # tokens per second of one conversation
    pace_when_full: float | None  # of each, while all decode


class Planner:
    def __init__(self, checkpoint: Checkpoint, settings: WorkerSettings, card: str | None) -> None:
        """Without a `card`, the plan is for this machine."""
        self.architecture, self.config = read_model(checkpoint, settings)
        self.tensors = self.architecture.tensors(self.config)
        self.formats = choose_formats(settings, self.config)
        self.parallel = ParallelConfig.of(settings)
        self.parallel.check(self.config)
        self._settings = settings
        named = CARDS[card].as_gpu(card, max(*_GROUP_SIZES, self.parallel.ranks)) if card else None
        workload = Workload.of(self.config, self.formats, self.parallel)
        self.backend = choose_backend(settings.attention_backend, workload, named)
        self._card = CARDS[card] if card else card_like(self.backend.gpu) if self.backend.gpu else None

    def stored(self) -> CheckpointSize:
        """Counts what the checkpoint holds, whose draft layer is loaded only for speculation."""
        config = self.config
        whole = config.with_draft_layer() if config.draft_layers and not config.drafting else config
        shapes, specs = self.architecture.tensors(whole), list[TensorSpec]()
        for name, shape in shapes.items():
            module = name.removesuffix(".weight")
            if len(shape) == 2 and (stated := config.quantization.stated_format(module)):
                specs += stated.tensors(shape).values()
            else:
                specs.append(TensorSpec(shape, ("F32" if name.endswith("correction_bias") else "BF16",)))
        names = [each.name for each in config.quantization.formats]
        return CheckpointSize(
            sum(map(math.prod, shapes.values())), len(specs), sum(spec.usual_bytes for spec in specs), names
        )

    def fit(self, settings: WorkerSettings | None = None) -> Fit:
        settings = settings or self._settings
        parallel, gpu = ParallelConfig.of(settings), self.backend.gpu
        weights = memory.rank_weight_bytes(self.config, self.tensors, self.formats, parallel, gpu is not None)
        try:
            size = memory.size_cache(
                self.config, self.formats, settings, self._room(settings, gpu), gpu is not None
            )
        except StartupError as error:
            return Fit(weights, str(error))
        return Fit(
            weights, None, size.blocks * self.formats.block_size * parallel.context, size.max_model_len
        )

    def concurrency(self, fit: Fit) -> dict[int, int]:
        """Requests that fit at once, by their length."""
        lengths = sorted({min(_USUAL_CONTEXT, fit.longest_context), fit.longest_context} - {0})
        most = self._settings.max_num_seqs
        return {length: min(fit.cache_tokens // length, most) * self.parallel.data for length in lengths}

    def tier_tokens(self) -> int:
        is_told = self.parallel.machine or not self.backend.gpu
        machine_ranks = self.parallel.local_ranks if is_told else GPUS_PER_MACHINE
        return memory.tier_tokens(self.config, self.formats, self._settings, machine_ranks)

    def decode_bound(self) -> float | None:
        """Tokens per second of one request, if reading the weights that a token uses were all the work."""
        if self._card is None or self.backend.gpu is None:
            return None
        config, draft = self.config, f"model.layers.{self.config.main_layers}."
        unread = (draft,) if config.tied_embeddings else (draft, "model.embed_tokens.")
        one_stage, read = replace(self.parallel, pipeline=1), 0.0  # stages take turns
        for routed in (False, True):
            part = {
                name: shape
                for name, shape in self.tensors.items()
                if not name.startswith(unread) and (".experts." in name) == routed
            }
            share = config.experts.chosen / config.experts.count if routed and config.experts else 1
            read += share * memory.rank_weight_bytes(config, part, self.formats, one_stage, on_gpu=True)
        return self._card.gigabytes_per_second * 1e9 / read

    def layouts_that_fit(self) -> list[tuple[ParallelConfig, Fit]]:
        """Finds the layouts that fit on the fewest GPUs."""
        if (gpu := self.backend.gpu) is None:
            return []
        whole = memory.rank_weight_bytes(
            self.config, self.tensors, self.formats, ParallelConfig(), on_gpu=True
        )
        fewest = whole / memory.gpu_share(self._settings, gpu)
        for ranks in (size for size in _GROUP_SIZES if size > fewest):
            fits = [
                (parallel, self.fit(_with_parallel(self._settings, parallel)))
                for parallel in self._layouts(ranks)
            ]
            if found := [(parallel, fit) for parallel, fit in fits if fit.problem is None]:
                return found
        return []

    def compare_layouts(self) -> list[Comparison]:
        """If no layout was given and one card is too small: the three usual ones, on the fewest cards."""
        if self._card is None or self.parallel.ranks > 1 or not self.fit().problem:
            return []
        ranks = next((parallel.ranks for parallel, _ in self.layouts_that_fit()), None)
        return [self._compare(parallel, self._card) for parallel in (self._layouts(ranks) if ranks else ())]

    def _compare(self, parallel: ParallelConfig, card: Card) -> Comparison:
        fit = self.fit(_with_parallel(self._settings, parallel))
        held = min(fit.cache_tokens // CONVERSATION_TOKENS, self._settings.max_num_seqs) * parallel.data
        if not held:
            return Comparison(parallel, fit, 0, None, None)
        shard = ShardSpec(self.config, replace(parallel, pipeline=1))  # stages take turns
        alone, full = (decode_pace(shard, self.tensors, self.formats, card, count) for count in (1, held))
        return Comparison(parallel, fit, held, alone, full)

    def _layouts(self, ranks: int) -> Iterator[ParallelConfig]:
        tensor = min(ranks, GPUS_PER_MACHINE)
        machines = ranks // tensor
        plain, with_dcp = ParallelConfig(tensor, machines), ParallelConfig(tensor, machines, context=tensor)
        for parallel in dict.fromkeys(
            [plain, with_dcp, ParallelConfig(data=ranks, expert_parallel=ranks > 1)]
        ):
            try:
                parallel.check(self.config)
            except StartupError:
                continue
            yield parallel

    def _room(self, settings: WorkerSettings, gpu: Gpu | None) -> int:
        if gpu is None:
            return memory.host_room_for_cache(
                self.config, self.tensors, self.formats, ParallelConfig.of(settings)
            )
        room = memory.gpu_room_for_cache(self.config, self.tensors, self.formats, settings, gpu)
        return max(room - GPU_WORKING_BYTES, 0)


def _with_parallel(settings: WorkerSettings, parallel: ParallelConfig) -> WorkerSettings:
    return replace(
        settings,
        tensor_parallel_size=parallel.tensor,
        pipeline_parallel_size=parallel.pipeline,
        data_parallel_size=parallel.data,
        decode_context_parallel_size=parallel.context,
        enable_expert_parallel=parallel.expert_parallel,
        **ONE_MACHINE,
    )
