"""`fourstroke serve`: the four services and their Redis servers as supervised children."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fourstroke.cli.serve import redis_server
from fourstroke.cli.serve.checks import check_machine, check_model, check_port
from fourstroke.cli.serve.child_group import ChildGroup
from fourstroke.cli.serve.headless import READY_FILE, HeadlessSupervisor
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.cli.serve.supervisor import Child, Supervisor
from fourstroke.common.errors import StartupError
from fourstroke.common.settings import variable_name
from fourstroke.worker.distributed.launch import READY_VARIABLE

SERVICES = ("worker", "scheduler", "detok", "gateway")  # the slowest to start comes first
RECORDS, RESPONSES = "redis", "response-redis"
_URL_SETTINGS = {RECORDS: "redis_url", RESPONSES: "response_redis_url"}


def run(settings: ServeSettings) -> None:
    check_machine(settings)
    (_run_headless if settings.headless else _run_all)(settings)


def _run_headless(settings: ServeSettings) -> None:
    check_model(settings)
    with _tier_variables(settings) as tier, ChildGroup() as group:
        environment = dict(os.environ) | tier | {READY_VARIABLE: str(group.folder / READY_FILE)}
        HeadlessSupervisor(group, [_service("worker", group.folder, environment)], settings).run()


def _run_all(settings: ServeSettings) -> None:
    check_port(settings)
    check_model(settings)
    stores = _missing_stores(settings)
    program = redis_server.find_or_install() if stores else None
    with _tier_variables(settings) as tier, ChildGroup() as group:
        environment = dict(os.environ) | _wiring(group.folder, stores) | tier
        children = [_service(name, group.folder, environment) for name in SERVICES]
        if program:
            children[1:1] = [_redis(name, program, group.folder, settings) for name in stores]
        Supervisor(group, children, settings).run()


@contextmanager
def _tier_variables(settings: ServeSettings) -> Iterator[dict[str, str]]:
    """The host tier's file has no name, so it outlives every worker and never this process."""
    if not settings.kv_offloading_size:
        yield {}
        return
    with ExitStack() as files:
        try:
            file = files.enter_context(tempfile.TemporaryFile(dir=(place := settings.kv_offloading_path)))
        except OSError as error:
            raise StartupError(
                f"Cannot keep a file in {place} (--kv-offloading-path): {error.strerror}."
            ) from None
        yield {variable_name("kv_offloading_path"): f"/proc/{os.getpid()}/fd/{file.fileno()}"}


def _missing_stores(settings: ServeSettings) -> list[str]:
    """Stored responses get a Redis of their own, so that they can reach a disk while prompts do not."""
    if settings.redis_url:
        return []
    return [RECORDS, RESPONSES] if settings.store_responses and not settings.response_redis_url else [RECORDS]


def _redis(name: str, program: Path, folder: Path, settings: ServeSettings) -> Child:
    limit = redis_server.maxmemory_for_responses if name == RESPONSES else redis_server.maxmemory_for_records
    command = redis_server.command(program, folder / name, name == RESPONSES, limit(settings))
    return Child(name, command, os.environ, redis_socket=folder / name)


def _service(name: str, folder: Path, environment: dict[str, str]) -> Child:
    if name == "gateway":
        own = {
            variable_name("metrics_from"): ",".join(f"{folder / other}.metrics" for other in SERVICES[:-1])
        }
    else:
        own = {variable_name("metrics_listen"): f"unix:{folder / name}.metrics"}
    return Child(name, [sys.executable, "-m", "fourstroke", name], environment | own)


def _wiring(folder: Path, stores: list[str]) -> dict[str, str]:
    """Private sockets for whatever the user has not given an address."""
    wiring = {variable_name(_URL_SETTINGS[name]): redis_server.url(folder / name) for name in stores}
    for service in ("scheduler", "worker", "detok"):
        listen = variable_name(f"{service}_listen")
        wiring[listen] = os.environ.get(listen) or f"unix:{folder / service}"
        wiring[variable_name(f"{service}_address")] = wiring[listen].replace("0.0.0.0:", "127.0.0.1:")
    return {name: address for name, address in wiring.items() if not os.environ.get(name)}
