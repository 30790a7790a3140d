"""Downloads from the Hugging Face Hub into a cache, which a faulty Hub or disk must never spoil.

The Hub's client reads its variables when it is imported, so that waits until logging has set them.
"""

import contextlib
import logging
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from fourstroke.common.errors import StartupError

log = logging.getLogger(__name__)

T = TypeVar("T")

THREADS = 8
# Seconds before each further try. Weights may be hours into their download, so they outlast an outage.
PAUSES = (1, 2, 4)
WEIGHT_PAUSES = (*PAUSES, 15, 30, *[60] * 10)
GB = 1e9
# For each role, a snapshot counts as cached once it has this file. So they come last, in this order.
_KEY_FILES = {"tokenizer": "tokenizer.json", "model": "config.json"}


class HubFault(Exception):
    """The Hub did not answer, or answered with an error that may pass."""


@dataclass(frozen=True)
class Repository:
    name: str
    role: str = "model"  # or tokenizer
    cache_dir: Path | None = None  # None for the Hub's usual cache
    token: str | bool | None = field(default=None, repr=False)  # as the Hub's client takes it

    def __str__(self) -> str:
        return f"The {self.role} {self.name}"

    @property
    def folder(self) -> Path:
        from huggingface_hub import constants
        from huggingface_hub.file_download import repo_folder_name

        cache = self.cache_dir or Path(constants.HF_HUB_CACHE).expanduser()
        return cache / repo_folder_name(repo_id=self.name, repo_type="model")


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def fetch_snapshot(source: Repository, revision: str | None, names: Sequence[str]) -> Path:
    """The folder of the revision's commit, with those of `names` that it has; or else the cached one."""
    from huggingface_hub import constants, errors, model_info, try_to_load_from_cache

    with _naming_refusals(source, revision):
        found = try_to_load_from_cache(source.name, _KEY_FILES[source.role], source.cache_dir, revision)
        cached = Path(found).parent if isinstance(found, str) else None
        if is_offline():
            if cached is None:
                raise StartupError(
                    f"{source} is not on this machine, and HF_HUB_OFFLINE forbids downloading it."
                )
            return cached
        pauses = () if cached else PAUSES
        try:
            ask = partial(model_info, source.name, revision=revision, token=source.token)
            info = _retrying(partial(ask, timeout=constants.HF_HUB_ETAG_TIMEOUT), pauses)
            folder = source.folder / "snapshots" / str(info.sha)
            listed = {file.rfilename for file in info.siblings or ()}.intersection(names)
            last = _KEY_FILES.values()
            for group in (listed.difference(last), *(listed & {name} for name in last)):
                _download(source, folder, sorted(group), pauses, show_progress=False)
        except (HubFault, errors.HfHubHTTPError) as fault:
            if cached is None or isinstance(fault, errors.RevisionNotFoundError):
                raise
            log.warning(
                "Using the cached copy of %s, since the Hub failed: %s", source.name, _first_line(fault)
            )
            return cached
        # An offline start follows the name of the revision, which must not leave its weights behind.
        named = try_to_load_from_cache(source.name, "config.json", source.cache_dir, revision)
        if not isinstance(named, str) or not any(Path(named).parent.glob("*.safetensors")):
            remember_revision(folder, revision)
        return folder


def fetch_weights(source: Repository, folder: Path, names: Sequence[str]) -> None:
    """Adds those of `names` that the folder's commit has."""
    from huggingface_hub import errors, hf_hub_download

    def missing_bytes(name: str) -> int | None:
        try:
            file = _retrying(
                lambda: hf_hub_download(source.name, name, dry_run=True, **_options(source, folder)),
                WEIGHT_PAUSES,
            )
        except errors.RemoteEntryNotFoundError:
            return None
        return 0 if file.is_cached else file.file_size

    if is_offline():
        return
    with _naming_refusals(source, folder.name):
        try:
            sizes = dict(zip(names, _in_threads(missing_bytes, names), strict=True))
            _remove_partial_files(source.folder)
            needed, free = sum(filter(None, sizes.values())), shutil.disk_usage(folder).free
            if needed > free:
                raise StartupError(
                    f"The weights of {source.name} need {needed / GB:,.1f} GB more, and the disk of {folder} "
                    f"has {free / GB:,.1f} GB free. --download-dir names another place."
                )
            present = [name for name, size in sizes.items() if size is not None]
            _download(source, folder, present, WEIGHT_PAUSES, show_progress=True)
        except HubFault as fault:
            raise StartupError(
                f"The Hub did not supply the weights of {source.name}: {fault} Whole files are kept."
            ) from None


def remember_revision(folder: Path, revision: str | None) -> None:
    """Makes a branch or tag name this snapshot, for starts without the Hub."""
    reference = folder.parents[1] / "refs" / (revision or "main")
    if revision == folder.name or is_offline():
        return
    written = reference.with_name(f".{uuid.uuid4().hex}")
    try:
        if not reference.exists() or reference.read_text() != folder.name:
            reference.parent.mkdir(parents=True, exist_ok=True)
            written.write_text(folder.name)
            written.replace(reference)
    except OSError as error:  # a read-only cache still serves
        log.warning("Cannot update %s: %s", reference, error.strerror)


def _download(
    source: Repository, folder: Path, names: Sequence[str], pauses: Sequence[float], show_progress: bool
) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars  # type: ignore[attr-defined]

    def download(name: str) -> None:
        _retrying(partial(hf_hub_download, source.name, name, **_options(source, folder)), pauses)

    (enable_progress_bars if show_progress else disable_progress_bars)()
    _in_threads(download, names)


def _options(source: Repository, folder: Path) -> dict[str, Any]:
    """Files are asked for by commit, since the client moves the reference of any name that it is given."""
    return {"revision": folder.name, "cache_dir": source.cache_dir, "token": source.token}


def _in_threads(work: Callable[[str], T], names: Sequence[str]) -> list[T]:
    threads = ThreadPoolExecutor(THREADS)
    try:
        return list(threads.map(work, names))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _retrying(call: Callable[[], T], pauses: Sequence[float]) -> T:
    """Raises HubFault once the pauses have run out."""
    remaining = iter(pauses)
    while True:
        try:
            return call()
        except Exception as error:  # the HTTP client's errors share no base with the Hub's
            if _is_final(error):
                raise
            cause = f"{_first_line(error.__cause__ or error).rstrip('.')}."
        if (pause := next(remaining, None)) is None:
            raise HubFault(cause)
        log.warning("The Hub failed, and is tried again in %g s: %s", pause, cause)
        time.sleep(pause)


def _is_final(error: Exception) -> bool:
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code < 500 and error.response.status_code not in (408, 429)
    # A disk's errors have a number. The client's own are OSErrors too, but have none.
    of_disk = isinstance(error, OSError) and bool(error.errno) and not isinstance(error, ConnectionError)
    return of_disk or isinstance(error, errors.HFValidationError | errors.LocalTokenNotFoundError)


def _remove_partial_files(repository: Path) -> None:
    """The client resumes none that a killed process left. It holds a lock on those that it is writing."""
    for partial_file in repository.glob("blobs/*.incomplete"):
        lock = repository.parent / ".locks" / repository.name / f"{partial_file.name.partition('.')[0]}.lock"
        with contextlib.suppress(Timeout), FileLock(lock, timeout=0):
            partial_file.unlink(missing_ok=True)


@contextlib.contextmanager
def _naming_refusals(source: Repository, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise StartupError(f"{source} is gated: give --hf-token, or set HF_TOKEN.") from None
    except errors.LocalTokenNotFoundError:
        raise StartupError("--hf-token has no value, and none is stored: run `hf auth login`.") from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        raise StartupError(
            f"{source} is neither a folder nor a model on the Hugging Face Hub. "
            "A private one needs --hf-token."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{source} has no revision {revision}.") from None
    except HubFault as fault:
        raise StartupError(f"{source} is not a folder, and the Hub did not supply it: {fault}") from None
    except OSError as error:
        raise StartupError(f"Cannot download {source.name}: {_first_line(error)}") from None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
