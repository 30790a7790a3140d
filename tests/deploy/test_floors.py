"""The package on the oldest Python, with the lowest version of every dependency that it allows."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import anthropic
import openai
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.deploy.tools import run
from tests.support import server as support
from tests.support.checkpoints import write_checkpoint
from tests.support.collector import attributes, collecting
from tests.support.hub import MODEL, MockHub
from tests.support.installs import OLDEST_PYTHON, PROJECT, TOOLS, resolve, uv
from tests.support.metrics import Metrics
from tests.support.streams import CLIENT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(3600),  # the first run downloads torch's CUDA build
    pytest.mark.skipif(sys.platform != "linux", reason="Triton exists for Linux only."),
]

HOME = TOOLS / "floors"
HI = [{"role": "user", "content": "Hi"}]
ANSWER = {
    "type": "object",
    "properties": {"sure": {"type": "boolean"}},
    "required": ["sure"],
    "additionalProperties": False,
}
IMPORT_ALL = """
import importlib, pkgutil, fourstroke
for module in pkgutil.walk_packages(fourstroke.__path__, "fourstroke."):
    if not module.name.endswith("__main__"):
        importlib.import_module(module.name)
"""
EXPORT_OVER_HTTP = """
import sys
from fourstroke.gateway.http.spans import SpanWriter
from fourstroke.gateway.tracing import Trace
writer = SpanWriter(sys.argv[1])
writer.write(Trace("a span"), {}, "GET", "/", 200, "")
writer.flush()
"""


@pytest.fixture(scope="module")
def lowest():
    return resolve(PROJECT["project"]["dependencies"], "lowest-direct")


@pytest.fixture(scope="module")
def python(lowest, wheel):
    uv("venv", "--allow-existing", "--python", OLDEST_PYTHON, HOME)
    pins = "\n".join([*(f"{name}=={version}" for name, version in lowest.items()), wheel.as_uri()])
    uv(
        "pip",
        "sync",
        "--python",
        HOME,
        "--compile-bytecode",
        "--reinstall-package",
        "fourstroke",
        "-",
        given=pins,
    )
    return HOME / "bin/python"


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(python, collector, tmp_path_factory):
    """It downloads its model. With a cache of its own, it also installs Redis and compiles its kernels."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        hub.commit({path.name: path.read_bytes() for path in folder.iterdir()})
        patch.setattr(support, "FOURSTROKE", [str(python), "-m", "fourstroke"])
        patch.delenv("HF_HUB_OFFLINE", raising=False)
        variables = collector.variables | {
            "HF_ENDPOINT": hub.url,
            "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
            "FOURSTROKE_CACHE_DIR": str(TOOLS / "floors-cache"),
        }
        with support.running_server(MODEL, env=variables) as server:
            assert {"gateway", "scheduler", "detok", "worker"} <= set(server.pids())
            yield server
            assert "Traceback" not in server.log


def test_every_floor_is_the_version_that_is_installed(lowest):
    """A floor that another package overrules, or that has no wheel, would go untested."""
    requirements = list(map(Requirement, PROJECT["project"]["dependencies"]))
    floors = {
        canonicalize_name(each.name): [
            Version(rule.version) for rule in each.specifier if rule.operator == ">="
        ]
        for each in requirements
    }
    assert floors == {name: [Version(Version(lowest[name]).public)] for name in floors}


def test_every_module_imports(python, tmp_path):
    run(python, "-c", IMPORT_ALL, cwd=tmp_path)


def test_openai_s_routes_answer(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [MODEL]
    plain = {"model": MODEL, "messages": HI, "max_tokens": 8, "temperature": 0}
    whole = client.chat.completions.create(**plain).choices[0].message
    deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**plain, stream=True)]
    assert len(deltas) > 1 and "".join(delta.content or "" for delta in deltas) == (whole.content or "")

    called = client.chat.completions.create(
        **plain | {"max_tokens": 300, "reasoning_effort": "none"},
        tools=[{"type": "function", "function": {"name": "answer", "parameters": ANSWER, "strict": True}}],
        tool_choice={"type": "function", "function": {"name": "answer"}},
    )
    assert set(json.loads(called.choices[0].message.tool_calls[0].function.arguments)) == {"sure"}

    scored = client.completions.create(
        model=MODEL, prompt=[5, 6, 7], max_tokens=1, n=2, echo=True, logprobs=2
    )
    assert [len(choice.logprobs.tokens) for choice in scored.choices] == [4, 4]

    first = client.responses.create(input="Hi", max_output_tokens=2)
    second = client.responses.create(input="Go on", max_output_tokens=2, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens
    assert client.responses.retrieve(second.id) == second
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\].role"):
        client.chat.completions.create(**plain | {"messages": [{"role": "nobody"}]})


def test_the_other_routes_answer(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    with client.messages.stream(model=MODEL, messages=HI, max_tokens=4) as stream:
        assert stream.get_final_message().usage.output_tokens > 0
    assert "/v1/responses" in CLIENT.get(f"{server.url}/openapi.json").json()["paths"]
    for service in ("gateway", "scheduler", "detok", "worker"):
        assert Metrics(server.url)("process_resident_memory_bytes", service=service)


def test_the_commands_talk_to_it(python, server):
    command, url = (python, "-m", "fourstroke"), ("--url", f"{server.url}/v1")
    run(*command, "chat", *url, "--quick", "Hi", "--max-tokens", 4)
    load = "--input-len", 8, "--output-len", 4, "--num-prompts", 4, "--max-token-id", 200
    assert json.loads(run(*command, "bench", *url, *load, "--output-json", "-"))


def test_a_trace_is_exported_over_grpc(server, collector):
    parent = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01"}
    CLIENT.post(f"{server.url}/v1/chat/completions", json={"messages": HI, "max_tokens": 1}, headers=parent)
    root, phases = collector.trace("a" * 32)
    assert phases and attributes(root)["http.response.status_code"] == 200


def test_a_span_is_exported_over_http(python):
    arrived = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            arrived.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.handle_request, daemon=True).start()
        variables = os.environ | {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf"}
        run(python, "-c", EXPORT_OVER_HTTP, f"http://127.0.0.1:{http.server_port}/v1/traces", env=variables)
    assert [b"a span" in each for each in arrived] == [True]
