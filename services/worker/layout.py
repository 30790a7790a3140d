"""How a worker group's ranks divide the work. Needs no torch."""

from dataclasses import dataclass

from fourstroke.worker.settings import StepSettings


@dataclass(frozen=True)
class Layout:
    tensor: int = 1
    pipeline: int = 1
    data: int = 1  # each has a block pool, and attends over its own requests
    context: int = 1  # of the tensor-parallel ranks, this many share one cache
    expert_parallel: bool = False

    @classmethod
    def of(cls, settings: StepSettings) -> "Layout":
        return cls(
            settings.tensor_parallel_size,
            settings.pipeline_parallel_size,
            settings.data_parallel_size,
            settings.decode_context_parallel_size,
            settings.enable_expert_parallel,
        )

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data
