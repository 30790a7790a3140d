"""What is checked before any child starts, so that a mistake gets one message and costs no loading."""

import socket

from fourstroke.cli.serve.settings import ServeSettings
from fourstroke.common.checkpoint import Checkpoint, demo_folder
from fourstroke.common.errors import StartupError
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.tools.demo import fetch_source


def check_port(settings: ServeSettings) -> None:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        socket.create_server((settings.host, settings.port), family=family).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        place = f"{settings.host} port {settings.port}"
        raise StartupError(
            f"Cannot listen on {place}: {cause}. Choose another with --host or --port."
        ) from None


def check_model(settings: ServeSettings) -> None:
    if settings.model is None and not demo_folder().exists():
        fetch_source()
        return  # the worker builds it, and the other services wait
    checkpoint = Checkpoint.open(settings)
    make_engine_config(checkpoint, settings)
    checkpoint.require("tokenizer.json")
