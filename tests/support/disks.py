"""What Redis servers leave on a disk."""

import contextlib
import json
import shutil
from pathlib import Path

# The append-only file of release 0.1.0's one Redis, with responses in format v1 that last a hundred years,
# and those responses as they were answered. `leaf` continues `middle`, which like `branch` continues `root`.
# `orphan` continues `deleted`. The file also holds the scheduler's records, and a `store: false` request.
_RELEASED = Path(__file__).with_name("stored-v1")
OLD_RESPONSES = json.loads((_RELEASED / "responses.json").read_text())


def restore_old_volume(folder):
    shutil.copytree(_RELEASED / "appendonlydir", folder / "appendonlydir")


def on_disk(folder):
    """The bytes of every file. A rewrite may replace one meanwhile, and then all are read again."""
    while True:
        with contextlib.suppress(FileNotFoundError):
            paths = sorted(folder.rglob("*"))
            content = b"".join(path.read_bytes() for path in paths if path.is_file())
            if paths == sorted(folder.rglob("*")):
                return content
