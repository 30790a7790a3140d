"""A checkpoint's files, from a folder or the Hugging Face Hub."""

import logging
import os
import time
from codecs import BOM_UTF8
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import ModelSettings, cache_folder

if TYPE_CHECKING:
    from tokenizers import Tokenizer

log = logging.getLogger(__name__)

DEMO_NAME = "fourstroke-demo"
DEMO_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHT_INDEX = "model.safetensors.index.json"
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    WEIGHT_INDEX,
)


def demo_folder() -> Path:
    """The name carries the format version: a build that differs gets a folder of its own."""
    return cache_folder() / "demo-v1"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    on_hub: bool = False

    @classmethod
    def open(cls, settings: ModelSettings) -> "Checkpoint":
        """Find the model's small files, fetching them if need be. Weights wait for `weight_files`."""
        model = settings.model
        if model is None:
            _wait_for_demo()
            return cls(DEMO_NAME, demo_folder())
        if Path(model).expanduser().is_dir():
            checkpoint = cls(model, Path(model).expanduser())
        elif model.startswith(("/", ".", "~")) or Path(model).exists():
            raise StartupError(f"The model {model} is not a folder.")
        else:
            checkpoint = cls(model, _download(model, settings.revision, SMALL_FILES), on_hub=True)
        checkpoint.require("config.json")
        return checkpoint

    def require(self, name: str) -> Path:
        if not (self.folder / name).is_file():
            offline = " on this machine, and HF_HUB_OFFLINE is set" if self.on_hub and is_offline() else ""
            raise StartupError(f"The model {self.name} has no {name}{offline}.")
        return self.folder / name

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if the checkpoint has no such file."""
        path = self.folder / name
        try:
            content = orjson.loads(path.read_bytes().removeprefix(BOM_UTF8)) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.read_json("config.json")

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        return self.read_json("generation_config.json")

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.read_json("tokenizer_config.json")

    def load_tokenizer(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        path = self.require("tokenizer.json")
        try:
            tokenizer: Tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot read {path}: {error}.") from None
        return tokenizer

    def count_text_tokens(self) -> int:
        """Ids from here on only pad the embedding: they have no text and must never be sampled."""
        self.require("tokenizer.json")
        described = self.read_json("tokenizer.json")
        vocabulary = described["model"]["vocab"]
        last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
        return int(max([last, *(token["id"] for token in described.get("added_tokens", ()))])) + 1

    def weight_files(self) -> list[Path]:
        shards = sorted(set(self.read_json(WEIGHT_INDEX).get("weight_map", {}).values()))
        names = shards or ["model.safetensors"]
        if self.on_hub and not all((self.folder / name).exists() for name in names):
            # A snapshot's folder is named after its commit, so the weights match the config.
            _download(self.name, self.folder.name, names, show_progress=True)
        return [self.require(name) for name in names]


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def _wait_for_demo() -> None:
    if not demo_folder().exists():
        log.info("Waiting for a worker to build the demo model in %s", demo_folder())
    while not demo_folder().exists():
        time.sleep(0.2)


def _download(model: str, revision: str | None, names: Sequence[str], show_progress: bool = False) -> Path:
    from huggingface_hub import errors, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars  # type: ignore[attr-defined]

    (enable_progress_bars if show_progress else disable_progress_bars)()
    try:
        if not is_offline():
            return Path(snapshot_download(model, revision=revision, allow_patterns=list(names)))
        if isinstance(cached := try_to_load_from_cache(model, "config.json", revision=revision), str):
            return Path(cached).parent
    except (errors.HFValidationError, errors.RepositoryNotFoundError) as error:
        gated = isinstance(error, errors.GatedRepoError)
        problem = (
            "is gated: set HF_TOKEN" if gated else "is neither a folder nor a model on the Hugging Face Hub"
        )
        raise StartupError(f"The model {model} {problem}.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"The model {model} has no revision {revision}.") from None
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"The model {model} is not a folder, and the Hub did not supply it: {cause}"
        ) from None
    raise StartupError(
        f"The model {model} is not on this machine, and HF_HUB_OFFLINE forbids downloading it."
    )
