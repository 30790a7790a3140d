"""The services as separate commands over TCP, with no supervisor: several of each, all replaceable."""

import contextlib
import signal
import subprocess
import tempfile
from pathlib import Path

import grpc
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fourstroke.cli.serve.redis_server import find_or_install
from tests.support.metrics import Metrics
from tests.support.server import FOURSTROKE, clean_environment, eventually, free_port, is_ready


def kind_of(name):
    return name.rstrip("0123456789")


class Cluster(contextlib.AbstractContextManager):
    """Members are named like `worker0`. Keyword settings are flags for all of them."""

    def __init__(self, folder, *names, redis_flags=(), **settings):
        self.names = ["redis", *names]
        self.ports = {name: free_port() for name in self.names}
        self.metrics_ports = {name: free_port() for name in self.names}
        self.processes = {}
        self.redis_flags = list(redis_flags)
        self._scratch = tempfile.TemporaryDirectory(prefix="fourstroke-test-")
        self.scratch = Path(self._scratch.name)
        self.settings = {
            "model": folder,
            "redis_url": f"redis://{self.address('redis')}",
            "num_gpu_blocks_override": 2048,
            **{
                f"{kind}_address": ",".join(self.address(name) for name in self.all(kind))
                for kind in ("scheduler", "worker", "detok")
            },
            **settings,
        }

    def all(self, kind):
        return [name for name in self.names if kind_of(name) == kind]

    def address(self, name):
        return f"127.0.0.1:{self.ports[name]}"

    @property
    def url(self):
        return f"http://{self.address('gateway0')}"

    @property
    def redis(self):
        return redis.Redis.from_url(self.settings["redis_url"], socket_timeout=10)

    def start(self, name, command=None, **settings):
        kind = kind_of(name)
        own = {f"{kind}_listen": self.address(name), "port": self.ports[name]}
        own["metrics_listen"] = f"127.0.0.1:{self.metrics_ports[name]}"
        variables = {
            f"FOURSTROKE_{key.upper()}": str(value) for key, value in (self.settings | own | settings).items()
        }
        if kind == "redis" and command is None:
            place = ["--bind", "127.0.0.1", "--port", str(self.ports[name]), "--dir", self.scratch]
            command = [find_or_install(), *place, "--save", "", *self.redis_flags]
        with (self.scratch / f"{name}.log").open("ab") as log:
            self.processes[name] = subprocess.Popen(
                command or [*FOURSTROKE, kind], env=clean_environment(variables), stdout=log, stderr=log
            )

    def start_all(self):
        """Whoever does not run yet."""
        for name in self.names:
            if name not in self.processes or self.processes[name].poll() is not None:
                self.start(name)
        return self

    def settle(self):
        """Wait until every member is up and linked."""
        eventually(lambda: self._check_alive() and all(map(self._is_up, self.names)), 500, "the cluster")
        eventually(lambda: self.metrics("scheduler")("fourstroke_worker_groups") == len(self.all("worker")))
        return self

    def signal(self, name, number):
        self.processes[name].send_signal(number)
        if number in (signal.SIGKILL, signal.SIGTERM):
            return self.processes[name].wait(60)
        return None

    def log(self, name):
        return (self.scratch / f"{name}.log").read_text()

    def metrics(self, *wanted):
        """Of the members with these names, or of these kinds."""
        names = [name for name in self.names if name in wanted or kind_of(name) in wanted]
        ports = [(self.ports if kind_of(name) == "gateway" else self.metrics_ports)[name] for name in names]
        return Metrics(*(f"http://127.0.0.1:{port}" for port in ports))

    def health(self, name):
        """True or false by the standard gRPC health check; None if it does not answer."""
        with grpc.insecure_channel(self.address(name), [("grpc.enable_http_proxy", 0)]) as channel:
            try:
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
            except grpc.RpcError:
                return None
        return reply.status == reply.SERVING

    def leader(self):
        return eventually(lambda: next(filter(self.health, self.all("scheduler")), None), what="a leader")

    def _is_up(self, name):
        if kind_of(name) == "gateway":
            return is_ready(f"http://{self.address(name)}")
        if kind_of(name) == "scheduler":
            return self.health(name) is not None
        return name == "redis" or self.health(name)

    def _check_alive(self):
        for name, process in self.processes.items():
            assert process.poll() is None, f"{name} has exited:\n{self.log(name)}"
        return True

    def __exit__(self, failure, *_):
        for name, process in self.processes.items():
            process.kill()
            process.wait()
            if failure:
                print(f"--- {name}\n{self.log(name)[-5000:]}")
        self._scratch.cleanup()
