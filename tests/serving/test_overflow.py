"""A request whose logits are not finite fails alone, and is counted."""

import httpx
import pytest

from fourstroke.common.failures import LOGITS_NOT_FINITE
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.speculative import read_speculative_config
from tests.support.checkpoints import read_tensors, write_checkpoint, write_tensors
from tests.support.metrics import Metrics
from tests.support.scored import complete
from tests.support.server import running_server
from tests.worker.driver import Driver

POISON = 7
CLEAN, POISONED = [1, 2, 3, 4], [1, POISON, 3, 4]
NGRAM = read_speculative_config('{"method": "ngram", "num_speculative_tokens": 2}')


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every weight is finite. The first norm overflows on a channel that only one token's embedding has."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    tensors = read_tensors(folder)
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][POISON, 0] = 100
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38
    write_tensors(folder, tensors)
    return folder


def step(runner, *requests, rows=4):
    batch = Batch(vacated_slots=runner.input_batch.requests)
    for slot, request in enumerate(requests):
        batch.arrivals.append(Arrival(slot=slot, request=request, blocks=[slot + 1]))
        batch.slots.append(slot)
        batch.counts.append(rows)
    return runner.execute(batch)


@pytest.mark.parametrize(
    "flags",
    [
        {"attention_backend": "cpu"},
        {"attention_backend": "cpu", "kv_cache_dtype": "fp8", "speculative_config": NGRAM},
        {"attention_backend": "reference"},
        pytest.param({"attention_backend": "triton", "kv_cache_dtype": "fp8"}, marks=pytest.mark.slow),
    ],
    ids=["cpu", "cpu with drafts", "reference", "triton"],
)
def test_its_neighbour_gets_the_answer_that_it_gets_alone(folder, flags):
    runner = Driver(folder, max_num_seqs=2, max_model_len=16, **flags).runner
    clean, other = (Request(prompt=pack_ids(CLEAN), max_tokens=2, logprobs=1) for _ in range(2))
    expected = step(runner, clean, other)
    for fields, rows in [({"max_tokens": 2}, 4), ({"prompt_logprobs": 1}, 4), ({"prompt_logprobs": 1}, 3)]:
        result = step(runner, clean, Request(prompt=pack_ids(POISONED), logprobs=1, **fields), rows=rows)
        assert [(each.slot, each.error) for each in result.failures] == [(1, LOGITS_NOT_FINITE)]
        if rows == len(CLEAN):
            assert (result.slots, result.tokens) == ([0], expected.tokens[:1])
            assert list(result.scores) == expected.scores[:1]


def test_the_client_is_told_and_the_failure_is_counted(folder):
    with running_server(folder) as server:
        before = complete(server, CLEAN, 2)
        body = {"prompt": POISONED, "max_tokens": 2}
        reply = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60, trust_env=False)
        assert (reply.status_code, reply.json()["error"]["message"]) == (500, LOGITS_NOT_FINITE)
        assert Metrics(server.url)("vllm:corrupted_requests_total") == 1
        assert complete(server, CLEAN, 2) == before
