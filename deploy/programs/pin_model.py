#!/usr/bin/env python3
"""Keeps a deployment's services at the commit that its first start found on the Hugging Face Hub.

  pin-model run COMMAND...    runs a service at that commit
  pin-model share HOST:PORT   serves that commit's small files to pods that have another disk
  pin-model fetch URL         copies them from there

The pin is the Hub cache's own reference, such as refs/main. A service that is given a commit never moves it.
"""

import io
import logging
import os
import re
import signal
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import httpx2
from filelock import FileLock
from huggingface_hub import constants

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.hosts import split_address
from fourstroke.common.logs import configure_logging
from fourstroke.common.settings import DEMO_NAME, ModelSettings, load

log = logging.getLogger("fourstroke.pin_model")

CACHE = Path(os.environ.get("FOURSTROKE_DOWNLOAD_DIR") or constants.HF_HUB_CACHE).expanduser()
RETRY_SECONDS = 2


@dataclass(frozen=True)
class Pin:
    repository: str
    revision: str
    variable: str  # which gives the revision to a service

    @property
    def folder(self) -> Path:
        return CACHE / f"models--{self.repository.replace('/', '--')}"

    @property
    def reference(self) -> Path:
        return self.folder / "refs" / self.revision

    @property
    def is_explicit(self) -> bool:
        return bool(re.fullmatch(r"[0-9a-f]{40}", self.revision))

    @property
    def commit(self) -> str | None:
        if self.is_explicit:
            return self.revision
        return self.reference.read_text() if self.reference.exists() else None

    @property
    def archive(self) -> str:
        return f"{self.folder.name}@{self.revision.replace('/', '--')}.zip"


def find_pins() -> list[Pin]:
    """A folder and the demo model need none."""
    model, revision, tokenizer, tokenizer_revision = (
        os.environ.get(f"FOURSTROKE_{name}")
        for name in ("MODEL", "REVISION", "TOKENIZER", "TOKENIZER_REVISION")
    )
    named = [(model, revision, "FOURSTROKE_REVISION")]
    if tokenizer_revision or tokenizer != model:
        name = tokenizer or (model if tokenizer_revision else None)
        named.append((name, tokenizer_revision, "FOURSTROKE_TOKENIZER_REVISION"))
    return [
        Pin(name, revision or "main", variable)
        for name, revision, variable in named
        if name and name != DEMO_NAME and not name.startswith(("/", ".", "~")) and not Path(name).exists()
    ]


def pinned_environment(pins: list[Pin]) -> dict[str, str]:
    return dict(os.environ) | {pin.variable: commit for pin in pins if (commit := pin.commit)}


def download(pins: list[Pin]) -> None:
    """The small files, and with them a reference for each pin that has none yet."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / "pin-model.lock"):  # or services that start together could find two commits
        Checkpoint.open(load(ModelSettings, pinned_environment(pins)))


def run(pins: list[Pin], command: list[str]) -> None:
    if not all(pin.commit for pin in pins):
        download(pins)
    for pin in pins:
        log.info("Keeping %s at %s; %s names another commit", pin.repository, pin.commit, pin.variable)
    os.execvpe(command[0], command, pinned_environment(pins))


def share(pins: list[Pin], address: str) -> None:
    with tempfile.TemporaryDirectory() as shared:
        if not all(pin.commit and (pin.folder / pin.archive).exists() for pin in pins):
            download(pins)
            for pin in pins:
                _write_whole(pin.folder / pin.archive, _pack(pin))
        for pin in pins:
            log.info("Sharing %s at %s", pin.repository, pin.commit)
            Path(shared, pin.archive).symlink_to(pin.folder / pin.archive)
        host, port = split_address(address)
        ThreadingHTTPServer(
            (host, int(port)), partial(SimpleHTTPRequestHandler, directory=shared)
        ).serve_forever()


def _pack(pin: Pin) -> bytes:
    """In the order of unpacking: a snapshot counts as whole once it has its config and a reference."""
    files = [path for path in (pin.folder / "snapshots" / str(pin.commit)).rglob("*") if path.is_file()]
    files.sort(key=lambda path: (path.name == "config.json", path.name == "tokenizer.json"))
    with ZipFile(packed := io.BytesIO(), "w") as archive:
        for path in files if pin.is_explicit else [*files, pin.reference]:
            archive.write(path, path.relative_to(pin.folder))
    return packed.getvalue()


def fetch(pins: list[Pin], url: str) -> None:
    for pin in pins:
        if pin.is_explicit and not constants.HF_HUB_OFFLINE:
            continue  # as a worker that moves to new weights alone
        with ZipFile(io.BytesIO(_wait_for(pin, url))) as archive:
            for name in archive.namelist():
                if name.startswith("/") or ".." in Path(name).parts:
                    raise StartupError(f"{url} sent a file that lies outside {pin.folder}.")
                if name.startswith("refs/") or not (pin.folder / name).exists():
                    _write_whole(pin.folder / name, archive.read(name))


def _wait_for(pin: Pin, url: str) -> bytes:
    while True:
        try:
            reply = httpx2.get(f"{url}/{pin.archive}", timeout=30, trust_env=False)
            if reply.is_success:
                return reply.content
            cause = "it has another FOURSTROKE_MODEL or FOURSTROKE_REVISION"
        except httpx2.TransportError as error:
            cause = str(error) or type(error).__name__
        log.warning("Waiting for %s to share %s at %s: %s", url, pin.repository, pin.revision, cause)
        time.sleep(RETRY_SECONDS)


def _write_whole(path: Path, content: bytes) -> None:
    """Other pods may be reading this volume."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (written := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(content)
    written.replace(path)


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # process 1 would ignore it
    try:
        configure_logging("pin-model", load(ModelSettings, os.environ))
        match sys.argv[1:]:
            case ["run", *command] if command:
                run(find_pins(), command)
            case ["share", address]:
                share(find_pins(), address)
            case ["fetch", url]:
                fetch(find_pins(), url)
            case _:
                sys.exit(__doc__)
    except (StartupError, OSError) as error:
        print(f"pin-model: {error}", file=sys.stderr)
        sys.exit(StartupError.EXIT_STATUS)


if __name__ == "__main__":
    main()
