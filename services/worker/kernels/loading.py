"""Imports and opens the set of kernels that a backend names."""

import pkgutil
from collections.abc import Callable
from typing import Any

from fourstroke.worker.config.backend import Backend
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.kernels.interface import Kernels


def load_kernels(backend: Backend, formats: Formats, score_budget: int) -> Kernels[Any]:
    open_kernels: Callable[..., Kernels[Any]] = pkgutil.resolve_name(backend.kernels_path)
    return open_kernels(formats, score_budget, *([backend.family, backend.gpu] if backend.family else []))
