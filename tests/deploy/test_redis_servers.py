"""The Redis servers of compose and Kubernetes, run as processes: their passwords and their files."""

import os
import signal
from urllib.parse import urlsplit

import pytest
import redis

from fourstroke.cli.serve.redis_server import find_or_install
from fourstroke.common.settings import read_secret
from tests.deploy.stack import Stack
from tests.deploy.tools import manifests
from tests.scheduler.conftest import answers
from tests.support.cluster import Cluster
from tests.support.disks import OLD_RESPONSES, on_disk, restore_old_volume
from tests.support.server import eventually

SERVERS = ("redis", "response-redis")


def connect(stack, name, password):
    return redis.Redis.from_url(f"redis://{stack.address(name, 6379)}", password=password, retry=None)


def secrets_after_up(services, folder):
    folder.mkdir(exist_ok=True)
    with Stack(services, {}, folder) as stack:
        for name in SERVERS:
            stack.up(name)
        stack.wait_until_healthy()
        made = [read_secret(stack.volume("secrets") / name) for name in ("redis-password", "rpc-secret")]
        for name in SERVERS:
            assert connect(stack, name, made[0]).ping()
            for wrong in (None, "not-a-secret"):
                with pytest.raises(redis.AuthenticationError):
                    connect(stack, name, wrong).ping()
    return made


def test_passwords_are_made_once_and_differ_between_deployments(compose, tmp_path):
    first, again, other = (secrets_after_up(compose(), tmp_path / name) for name in ("a", "a", "b"))
    assert first == again and len({*first, *other}) == 4 and all(len(each) == 64 for each in first)


def test_a_password_of_one_s_own_replaces_the_made_one(compose, tmp_path):
    _, rpc_secret = secrets_after_up(compose(), tmp_path)
    own = "a \"b' \\n#@:%é"
    assert secrets_after_up(compose(REDIS_PASSWORD=own), tmp_path) == [own, rpc_secret]


def test_compose_opens_an_old_volume_and_writes_only_responses_to_it(compose, tmp_path):
    with Stack(compose(), {}, tmp_path) as stack:
        restore_old_volume(stack.volume("redis"))
        (leftover := stack.volume("redis") / "temp-rewriteaof-1.aof").touch()
        for name in SERVERS:
            stack.up(name)
        stack.wait_until_healthy()
        password = read_secret(stack.volume("secrets") / "redis-password")
        for name in SERVERS:
            connect(stack, name, password).set("key", f"written to {name}")
            stack.kill_and_restart(name)
        stack.wait_until_healthy()
        assert b"written to redis" not in on_disk(tmp_path) and not leftover.exists()
        responses = connect(stack, "response-redis", password)
        assert responses.get("key") == b"written to response-redis"
        assert responses.exists(f"fourstroke:v1:response:{OLD_RESPONSES['leaf']['id']}")


@pytest.mark.parametrize("name", SERVERS)
def test_in_kubernetes_only_responses_have_a_disk_and_they_survive_a_kill(name, monkeypatch):
    objects = {(each["kind"], each["metadata"]["name"]): each for each in manifests("base")}
    pod, gateway = (
        objects["Deployment", f"fourstroke-{each}"]["spec"]["template"]["spec"] for each in (name, "gateway")
    )
    [container], [url] = pod["containers"], gateway["containers"][0]["env"]
    is_for_responses = urlsplit(url["value"]).hostname == f"fourstroke-{name}"
    assert url["name"] == "FOURSTROKE_RESPONSE_REDIS_URL" and is_for_responses == (name == "response-redis")
    assert ("volumes" in pod) == is_for_responses
    if is_for_responses:
        [mount], [volume] = container["volumeMounts"], pod["volumes"]
        assert (mount["name"], mount["mountPath"]) == (volume["name"], container["workingDir"])
        assert ("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]) in objects

    words = [
        each.replace("$(REDISCLI_AUTH)", "word") for each in container["command"] + container.get("args", [])
    ]
    with Cluster(None) as cluster:
        cluster.settings["redis_url"] = f"redis://:word@{cluster.address('redis')}"
        monkeypatch.chdir(cluster.scratch)
        monkeypatch.setenv("PATH", f"{find_or_install().parent}:{os.environ['PATH']}")
        command = [*words, "--bind", "127.0.0.1", "--port", str(cluster.ports["redis"])]
        cluster.start("redis", command)
        eventually(lambda: answers(cluster.redis))
        cluster.redis.set("key", "some text")
        cluster.signal("redis", signal.SIGKILL)
        assert (b"some text" in on_disk(cluster.scratch)) == is_for_responses
        cluster.start("redis", command)
        eventually(lambda: answers(cluster.redis))
        assert cluster.redis.exists("key") == is_for_responses
