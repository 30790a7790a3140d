"""The `fourstroke` command. A subcommand's module is imported only when it runs, so each starts quickly."""

import argparse
import dataclasses
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

from fourstroke.common.errors import StartupError
from fourstroke.common.logs import configure_logging
from fourstroke.common.settings import LogSettings, add_flags, as_environment, load


class Command(NamedTuple):
    summary: str
    settings: str  # both as MODULE:NAME within the package
    run: str


COMMANDS = {
    "serve": Command("run everything on this machine", "cli.serve.settings:ServeSettings", "cli.serve:run"),
    "gateway": Command("run the HTTP API", "gateway.settings:GatewaySettings", "gateway.service:run"),
    "scheduler": Command("run a scheduler", "scheduler.settings:SchedulerSettings", "scheduler.service:run"),
    "worker": Command("run a worker group", "worker.settings:WorkerSettings", "worker.service:run"),
    "detok": Command("run a detokenizer", "detok.settings:DetokSettings", "detok.service:run"),
    "chat": Command("talk to a running server", "cli.chat:ChatSettings", "cli.chat:run"),
    "bench": Command("measure any OpenAI-compatible server", "cli.bench:BenchSettings", "cli.bench:run"),
    "kernels": Command(
        "compile the GPU kernels and report", "cli.kernels:KernelsSettings", "cli.kernels:run"
    ),
}


def main(arguments: Sequence[str] | None = None) -> None:
    name, flags = _parse(sys.argv[1:] if arguments is None else arguments)
    command = COMMANDS[name]
    os.environ.update(as_environment(flags))  # the children of `serve` inherit them
    try:
        settings = load(_resolve(command.settings), os.environ)
        configure_logging(name, load(LogSettings, os.environ))
        _resolve(command.run)(settings)
    except* StartupError as errors:
        error: BaseException = errors
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        print(f"fourstroke {name}: {error}", file=sys.stderr)
        sys.exit(StartupError.EXIT_STATUS)
    except* KeyboardInterrupt:
        sys.exit(130)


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
            fields = dataclasses.fields(_resolve(command.settings))
            add_flags(subparser, fields)
            if any(field.name == "model" for field in fields):
                subparser.add_argument(
                    "model_argument", nargs="?", metavar="MODEL", help="the same as --model"
                )
    flags = vars(parser.parse_args(arguments))
    if model := flags.pop("model_argument", None):
        flags["model"] = model
    return flags.pop("command"), flags


def _resolve(path: str) -> Any:
    return pkgutil.resolve_name(f"fourstroke.{path}")
