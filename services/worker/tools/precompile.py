"""Fills Triton's cache while a worker loads its weights.

The compiler runs in a fresh process that sees no GPU, because one that has started CUDA cannot safely fork.
"""

import contextlib
import hashlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.settings import cache_folder
from fourstroke.worker.config.engine import EngineConfig
from fourstroke.worker.config.families import Family
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import StepSettings

log = logging.getLogger(__name__)


class CompileJob(NamedTuple):
    checkpoint: Checkpoint
    settings: StepSettings
    family: Family
    capability: int  # the card's, which may be above that of its tiles
    receipt: Path  # exists once all is compiled


def precompile(checkpoint: Checkpoint, settings: StepSettings, engine_config: EngineConfig) -> Iterable[str]:
    """Starts compiling at once. Going through the result waits for each kernel, and gives its name."""
    family, gpu = engine_config.backend.family, engine_config.backend.gpu
    if family is None or gpu is None:
        return ()
    receipt = _receipt(engine_config, settings)
    if receipt.exists():
        return ()
    settings = replace(settings, max_model_len=engine_config.cache.max_model_len)
    family = replace(family, processors=gpu.processors)
    job = CompileJob(replace(checkpoint), settings, family, gpu.capability, receipt)
    process = subprocess.Popen(
        [sys.executable, "-c", f"from {__name__} import main; main()"],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    assert process.stdin is not None
    pickle.dump(job, process.stdin)
    process.stdin.flush()
    return _follow(process)


def _follow(process: "subprocess.Popen[bytes]") -> Iterator[str]:
    assert process.stdout is not None
    with process:
        yield from (line.decode().strip() for line in process.stdout)
        status = process.wait()  # before its input closes, which would end it
    if status:
        log.warning("Compiling ahead ended with status %d, so the kernels compile one by one", status)


def _receipt(engine_config: EngineConfig, settings: StepSettings) -> Path:
    """It spares a warm start the search for kernels. One that is out of date costs only time."""
    parts = engine_config.config, engine_config.formats, engine_config.step, engine_config.backend
    decisive = *parts, ParallelConfig.of(settings), engine_config.cache.max_model_len, version("triton")
    digest = hashlib.sha256(repr(decisive).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    folder = os.environ.get("TRITON_CACHE_DIR") or cache_folder() / "triton"
    return Path(folder) / f"precompiled-{digest.hexdigest()[:32]}"


def main() -> None:
    """The compiling process. It reads its job, and ends when the worker's end of that pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it without a traceback
    job: CompileJob = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_worker, daemon=True).start()
    from fourstroke.worker.tools.builds import build_all  # Triton exists on Linux only
    from fourstroke.worker.tools.survey import survey

    launches = survey(job.checkpoint, job.settings, job.family)
    # A kernel that cannot run is left for the worker to name, when it launches it.
    for build in build_all(launches, replace(job.family, capability=job.capability)):
        print(build.name, flush=True)
    with contextlib.suppress(OSError):  # without a cache, the next start compiles again
        job.receipt.touch()


def _end_with_worker() -> None:
    os.read(0, 1)  # `sys.stdin` has a lock, which a forked process would inherit taken
    os._exit(1)
