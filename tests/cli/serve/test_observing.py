"""An operator sees what a server does, and that a client has left."""

import json
import socket

import pytest
import redis

from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.metrics import Metrics
from tests.support.server import eventually, running_server
from tests.support.streams import CLIENT

HISTOGRAMS = [
    "time_to_first_token_seconds",
    "request_time_per_output_token_seconds",
    "e2e_request_latency_seconds",
    "request_queue_time_seconds",
    "request_prefill_time_seconds",
    "request_decode_time_seconds",
    "request_prompt_tokens",
    "request_generation_tokens",
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), num_hidden_layers=2, max_position_embeddings=65536
    )
    flags = ["--served-model-name", 'a "name"', "--max-num-seqs", 2, "--max-num-batched-tokens", 4]
    with running_server(folder, *flags, "--num-gpu-blocks-override", 4096, "--log-format", "json") as server:
        yield server


def complete(server, headers=None, **fields):
    return CLIENT.post(f"{server.url}/v1/completions", json={"ignore_eos": True, **fields}, headers=headers)


def shows(server, **gauges):
    metrics = Metrics(server.url)
    return all(metrics(f"vllm:{name}", model_name='a "name"') == value for name, value in gauges.items())


def test_known_load_gives_known_counts(server):
    idle = Metrics(server.url)
    assert not any(
        sample.value for sample in idle.samples if sample.name.endswith(("_count", "tokens_total"))
    )
    prompt = random_tokens(1, 40)
    complete(server, prompt=prompt, max_tokens=5)
    complete(server, prompt=prompt, max_tokens=7, n=2)
    complete(server, prompt=prompt, max_tokens=9, logit_bias={"5": 100}, min_tokens=2, stop_token_ids=[5])
    replay = {"messages": [{"role": "user", "content": "Hi"}], "output": "Hello", "ended_by": "eos"}
    assert CLIENT.post(f"{server.url}/v1/chat/completions/replay", json=replay).is_success
    assert complete(server, prompt=[]).status_code == 400

    metrics = Metrics(server.url)
    assert metrics("vllm:prompt_tokens_total") == metrics("vllm:prefix_cache_queries_total") == 160
    assert metrics("vllm:prefix_cache_hits_total") == 3 * 32
    assert metrics("vllm:generation_tokens_total") == metrics("vllm:request_generation_tokens_sum") == 22
    assert [metrics("vllm:request_success_total", finished_reason=why) for why in ("length", "stop")] == [
        3,
        1,
    ]
    assert [metrics(f"vllm:{name}_count") for name in HISTOGRAMS] == [4] * len(HISTOGRAMS)
    assert metrics("vllm:request_max_num_generation_tokens_sum") == 5 + 7 + 3
    assert 0 < metrics("vllm:inter_token_latency_seconds_count") <= 22 - 4
    assert metrics("vllm:cache_config_info", block_size="16", num_gpu_blocks="4096") == 1
    for stage in ("render", "plan", "model", "commit", "decode"):
        assert metrics("fourstroke_stage_seconds_sum", stage=stage) > 0
    for service in ("gateway", "scheduler", "worker", "detok"):
        assert metrics("process_resident_memory_bytes", service=service) > 1 << 20


def hold_open(server, **fields):
    body = json.dumps({"ignore_eos": True, "max_tokens": 30_000, **fields}).encode()
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    connection.sendall(f"{head}Content-Type: application/json\r\n\r\n".encode() + body)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_a_request_in_the_queue_in_prefill_and_in_decode(server, stream):
    before, client = Metrics(server.url), redis.Redis.from_url(server.redis_url)
    with hold_open(server, prompt=[1, 2], stream=stream):
        eventually(
            lambda: (
                Metrics(server.url)("vllm:generation_tokens_total") > before("vllm:generation_tokens_total")
            )
        )
        with hold_open(server, prompt=random_tokens(2 + stream, 30_000), stream=stream):
            eventually(lambda: shows(server, num_requests_running=2))
            assert Metrics(server.url)("vllm:kv_cache_usage_perc") > 30_000 / 65536
            with hold_open(server, prompt=[3, 4], stream=stream):
                eventually(
                    lambda: shows(server, num_requests_waiting=1) and client.zcard("fourstroke:queue") == 3
                )
            eventually(lambda: client.zcard("fourstroke:queue") == 2, 10)
        eventually(lambda: client.hlen("fourstroke:running") == 1, 10)
    eventually(
        lambda: shows(server, num_requests_running=0, num_requests_waiting=0, kv_cache_usage_perc=0), 10
    )
    eventually(lambda: Metrics(server.url)("fourstroke_open_requests") == 0, 10)
    after = Metrics(server.url)
    assert (
        after("vllm:request_success_total", finished_reason="abort")
        - before("vllm:request_success_total", finished_reason="abort")
        == 3
    )
    assert after("vllm:prompt_tokens_total") - before("vllm:prompt_tokens_total") == 2


def test_a_stop_string_aborts_the_request_in_the_scheduler(server):
    regex = {"regex": "ab[c-z]{30000}"}
    reply = complete(
        server, prompt=[1], max_tokens=30_000, stop=["ab"], structured_outputs=regex, ignore_eos=False
    )
    assert reply.json()["usage"]["completion_tokens"] == 2
    eventually(lambda: Metrics(server.url)("fourstroke_open_requests") == 0, 10)


def test_one_request_id_runs_through_all_four_logs(server):
    reply = complete(server, {"X-Request-Id": "order-66"}, prompt="A private matter", max_tokens=1)
    assert reply.headers["x-request-id"] == "order-66"
    entries = [json.loads(line) for line in server.log.splitlines()]
    services = {entry["service"] for entry in entries if entry.get("request_id") == "order-66"}
    assert services == {"gateway", "scheduler", "worker", "detok"}
    assert "private matter" not in server.log


def test_an_unusable_request_id_is_replaced_and_errors_carry_one_too(server):
    reply = complete(server, {"X-Request-Id": "a] forged [line"}, prompt=[])
    assert reply.status_code == 400 and reply.headers["x-request-id"].isalnum()
