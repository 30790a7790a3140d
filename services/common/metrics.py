"""The metrics that every service has, and the HTTP endpoint of those that otherwise speak only gRPC."""

import asyncio
import socketserver
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    MetricsHandler,
    disable_created_metrics,
    start_http_server,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fourstroke.common.errors import StartupError
from fourstroke.common.hosts import split_address

disable_created_metrics()  # type: ignore[no-untyped-call]

REGISTRY = CollectorRegistry()
STAGE_SECONDS = Histogram(
    "fourstroke_stage_seconds",
    "Time in one stage: render (per request), or plan, model, commit and decode (per step).",
    ["stage"],
    buckets=[base * 10.0**power for power in range(-4, 2) for base in (1, 2.5, 5)],
    registry=REGISTRY,
)
RECOVERIES = Counter(
    "fourstroke_recoveries",
    "Requests that were carried over the loss of a process.",
    ["lost"],
    registry=REGISTRY,
)


class _Vitals(Collector):
    """Labelled by service, so that the four can stand on one page."""

    def __init__(self, service: str, open_requests: Callable[[], int]) -> None:
        self._service = service
        self._open_requests = open_requests
        self._process = psutil.Process()
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None

    def collect(self) -> Iterator[Metric]:
        process, times = self._process, self._process.cpu_times()
        tasks = len(asyncio.all_tasks(self._loop)) if self._loop else _busy_threads()
        for kind, name, description, value in (
            (
                CounterMetricFamily,
                "process_cpu_seconds",
                "User and system CPU time.",
                times.user + times.system,
            ),
            (
                GaugeMetricFamily,
                "process_resident_memory_bytes",
                "Resident memory.",
                process.memory_info().rss,
            ),
            (GaugeMetricFamily, "process_start_time_seconds", "Start, in Unix time.", process.create_time()),
            (
                GaugeMetricFamily,
                "fourstroke_tasks",
                "Asyncio tasks or, in a worker, threads outside pools.",
                tasks,
            ),
            (
                GaugeMetricFamily,
                "fourstroke_open_requests",
                "Requests held in memory.",
                self._open_requests(),
            ),
        ):
            family = kind(name, description, labels=["service"])
            family.add_metric([self._service], value)
            yield family


def _busy_threads() -> int:
    """A pool keeps its idle threads, but has a bound."""
    return sum(not thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate())


def export_metrics(service: str, open_requests: Callable[[], int], address: str | None = None) -> None:
    """`address` is HOST:PORT or unix:PATH. Call this on the service's event loop, if it has one."""
    REGISTRY.register(_Vitals(service, open_requests))
    if address is None:
        return
    try:
        if address.startswith("unix:"):
            _serve_privately(Path(address.removeprefix("unix:")))
        else:
            host, port = split_address(address)
            start_http_server(int(port), host, REGISTRY)
    except (OSError, ValueError, OverflowError) as error:
        raise StartupError(f"Cannot serve metrics on {address}: {error}.") from None


def _serve_privately(path: Path) -> None:
    if path.is_socket():
        path.unlink()  # left by a process that was killed
    server = socketserver.UnixStreamServer(str(path), MetricsHandler.factory(REGISTRY))
    threading.Thread(target=server.serve_forever, args=(3600,), daemon=True).start()
