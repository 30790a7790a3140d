"""GLM-5.2's relatives through all four services against transformers."""

import httpx
import pytest
import torch
from transformers import AutoTokenizer

from fourstroke.worker.tools.demo import fetch_source
from tests.support.checkpoints import random_tokens
from tests.support.oracle import Oracle
from tests.support.relatives import RELATIVES, K, write_relative
from tests.support.scored import complete, complete_all
from tests.support.server import running_server

pytestmark = pytest.mark.slow

FLAGS = ("--dtype", "float32", "--num-gpu-blocks-override", 64, "--max-num-batched-tokens", 48)


@pytest.mark.parametrize("name", RELATIVES)
def test_a_small_checkpoint(tmp_path, name):
    oracle, prompts = (
        Oracle(write_relative(tmp_path, name)),
        [random_tokens(0, 4 * K + 5), random_tokens(1, 3)],
    )
    with running_server(tmp_path, *FLAGS) as server:
        answers = complete_all(server, prompts, 4, echo=True)
        warm = complete(server, prompts[0], 2)
    for answer in (*answers, warm):
        oracle.assert_matches(answer.tokens, answer.logprobs)
    assert warm.cached_tokens > K


def test_smollm2_runs_as_it_is_published():
    folder = fetch_source().weight_files()[0].parent
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    with running_server(folder, *FLAGS) as server:
        answer = complete(server, prompt, 12, echo=True)
        request = {"messages": messages, "temperature": 0, "max_tokens": 60}
        chat = httpx.post(
            f"{server.url}/v1/chat/completions", json=request, timeout=300, trust_env=False
        ).json()
    oracle = Oracle(folder)
    oracle.assert_matches(answer.tokens, answer.logprobs)
    greedy = torch.argmax(oracle.logprobs(answer.tokens), dim=1).tolist()
    assert answer.tokens[len(prompt) :] == greedy[len(prompt) - 1 : -1]
    assert chat["usage"]["prompt_tokens"] == len(prompt)
    assert "Paris" in chat["choices"][0]["message"]["content"]
    assert chat["choices"][0]["finish_reason"] == "stop"
