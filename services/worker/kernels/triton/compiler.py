"""Compiles recorded launches for a GPU that need not be present, and reads what each asks of it."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from fourstroke.worker.config.families import KIB, Family
from fourstroke.worker.kernels.triton.meta_device import Launch

WARP = 32
REGISTERS_PER_PROGRAM = 65536
TENSOR_MEMORY_COLUMNS = 512  # on sm100
MATRIX_INSTRUCTIONS = {"tcgen05.mma": "tcgen05", "wgmma.mma_async": "wgmma", "mma.sync": "mma.sync"}


@dataclass(frozen=True)
class Build:
    name: str
    variant: str
    shared_bytes: int = 0
    registers: int = 0  # of each thread
    spill_bytes: int = 0
    instructions: tuple[str, ...] = ()
    problem: str = ""  # why it cannot run


class _AbsentDriver:
    """What Triton asks of a driver before it compiles. It keeps kernels by device, so each target is one."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self._capability, WARP)

    def get_current_device(self) -> int:
        return self._capability

    def get_current_stream(self, device: int) -> None:
        return None


def build(launch: Launch, family: Family) -> Build:
    """Takes the path of a real launch, short of the launch, so a worker finds the result in Triton's cache.

    The process can launch nothing afterwards.
    """
    triton.runtime.driver.set_active(_AbsentDriver(family.capability))
    try:
        compiled = launch.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.options)
    except Exception as error:  # the front end, the passes and ptxas share no base class
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        last_line = (str(cause).strip() or repr(cause)).splitlines()[-1]
        return Build(launch.name, describe(launch), problem=f"it does not compile: {last_line}")
    registers, spill_bytes = _read_usage(compiled.asm["cubin"])
    ptx, metadata = compiled.asm["ptx"], compiled.metadata
    instructions = tuple(name for mark, name in MATRIX_INSTRUCTIONS.items() if mark in ptx)
    problem = ""
    if metadata.shared > family.shared_bytes:
        problem = f"it needs {metadata.shared / KIB:.0f} of {family.shared_bytes // KIB} KiB of shared memory"
    elif registers * WARP * metadata.num_warps > REGISTERS_PER_PROGRAM:
        problem = f"its {metadata.num_warps} warps need more than {REGISTERS_PER_PROGRAM} registers"
    elif (metadata.tmem_size or 0) > TENSOR_MEMORY_COLUMNS:
        problem = (
            f"it needs {metadata.tmem_size} columns of tensor memory, and may use {TENSOR_MEMORY_COLUMNS}"
        )
    elif not family.fp8 and "e4m3" in ptx:
        problem = "it has FP8 instructions"
    return Build(
        launch.name, describe(launch), metadata.shared, registers, spill_bytes, instructions, problem
    )


def describe(launch: Launch) -> str:
    """Enough to tell a kernel's variants apart."""
    arguments, words = launch.arguments, []
    if launch.name == "matmul":
        shape, scaled = arguments["S"], arguments["w_scales"] is not None
        words.append(f"{shape.outputs}x{shape.inputs}")
        if not shape.packing:
            words.append("w8a8" if arguments["x_scales"] is not None else "w8" if scaled else "")
    elif "WIDTH" in arguments:
        words.append(str(arguments["WIDTH"]))
    if packing := getattr(arguments.get("S"), "packing", None):
        words.append(f"{'fp' if packing.floating else 'int'}{packing.bits}")
    if tile := arguments.get("TILE"):
        words.append(f"tile {tile.rows}x{tile.columns}")
    words += [word for name, word in _OPTIONAL.get(launch.name, {}).items() if arguments[name] is not None]
    return " ".join(filter(None, words))


# Arguments that may be None, and what a kernel does if they are not.
_OPTIONAL = {
    "matmul": {"pairs": "experts", "tiles": "sorted"},
    "project_down": {"tiles": "sorted"},
    "route": {"counts": "sorted"},
    "rms_norm": {"residual": "add", "codes": "to FP8"},
    "write_caches": {"key_cache": "index"},
    "absorbed_attention": {"entries": "sparse"},
    "expanded_attention": {"marks": "masked"},
    "select_best": {"topk_scores": "first round", "labels": "second round"},
    "prepare_rows": {"scales": "to FP8"},
    "combine": {"weights": "experts"},
}


def _read_usage(cubin: bytes) -> tuple[int, int]:
    """Registers and stack bytes. These kernels put nothing on the stack but spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", report))
    return int(usage["REG"]), int(usage["STACK"])
