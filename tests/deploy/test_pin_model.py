"""`pin-model` with the commands of compose and Kubernetes, against a mock Hub whose model is edited."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.deploy.tools import PROGRAMS, manifests, run
from tests.support.hub import MODEL, MockHub
from tests.support.server import clean_environment, eventually, free_port

# What a service would read. With an argument it takes the weights too, as a worker does.
SERVICE = """
import json, os, sys
from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.settings import ModelSettings, load
found = Checkpoint.open(load(ModelSettings, os.environ))
files = [found.require("config.json"), found.require("tokenizer.json")]
print(json.dumps([path.read_text() for path in files + (found.weight_files() if sys.argv[1:] else [])]))
"""
FILES = ("config.json", "tokenizer.json", "model.safetensors")


def edition(number):
    return json.dumps({"edition": number})


@pytest.fixture
def hub():
    with MockHub() as hub:
        hub.publish = lambda number: hub.commit(dict.fromkeys(FILES, edition(number).encode()))
        hub.publish(1)
        yield hub


def environment_of(hub, disk, variables):
    """No service has a way to any other Hub."""
    own = {"HF_ENDPOINT": hub.url, "HF_HOME": str(disk), "HF_HUB_CACHE": str(disk / "hub")}
    return clean_environment({"FOURSTROKE_MODEL": MODEL} | variables | own)


def as_process(command):
    """The service itself gives way to SERVICE."""
    if "fourstroke" in command:
        service = [sys.executable, "-c", SERVICE, *(["weights"] if "worker" in command else [])]
        command = [*command[: command.index("torchrun" if "torchrun" in command else "fourstroke")], *service]
    return [sys.executable, PROGRAMS["pin-model"], *command[1:]] if command[0] == "pin-model" else command


def read_editions(command, environment):
    return {json.loads(text)["edition"] for text in json.loads(run(*as_process(command), env=environment))}


@pytest.mark.slow
def test_compose_keeps_its_first_commit_until_another_is_named(compose, hub, tmp_path):
    def start(name, **variables):
        service = compose(FOURSTROKE_MODEL=MODEL, **variables)[name]
        environment = environment_of(hub, tmp_path, service["environment"])
        return read_editions([*service["entrypoint"], *service["command"]], environment)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(start, ("gateway", "detok"))) == [{1}, {1}]
    newer = hub.publish(2)
    assert start("worker") == start("gateway") == {1}
    assert start("worker", FOURSTROKE_REVISION=newer) == {2}
    hub.status = 503
    assert start("worker") == {1}


@pytest.mark.slow
def test_a_tokenizer_of_another_revision_is_pinned_too_in_the_folder_for_downloads(hub, tmp_path):
    variables = {"FOURSTROKE_REVISION": hub.head, "FOURSTROKE_TOKENIZER_REVISION": "main"}
    environment = environment_of(
        hub, tmp_path, variables | {"FOURSTROKE_DOWNLOAD_DIR": str(tmp_path / "own")}
    )
    for number in (2, 3):
        hub.publish(number)
        assert read_editions(["pin-model", "run", "fourstroke", "gateway"], environment) == {1, 2}
    assert not list(tmp_path.glob("hub/models--*"))


def test_a_folder_needs_no_pin_and_an_unknown_model_is_named(hub, tmp_path):
    for name in FILES:
        (tmp_path / name).write_text(edition(7))
    command = ["pin-model", "run", "fourstroke", "worker"]
    assert read_editions(command, environment_of(hub, tmp_path, {"FOURSTROKE_MODEL": str(tmp_path)})) == {7}
    environment = environment_of(hub, tmp_path, {"FOURSTROKE_MODEL": "no/such"})
    done = subprocess.run(as_process(command), env=environment, capture_output=True, text=True)
    assert done.returncode and "no/such is neither a folder nor" in done.stderr
    assert "Traceback" not in done.stderr


class Pods:
    """The manifests' pods as processes, each with a folder for its volume at /models."""

    def __init__(self, overlay, hub, scratch):
        self._hub, self._scratch, self._port = hub, scratch, free_port()
        objects = manifests(overlay)
        self._maps = {each["metadata"]["name"]: each["data"] for each in objects if "data" in each}
        templates = [
            each["spec"].get("template") or each["spec"]["leaderWorkerTemplate"]["workerTemplate"]
            for each in objects
            if each["kind"] in ("Deployment", "LeaderWorkerSet")
        ]
        self._pods = {each["spec"]["containers"][0]["name"]: each["spec"] for each in templates}
        [service] = [
            each["spec"]
            for each in objects
            if (each["kind"], each["metadata"]["name"]) == ("Service", "fourstroke-model-files")
        ]
        self._places = [
            f"{host}:{service['ports'][0]['port']}" for host in ("fourstroke-model-files", "0.0.0.0")
        ]
        self._started = 0

    def _containers(self, name, variables):
        pod, self._started = self._pods[name], self._started + 1
        [volume] = [each for each in pod["volumes"] if each["name"] == "models"]
        disk = self._scratch / volume.get("persistentVolumeClaim", {}).get("claimName", str(self._started))
        for container in (*pod.get("initContainers", ()), *pod["containers"]):
            assert {"name": "models", "mountPath": "/models"} in container["volumeMounts"]
            own = {each["name"]: each["value"] for each in container.get("env", ())}
            given = self._maps[container["envFrom"][0]["configMapRef"]["name"]] | own
            command = container["command"]
            for place in self._places:
                command = [word.replace(place, f"127.0.0.1:{self._port}") for word in command]
            yield command, environment_of(self._hub, disk, given | {"FOURSTROKE_MODEL": MODEL} | variables)

    def start(self, name, **variables):
        (command, environment), service = self._containers(name, variables)
        run(*as_process(command), env=environment, timeout=120)
        return read_editions(*service)

    @contextlib.contextmanager
    def running(self, name, log=None, **variables):
        """Its first container."""
        command, environment = next(self._containers(name, variables))
        with subprocess.Popen(as_process(command), env=environment, stderr=log) as process:
            try:
                yield process
            finally:
                process.terminate()


@pytest.mark.slow
def test_new_pods_get_the_first_commit_and_need_no_hub(hub, tmp_path):
    pods = Pods("base", hub, tmp_path)
    with pods.running("model-files"):
        assert pods.start("gateway") == {1}
        newer = hub.publish(2)
        assert pods.start("worker") == {1}
        assert pods.start("worker", FOURSTROKE_REVISION=newer) == {2}
    hub.status = None  # it accepts connections, and never answers
    with pods.running("model-files"):
        assert pods.start("gateway") == pods.start("detok") == {1}


@pytest.mark.slow
def test_a_pod_waits_until_the_revision_that_it_names_is_shared(hub, tmp_path):
    pods, newer = Pods("multi-node", hub, tmp_path), hub.publish(2)
    hub.publish(3)
    with (
        (log := tmp_path / "log").open("w") as file,
        pods.running("gateway", file, FOURSTROKE_REVISION=newer) as waiting,
    ):
        with pods.running("model-files"):
            assert pods.start("worker") == {3}
            eventually(lambda: "it has another FOURSTROKE_MODEL or FOURSTROKE_REVISION" in log.read_text())
        with pods.running("model-files", FOURSTROKE_REVISION=newer):
            assert waiting.wait(120) == 0 and pods.start("gateway", FOURSTROKE_REVISION=newer) == {2}
