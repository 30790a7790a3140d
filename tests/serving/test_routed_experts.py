"""--enable-return-routed-experts through all four services, against transformers' routers."""

import base64
import io
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fourstroke.v1.record_pb2 import Record
from fourstroke.worker.config import probe
from tests.support.checkpoints import CONFIG, random_tokens, write_checkpoint
from tests.support.cluster import Cluster
from tests.support.oracle import Oracle
from tests.support.server import eventually, running_server
from tests.support.streams import CLIENT

pytestmark = pytest.mark.slow

FLAGS = {"enable_return_routed_experts": True, "dtype": "float32"}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With dense attention, a long answer meets fewer near-ties."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=3, index_topk=2048)


@pytest.fixture(scope="module")
def running(folder):
    with Cluster(folder, "worker0", "scheduler0", "detok0", "gateway0", **FLAGS) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    return running.start_all().settle()


def post(cluster, route="completions", **fields):
    body = {"max_tokens": 6, "seed": 0, "ignore_eos": True, "return_token_ids": True} | fields
    return CLIENT.post(f"{cluster.url}/v1/{route}", json=body)


def check(folder, reply, start=0):
    for choice in reply.json()["choices"]:
        tokens = (choice.get("prompt_token_ids") or reply.json()["prompt_token_ids"]) + choice["token_ids"]
        ids = np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
        assert (ids.shape, ids.dtype) == (
            (len(tokens) - 1 - start, 3, CONFIG["num_experts_per_tok"]),
            np.uint8,
        )
        np.testing.assert_array_equal(np.sort(ids), Oracle(folder).routed_experts(tokens)[start:-1])


def long_answer(cluster, pool):
    """Returns the answer to come, and a function that waits for some more of its tokens."""

    def generated():
        assert not answer.done()
        records = [cluster.redis.get(key) or b"" for key in cluster.redis.keys("fourstroke:request:*")]
        return sum(len(Record.FromString(record).log.tokens) for record in records)

    def advance():
        before = generated()
        eventually(lambda: generated() > before + 5)

    answer = pool.submit(post, cluster, prompt=random_tokens(1, 40), max_tokens=1500)
    return answer, advance


def test_every_choice_has_the_experts_of_all_its_tokens_but_the_last(cluster, folder):
    check(folder, post(cluster, prompt=[random_tokens(0, 50), random_tokens(0, 35)], n=2))
    check(folder, post(cluster, "chat/completions", messages=HELLO, n=2))
    check(folder, post(cluster, "chat/completions", messages=HELLO, routed_experts_prompt_start=4), start=4)
    assert "routed_experts" not in post(cluster, prompt="Hello", stream=True).text


def test_a_stop_string_cuts_them_with_the_tokens(cluster, folder):
    fields = {"structured_outputs": {"regex": "a{9}bc{99}"}, "stop": "b", "ignore_eos": False}
    reply = post(cluster, prompt="Hello", max_tokens=99, **fields)
    assert reply.json()["choices"][0]["stop_reason"] == "b"
    check(folder, reply)


def test_a_start_past_the_prompt_is_refused(cluster):
    reply = post(cluster, prompt=[1, 2], routed_experts_prompt_start=3)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "routed_experts_prompt_start")


def test_they_outlast_every_service(cluster, folder):
    with ThreadPoolExecutor() as pool:
        answer, advance = long_answer(cluster, pool)
        for names in (["worker0"], ["detok0"], ["scheduler0"], ["scheduler0", "redis"]):
            advance()
            for name in names:
                cluster.signal(name, signal.SIGKILL)
            cluster.start_all()
        check(folder, answer.result())


def test_they_are_null_if_a_worker_without_the_flag_has_taken_over(cluster):
    with ThreadPoolExecutor() as pool:
        answer, advance = long_answer(cluster, pool)
        advance()
        cluster.signal("worker0", signal.SIGKILL)
        cluster.start("worker0", enable_return_routed_experts=False)
        assert answer.result().json()["choices"][0]["routed_experts"] is None
    assert "routed_experts" not in post(cluster, prompt="Hello").text
    cluster.signal("worker0", signal.SIGKILL)


@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
def test_triton_ranks_name_the_experts_that_others_hold(folder):
    flags = (
        "--enable-return-routed-experts --attention-backend triton --dtype float32 --max-num-seqs 2 -dp 2 -ep"
    )
    sizes = "--max-num-batched-tokens", 16, "--num-gpu-blocks-override", 8
    with running_server(folder, *flags.split(), *sizes, env={"TRITON_INTERPRET": "1"}) as server:
        check(folder, post(server, prompt=[random_tokens(0, 11), random_tokens(1, 2)], max_tokens=2))
