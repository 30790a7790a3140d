"""Chooses the set of kernels, before any weight is read."""

import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fourstroke.common.errors import StartupError
from fourstroke.worker.kernels.formats import Formats

if TYPE_CHECKING:
    from fourstroke.worker.kernels.interface import Kernels

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    name: str
    kernels_path: str
    dtypes: tuple[str, ...]

    def objection(self, formats: Formats) -> str | None:
        if formats.dtype not in self.dtypes:
            return f"it runs {' and '.join(self.dtypes)}, not {formats.dtype}"
        return None

    def load(self, formats: Formats, score_budget: int) -> "Kernels[Any]":
        kernels_class: Callable[[Formats, int], Kernels[Any]] = pkgutil.resolve_name(self.kernels_path)
        return kernels_class(formats, score_budget)


BY_PRIORITY = (
    Backend("cpu", "fourstroke.worker.kernels.cpu:CpuKernels", ("bfloat16", "float32")),
    Backend(
        "reference",
        "fourstroke.worker.kernels.reference:ReferenceKernels",
        ("bfloat16", "float16", "float32"),
    ),
)


def choose_backend(wanted: str, formats: Formats) -> Backend:
    refusals: list[str] = []
    for backend in BY_PRIORITY:
        if wanted in ("auto", backend.name):
            if (objection := backend.objection(formats)) is None:
                for refusal in refusals:
                    log.info("Passed over %s", refusal)
                return backend
            refusals.append(f"the {backend.name} backend: {objection}")
    raise StartupError(f"Cannot use {'; '.join(refusals)}.")
