"""The demo model: SmolLM2 rewritten in GLM-5.2's architecture. Importing this loads no torch."""

import logging
import shutil
from pathlib import Path

from filelock import FileLock

from fourstroke.common.checkpoint import DEMO_SOURCE, Checkpoint, demo_folder
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings

log = logging.getLogger(__name__)

_NO_FLAGS = ModelSettings()


def ensure_demo(settings: ModelSettings = _NO_FLAGS) -> Path:
    """Build the demo model unless it is there. Its folder appears whole or not at all."""
    folder = demo_folder()
    if folder.exists():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build(folder, settings)
    except OSError as error:
        raise StartupError(
            f"Cannot build the demo model in {folder}: {error}. FOURSTROKE_CACHE_DIR names another place."
        ) from None
    return folder


def fetch_source(settings: ModelSettings = _NO_FLAGS) -> Checkpoint:
    """Only the flags for downloads count, since all later starts share what is built."""
    wanted = ModelSettings(model=DEMO_SOURCE, download_dir=settings.download_dir, hf_token=settings.hf_token)
    try:
        source = Checkpoint.open(wanted)
        source.require("tokenizer.json")
        source.weight_files()
    except StartupError as error:
        raise StartupError(f"Cannot build the demo model. {error}") from None
    return source


def _build(folder: Path, settings: ModelSettings) -> None:
    log.info("Building the demo model from %s, once, in %s", DEMO_SOURCE, folder)
    source = fetch_source(settings)

    from fourstroke.worker.tools.demo.files import write_demo

    unfinished = folder.with_suffix(".partial")
    shutil.rmtree(unfinished, ignore_errors=True)  # left by a build that was killed
    unfinished.mkdir()
    try:
        write_demo(source, unfinished)
        unfinished.rename(folder)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
