"""A checkpoint's files, from a folder or the Hugging Face Hub."""

import logging
import time
from codecs import BOM_UTF8
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson

from fourstroke.common import hub
from fourstroke.common.errors import StartupError
from fourstroke.common.overrides import apply_overrides
from fourstroke.common.settings import ModelSettings, cache_folder
from fourstroke.common.tokenizer_files import TokenizerFiles

if TYPE_CHECKING:
    from tokenizers import Tokenizer

log = logging.getLogger(__name__)

DEMO_NAME = "fourstroke-demo"
DEMO_SOURCE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# What SmolLM2's model card advises. At temperature 1 so small a model writes nonsense.
DEMO_SAMPLING = {"temperature": 0.2, "top_p": 0.9}
WEIGHT_FILE = "model.safetensors"
WEIGHT_INDEX = "model.safetensors.index.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
MODELOPT_CONFIG = "hf_quant_config.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
)
SMALL_FILES = (
    *TOKENIZER_FILES,
    "config.json",
    "generation_config.json",
    WEIGHT_INDEX,
    MODELOPT_CONFIG,
    ADAPTER_CONFIG,
)


def demo_folder() -> Path:
    """The name carries the format version: a build that differs gets a folder of its own."""
    return cache_folder() / "demo-v1"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    on_hub: hub.Repository | None = None
    revision: str | None = None
    overrides: Mapping[str, Any] | None = None  # of config.json
    tokenizer: "Checkpoint | None" = None  # holds the TOKENIZER_FILES instead

    @classmethod
    def open(cls, settings: ModelSettings) -> "Checkpoint":
        """Find the model's small files, fetching them if need be. Weights wait for `weight_files`."""
        if settings.model is None:
            _wait_for_demo()
            checkpoint = cls(DEMO_NAME, demo_folder())
        else:
            checkpoint = cls._find("model", settings.model, settings.revision, settings)
            checkpoint._refuse_adapter()
            checkpoint.require("config.json")
        return replace(checkpoint, overrides=settings.hf_overrides, tokenizer=cls._find_tokenizer(settings))

    @classmethod
    def _find_tokenizer(cls, settings: ModelSettings) -> "Checkpoint | None":
        """None if it is the model's own."""
        name, revision = settings.tokenizer or settings.model, settings.tokenizer_revision
        if name is None or (name == settings.model and revision in (None, settings.revision)):
            found = None
        else:
            found = cls._find("tokenizer", name, revision, settings)
        if revision and (name is None or (found and not found.on_hub)):
            raise StartupError("--tokenizer-revision needs a tokenizer on the Hugging Face Hub.")
        return found

    @classmethod
    def _find(cls, role: str, name: str, revision: str | None, settings: ModelSettings) -> "Checkpoint":
        if Path(name).expanduser().is_dir():
            return cls(name, Path(name).expanduser())
        if name.startswith(("/", ".", "~")) or Path(name).exists():
            raise StartupError(f"The {role} {name} is not a folder.")
        cache_dir = Path(settings.download_dir).expanduser().absolute() if settings.download_dir else None
        source = hub.Repository(name, role, cache_dir, settings.hf_token)
        return cls(name, hub.fetch_snapshot(source, revision, SMALL_FILES), source, revision)

    def path(self, name: str) -> Path:
        return self._holder(name).folder / name

    def require(self, name: str) -> Path:
        if not self.path(name).is_file():
            holder = self._holder(name)
            offline = (
                " on this machine, and HF_HUB_OFFLINE is set" if holder.on_hub and hub.is_offline() else ""
            )
            role = "model" if holder is self else "tokenizer"
            raise StartupError(f"The {role} {holder.name} has no {name}{offline}.")
        return self.path(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """The file's object, or an empty one if the checkpoint has no such file."""
        path = self.path(name)
        try:
            content = orjson.loads(path.read_bytes().removeprefix(BOM_UTF8)) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object.")
        return content

    @cached_property
    def config(self) -> dict[str, Any]:
        return apply_overrides(self.read_json("config.json"), self.overrides or {})

    @property
    def generation_file(self) -> str:
        """Older checkpoints keep their generation settings in config.json."""
        return "generation_config.json" if self._has("generation_config.json") else "config.json"

    @cached_property
    def generation_config(self) -> dict[str, Any]:
        # Applied here, the demo's defaults also reach a folder that an earlier release built.
        is_demo = self.folder.resolve() == demo_folder().resolve()
        file = self.generation_file
        stated = self.config if file == "config.json" else self.read_json(file)
        return (DEMO_SAMPLING if is_demo else {}) | stated

    @cached_property
    def tokenizer_config(self) -> dict[str, Any]:
        return self.read_json("tokenizer_config.json")

    @cached_property
    def tokenizer_files(self) -> TokenizerFiles:
        return TokenizerFiles(self)

    def load_tokenizer(self, described: dict[str, Any] | None = None) -> "Tokenizer":
        from tokenizers import Tokenizer

        path, described = self.require("tokenizer.json"), described or self.tokenizer_files.describe()
        try:
            tokenizer: Tokenizer = Tokenizer.from_buffer(orjson.dumps(described))
        except Exception as error:  # the library raises nothing narrower
            raise StartupError(f"Cannot read {path}: {error}.") from None
        for token in described["added_tokens"]:
            # The library numbers added tokens in order, whatever the file says.
            if (found := tokenizer.token_to_id(token["content"])) != token["id"]:
                raise StartupError(
                    f"{path} gives {token['content']!r} the id {token['id']}, but its place implies {found}."
                )
        return tokenizer

    def count_text_tokens(self) -> int:
        """Ids from here on only pad the embedding: they have no text and must never be sampled."""
        return self._token_counts[1]

    def count_plain_tokens(self) -> int:
        """From here on, ids are added tokens or padding, whose weights may be untrained."""
        return self._token_counts[0]

    @cached_property
    def _token_counts(self) -> tuple[int, int]:
        described = self.tokenizer_files.describe()
        vocabulary, added = described["model"]["vocab"], {token["id"] for token in described["added_tokens"]}
        ids = set(vocabulary.values() if isinstance(vocabulary, dict) else range(len(vocabulary)))
        return max(ids - added, default=0) + 1, max(ids | added) + 1

    @property
    def has_weights(self) -> bool:
        """A folder with only a config is enough for planning."""
        return bool(self.on_hub) or any(self.folder.glob("*.safetensors"))

    def weight_files(self) -> list[Path]:
        """Tools that save again in the other form leave the earlier file or index behind."""
        chosen = self.config.get("transformers_weights")
        if chosen not in (None, WEIGHT_FILE, WEIGHT_INDEX):
            raise StartupError(f"config.json has transformers_weights {chosen!r}, which is not supported.")
        shards = [] if chosen == WEIGHT_FILE else self._list_shards()
        if self.on_hub and not (self._has(WEIGHT_FILE) or (shards and all(map(self._has, shards)))):
            # A snapshot's folder is named after its commit, so the weights match the config.
            hub.fetch_weights(self.on_hub, self.folder, list(dict.fromkeys([WEIGHT_FILE, *shards])))
        if self._has(WEIGHT_FILE) and WEIGHT_FILE not in shards and chosen != WEIGHT_INDEX:
            if any(map(self._has, shards)):
                raise StartupError(
                    f"The model {self.name} has both {WEIGHT_FILE} and the shards of {WEIGHT_INDEX}, and "
                    "either may be left from an earlier save; remove the one that is."
                )
            shards = []
        files = [self.require(name) for name in shards or [WEIGHT_FILE]]
        if self.on_hub:
            hub.remember_revision(self.folder, self.revision)
        return files

    def _list_shards(self) -> list[str]:
        files = self.read_json(WEIGHT_INDEX).get("weight_map", {})
        if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
            raise StartupError(f"{self.folder / WEIGHT_INDEX} needs weight_map, from tensors to file names.")
        return sorted(set(files.values()))

    def _refuse_adapter(self) -> None:
        """transformers would apply it, and nothing says whether the weights beside it already contain it."""
        if not self._has(ADAPTER_CONFIG):
            return
        if self.on_hub:
            hub.fetch_weights(self.on_hub, self.folder, ADAPTER_WEIGHTS)
        if found := next(filter(self._has, ADAPTER_WEIGHTS), None):
            raise StartupError(
                f"The model {self.name} has an adapter ({ADAPTER_CONFIG} and {found}), which is not applied; "
                f"merge it into {WEIGHT_FILE} or its shards, and remove those two files."
            )

    def _holder(self, name: str) -> "Checkpoint":
        return self.tokenizer if self.tokenizer and name in TOKENIZER_FILES else self

    def _has(self, name: str) -> bool:
        return (self.folder / name).exists()


def _wait_for_demo() -> None:
    if not demo_folder().exists():
        log.info("Waiting for a worker to build the demo model in %s", demo_folder())
    while not demo_folder().exists():
        time.sleep(0.2)
