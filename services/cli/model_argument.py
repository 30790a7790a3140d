"""The model that a command line means. No slip may serve the demo instead, or make its path a key."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from fourstroke.cli.vllm_flags import detached_values
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import DEMO_NAME, ModelSettings, flag_name, is_list, variable_name

_PATH_OR_HUB_ID = re.compile(r"[\w.~-]*/[\w.~@/ -]*")
_BASE64 = re.compile(r"(?=.*[a-z])(?=.*[A-Z])[a-zA-Z0-9/]{20,}")  # a random key can hold slashes too
_PLAINLY_A_PATH = re.compile(r"[.~]*/.*/")
_REAL_MODELS = re.compile(r"glm|deepseek|qwen|llama", re.IGNORECASE)


def take_model(flags: dict[str, Any]) -> dict[str, Any]:
    """The parsed flags, with the word MODEL as --model."""
    if (model := flags.pop("model_argument", None)) is None:
        return flags
    if not model.strip():
        raise StartupError("MODEL is empty, as an unset shell variable would leave it.")
    if model.startswith("--"):  # only its first word is shown, because the rest could be a secret
        raise StartupError(f"{model.split()[0]} and its value must be separate words.")
    if flags.setdefault("model", model) != model:
        raise StartupError("MODEL and --model name different models; give only one.")
    return flags


def check_model_is_meant(
    arguments: Sequence[str], settings: ModelSettings, environment: Mapping[str, str]
) -> None:
    """For a command line in which no model was found."""
    variable = environment.get(variable_name("model"))
    named = bool(variable)
    options = {flag_name(option.name): option for option in fields(settings)}
    for flag, values in detached_values(arguments):
        option = options.get(flag.partition(".")[0])
        if values and _has_swallowed(option, values, named):
            raise StartupError(
                f"{flag} has swallowed {_describe(values[-1], option)}, which looks like the model. "
                f"Put the model before the flags, or write {flag}=VALUE."
            )
    if named:
        return
    cure = f"Name the model, or {DEMO_NAME} if you mean the demo."
    for name in getattr(settings, "served_model_name", ()):
        if variable is not None or "/" in name or _REAL_MODELS.search(name):
            cause = "No model is named" if variable is None else f"{variable_name('model')} is empty"
            raise StartupError(f"{cause}, so the demo model would be served as {name!r}. {cure}")
    if settings.revision:
        raise StartupError(f"--revision {settings.revision} is given, but no model. {cure}")


def _has_swallowed(option: Field[Any] | None, values: Sequence[str], named: bool) -> bool:
    """`option` is None for a flag of vLLM's that is ignored. `named` says that a variable names a model."""
    last = values[-1]
    # Unlike Path's methods, these never raise, whatever a key holds.
    if os.path.isfile(os.path.expanduser(f"{last}/config.json")):  # noqa: PTH111, PTH113
        return True
    if option and not is_list(option) and not option.metadata["secret"]:
        return False  # its one value may well be a path
    resembles = bool(_PATH_OR_HUB_ID.fullmatch(last)) and not _BASE64.fullmatch(last)
    return resembles and (len(values) > 1 or not named)


def _describe(word: str, option: Field[Any] | None) -> str:
    could_be_secret = option and option.metadata["secret"] and not _PLAINLY_A_PATH.match(word)
    return "its last word" if could_be_secret else repr(word)
