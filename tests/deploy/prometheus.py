"""A real Prometheus with the shipped rules, the dashboard's queries, and a vLLM to stand beside."""

import contextlib
import json
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import yaml

from tests.deploy.tools import ROOT, conda_program
from tests.support.server import PROBES, eventually, free_port

FOLDER = ROOT / "deploy/prometheus"
DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/fourstroke.json").read_text())
TARGETS = [(panel["title"], each) for panel in DASHBOARD["panels"] for each in panel.get("targets", ())]
[RULES] = (group["rules"] for group in yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"])
SCRAPED = re.compile(
    r"(?<![\w:])((?:vllm:|fourstroke_|process_)\w+)(?:\{([^}]*)\})?"
)  # not the recorded series


def as_grafana_asks(expression, deployment):
    return expression.replace("$__rate_interval", "4m").replace("$deployment", deployment)


def by_address(expression, addresses):
    """The same query, told by hand which targets are meant."""
    unjoined = re.sub(r" and on \(job, instance\) fourstroke:target\{[^}]*\}", "", expression)
    return SCRAPED.sub(rf'\1{{instance=~"{"|".join(addresses)}", \2}}', unjoined)


class Prometheus(contextlib.AbstractContextManager):
    def __init__(self, jobs, folder, interval="1s"):
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": [str(FOLDER / "alerts.yml")],
            "scrape_configs": [
                {"job_name": name, "static_configs": [{"targets": targets}]} for name, targets in jobs.items()
            ],
        }
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        self._address = f"127.0.0.1:{free_port()}"
        command = [conda_program("prometheus", "prometheus"), f"--web.listen-address={self._address}"]
        self._process = subprocess.Popen(command, cwd=folder)

    def ask(self, path, **parameters):
        def answer():
            with contextlib.suppress(httpx.TransportError):
                reply = PROBES.get(f"http://{self._address}/api/v1/{path}", params=parameters)
                return reply.status_code != 503 and reply
            return None

        reply = eventually(answer, 60, "Prometheus")
        assert reply.is_success, reply.text
        return reply.json()["data"]

    def series(self, expression, **parameters):
        """Values by their labels, with no NaN."""
        return {
            json.dumps(each["metric"], sort_keys=True): float(each["value"][1])
            for each in self.ask("query", query=expression, **parameters)["result"]
            if each["value"][1] != "NaN"
        }

    def __call__(self, expression):
        return list(self.series(expression).values())

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()


class MockVllm(ThreadingHTTPServer):
    """Shows the series of a fourstroke's `page` that a vLLM has too, with values that are large and grow."""

    def __init__(self, page):
        super().__init__(("127.0.0.1", 0), _Page)
        self.address = f"127.0.0.1:{self.server_port}"
        self.names = [*dict.fromkeys(re.findall(r"^(vllm:.*|process_\w+)(?:\{.*)? \S+$", page, re.MULTILINE))]
        self.started = time.monotonic()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()


class _Page(BaseHTTPRequestHandler):
    def do_GET(self):
        value = 1e9 * (time.monotonic() - self.server.started)
        self.send_response(200)
        self.send_header("Content-Type", "text/plain; version=0.0.4")
        self.end_headers()
        self.wfile.write("".join(f"{name} {value}\n" for name in self.server.names).encode())

    def log_message(self, *_):
        pass
