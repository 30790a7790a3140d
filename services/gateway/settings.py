"""The gateway's flags."""

from dataclasses import dataclass

from fourstroke.common.settings import ModelSettings, integer, option, several


@dataclass(frozen=True)
class GatewaySettings(ModelSettings):
    host: str = option("127.0.0.1", str, "address that the HTTP API listens on")
    port: int = option(8000, integer(1, 65535), "port that the HTTP API listens on")
    served_model_name: tuple[str, ...] = option((), several, "names that clients use; MODEL if absent")
    scheduler_address: tuple[str, ...] = option(("127.0.0.1:8101",), several, "where the scheduler listens")
    detok_address: tuple[str, ...] = option(("127.0.0.1:8103",), several, "where the detoks listen")
