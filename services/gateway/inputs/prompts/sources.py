"""Where a checkpoint's chat templates come from."""

from pathlib import Path
from typing import Any

from fourstroke.common.checkpoint import TOOL_TEMPLATE, Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.formats import FORMATS


def find_sources(checkpoint: Checkpoint, chosen: str | None) -> dict[str, str]:
    """By name. As in transformers, template files replace whatever the tokenizer's config has."""
    if chosen:
        is_text = "{{" in chosen or "{%" in chosen
        return {"default": chosen if is_text else _read_source(Path(chosen).expanduser())}
    paths = {
        "default": checkpoint.path("chat_template.jinja"),
        "tool_use": checkpoint.path(TOOL_TEMPLATE),
    }
    if found := {name: _read_source(path) for name, path in paths.items() if path.exists()}:
        return found
    stated: Any = checkpoint.tokenizer_config.get("chat_template") or {}
    if isinstance(stated, list) and all(isinstance(named, dict) for named in stated):
        stated = {str(named.get("name")): named.get("template") for named in stated}
    sources = stated if isinstance(stated, dict) else {"default": stated}
    if not all(isinstance(source, str) for source in sources.values()):
        raise StartupError("chat_template in tokenizer_config.json is neither a text nor named templates.")
    for each in () if sources else FORMATS:
        if checkpoint.config.get("model_type") in each.model_types:
            return {"default": each.template}
    return sources


def _read_source(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")  # a byte order mark would begin every prompt
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read the chat template {path}: {error}.") from None
