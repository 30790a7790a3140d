"""Everything that `docker compose up` does, short of the containers."""

import json
import math
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from tests.deploy.stack import Stack
from tests.deploy.tools import ROOT, conda_program, run
from tests.support.disks import OLD_RESPONSES, on_disk, restore_old_volume
from tests.support.metrics import Metrics
from tests.support.server import PROBES, eventually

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
def stack(compose, front, tmp_path_factory):
    programs = {"front": front, "worker-cpu": Path(sys.executable).parent}
    services = compose(FOURSTROKE_KV_OFFLOADING_SIZE="0.05")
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


def query(stack, expression):
    try:
        reply = PROBES.get(
            f"http://{stack.address('prometheus', 9090)}/api/v1/query", params={"query": expression}
        )
    except httpx.TransportError:
        return []
    assert reply.status_code in (200, 503), reply.text
    values = (
        [float(series["value"][1]) for series in reply.json()["data"]["result"]] if reply.is_success else []
    )
    return [value for value in values if not math.isnan(value)]


def test_the_stack_serves_scales_and_fills_its_dashboard(stack):
    first = ask(stack)
    assert "Paris" in first.choices[0].message.content

    stack.up("worker")
    stack.up("detok")
    stack.wait_until_healthy()
    stack.up_prometheus(conda_program("prometheus", "prometheus"))
    eventually(lambda: query(stack, "sum(up)") == [6] and query(stack, "fourstroke_worker_groups") == [2])
    with ThreadPoolExecutor(6) as pool:
        replies = [first, *pool.map(lambda number: ask(stack, number), range(1, 7))]
    assert {reply.choices[0].message.content for reply in replies} == {first.choices[0].message.content}

    counts = {
        "sum(vllm:request_success_total)": 7,
        "sum(vllm:prompt_tokens_total)": sum(reply.usage.prompt_tokens for reply in replies),
        "sum(vllm:generation_tokens_total)": sum(reply.usage.completion_tokens for reply in replies),
        "sum(vllm:num_requests_running)": 0,
        'count(fourstroke_stage_seconds_count{stage="model"} > 0)': 2,
        'count(fourstroke_stage_seconds_count{stage="decode"} > 0)': 2,
    }
    eventually(lambda: all(query(stack, each) == [count] for each, count in counts.items()), 30, counts)

    panels = json.loads((ROOT / "deploy/grafana/dashboards/fourstroke.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel.get("targets", ())):
        assert query(stack, target["expr"].replace("$__rate_interval", "10m")), target["expr"]

    [group] = yaml.safe_load((ROOT / "deploy/prometheus/alerts.yml").read_text())["groups"]
    for metric in {
        name for rule in group["rules"] for name in re.findall(r"(?:vllm:|fourstroke_)\w+", rule["expr"])
    }:
        assert query(stack, metric), metric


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
