"""On the cpu kernels a request's bits are its own, and nothing compiles once the server is ready."""

import httpx
import pytest

from tests.support.checkpoints import random_tokens, write_checkpoint
from tests.support.scored import complete, complete_all, preemptions
from tests.support.server import eventually, running_server

FORMATS = {
    "bfloat16": (),
    "fp8 cache": ("--kv-cache-dtype", "fp8"),
    "float32": ("--dtype", "float32"),
}
SAMPLING = {"greedy": {}, "seeded": {"temperature": 1.0, "top_p": 0.9, "seed": 7}}
# Numba then reports each kernel that it compiles or reads from its cache.
REPORT_KERNELS = {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}


def kernels_readied(server):
    return server.log.count("[cache]")


@pytest.fixture(scope="module", params=FORMATS)
def server(request, tmp_path_factory):
    # Enough top-k indices for several of attention's splits, which threads share only for few rows.
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), index_topk=300)
    flags = ("--attention-backend", "cpu", "--num-gpu-blocks-override", 64, "--max-num-batched-tokens", 100)
    with running_server(folder, *flags, *FORMATS[request.param], env=REPORT_KERNELS) as server:
        at_start = kernels_readied(server)
        yield server
        assert 0 < at_start == kernels_readied(server), "a kernel was compiled after start-up"


def alone(server, prompts, max_tokens, **fields):
    return [complete(server, prompt, max_tokens, **fields) for prompt in prompts]


@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
def test_alone_and_in_any_batch(server, sampling):
    prompts = [random_tokens(seed, length) for seed, length in enumerate([340, 1, 17, 295, *range(20, 36)])]
    expected = alone(server, prompts, 10, echo=True, **sampling)
    assert complete_all(server, prompts, 10, echo=True, **sampling) == expected
    assert complete_all(server, prompts[3::-1], 10, echo=True, **sampling) == expected[3::-1]


@pytest.mark.parametrize("sampling", SAMPLING.values(), ids=SAMPLING)
def test_after_preemption(server, sampling):
    prompts = [random_tokens(100 + seed, 280) for seed in range(3)]
    expected, before = alone(server, prompts, 90, echo=True, **sampling), preemptions(server)
    assert complete_all(server, prompts, 90, echo=True, **sampling) == expected
    eventually(lambda: preemptions(server) > before, what="a preemption")


def test_on_a_cache_hit(server):
    cold, warm = alone(server, [random_tokens(200, 400)] * 2, 10)
    assert cold == warm
    assert cold.cached_tokens == 0 < warm.cached_tokens


def test_decoded_tokens_score_the_same_when_read_as_a_prompt(server):
    decoded = complete(server, random_tokens(300, 280), 50, echo=True)
    assert complete(server, decoded.tokens, 0, echo=True) == decoded


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5, "top_k": 5, "min_p": 0.1, "n": 3},
        {"presence_penalty": 1, "repetition_penalty": 1.2, "logit_bias": {"5": 3}, "min_tokens": 2},
        {"logprobs": True, "top_logprobs": 4, "prompt_logprobs": 2},
        {"response_format": {"type": "json_object"}, "chat_template_kwargs": {"enable_thinking": False}},
    ],
    ids=["limits", "penalties", "logprobs", "grammar"],
)
def test_no_way_of_sampling_compiles(server, fields):
    before = kernels_readied(server)
    request = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4} | fields
    response = httpx.post(f"{server.url}/v1/chat/completions", json=request, timeout=500, trust_env=False)
    assert response.status_code == 200, response.text
    assert kernels_readied(server) == before
