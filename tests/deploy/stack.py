"""compose.yaml's services as processes, with a loopback port for each port of each container."""

import contextlib
import re
import subprocess
from collections import defaultdict

import yaml

from tests.deploy.tools import ROOT
from tests.support.server import clean_environment, eventually, free_port


class Stack(contextlib.AbstractContextManager):
    def __init__(self, services, programs, scratch):
        """`programs` maps a build target or a service's name to the folder of its programs."""
        self._services, self._programs, self._scratch = services, programs, scratch
        self._ports = defaultdict(free_port)  # by service, replica and port
        self._processes = {}
        self.replicas = defaultdict(int)

    def address(self, name, port, replica=0):
        return f"127.0.0.1:{self._ports[name, replica, str(port)]}"

    def up(self, name):
        replica = self.replicas[name]
        self.replicas[name] += 1
        self._spawn(f"{name}{replica}", *self._as_process(name, replica, self._services[name]["command"]))

    def is_healthy(self, name, replica=0):
        for label, process in self._processes.items():
            assert process.poll() is None, (self._scratch / label / "log").read_text()
        kind, *test = self._services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        command, environment = self._as_process(name, replica, test)
        return subprocess.run(command, env=environment, capture_output=True).returncode == 0

    def wait_until_healthy(self):
        for name, count in self.replicas.items():
            for replica in range(count):
                eventually(lambda name=name, replica=replica: self.is_healthy(name, replica), 500, name)

    def up_prometheus(self, program):
        """With its own configuration, except that the replicas are listed where compose's DNS would."""
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
        config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
        for job in config["scrape_configs"]:
            [found] = job.pop("dns_sd_configs")
            [name] = found["names"]
            targets = [self.address(name, found["port"], replica) for replica in range(self.replicas[name])]
            job["static_configs"] = [{"targets": targets}]
        (path := self._scratch / "prometheus.yml").write_text(yaml.safe_dump(config))
        listen = f"--web.listen-address={self.address('prometheus', 9090)}"
        self._spawn("prometheus", [program, f"--config.file={path}", listen], None)

    def _as_process(self, name, replica, command):
        def own(text):
            if text in ("8000", "6379"):
                return self.address(name, text, replica).partition(":")[2]
            text = re.sub(
                r"(?:0\.0\.0\.0|127\.0\.0\.1):(\d+)", lambda m: self.address(name, m[1], replica), text
            )
            return text.replace("0.0.0.0", "127.0.0.1")

        def peers(match):
            replicas = range(2 if match[1] in ("worker", "detok") else 1)
            return ",".join(self.address(match[1], match[2], each) for each in replicas)

        service, hosts = self._services[name], "|".join(self._services)
        environment = {
            key: re.sub(rf"\b({hosts}):(\d+)", peers, value) for key, value in service["environment"].items()
        }
        folder = self._programs[service["build"]["target"] if "build" in service else name]
        return [folder / command[0], *map(own, command[1:])], clean_environment(environment)

    def _spawn(self, label, command, environment):
        (folder := self._scratch / label).mkdir()
        with (folder / "log").open("wb") as log:
            self._processes[label] = subprocess.Popen(
                command, env=environment, cwd=folder, stdout=log, stderr=log
            )

    def __exit__(self, *_):
        for process in self._processes.values():
            process.kill()
            process.wait()
