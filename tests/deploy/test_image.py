"""The `serve` image's entry point, variables and health check, as processes. No image is built."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fourstroke.cli.main import read_settings
from fourstroke.cli.serve.redis_server import find_or_install
from tests.deploy.tools import DOCKERFILE, PROGRAMS, ROOT, debian_program, manifests
from tests.support.checkpoints import write_checkpoint
from tests.support.hub import MODEL, MockHub
from tests.support.server import clean_environment, eventually, free_port, is_ready
from tests.support.streams import CLIENT

STAGE = DOCKERFILE[DOCKERFILE.rindex("\nFROM ") :]  # the last is what `docker build .` builds
VARIABLES = dict(pair.split("=") for line in re.findall(r"^ENV (.*)", STAGE, re.M) for pair in line.split())
ENTRY_POINT, DEFAULT_ARGUMENTS, HEALTH_CHECK = (
    json.loads(re.search(rf"^{word} .*?(\[.*\])$", STAGE, re.M)[1])
    for word in ("ENTRYPOINT", "CMD", "HEALTHCHECK")
)


@pytest.mark.parametrize("model", [["some/model"], ["--model", "some/model"]])
def test_the_image_takes_vllm_s_arguments_and_has_its_address_user_and_cache(model):
    words = [*ENTRY_POINT[ENTRY_POINT.index("fourstroke") + 1 :], *model, "--tensor-parallel-size", "8"]
    settings = read_settings(words, VARIABLES | {"VLLM_API_KEY": "k"}).settings
    assert (settings.model, settings.tensor_parallel_size, settings.api_key) == ("some/model", 8, ("k",))
    assert (settings.host, settings.port) == ("0.0.0.0", 8000) and "\nEXPOSE 8000\n" in STAGE
    assert VARIABLES["HF_HOME"] == "/root/.cache/huggingface" and DEFAULT_ARGUMENTS == []
    assert re.findall(r"^USER (.*)", STAGE, re.M) == ["root"]


def test_one_release_of_redis_is_pinned_everywhere():
    texts = [STAGE, (ROOT / "compose.yaml").read_text(), json.dumps(manifests("base"))]
    found = [set(re.findall(r"(?<![\w/-])redis:(\d+\.[\d.]+)-(\w+)", text)) for text in texts]
    [(release, debian)] = found[0]
    assert found[1] == found[2] == {(release, "alpine")} and release.count(".") == 2
    assert re.search(rf"^ARG PYTHON=\S+-{debian}$", DOCKERFILE, re.M), "Its libraries must be the image's."


def test_the_build_context_holds_what_is_copied_and_no_keys():
    admitted = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] == "!"]
    for line in re.findall(r"^COPY (?!--from)(?:--\S+ )?(.*) \S+$", DOCKERFILE, re.M):
        for source in line.split():
            assert (ROOT / source).exists() and any(map(Path(source).is_relative_to, admitted)), source
    assert not any(map(Path("deploy/keys/keys.toml").is_relative_to, admitted))


@pytest.mark.slow
def test_the_entry_point_downloads_serves_reports_its_health_and_drains(tmp_path):
    files = write_checkpoint(tmp_path / "model", num_hidden_layers=2).iterdir()
    port, cache = free_port(), tmp_path / VARIABLES["HF_HOME"].lstrip("/")
    programs = [Path(sys.executable).parent, debian_program("tini", "tini").parent, find_or_install().parent]
    with MockHub() as hub:
        commit = hub.commit({path.name: path.read_bytes() for path in files})
        # Tests stay on loopback.
        own = {"HF_HOME": str(cache), "HF_ENDPOINT": hub.url, "FOURSTROKE_HOST": "127.0.0.1"}
        environment = clean_environment(VARIABLES | own)
        environment |= {"PATH": os.pathsep.join(map(str, programs)) + ":/usr/bin:/bin"}
        environment.pop("HF_HUB_CACHE", None)
        arguments = ["--model", MODEL, "--port", str(port), "--attention-backend", "reference"]
        container = subprocess.Popen([*ENTRY_POINT, *arguments], env=environment)

        def is_healthy():
            [name] = HEALTH_CHECK
            return subprocess.run([PROGRAMS[name], str(container.pid)], env=environment).returncode == 0

        try:
            assert not is_healthy()
            eventually(lambda: container.poll() is not None or is_ready(f"http://127.0.0.1:{port}"), 300)
            eventually(is_healthy, 30)
            assert list(cache.glob(f"hub/*/snapshots/{commit}/model.safetensors"))
            processes = psutil.Process(container.pid).children(recursive=True)
            assert any("redis-server" in process.name() for process in processes)

            body = {"prompt": "Hello", "max_tokens": 60, "ignore_eos": True, "stream": True}
            with CLIENT.stream("POST", f"http://127.0.0.1:{port}/v1/completions", json=body) as reply:
                container.send_signal(signal.SIGTERM)
                text = reply.read().decode()
            assert '"finish_reason":"length"' in text and text.endswith("data: [DONE]\n\n")
            assert container.wait(60) == 0
            assert not psutil.wait_procs(processes, 10)[1]
        finally:
            container.terminate()
            container.wait()
