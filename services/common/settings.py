"""Settings are frozen dataclasses. Each field is a flag and a FOURSTROKE_<NAME> variable."""

import argparse
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from fourstroke.common.errors import StartupError

T = TypeVar("T")
Parser = Callable[[str], Any]

DEMO_NAME = "fourstroke-demo"


def option(default: T, parse: Parser, help: str, *, secret: bool = False, never_empty: bool = False) -> T:
    """Declare a setting. `parse` reads its text, and raises ValueError with what it expected.

    An empty variable counts as unset, unless that would take a protection away: `never_empty` refuses it.
    The text of a `secret` is never shown.
    """
    metadata = {"parse": parse, "help": help, "secret": secret, "never_empty": never_empty}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least or (most is not None and int(text) > most):
            raise ValueError(f"expected a whole number {bounds}")
        return int(text)

    return parse


def size(text: str) -> int:
    """As in vLLM, k, m, g and t are powers of 1000, and K, M, G and T powers of 1024."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmgtKMGT])", text.strip()):
        unit = (1000 if match[2].islower() else 1024) ** " kmgt".index(match[2].lower())
        text = str(int(Decimal(match[1]) * unit))
    try:
        return integer(1)(text)
    except ValueError:
        raise ValueError("expected a whole number of at least 1, or a size such as 8k or 10G") from None


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("expected a number above 0")


def one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return text.lower()

    return parse


def switch(text: str) -> bool:
    """On the command line a switch takes no value, and `--no-NAME` turns it off."""
    return one_of("true", "false", "1", "0")(text) in ("true", "1")


def several(text: str) -> tuple[str, ...]:
    """Values set apart by commas or, on the command line, given one after another."""
    return tuple(value.strip() for value in text.split(",") if value.strip())


def keys(text: str) -> tuple[str, ...]:
    """Set apart by commas, or a JSON list, whose keys are taken whole as those on the command line are."""
    found = text.split(",")
    with contextlib.suppress(ValueError):
        if isinstance(listed := json.loads(text), list):
            found = listed
    if not found or not all(isinstance(key, str) and key.strip() for key in found):
        raise ValueError("expected keys of which none is empty")
    return tuple(key.strip() for key in found)


def json_fields(text: str) -> dict[str, Any]:
    """Strict JSON, as in a checkpoint's files: it has no NaN."""
    import orjson  # not at the top, since `make test-gpu` loads this module with no more than torch installed

    with contextlib.suppress(ValueError):
        if isinstance(fields := orjson.loads(text), dict):
            return fields
    raise ValueError("expected a JSON object")


def hub_token(text: str) -> str | bool:
    """True stands for the stored token. The HTTP client would quote one that no header can carry."""
    if not re.fullmatch(r"[!-~]+", token := text.strip()):
        raise ValueError("expected a token of ASCII letters, digits and signs, with no spaces")
    return {"true": True, "false": False}.get(token.lower(), token)


def is_list(field: dataclasses.Field[Any]) -> bool:
    """Whether its flag takes all the words that follow."""
    return field.metadata["parse"] in (several, keys)


def http_url(text: str) -> str:
    url = urlsplit(text)
    if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
        raise ValueError("expected an http:// or https:// URL")
    return text


def redis_address(text: str) -> str:
    if not re.match(r"(rediss?|unix)://", text):
        raise ValueError("expected a redis://, rediss:// or unix:// URL")
    if re.match(r"\w+://[^:/@]*:@", text):
        raise ValueError("its password is empty")
    return text


def read_secret(path: str) -> str:
    """The text of a file that holds one secret."""
    try:
        secret = Path(path).read_text("utf-8-sig").strip()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "It is not UTF-8"
        raise StartupError(f"Cannot read the secret in {path}: {cause}.") from None
    if not secret:
        raise StartupError(f"{path} should hold a secret, but it is empty.")
    return secret


def _model(text: str) -> str | None:
    return None if text == DEMO_NAME else text


@dataclass(frozen=True)
class LogSettings:
    log_level: str = option("info", one_of("debug", "info", "warning", "error"), "least severe level logged")
    log_format: str = option("text", one_of("text", "json"), "text for a terminal, or one JSON object a line")
    log_requests: bool = option(True, switch, "log a line in each service for each request, never its text")


@dataclass(frozen=True)
class ServiceSettings(LogSettings):
    hang_timeout: float = option(30.0, positive_number, "seconds after which a frozen service is ended")
    rpc_secret: str | None = option(
        None, str, "shared by the services; needed to listen beyond loopback", secret=True, never_empty=True
    )
    rpc_secret_file: str | None = option(
        None, str, "holds the secret, if --rpc-secret is absent", never_empty=True
    )
    rpc_tls_cert: str | None = option(
        None, str, "PEM certificate that a service shows to the others", never_empty=True
    )
    rpc_tls_key: str | None = option(None, str, "PEM key of that certificate", never_empty=True)
    rpc_tls_ca: str | None = option(
        None, str, "PEM certificates to trust; if given, links use TLS", never_empty=True
    )
    metrics_listen: str | None = option(None, str, "HOST:PORT for /metrics of a scheduler, worker or detok")


@dataclass(frozen=True)
class RedisSettings(ServiceSettings):
    redis_url: str | None = option(
        None,
        redis_address,
        "a redis://, rediss:// or unix:// URL; if absent, `serve` starts a private Redis",
        secret=True,
    )
    redis_password_file: str | None = option(
        None, str, "holds the password for a Redis URL that has none", never_empty=True
    )


@dataclass(frozen=True)
class ModelSettings(ServiceSettings):
    model: str | None = option(
        None, _model, f"a checkpoint folder or a Hugging Face id; the demo model if absent or {DEMO_NAME}"
    )
    revision: str | None = option(None, str, "branch, tag or commit of a Hugging Face model")
    tokenizer: str | None = option(
        None, str, "a folder or Hugging Face id whose tokenizer and chat template replace the model's"
    )
    tokenizer_revision: str | None = option(None, str, "branch, tag or commit of the tokenizer")
    hf_overrides: Mapping[str, Any] | None = option(
        None, json_fields, "fields, as JSON, laid over the model's config.json"
    )
    download_dir: str | None = option(None, str, "where downloads are kept; the Hub's usual cache if absent")
    hf_token: str | bool | None = option(
        None, hub_token, "for the Hugging Face Hub; with no value, that of `hf auth login`", secret=True
    )


def flag_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable_name(name: str) -> str:
    return "FOURSTROKE_" + name.upper()


def add_flags(parser: argparse.ArgumentParser, fields: Iterable[dataclasses.Field[Any]]) -> None:
    """Flags keep their text, so that `load` reads the command line and the environment alike."""
    for field in fields:
        parse, help_text = field.metadata["parse"], field.metadata["help"].replace("%", "%%")
        if field.default not in (None, ()):
            shown = ",".join(field.default) if isinstance(field.default, tuple) else field.default
            help_text += f" (default: {shown})"
        style: dict[str, Any] = {"metavar": field.name.rpartition("_")[2].upper()}
        if parse is switch:
            style = {"action": argparse.BooleanOptionalAction}
        elif is_list(field):
            style["nargs"] = "+"
        elif parse is hub_token:
            style |= {"nargs": "?", "const": "true"}
        parser.add_argument(flag_name(field.name), help=help_text, default=argparse.SUPPRESS, **style)


def as_environment(flags: Mapping[str, Any], fields: Iterable[dataclasses.Field[Any]]) -> dict[str, str]:
    """Parsed flags as the variables that mean the same."""
    variables = {}
    for field in fields:
        if (given := flags.get(field.name)) is None:
            continue
        words = given if isinstance(given, list) else [str(given)]
        if not all(word.strip() for word in words):
            raise StartupError(
                f"{flag_name(field.name)} is empty, as an unset shell variable would leave it. "
                "Give it a value, or leave it out."
            )
        join = json.dumps if field.metadata["parse"] is keys else ",".join
        variables[variable_name(field.name)] = join(words)
    return variables


def load(settings_class: type[T], environment: Mapping[str, str]) -> T:
    values = {}
    for field in dataclasses.fields(settings_class):  # type: ignore[arg-type]
        variable = variable_name(field.name)
        text = environment.get(variable)
        if field.metadata["never_empty"] and text is not None and not text.strip():
            raise StartupError(f"{variable} is set but empty. Give it a value, or unset it.")
        if text:
            try:
                values[field.name] = field.metadata["parse"](text)
            except ValueError as error:
                shown = "used" if field.metadata["secret"] else repr(text)
                source = f"{flag_name(field.name)} (or {variable})"
                raise StartupError(f"{source} cannot be {shown}: {error}.") from None
    return settings_class(**values)


def cache_folder() -> Path:
    """Where the demo model, compiled kernels and an installed Redis are kept."""
    if chosen := os.environ.get("FOURSTROKE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourstroke"
