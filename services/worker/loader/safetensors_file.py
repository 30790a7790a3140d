"""One safetensors file, from which a slice of a tensor can be read without the rest."""

import mmap
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.safetensors_header import read_places
from fourstroke.worker.config.shard_spec import TensorSlice

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "F8_E4M3": torch.float8_e4m3fn}


class SafetensorsFile:
    def __init__(self, path: Path, stack: ExitStack) -> None:
        """The file stays open until `stack` closes."""
        self._path = path
        self.places = read_places(path)
        try:
            # Mapped pages would stay resident beside the kernels' own copy.
            self._file: Any = stack.enter_context(safe_open(path, "pt", backend="pread"))
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from None

    def read(self, name: str, cut: TensorSlice | None = None) -> Tensor:
        place = self.places[name]
        if cut is None or list(map(len, cut)) == place.shape:
            whole: Tensor = self._file.get_tensor(name)
            return whole
        dtype = DTYPES[place.dtype]
        own = torch.empty(*map(len, cut), dtype=dtype)
        self._copy(name, cut, own.view(torch.uint8).numpy().view(f"u{dtype.itemsize}"))
        return own

    def _copy(self, name: str, cut: TensorSlice, words: np.ndarray[Any, Any]) -> None:
        """Maps just this tensor, and only meanwhile. Pages outside the slice are never touched."""
        _, _, shape, start, end = self.places[name]
        skipped = start % mmap.ALLOCATIONGRANULARITY
        with (
            self._path.open("rb") as file,
            mmap.mmap(
                file.fileno(), end - start + skipped, access=mmap.ACCESS_READ, offset=start - skipped
            ) as view,
        ):
            runs = tuple(slice(run.start, run.stop) for run in cut)
            words[...] = np.frombuffer(view, words.dtype, offset=skipped).reshape(shape)[runs]
