"""Everything that `docker compose up` does, short of the containers."""

import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import redis

from fourstroke.common.settings import read_secret
from tests.deploy.prometheus import (
    DASHBOARD,
    RULES,
    SCRAPED,
    TARGETS,
    MockVllm,
    Prometheus,
    as_grafana_asks,
    by_address,
)
from tests.deploy.stack import Stack
from tests.deploy.tools import ROOT, run
from tests.support.checkpoints import write_checkpoint
from tests.support.disks import OLD_RESPONSES, on_disk, restore_old_volume
from tests.support.metrics import Metrics
from tests.support.server import PROBES, eventually, running_server
from tests.support.streams import CLIENT

pytestmark = pytest.mark.slow

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def front(wheel, tmp_path_factory):
    """An environment made as the Dockerfile makes the front image's."""
    folder = tmp_path_factory.mktemp("front")
    run(sys.executable, "-m", "venv", folder)
    for arguments in (["pip>=25.1"], ["--no-compile", "--group", "front"], ["--no-deps", wheel]):
        run(folder / "bin/pip", "install", *arguments, cwd=ROOT)
    assert subprocess.run([folder / "bin/python", "-c", "import torch"], capture_output=True).returncode
    return folder / "bin"


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    (folder / "keys.toml").write_text('[[keys]]\nname = "team"\nkey = "first"\n')
    return folder


@pytest.fixture(scope="module")
def stack(compose, front, keys, tmp_path_factory):
    programs = {"front": front, "worker-cpu": Path(sys.executable).parent}
    services = compose(FOURSTROKE_KV_OFFLOADING_SIZE="0.05", KEYS_FOLDER=str(keys))
    services["gateway"]["environment"]["FOURSTROKE_RESPONSE_PURGE_INTERVAL"] = "1"
    with Stack(services, programs, tmp_path_factory.mktemp("stack")) as stack:
        restore_old_volume(stack.volume("redis"))
        for name in ("redis", "response-redis", "scheduler", "detok", "gateway"):
            stack.up(name)
        assert not stack.is_healthy("gateway") and not stack.is_healthy("scheduler")
        stack.up("worker")
        stack.wait_until_healthy()
        yield stack


def client_of(stack):
    return openai.OpenAI(
        base_url=f"http://{stack.address('gateway', 8000)}/v1", api_key="none", max_retries=0
    )


def ask(stack, number=0):
    return client_of(stack).chat.completions.create(
        model="", messages=QUESTION, temperature=0, max_tokens=12, extra_body={"cache_salt": str(number)}
    )


def test_the_stack_serves_and_scales(stack):
    first = ask(stack)
    assert "Paris" in first.choices[0].message.content

    stack.up("worker")
    stack.up("detok")
    stack.wait_until_healthy()
    jobs = stack.scrape_jobs()

    def metrics(service):
        return [Metrics(f"http://{address}") for address in jobs[f"fourstroke-{service}"]]

    eventually(lambda: metrics("scheduler")[0]("fourstroke_worker_groups") == 2)
    with ThreadPoolExecutor(6) as pool:
        replies = [first, *pool.map(lambda number: ask(stack, number), range(1, 7))]
    assert {reply.choices[0].message.content for reply in replies} == {first.choices[0].message.content}

    counts = {
        "vllm:request_success_total": 7,
        "vllm:prompt_tokens_total": sum(reply.usage.prompt_tokens for reply in replies),
        "vllm:generation_tokens_total": sum(reply.usage.completion_tokens for reply in replies),
        "vllm:num_requests_running": 0,
    }
    eventually(
        lambda: all(metrics("gateway")[0](name) == count for name, count in counts.items()), 30, counts
    )
    for service, stage in (("worker", "model"), ("detok", "decode")):
        assert [each("fourstroke_stage_seconds_count", stage=stage) > 0 for each in metrics(service)] == [
            True
        ] * 2


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    """A second deployment, under `serve`, which drafts."""
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), num_hidden_layers=2, max_position_embeddings=1 << 16
    )
    drafting = json.dumps({"method": "ngram", "num_speculative_tokens": 2})
    with running_server(
        folder, "--speculative-config", drafting, "--attention-backend", "reference"
    ) as server:
        yield server


def test_panels_and_alerts_tell_it_from_another_deployment_and_a_vllm(stack, neighbour, tmp_path):
    """Nobody has labelled anything, and the neighbour shares its job with the vLLM."""
    other, jobs = neighbour.url.removeprefix("http://"), stack.scrape_jobs()
    members = {"fourstroke": [address for job in jobs.values() for address in job], other: [other]}
    with (
        MockVllm(PROBES.get(f"{neighbour.url}/metrics").text) as vllm,
        Prometheus(jobs | {"llm": [other, vllm.address]}, tmp_path) as prometheus,
    ):
        eventually(lambda: prometheus("count(fourstroke:target)") == [len(members["fourstroke"]) + 1])
        eventually(lambda: prometheus("count(up == 1)") == [len(members["fourstroke"]) + 2])
        [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "deployment"]
        series, label = re.fullmatch(r"label_values\((.*), (.*)\)", variable["query"]).groups()
        assert set(prometheus.ask(f"label/{label}/values", **{"match[]": series})) == set(members)

        per_token = next(target["expr"] for title, target in TARGETS if title == "Time per output token")
        endless = {"prompt": "a b " * 20, "max_tokens": 60_000, "ignore_eos": True, "stream": True}
        with CLIENT.stream("POST", f"{neighbour.url}/v1/completions", json=endless | {"temperature": 0}):
            [seconds] = eventually(lambda: prometheus(as_grafana_asks(per_token, other)), 60)
            assert seconds > 0 and Metrics(neighbour.url)("vllm:request_success_total") == 0

        def empty_panels():
            return {
                title
                for title, target in TARGETS
                if not any(prometheus(as_grafana_asks(target["expr"], name)) for name in members)
            }

        repeating = {"prompt": [5] * 40, "allowed_token_ids": [5], "max_tokens": 8, "ignore_eos": True}
        for _ in range(30):  # a series that appears with its first event has a rate only after a second one
            for address, body in itertools.product(
                (jobs["fourstroke-gateway"][0], other), (repeating, {"n": 0})
            ):
                CLIENT.post(f"http://{address}/v1/completions", json=body)
            time.sleep(1)
            if not empty_panels():
                break
        assert not empty_panels()
        moment = time.time()
        # Samples bear the time at which their scrape or rule began, so the past is settled only now.
        eventually(lambda: prometheus("min(timestamp(up) or timestamp(fourstroke:target))")[0] > moment + 1)
        for (name, addresses), (title, target) in itertools.product(members.items(), TARGETS):
            asked = as_grafana_asks(target["expr"], name)
            expected = prometheus.series(by_address(asked, addresses), time=moment)
            assert prometheus.series(asked, time=moment) == pytest.approx(expected), title

        for rule in RULES:
            for name, _ in SCRAPED.findall(rule["expr"]):
                assert prometheus(f'{name}{{instance!="{vllm.address}"}}'), name
        assert not prometheus(
            'ALERTS{alertname=~"Fourstroke(NotServing|ProcessDown|CacheFull|SlowFirstToken)"}'
        )
        neighbour.process.terminate()
        [alert] = eventually(lambda: prometheus.series('ALERTS{alertname="FourstrokeNotServing"}'), 60)
        assert json.loads(alert)["deployment"] == other
        [group] = prometheus.ask("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_a_restarted_worker_finds_its_own_file_in_the_host_tier(stack):
    def cached_tokens():
        reply = client_of(stack).completions.create(model="", prompt=[7] * 100, max_tokens=1)
        return reply.usage.prompt_tokens_details.cached_tokens

    def stored():
        return Metrics(f"http://{stack.address('gateway', 8000)}")("vllm:kv_offload_store_bytes_total")

    before = stored()
    assert cached_tokens() == 0
    eventually(lambda: stored() > before)
    stack.kill_and_restart("worker")
    stack.wait_until_healthy()
    scheduler = f"http://{stack.address('scheduler', 9100)}"
    eventually(lambda: Metrics(scheduler)("fourstroke_worker_groups") == stack.replicas["worker"])
    assert cached_tokens() == 96
    assert len(list(stack.volume("host-tier").iterdir())) == stack.replicas["worker"]


def test_a_volume_of_the_last_release_opens_and_then_holds_only_stored_responses(stack):
    responses, volume, leaf = client_of(stack).responses, stack.volume("redis"), OLD_RESPONSES["leaf"]
    assert responses.with_raw_response.retrieve(leaf["id"]).http_response.json() == leaf
    eventually(lambda: b"This one was deleted" not in on_disk(volume), 30, "the old file to be purged")

    responses.create(input="A secret.", max_output_tokens=1, store=False)
    stored = responses.create(input="A keeper.", max_output_tokens=1, previous_response_id=leaf["id"])
    written = on_disk(volume.parent)
    assert stored.id.encode() in written and b"A secret." not in written and b":request:" not in written

    for name in ("redis", "response-redis"):
        stack.kill_and_restart(name)
    assert responses.retrieve(stored.id) == stored
    responses.delete(stored.id)
    eventually(lambda: stored.id.encode() not in on_disk(volume), 30, "the response to leave the volume")


def test_a_replaced_keys_file_is_seen_and_its_quota_is_kept_in_redis(stack, keys):
    def status(key):
        url, body = (
            f"http://{stack.address('gateway', 8000)}/v1/completions",
            {"prompt": "a", "max_tokens": 1},
        )
        return CLIENT.post(url, json=body, headers={"Authorization": f"Bearer {key}"}).status_code

    stack.kill_and_restart("gateway", FOURSTROKE_API_KEYS_FILE="/keys/keys.toml")
    stack.wait_until_healthy()
    assert (status("first"), status("second")) == (200, 401)
    (keys / "new").write_text('[[keys]]\nname = "team"\nkey = "second"\nrequests_per_minute = 1\n')
    (keys / "new").replace(keys / "keys.toml")
    eventually(lambda: status("first") == 401, 30)
    assert (status("second"), status("second")) == (200, 429)
    password = read_secret(stack.volume("secrets") / "redis-password")
    with redis.Redis.from_url(f"redis://{stack.address('redis', 6379)}", password=password) as client:
        assert client.keys("*quota*")
