"""`fourstroke kernels`: compile a model's Triton kernels without a GPU, and report what each needs."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import option, several
from fourstroke.worker.config.backend import PDL_CAPABILITY
from fourstroke.worker.config.families import FAMILIES, KIB
from fourstroke.worker.config.probe import has_triton
from fourstroke.worker.config.settings import StepSettings

if TYPE_CHECKING:
    from fourstroke.worker.kernels.triton.compiler import Build

_ROW = "{:<22}{:<48}{:>11}{:>11}{:>9}  {}"


@dataclass(frozen=True)
class KernelsSettings(StepSettings):
    arch: tuple[str, ...] = option(
        ("sm80", "sm89", "sm90", "sm100", "sm120"), several, f"families of GPU, of {', '.join(FAMILIES)}"
    )
    only: tuple[str, ...] = option((), several, "names of the kernels to compile; if absent, all")


def run(settings: KernelsSettings) -> None:
    _check(settings)
    checkpoint = Checkpoint.open(settings)
    os.environ.pop("TRITON_INTERPRET", None)  # read when Triton is imported
    from fourstroke.worker.tools.builds import build_all
    from fourstroke.worker.tools.survey import survey

    failures = []
    for family in (FAMILIES[name] for name in settings.arch):
        if settings.enable_pdl and family.capability >= PDL_CAPABILITY:
            family = replace(family, pdl=True)
        launches = sorted(survey(checkpoint, settings, family), key=lambda launch: launch.name)
        names = dict.fromkeys(launch.name for launch in launches)
        if unknown := [name for name in settings.only if name not in names]:
            raise StartupError(f"This model launches no kernel {unknown[0]}; it has {', '.join(names)}.")
        launches = [launch for launch in launches if launch.name in (settings.only or names)]
        print(f"\n{family.name}: {len(launches)} kernels, {family.shared_bytes // KIB} KiB of shared memory")
        print(_ROW.format("kernel", "variant", "shared KiB", "registers", "spill B", "matrix instruction"))
        for build in build_all(launches, family):
            print(_format(build), flush=True)
            if build.problem:
                failures.append(f"{build.name} ({build.variant}) on {family.name}: {build.problem}")
    if failures:
        raise StartupError("These kernels cannot run:\n  " + "\n  ".join(failures))


def _check(settings: KernelsSettings) -> None:
    if settings.model is None:
        raise StartupError("Name a model: a Hugging Face id, or a folder that holds its config.json.")
    if not settings.arch or any(name not in FAMILIES for name in settings.arch):
        raise StartupError(
            f"--arch cannot be {','.join(settings.arch)!r}: expected some of {', '.join(FAMILIES)}."
        )
    if not has_triton():
        raise StartupError("The triton package is not installed; it exists for Linux only.")


def _format(build: "Build") -> str:
    figures = f"{build.shared_bytes / KIB:.1f}", build.registers, build.spill_bytes
    row = _ROW.format(build.name, build.variant, *figures, "+".join(build.instructions) or "-")
    return f"{row}  CANNOT RUN" if build.problem else row
