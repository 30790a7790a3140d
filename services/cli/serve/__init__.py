"""`fourstroke serve`: the four services and a Redis as supervised children."""

import os
import sys
from pathlib import Path

from fourstroke.cli.serve import redis_server
from fourstroke.cli.serve.checks import check_model, check_port
from fourstroke.cli.serve.family import Family
from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.cli.serve.supervisor import Child, Supervisor
from fourstroke.common.settings import variable_name

SERVICES = ("worker", "scheduler", "detok", "gateway")  # the slowest to start comes first


def run(settings: ServeSettings) -> None:
    check_port(settings)
    check_model(settings)
    program = None if settings.redis_url else redis_server.find_or_install()
    with Family() as family:
        environment = _wiring(family.folder) | dict(os.environ)
        children = [_service(name, family.folder, environment) for name in SERVICES]
        if program:
            children.insert(1, Child("redis", redis_server.command(program, family.folder), environment))
        Supervisor(family, children, settings).run()


def _service(name: str, folder: Path, environment: dict[str, str]) -> Child:
    if name == "gateway":
        own = {
            variable_name("metrics_from"): ",".join(f"{folder / other}.metrics" for other in SERVICES[:-1])
        }
    else:
        own = {variable_name("metrics_listen"): f"unix:{folder / name}.metrics"}
    return Child(name, [sys.executable, "-m", "fourstroke", name], environment | own)


def _wiring(folder: Path) -> dict[str, str]:
    """Private sockets for whatever the user has not given an address."""
    wiring = {variable_name("redis_url"): redis_server.url(folder)}
    for service in ("scheduler", "worker", "detok"):
        listen = variable_name(f"{service}_listen")
        wiring[listen] = os.environ.get(listen) or f"unix:{folder / service}"
        wiring[variable_name(f"{service}_address")] = wiring[listen].replace("0.0.0.0:", "127.0.0.1:")
    return wiring
