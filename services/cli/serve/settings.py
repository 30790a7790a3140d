"""`serve` takes the flags of all four services."""

from dataclasses import dataclass

from fourstroke.detok.settings import DetokSettings
from fourstroke.gateway.settings import GatewaySettings
from fourstroke.scheduler.settings import SchedulerSettings
from fourstroke.worker.config.settings import WorkerSettings


@dataclass(frozen=True)
class ServeSettings(DetokSettings, SchedulerSettings, WorkerSettings, GatewaySettings):
    pass
