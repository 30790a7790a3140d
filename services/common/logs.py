"""One log format for all services, which share a terminal under `serve`. Prompts are never logged."""

import logging
import os
from datetime import UTC, datetime

import orjson

from fourstroke.common.settings import LogSettings

_requests = logging.getLogger("fourstroke.requests")


def configure_logging(service: str, settings: LogSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json(service) if settings.log_format == "json" else _Text(service))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("fourstroke").setLevel(settings.log_level.upper())
    if not settings.log_requests:
        _requests.setLevel(logging.WARNING)
    if settings.log_format == "json":
        os.environ["TQDM_DISABLE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


def log_request(trace_id: str, message: str, *arguments: object) -> None:
    """`trace_id` is the X-Request-Id that the client sent or was given."""
    _requests.info(message, *arguments, extra={"request_id": trace_id})


class _Text(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__(f"%(asctime)s {service:<9} %(levelname)-7s %(tag)s%(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        record.tag = f"[{record.request_id}] " if hasattr(record, "request_id") else ""
        return super().format(record)


class _Json(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "service": self._service,
            "level": record.levelname.lower(),
            "message": record.getMessage().encode(errors="replace").decode(),
        }
        if request_id := getattr(record, "request_id", None):
            entry["request_id"] = request_id
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info).encode(errors="replace").decode()
        return orjson.dumps(entry).decode()
