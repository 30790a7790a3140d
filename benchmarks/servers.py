"""Servers for benchmarks, with the default environment."""

import contextlib
import platform
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fourstroke.cli.bench import BenchSettings, measure
from fourstroke.cli.bench.report import Result
from fourstroke.common.errors import StartupError

TIMEOUT_SECONDS = 1800


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def read(self, route: str) -> str | None:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with contextlib.suppress(OSError), opener.open(self.url + route, timeout=5) as reply:
            return str(reply.read().decode())
        return None

    def measure(self, workload: str, seed: int) -> Result:
        settings = BenchSettings(url=self.url, workload=(workload,), seed=seed, timeout=TIMEOUT_SECONDS)
        [result] = measure(settings)
        if not result["ok"]:
            raise StartupError(f"The workload {workload} failed: {result['error']}.")
        return result

    def resident_bytes(self) -> int:
        """Pages that processes share count once for each of them."""
        supervisor = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in (supervisor, *supervisor.children(recursive=True)))


@contextlib.contextmanager
def running(command: Sequence[str], probe: str) -> Iterator[Server]:
    """`command` has {port} where its port goes, and is ready once the route `probe` answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = str(listener.getsockname()[1])
    try:
        process = subprocess.Popen([word.replace("{port}", port) for word in command], stdout=sys.stderr)
    except OSError as error:
        raise StartupError(f"Cannot run {command[0]}: {error.strerror}.") from None
    with process:
        try:
            server = Server(f"http://127.0.0.1:{port}", process)
            while server.read(probe) is None:
                if process.poll() is not None:
                    raise StartupError(f"This ended before it was ready: {shlex.join(command)}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def serving(*arguments: str) -> contextlib.AbstractContextManager[Server]:
    serve = sys.executable, "-m", "fourstroke", "serve"
    return running([*serve, *arguments, "--port", "{port}", "--no-log-requests"], "/ready")


def processor() -> str:
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor()
