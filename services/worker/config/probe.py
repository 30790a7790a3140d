"""Finds the GPU. Torch is imported only if the NVIDIA driver is installed, since that takes seconds."""

import ctypes
import importlib.metadata
import importlib.util
import os
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int  # 10 * major + minor
    shared_bytes: int  # the most that one program may use
    processors: int
    memory_bytes: int
    visible: int = 1  # GPUs that this process sees


class NoGpu(Exception):
    """The message says what is missing."""


def interpreting() -> bool:
    """Whether Triton will run kernels on the CPU. These are the spellings that it accepts."""
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def triton_version() -> tuple[int, ...]:
    """Major and minor, or nothing if it is not installed."""
    installed = next(iter(importlib.metadata.distributions(name="triton")), None)
    return tuple(map(int, installed.version.split(".")[:2])) if installed else ()


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def select_gpu(number: int) -> None:
    """Make it this process's own. If there is no such GPU, the engine config says so."""
    if has_driver() and not interpreting():
        import torch

        if number < torch.cuda.device_count():
            torch.cuda.set_device(number)


def find_gpu() -> Gpu:
    if not has_driver():
        raise NoGpu("there is no NVIDIA driver")
    import torch

    if torch.version.cuda is None:
        raise NoGpu(f"torch {torch.__version__} was built without CUDA")
    if not torch.cuda.is_available():
        raise NoGpu(f"no GPU is visible, or the driver is too old for CUDA {torch.version.cuda}")
    _check_build_tools()
    card = torch.cuda.get_device_properties(torch.cuda.current_device())
    return Gpu(
        card.name,
        10 * card.major + card.minor,
        card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
        card.multi_processor_count,
        card.total_memory,
        torch.cuda.device_count(),
    )


def _check_build_tools() -> None:
    """Triton builds a C extension at its first launch, which comes only after the weights have loaded."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise NoGpu("Triton needs a C compiler to launch kernels, and neither gcc nor clang is on PATH")
    scheme = sysconfig.get_default_scheme()  # Debian's own points into /usr/local, where Triton does not look
    own = sysconfig.get_path("include", "posix_prefix" if scheme == "posix_local" else scheme)
    added = [folder for name in ("CPATH", "C_INCLUDE_PATH") for folder in os.getenv(name, "").split(":")]
    if not any(Path(folder, "Python.h").is_file() for folder in (own, *added) if folder):
        raise NoGpu(
            f"Triton needs Python's headers to launch kernels, and {own} has no Python.h: install "
            f"python{sysconfig.get_python_version()}-dev, or your system's package like it"
        )
