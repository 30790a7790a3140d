"""Log-probabilities through all four services agree with those of transformers.

The seeds give sequences that pass `Oracle.survives_noise`. A mismatch says so if a new one does not.
"""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import CONFIG, random_tokens, write_checkpoint
from tests.support.oracle import TOLERANCE, Oracle
from tests.support.scored import abandon, complete, complete_all, preemptions
from tests.support.server import Server, eventually, running_server

K = CONFIG["index_topk"]
CACHE_TOKENS = 384

# (config.json, --attention-backend, --block-size, --max-num-batched-tokens)
SHAPES = {
    "owners by frequency": (
        {"num_hidden_layers": 5, "index_topk_freq": 3, "index_skip_topk_offset": 2},
        "cpu", 16, K,
    ),
    "owners by list, grouped routing, bias, tied head": (
        {
            "indexer_types": ["full", "shared", "shared", "full"],
            "index_topk_pattern": "FFFF",  # the list prevails
            "n_routed_experts": 16,
            "num_experts_per_tok": 3,
            "n_group": 4,
            "topk_group": 2,
            "n_shared_experts": 2,
            "attention_bias": True,
            "tie_word_embeddings": True,
        },
        "cpu", 32, 50,
    ),
    "owners by pattern, half-split indexer, odd sizes, float32 weights": (
        {
            "index_topk_pattern": "FFSS",
            "indexer_rope_interleave": False,
            "dtype": "float32",
            "hidden_size": 70,
            "num_attention_heads": 5,
            "q_lora_rank": 27,
            "kv_lora_rank": 37,
            "qk_nope_head_dim": 11,
            "qk_rope_head_dim": 10,
            "v_head_dim": 13,
            "index_n_heads": 17,
            "index_head_dim": 21,
            "moe_intermediate_size": 19,
            "norm_topk_prob": False,
        },
        "cpu", 24, 23,
    ),
    "reference kernels": ({"index_topk_pattern": "FSFS", "n_group": 2}, "reference", 16, K + 1),
}  # fmt: skip


@dataclass
class Served:
    server: Server
    folder: Path
    oracle: Oracle
    interleaved: bool

    def check(self, *answers):
        for answer in answers:
            self.oracle.assert_matches(answer.tokens, answer.logprobs)


@pytest.fixture(scope="module", params=SHAPES)
def served(request, tmp_path_factory):
    config, backend, block_size, step_rows = SHAPES[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), **config)
    flags = (
        *("--dtype", "float32", "--attention-backend", backend, "--max-num-batched-tokens", step_rows),
        *("--block-size", block_size, "--num-gpu-blocks-override", CACHE_TOKENS // block_size),
    )
    with running_server(folder, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        yield Served(server, folder, Oracle(folder), config.get("indexer_rope_interleave", True))


@pytest.mark.parametrize("length", [1, K - 1, K, K + 1, 4 * K, 11 * K])
def test_prompt_and_output_below_at_and_past_top_k(served, length):
    """K is crossed in decode, inside a chunk or at a chunk's edge, by length and step size."""
    answer = complete(served.server, random_tokens(1, length), 6, echo=True)
    served.check(answer)


def test_dense_attention_or_the_other_rotary_layout_would_fail(served):
    answer = complete(served.server, random_tokens(21, 4 * K), 0, echo=True)
    served.check(answer)
    for mistake in ({"index_topk": 4 * K}, {"indexer_rope_interleave": not served.interleaved}):
        expected = Oracle(served.folder, **mistake).token_logprobs(answer.tokens)
        gaps = (expected - torch.tensor(answer.logprobs)).abs()
        assert gaps[:K].max() < TOLERANCE, "short prompts hide both mistakes"
        assert gaps[K:].max() > 100 * TOLERANCE


def test_a_batch_whose_members_come_and_go(served):
    prompts = [random_tokens(30 + seed, length) for seed, length in enumerate([3, 90, K, 17, 140, 60, K + 5])]
    served.check(*complete_all(served.server, prompts, 12, echo=True, temperature=1, seed=1))


def test_preempted_requests(served):
    before = preemptions(served.server)
    prompts = [random_tokens(40 + seed, 20 + seed) for seed in range(4)]
    served.check(*complete_all(served.server, prompts, 130, echo=True, temperature=1, top_p=1, seed=3))
    eventually(lambda: preemptions(served.server) > before, what="a preemption")


def test_cold_warm_forked_and_evicted_prefixes(served):
    prompt = random_tokens(54, 3 * K)  # ends on a block's edge, so a hit copies its last block
    cold, warm = (complete(served.server, prompt, 8) for _ in range(2))
    forked = complete(served.server, prompt[:70] + random_tokens(51, 40), 8)
    continued = complete(served.server, cold.tokens + random_tokens(52, 9), 8)
    complete(served.server, random_tokens(53, CACHE_TOKENS - 1), 1)
    evicted = complete(served.server, prompt, 8)

    served.check(cold, warm, forked, continued, evicted)
    assert cold.cached_tokens == evicted.cached_tokens == 0
    assert min(warm.cached_tokens, forked.cached_tokens, continued.cached_tokens) > K


def test_prompts_that_arrive_together_and_share_a_prefix(served):
    prompts = [random_tokens(60, 100) + random_tokens(61 + seed, 7) for seed in range(3)]
    answers = complete_all(served.server, prompts, 8)
    served.check(*answers)
    assert answers[0].cached_tokens > K


def test_an_aborted_request_is_repeated(served):
    prompt = random_tokens(71, 100)
    abandon(served.server, prompt, 250)
    answer = complete(served.server, prompt, 30)
    served.check(answer)
    assert answer.cached_tokens > K


def test_echo_scores_every_token_of_a_cached_prompt(served):
    prompt = random_tokens(80, 100)
    complete(served.server, prompt, 1)
    served.check(*(complete(served.server, prompt, tokens, echo=True) for tokens in (0, 0, 3)))
