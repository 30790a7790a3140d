"""The detok's flags."""

from dataclasses import dataclass

from fourstroke.common.settings import ModelSettings, option, several


@dataclass(frozen=True)
class DetokSettings(ModelSettings):
    detok_listen: str = option("127.0.0.1:8103", str, "HOST:PORT or unix:PATH that the detok listens on")
    scheduler_address: tuple[str, ...] = option(("127.0.0.1:8101",), several, "where the schedulers listen")
