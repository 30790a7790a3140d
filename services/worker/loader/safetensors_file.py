"""One safetensors file, from which a slice of a tensor can be read without the rest."""

import mmap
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
    def __init__(self, path: Path) -> None:
        self._path = path
        self.places = read_places(path)
        try:
            with safe_open(path, "pt", backend="pread"):
                pass  # the library has checked the header against the file
        except (OSError, SafetensorError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from None

    def read(self, name: str, cut: TensorSlice | None = None) -> Tensor:
        """Threads may call this side by side: it holds no lock while it waits for the disk or copies."""
        place = self.places[name]
        cut, dtype = cut or tuple(map(range, place.shape)), DTYPES[place.dtype]
        own = torch.empty(*map(len, cut), dtype=dtype)
        if not own.numel():
            return own
        words = own.view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
        first, last = (int(np.ravel_multi_index([run[end] for run in cut], place.shape)) for end in (0, -1))
        try:
            if last - first + 1 == words.size:
                self._read_run(place.start + first * dtype.itemsize, words)
            else:
                self._copy(name, cut, words)
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {name} from {self._path}: {error}.") from None
        return own

    def _read_run(self, start: int, words: np.ndarray[Any, Any]) -> None:
        with self._path.open("rb") as file:
            file.seek(start)
            if file.readinto(words.data) < words.nbytes:
                raise ValueError("the file has become shorter")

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
