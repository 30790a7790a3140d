"""Completions of token ids through HTTP, with their log-probabilities."""

from dataclasses import dataclass, field

import httpx


@dataclass(frozen=True)
class Scored:
    tokens: list[int]  # the prompt's, then the generated ones
    logprobs: list[float]  # of the generated tokens or, with `echo`, of every token after the first
    cached_tokens: int = field(compare=False)  # of the whole call


def complete_all(server, prompts, max_tokens, echo=False, **fields):
    """The prompts travel in one call, so they reach the scheduler together."""
    request = _request(prompts, max_tokens, echo=echo, **fields)
    response = httpx.post(f"{server.url}/v1/completions", json=request, timeout=500, trust_env=False)
    assert response.status_code == 200, response.text
    body, answers = response.json(), []
    for prompt, choice in zip(prompts, body["choices"], strict=True):
        tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]["token_logprobs"]
        assert len(tokens) == len(prompt) + max_tokens
        assert len(logprobs) == (len(tokens) if echo else max_tokens)
        if echo:
            assert logprobs.pop(0) is None
        answers.append(Scored(tokens, logprobs, body["usage"]["prompt_tokens_details"]["cached_tokens"]))
    return answers


def complete(server, prompt, max_tokens, **fields):
    return complete_all(server, [prompt], max_tokens, **fields)[0]


def abandon(server, prompt, max_tokens):
    """Hang up at the first token."""
    request = _request([prompt], max_tokens, stream=True)
    with httpx.stream(
        "POST", f"{server.url}/v1/completions", json=request, timeout=500, trust_env=False
    ) as response:
        assert next(line for line in response.iter_lines() if line.startswith("data:"))


def preemptions(server):
    lines = httpx.get(f"{server.url}/metrics", trust_env=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:num_preemptions_total"))


def _request(prompts, max_tokens, **fields):
    asked = {"prompt": prompts, "max_tokens": max_tokens, "ignore_eos": True, "return_token_ids": True}
    return asked | {"logprobs": 0, "temperature": 0} | fields
