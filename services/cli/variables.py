"""Variables that look as if they were meant for us, but are no setting: vLLM's, and misspelt ones."""

import json
import re
from collections.abc import MutableMapping, Sequence
from dataclasses import Field, fields
from difflib import get_close_matches
from typing import Any

from fourstroke.common.errors import StartupError
from fourstroke.common.settings import variable_name
from fourstroke.detok.settings import DetokSettings
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.worker.config.settings import WorkerSettings

_VLLM_KEY = "VLLM_API_KEY"
# The services share one environment, so each meets the variables of the others.
SERVICE_OPTIONS = {
    field.name
    for service in (GatewaySettings, SchedulerSettings, WorkerSettings, DetokSettings)
    for field in fields(service)
}
_SHARED = {"cache_dir", "rank_store", "rank_parent", "rank_ready", *SERVICE_OPTIONS}
_GUARDS = ("API_KEY", "RPC_SECRET", "HF_TOKEN", "API_KEYS_FILE", "SSL_CERTFILE", "SSL_KEYFILE")
# TOKEN alone says little, since many of vLLM's variables count the model's.
_SECRET_WORDS = re.compile(
    r"(^|_|API)KEYS?(_|\d|$)|SECRET|PASSW|CREDENTIAL|(^|_)AUTH$"
    r"|^TOKENS?$|(API|AUTH|ACCESS|BEARER|HF|RPC)_?TOKEN|^(REDIS_)?PASS$|KEYS?FILE|^(SSL|TLS)_?(CERT|KEY)"
)


def adopt_vllm_key(environment: MutableMapping[str, str], options: Sequence[Field[Any]]) -> list[str]:
    """As in vLLM, the variable holds one key, and gives way to the flag. Returns the notices."""
    key, own = environment.pop(_VLLM_KEY, None), variable_name("api_key")
    if key is None or not any(option.name == "api_key" for option in options):
        return []
    if environment.get(own):
        return [f"Ignoring {_VLLM_KEY}: --api-key (or {own}) takes its place"]
    if not key.strip():
        raise StartupError(f"{_VLLM_KEY} is set but empty. Give it a value, or unset it.")
    environment[own] = json.dumps([key])
    return []


def drop_unread(environment: MutableMapping[str, str], options: Sequence[Field[Any]]) -> list[str]:
    """Returns a notice for each. They leave `environment`, so that no child names them again."""
    known = {variable_name(name) for name in (*_SHARED, *(option.name for option in options))}
    notices = []
    for name in sorted(environment.keys() - known):
        if (setting := _after_prefix(name)) is None:
            continue
        if _SECRET_WORDS.search(setting) or get_close_matches(setting, _GUARDS, cutoff=0.8):
            [meant] = get_close_matches(setting, _GUARDS, 1, cutoff=0.6) or _GUARDS[:1]
            raise StartupError(
                f"{name} looks like a secret, but nothing reads it, so it would protect nothing. "
                f"Unset it; did you mean {variable_name(meant)}?"
            )
        notice = f"Ignoring {name}: this command has no such setting"
        if near := get_close_matches(setting.lower(), [option.name for option in options], 1, cutoff=0.8):
            notice += f"; did you mean {variable_name(near[0])}?"
        notices.append(notice)
        del environment[name]
    return notices


def _after_prefix(name: str) -> str | None:
    """None for another program's variable. Our prefix may be misspelt, but vLLM's is too short to guess."""
    spelt = name.upper().replace("-", "_").replace("FOUR_STROKE", "FOURSTROKE")
    prefix, _, rest = spelt.partition("_")
    return rest if prefix == "VLLM" or get_close_matches(prefix, ["FOURSTROKE"], cutoff=0.8) else None
