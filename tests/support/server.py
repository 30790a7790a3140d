"""Real servers for tests: `fourstroke serve` as a user would start it."""

import contextlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

FOURSTROKE = [sys.executable, "-m", "fourstroke"]
_PORTS = iter(random.SystemRandom().sample(range(10_000, 30_000), 20_000))


def free_port():
    """Below the range that the system picks from, or an outgoing connection could take it meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("No port is free.")


def eventually(condition, seconds=120, what="the condition"):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    started = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - started
        assert waited < seconds, f"Gave up waiting for {what}."
        time.sleep(min(0.01 + waited / 20, 0.2))
    return value


def is_ready(url):
    with contextlib.suppress(httpx.TransportError):
        return PROBES.get(f"{url}/ready").status_code == 200
    return False


def clean_environment(extra=None):
    """Small models gain nothing from threads, and spinning ones starve the other services."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FOURSTROKE_", "VLLM_", "TRITON_INTERPRET")) or name == "FOURSTROKE_CACHE_DIR"
    }
    return kept | {"OMP_WAIT_POLICY": "passive"} | (extra or {})


PROBES = httpx.Client(timeout=2, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))


class Server:
    def __init__(self, folder, *flags, env=None):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._log = tempfile.NamedTemporaryFile(prefix="fourstroke-test-", suffix=".log")  # noqa: SIM115
        model = [] if folder is None else [str(folder)]
        self.process = subprocess.Popen(
            [*FOURSTROKE, "serve", *model, "--port", str(self.port), *map(str, flags)],
            env=clean_environment(env),
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def redis_url(self):
        return self._variable("FOURSTROKE_REDIS_URL")

    @property
    def response_redis_url(self):
        return self._variable("FOURSTROKE_RESPONSE_REDIS_URL") or self.redis_url

    def _variable(self, name):
        return psutil.Process(self.pids()["gateway"]).environ().get(name)

    def pids(self):
        """The living children, by name."""
        found = {}
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error, IndexError):
                command = child.cmdline()
                if "redis-server" in command[0] or "valkey-server" in command[0]:
                    found["response-redis" if "/response-redis" in " ".join(command) else "redis"] = child.pid
                elif command[:3] == FOURSTROKE and command[3] != "serve":
                    found[command[3]] = child.pid
        return found

    def wait_until_ready(self):
        eventually(lambda: self.process.poll() is not None or is_ready(self.url), 500, "the server")
        assert self.process.poll() is None, f"The server has exited:\n{self.log}"

    def stop(self):
        self.process.send_signal(signal.SIGINT)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            if "PYTEST_CURRENT_TEST" in os.environ:
                print(self.log[-20_000:])  # shown if the test has failed
            self._log.close()


@contextlib.contextmanager
def running_server(folder, *flags, env=None):
    """Serves a checkpoint's folder or, given None, the demo model."""
    server = Server(folder, *flags, env=env)
    try:
        server.wait_until_ready()
        yield server
    finally:
        server.stop()
