"""The `fourstroke` command. A subcommand's module is imported only when it runs, so each starts quickly."""

import argparse
import dataclasses
import logging
import os
import pkgutil
import sys
from collections.abc import MutableMapping, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from fourstroke.cli.model_argument import check_model_is_meant, take_model
from fourstroke.cli.variables import SERVICE_OPTIONS, adopt_vllm_key, drop_unread
from fourstroke.cli.vllm_flags import translate
from fourstroke.common.errors import StartupError
from fourstroke.common.logs import configure_logging
from fourstroke.common.open_files import raise_open_files_limit
from fourstroke.common.settings import LogSettings, ModelSettings, add_flags, as_environment, load


class Command(NamedTuple):
    summary: str
    settings: str  # both as MODULE:NAME within the package
    run: str


class Invocation(NamedTuple):
    command: str
    settings: Any
    notices: list[str]


COMMANDS = {
    "serve": Command("run everything on this machine", "cli.serve.settings:ServeSettings", "cli.serve:run"),
    "gateway": Command("run the HTTP API", "gateway.settings:GatewaySettings", "gateway.service:run"),
    "scheduler": Command("run a scheduler", "scheduler.settings:SchedulerSettings", "scheduler.service:run"),
    "worker": Command("run a worker group", "worker.config.settings:WorkerSettings", "worker.service:run"),
    "detok": Command("run a detokenizer", "detok.settings:DetokSettings", "detok.service:run"),
    "health": Command("ask a service whether it is serving", "cli.health:HealthSettings", "cli.health:run"),
    "chat": Command("talk to a running server", "cli.chat:ChatSettings", "cli.chat:run"),
    "bench": Command("measure any OpenAI-compatible server", "cli.bench:BenchSettings", "cli.bench:run"),
    "plan": Command("say whether a model fits, from its config", "cli.plan:PlanSettings", "cli.plan:run"),
    "profile": Command(
        "count and time one GPU rank's steps", "cli.profile:ProfileSettings", "cli.profile:run"
    ),
    "kernels": Command(
        "compile the GPU kernels and report", "cli.kernels:KernelsSettings", "cli.kernels:run"
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its failures are reported in our own words
    try:
        name, settings, notices = read_settings(arguments, os.environ)
        configure_logging(name, load(LogSettings, os.environ))
        for notice in notices:
            logging.getLogger(__name__).warning("%s", notice)
        raise_open_files_limit()
        _resolve(COMMANDS[name].run)(settings)
    except* StartupError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        print(f"fourstroke {arguments[0]}: {error}", file=sys.stderr)
        sys.exit(StartupError.EXIT_STATUS)
    except* KeyboardInterrupt:
        sys.exit(130)


def read_settings(arguments: Sequence[str], environment: MutableMapping[str, str]) -> Invocation:
    """Flags go into `environment`, for `serve`'s children to inherit."""
    words, notices = arguments, list[str]()
    if arguments and arguments[0] in COMMANDS:
        options = dataclasses.fields(settings_class(arguments[0]))
        words, notices = translate(arguments, options, SERVICE_OPTIONS)
    name, flags = _parse(words)
    fields = dataclasses.fields(settings_class(name))
    environment.update(as_environment(flags, fields))
    notices += adopt_vllm_key(environment, fields)
    notices += drop_unread(environment, fields)
    settings = load(settings_class(name), environment)
    if isinstance(settings, ModelSettings) and "model" not in flags:
        check_model_is_meant(arguments, settings, environment)
    return Invocation(name, settings, notices)


def settings_class(command: str) -> Any:
    return _resolve(COMMANDS[command].settings)


def _parse(arguments: Sequence[str]) -> tuple[str, dict[str, Any]]:
    parser = argparse.ArgumentParser(
        prog="fourstroke", description="An OpenAI-compatible inference server for GLM-5.2 and its relatives."
    )
    parser.add_argument("--version", action="version", version=version("fourstroke"))
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.summary,
            description=f"{command.summary[0].upper()}{command.summary[1:]}.",
            epilog="Each flag is also a variable: --max-num-seqs is FOURSTROKE_MAX_NUM_SEQS.",
            allow_abbrev=False,
        )
        if name in arguments[:1]:
            fields = dataclasses.fields(settings_class(name))
            add_flags(subparser, fields)
            if any(field.name == "model" for field in fields):
                subparser.add_argument(
                    "model_argument", nargs="?", metavar="MODEL", help="the same as --model"
                )
    parsed, strays = parser.parse_known_args(arguments)
    if strays:  # they are not quoted, because one could be a secret
        raise StartupError(f"No flag takes {len(strays)} of these words. Quote a value that holds spaces.")
    flags = take_model(vars(parsed))
    return flags.pop("command"), flags


def _resolve(path: str) -> Any:
    return pkgutil.resolve_name(f"fourstroke.{path}")
