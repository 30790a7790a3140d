"""compose.yaml's services as processes, with a loopback port for each port and a folder for each volume."""

import contextlib
import os
import re
import subprocess
from collections import defaultdict

import yaml

from fourstroke.cli.serve.redis_server import find_or_install
from tests.deploy.tools import PROGRAMS, ROOT, run
from tests.support.server import clean_environment, eventually, free_port


class Stack(contextlib.AbstractContextManager):
    def __init__(self, services, programs, scratch):
        """`programs` maps a build target to the folder of its programs. Other services have Redis's."""
        self._services, self._programs, self._scratch = services, programs, scratch
        self._ports = defaultdict(free_port)  # by service, replica and port
        self._processes = {}
        self.replicas = defaultdict(int)
        # The image's own entry point drops root, and then runs its arguments.
        (scratch / "docker-entrypoint.sh").write_text('#!/bin/sh\nexec "$@"\n')
        (scratch / "docker-entrypoint.sh").chmod(0o755)
        for name, path in PROGRAMS.items():
            (scratch / name).unlink(missing_ok=True)
            (scratch / name).symlink_to(path)

    def volume(self, name):
        (folder := self._scratch / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return folder

    def address(self, name, port, replica=0):
        return f"127.0.0.1:{self._ports[name, replica, str(port)]}"

    def up(self, name):
        """A service that it waits for runs to its end first, as in every `docker compose up`."""
        for other, link in self._services[name].get("depends_on", {}).items():
            if link["condition"] == "service_completed_successfully":
                command, environment = self._as_process(other, 0, self._command(other))
                run(*command, env=environment)
        self.replicas[name] += 1
        self._start(name, self.replicas[name] - 1)

    def kill_and_restart(self, name, **variables):
        self._services[name]["environment"] |= variables
        self._processes[f"{name}0"].kill()
        self._processes[f"{name}0"].wait()
        self._start(name, 0)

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

    def scrape_jobs(self):
        """Those of compose's Prometheus, with the replicas listed as compose's DNS would."""
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
        return {
            job["job_name"]: [self.address(name, found["port"], each) for each in range(self.replicas[name])]
            for job in config["scrape_configs"]
            for found in job["dns_sd_configs"]
            for name in found["names"]
        }

    def _command(self, name):
        return [*(self._services[name]["entrypoint"] or ()), *(self._services[name]["command"] or ())]

    def _start(self, name, replica):
        """Redis's image works in /data."""
        process = self._as_process(name, replica, self._command(name))
        self._spawn(f"{name}{replica}", *process, self._mounts(name).get("/data"))

    def _mounts(self, name):
        return {
            mount["target"]: mount["source"] if mount["type"] == "bind" else self.volume(mount["source"])
            for mount in self._services[name]["volumes"]
            if mount["type"] != "tmpfs"
        }

    def _as_process(self, name, replica, command):
        service, hosts, mounts = self._services[name], "|".join(self._services), self._mounts(name)

        def mounted(text):
            return re.sub(r"(?<![\w/])/[\w.-]+", lambda m: str(mounts.get(m[0], m[0])), text)

        def own(text):
            text = re.sub(
                r"(?:^|(?<= ))(8000|6379)\b|(?<=0\.0\.0\.0:)\d+|(?<=127\.0\.0\.1:)\d+",
                lambda m: str(self._ports[name, replica, m[0]]),
                text,
            )
            return mounted(text.replace("0.0.0.0", "127.0.0.1"))

        def peers(match):
            replicas = range(2 if match[1] in ("worker", "detok") else 1)
            return ",".join(self.address(match[1], match[2], each) for each in replicas)

        environment = {
            key: mounted(re.sub(rf"\b({hosts}):(\d+)", peers, value))
            for key, value in service["environment"].items()
        }
        folder = (
            self._programs[service["build"]["target"]] if "build" in service else find_or_install().parent
        )
        environment["PATH"] = f"{folder}:{self._scratch}:{os.environ['PATH']}"
        return [*map(own, command)], clean_environment(environment)

    def _spawn(self, label, command, environment, place=None):
        (folder := self._scratch / label).mkdir(exist_ok=True)
        with (folder / "log").open("ab") as log:
            self._processes[label] = subprocess.Popen(
                command, env=environment, cwd=place or folder, stdout=log, stderr=log
            )

    def __exit__(self, *_):
        for process in self._processes.values():
            process.kill()
            process.wait()
