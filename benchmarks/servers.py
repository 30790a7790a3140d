"""Servers for benchmarks, with the default environment."""

import contextlib
import platform
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from fourstroke.common.errors import StartupError


@dataclass(frozen=True)
class Server:
    url: str
    process: subprocess.Popen[bytes]

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{self.url}/ready", timeout=5)
            return True
        return False

    def resident_bytes(self) -> int:
        """Pages that processes share count once for each of them."""
        supervisor = psutil.Process(self.process.pid)
        return sum(each.memory_info().rss for each in (supervisor, *supervisor.children(recursive=True)))


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "fourstroke",
        "serve",
        *arguments,
        "--port",
        str(port),
        "--no-log-requests",
    ]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            server = Server(f"http://127.0.0.1:{port}", process)
            while not server.is_ready():
                if process.poll() is not None:
                    raise StartupError(f"fourstroke serve {' '.join(arguments)} did not start.")
                time.sleep(0.2)
            yield server
        finally:
            process.terminate()


def processor() -> str:
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line for line in lines if line.startswith("model name")).partition(":")[2].strip()
    return platform.processor()
