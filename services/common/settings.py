"""Settings are frozen dataclasses. Each field is a flag and a FOURSTROKE_<NAME> variable."""

import argparse
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from fourstroke.common.errors import StartupError

T = TypeVar("T")
Parser = Callable[[str], Any]


def option(default: T, parse: Parser, help: str) -> T:
    """Declare a setting. `parse` reads its text, and raises ValueError with what it expected."""
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


def integer(least: int, most: int | None = None) -> Callable[[str], int]:
    bounds = f"of at least {least}" if most is None else f"from {least} to {most}"

    def parse(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least or (most is not None and int(text) > most):
            raise ValueError(f"expected a whole number {bounds}")
        return int(text)

    return parse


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


@dataclass(frozen=True)
class LogSettings:
    log_level: str = option("info", one_of("debug", "info", "warning", "error"), "least severe level logged")
    log_format: str = option("text", one_of("text", "json"), "text for a terminal, or one JSON object a line")
    log_requests: bool = option(True, switch, "log a line in each service for each request, never its text")


@dataclass(frozen=True)
class ServiceSettings(LogSettings):
    hang_timeout: float = option(30.0, positive_number, "seconds after which a frozen service is ended")
    rpc_secret: str | None = option(None, str, "shared by the services; needed to listen beyond loopback")
    rpc_tls_cert: str | None = option(None, str, "PEM certificate that a service shows to the others")
    rpc_tls_key: str | None = option(None, str, "PEM key of that certificate")
    rpc_tls_ca: str | None = option(None, str, "PEM certificates to trust; if given, links use TLS")
    metrics_listen: str | None = option(None, str, "HOST:PORT for /metrics of a scheduler, worker or detok")


@dataclass(frozen=True)
class ModelSettings(ServiceSettings):
    model: str | None = option(
        None, str, "a checkpoint folder or a Hugging Face id; the demo model if absent"
    )
    revision: str | None = option(None, str, "branch, tag or commit of a Hugging Face model")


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
        elif parse is several:
            style["nargs"] = "+"
        parser.add_argument(flag_name(field.name), help=help_text, default=argparse.SUPPRESS, **style)


def as_environment(flags: Mapping[str, Any]) -> dict[str, str]:
    """Parsed flags as the variables that mean the same."""
    return {
        variable_name(name): ",".join(value) if isinstance(value, list) else str(value)
        for name, value in flags.items()
    }


def load(settings_class: type[T], environment: Mapping[str, str]) -> T:
    values = {}
    for field in dataclasses.fields(settings_class):  # type: ignore[arg-type]
        if text := environment.get(variable_name(field.name)):
            try:
                values[field.name] = field.metadata["parse"](text)
            except ValueError as error:
                source = f"{flag_name(field.name)} (or {variable_name(field.name)})"
                raise StartupError(f"{source} cannot be {text!r}: {error}.") from None
    return settings_class(**values)


def cache_folder() -> Path:
    """Where the demo model, compiled kernels and an installed Redis are kept."""
    if chosen := os.environ.get("FOURSTROKE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fourstroke"
