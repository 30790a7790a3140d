"""Outlier channels cost the default formats no more than they cost transformers in BF16, which is nothing.

Each case scales two channels and divides the weights that read them, so the model's function stays the same.
"""

import shutil

import pytest
import torch

from tests.support.checkpoints import random_tokens, read_tensors, write_tensors
from tests.support.narrow import in_bf16
from tests.support.oracle import Oracle
from tests.support.relatives import write_relative
from tests.worker.driver import Driver

HEADS, NOPE, ROPE, VALUE, RANK = 2, 256, 16, 256, 256
TWO = [3, 10]
# No pick and no expert is left out, so rounding cannot flip a choice.
SMOOTH = {"index_topk": 1024, "n_routed_experts": 2, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
# In a narrower matrix, two channels are so large a share that it would keep float products anyway.
WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": HEADS, "attention_bias": True}
CONFIGS = {
    "Llama": WIDE | {"tie_word_embeddings": False},
    "GLM-5.1": WIDE
    | SMOOTH
    | {"num_key_value_heads": HEADS, "moe_intermediate_size": 256, "q_lora_rank": 512, "kv_lora_rank": RANK}
    | {"qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "v_head_dim": VALUE},
}


def in_heads(channels, width):
    return [head * width + channel for head in range(HEADS) for channel in channels]


# By the ends of modules' names: the rows that are multiplied, the rows that are divided, and the columns.
LATENT_CASES = {
    "attention's norm": (
        {"input_layernorm": TWO},
        {},
        dict.fromkeys(["q_a_proj", "kv_a_proj_with_mqa", "wk", "weights_proj"], TWO),
    ),
    "the experts' norm": (
        {"post_attention_layernorm": TWO},
        {},
        dict.fromkeys(["gate_proj", "up_proj", "gate"], TWO),
    ),
    "the last norm": ({"model.norm": TWO}, {}, {"lm_head": TWO}),
    "the queries' latent": ({"q_a_layernorm": TWO}, {}, dict.fromkeys(["q_b_proj", "wq_b"], TWO)),
    "the cached latent": ({"kv_a_layernorm": TWO}, {}, {"kv_b_proj": TWO}),
    "half of the cached latent": ({"kv_a_layernorm": range(128)}, {}, {"kv_b_proj": range(128)}),
    "an MLP's inside": ({"up_proj": TWO}, {}, {"down_proj": TWO}),
    "values": (
        {"kv_b_proj": in_heads([NOPE + 3, NOPE + 10], NOPE + VALUE)},
        {},
        {"o_proj": in_heads(TWO, VALUE)},
    ),
    "keys": ({"kv_b_proj": in_heads(TWO, NOPE + VALUE)}, {"q_b_proj": in_heads(TWO, NOPE + ROPE)}, {}),
    "rotary keys": (
        {"kv_a_proj_with_mqa": [RANK + 2, RANK + 3]},
        {"q_b_proj": in_heads([NOPE + 2, NOPE + 3], NOPE + ROPE)},
        {},
    ),
}
GROUPED_CASES = {
    "a Llama's norm": ({"input_layernorm": TWO}, {}, dict.fromkeys(["q_proj", "k_proj", "v_proj"], TWO)),
    "a Llama's values": ({"v_proj": TWO}, {}, {"o_proj": TWO}),
}
CASES = LATENT_CASES | GROUPED_CASES
TOKENS = random_tokens(0, 128)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """By family: a folder, its exact log-probabilities, and their mean error in BF16."""
    found = {}
    for family, config in CONFIGS.items():
        folder = write_relative(tmp_path_factory.mktemp("plain"), family, **config)
        exact = Oracle(folder).token_logprobs(TOKENS)
        found[family] = folder, exact, (in_bf16(folder, [TOKENS])[0] - exact).abs().mean()
    return found


def plant(folder, case, gain):
    tensors, (multiplied, divided, columns) = read_tensors(folder), CASES[case]
    for name, tensor in tensors.items():
        module, _, part = name.rpartition(".")
        end = module if module == "model.norm" else module.rpartition(".")[2]
        tensor[list(multiplied.get(end, []))] *= gain
        tensor[list(divided.get(end, []))] /= gain
        if end in columns and part == "weight":
            tensor[:, list(columns[end])] /= gain
    write_tensors(folder, tensors)


@pytest.mark.parametrize("gain", [2**10, 2**13, 2**-10])
@pytest.mark.parametrize("case", CASES)
def test_the_default_is_no_worse_than_bf16(plain, tmp_path, case, gain):
    """Each side is a mean of 127 errors, good to 7%. Even our BF16 products round half as often as theirs."""
    source, exact, theirs = plain["GLM-5.1" if case in LATENT_CASES else "Llama"]
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    plant(tmp_path, case, gain)
    [answer] = Driver(tmp_path, attention_backend="cpu").generate([TOKENS], 0)
    ours = (torch.tensor(answer.logprobs) - exact).abs().mean()
    print(f"{case} times {gain:g}: {ours:.4f}; transformers in BF16: {theirs:.4f}")
    assert ours < theirs
