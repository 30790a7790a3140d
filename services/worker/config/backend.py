"""Chooses the set of kernels, before any weight is read. Needs no torch."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

from fourstroke.common.errors import StartupError
from fourstroke.worker.config import probe
from fourstroke.worker.config.families import INTERPRETER, KIB, Family, families_for
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.model import ModelConfig
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.probe import Gpu, NoGpu

log = logging.getLogger(__name__)

PDL_CAPABILITY = 90


@dataclass(frozen=True)
class Workload:
    """What one rank asks of its kernels."""

    formats: Formats
    heads: int
    context_ranks: int = 1

    @classmethod
    def of(cls, config: ModelConfig, formats: Formats, parallel: ParallelConfig) -> "Workload":
        """Under DCP, a rank attends with the heads of its whole DCP group."""
        return cls(formats, config.attention.heads // parallel.tensor * parallel.context, parallel.context)


@dataclass(frozen=True)
class Backend:
    """A candidate, and what it supports."""

    name: str  # as in --attention-backend
    kernels_path: str
    dtypes: tuple[str, ...] = ("bfloat16", "float16", "float32")
    fp8_latents: bool = True
    block_sizes: range = range(16, 129)
    most_heads: int | None = None
    context_parallel: bool = True
    family: Family | None = None  # Triton's tiles, which need its compute capability and shared memory
    gpu: Gpu | None = None

    def __str__(self) -> str:
        return f"the {self.name} backend" + (f" with {self.family.name} tiles" if self.family else "")

    def objections(self, workload: Workload) -> Iterator[str]:
        formats, family, gpu = workload.formats, self.family, self.gpu
        if formats.dtype not in self.dtypes:
            yield f"it runs {' and '.join(self.dtypes)}, not {formats.dtype}"
        if formats.fp8_latents and not self.fp8_latents:
            yield "it has no FP8 cache"
        if formats.block_size not in self.block_sizes:
            sizes = f"{self.block_sizes[0]} to {self.block_sizes[-1]}"
            yield f"it takes blocks of {sizes} tokens, not {formats.block_size}"
        if self.most_heads and workload.heads > self.most_heads:
            yield f"it takes {self.most_heads} heads on a rank, not {workload.heads}"
        if workload.context_ranks > 1 and not self.context_parallel:
            yield "it has no context parallelism"
        if family and gpu and gpu.capability < family.capability:
            yield (
                f"it needs compute capability {family.capability / 10:.1f}, "
                f"and the {gpu.name} has {gpu.capability / 10:.1f}"
            )
        if family and gpu and gpu.shared_bytes < family.shared_bytes:
            yield (
                f"it needs {family.shared_bytes // KIB} KiB of shared memory, "
                f"and the {gpu.name} has {gpu.shared_bytes // KIB}"
            )

    def with_pdl(self, wanted: bool) -> "Backend":
        """The same backend, with programmatic dependent launch if it is wanted."""
        if not wanted:
            return self
        if self.family is None or self.family.capability < PDL_CAPABILITY:
            raise StartupError(f"--enable-pdl needs a GPU of compute capability 9.0 or more, not {self}.")
        return replace(self, family=replace(self.family, pdl=True))


TRITON = Backend(
    "triton",
    "fourstroke.worker.kernels.triton.operators:open_kernels",
    most_heads=65535,  # one side of a launch grid
)
ON_HOST = (
    Backend("cpu", "fourstroke.worker.kernels.cpu:CpuKernels", dtypes=("bfloat16", "float32")),
    Backend("reference", "fourstroke.worker.kernels.reference:ReferenceKernels"),
)


def choose_backend(wanted: str, workload: Workload, gpu: Gpu | None = None) -> Backend:
    """The first candidate that is wanted and has no objection. `gpu` stands in for this machine's."""
    refusals: list[str] = []
    candidates = list(ON_HOST)
    if wanted in ("auto", TRITON.name):
        try:
            candidates = [
                *(_tiles_for(gpu) if gpu else _triton_candidates(forced=wanted != "auto")),
                *ON_HOST,
            ]
        except NoGpu as missing:
            refusals.append(f"{TRITON}: {missing}")
    for backend in candidates:
        if wanted not in ("auto", backend.name):
            continue
        if objections := list(backend.objections(workload)):
            refusals.append(f"{backend}: {', and '.join(objections)}")
            continue
        gpu_left_idle = backend.family is None and wanted == "auto" and probe.has_driver()
        for refusal in refusals:
            log.log(logging.WARNING if gpu_left_idle else logging.INFO, "Passed over %s", refusal)
        return backend
    raise StartupError(f"Cannot use {'; nor '.join(refusals)}.")


def _triton_candidates(forced: bool) -> list[Backend]:
    if not probe.has_triton():
        raise NoGpu("the triton package is not installed")
    if probe.interpreting():
        if not forced:
            raise NoGpu("TRITON_INTERPRET is set, and the interpreter runs only when it is asked for")
        return [replace(TRITON, family=INTERPRETER)]
    try:
        gpu = probe.find_gpu()
    except NoGpu as missing:
        hint = " (TRITON_INTERPRET=1 runs it without a GPU, slowly)" if forced else ""
        raise NoGpu(f"{missing}{hint}") from None
    return _tiles_for(gpu)


def _tiles_for(gpu: Gpu) -> list[Backend]:
    return [replace(TRITON, family=family, gpu=gpu) for family in families_for(gpu.capability)]
