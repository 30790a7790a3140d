"""What is checked before any child starts, so that a mistake gets one message and costs no loading."""

from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.checkpoint import Checkpoint, demo_folder
from fourstroke.common.errors import StartupError
from fourstroke.gateway.listener import bound_socket, listen
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.machines import find_machine
from fourstroke.worker.tools.demo import fetch_source


def check_machine(settings: ServeSettings) -> None:
    if (machine := find_machine(settings)) and not machine.is_first and not settings.headless:
        raise StartupError(f"{machine.place} needs --headless: only the first machine serves the API.")


def check_port(settings: ServeSettings) -> None:
    with bound_socket(settings) as listener:
        listen(listener, settings)


def check_model(settings: ServeSettings) -> None:
    if settings.model is None and not demo_folder().exists():
        fetch_source(settings)
        return  # the worker builds it, and the other services wait
    checkpoint = Checkpoint.open(settings)
    make_engine_config(checkpoint, settings)
    checkpoint.require("tokenizer.json")
