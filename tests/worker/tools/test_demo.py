"""The demo model: how it is built, and that it reads English as well as it should."""

import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

from fourstroke.common.checkpoint import DEMO_SOURCE, Checkpoint, demo_folder
from fourstroke.common.errors import StartupError
from fourstroke.worker.tools.demo import ensure_demo, files
from tests.support.oracle import Oracle
from tests.support.quantised import nvfp4, quantise
from tests.support.scored import complete
from tests.support.server import running_server
from tests.worker.driver import Driver

LICENCE = Path(__file__).parents[1] / "gpl-3.0.txt"
TOP_512_PERPLEXITY = 16.993  # under transformers, of the last 1,024 of the licence's first 2,048 tokens


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURSTROKE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_offline_it_names_what_is_missing(empty_cache, tmp_path):
    result = subprocess.run(
        [sys.executable, "-c", "from fourstroke.worker.tools.demo import ensure_demo; ensure_demo()"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
    )
    message = result.stderr.splitlines()[-1]
    assert all(part in message for part in ("StartupError", "demo", DEMO_SOURCE, "HF_HUB_OFFLINE"))
    assert not demo_folder().exists()


def test_a_failed_build_leaves_nothing_and_a_finished_one_is_kept(empty_cache, tmp_path, monkeypatch):
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / name).touch()
    monkeypatch.setattr(Checkpoint, "open", lambda _: Checkpoint(DEMO_SOURCE, tmp_path))
    with pytest.raises(StartupError, match=f"num_hidden_layers of {DEMO_SOURCE} is not 30"):
        ensure_demo()

    def fill_the_disk(_, folder):
        (folder / "half").touch()
        assert not demo_folder().exists()
        raise OSError("No space left on device")

    monkeypatch.setattr(files, "write_demo", fill_the_disk)
    with pytest.raises(StartupError, match="No space left"):
        ensure_demo()
    assert not any(path.is_dir() for path in empty_cache.iterdir())

    monkeypatch.setattr(files, "write_demo", lambda _, folder: (folder / "whole").touch())
    ensure_demo()
    monkeypatch.setattr(files, "write_demo", fill_the_disk)
    assert [path.name for path in ensure_demo().iterdir()] == ["whole"]


@pytest.fixture(scope="module")
def tokens():
    """As transformers splits them. Unlike tokenizer.json, it does not set digits apart."""
    return AutoTokenizer.from_pretrained(DEMO_SOURCE)(LICENCE.read_text()).input_ids[:2048]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """Built afresh, so that the builder is what is tested."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOURSTROKE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        return ensure_demo()


def perplexity(logprobs):
    return math.exp(-sum(logprobs[-1024:]) / 1024)


@pytest.mark.slow
def test_under_transformers_it_is_smollm2_up_to_top_k_and_close_beyond(demo, tokens):
    oracle = Oracle(demo)
    assert sum(map(torch.numel, oracle.model.state_dict().values())) - 49152 * 576 == 298_627_608  # tied head
    source = AutoModelForCausalLM.from_pretrained(DEMO_SOURCE, dtype=torch.float32).requires_grad_(False)
    expected = source(torch.tensor([tokens[:512]])).logits[0].log_softmax(dim=1)
    torch.testing.assert_close(oracle.logprobs(tokens[:512]), expected, rtol=0, atol=1e-3)
    assert perplexity(oracle.token_logprobs(tokens).tolist()) == pytest.approx(TOP_512_PERPLEXITY, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SmolLM2", "demo"])
def test_the_default_formats_are_closer_to_float32_than_transformers_in_bf16(demo, tokens, name):
    """Trained weights have the outliers that random ones lack."""
    model, prompt = demo if name == "demo" else DEMO_SOURCE, torch.tensor(tokens[:512])

    def by_transformers(dtype):
        loaded = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).requires_grad_(False)
        return loaded(prompt[None]).logits[0].float().log_softmax(dim=1)[range(511), prompt[1:]]

    exact, in_bf16 = by_transformers(torch.float32), by_transformers(torch.bfloat16)
    [answer] = Driver(model, attention_backend="cpu").generate([prompt.tolist()], 0)
    ours, theirs = ((each - exact).abs().mean() for each in (torch.tensor(answer.logprobs), in_bf16))
    print(f"Mean error of {name}'s log-probabilities: {ours:.4f}; transformers in BF16: {theirs:.4f}")
    assert ours < theirs / 2


@pytest.mark.slow
def test_served_perplexity(demo, tokens, monkeypatch):
    """Many of this model's index scores are exactly zero, so the oracle has to break ties as we do.

    torch.topk leaves their order open; the later position, which we take, is the better guess.
    """

    def ties_to_the_later(scores, budget):
        ranked = scores.sort(dim=-1, stable=True)
        return ranked.indices[..., -budget:].masked_fill(ranked.values[..., -budget:] == -math.inf, -1)

    monkeypatch.setattr(modeling_glm_moe_dsa, "select_topk_indices", ties_to_the_later)
    expected = perplexity(Oracle(demo).token_logprobs(tokens).tolist())
    for flags, margin in ((["--dtype", "float32"], 0.1), ([], 0.02 * expected)):
        with running_server(demo, *flags) as server:
            served = perplexity(complete(server, tokens, 0, echo=True).logprobs)
        print(f"Perplexity with flags {flags}: {served:.3f}; transformers: {expected:.3f}")
        assert served == pytest.approx(expected, abs=margin)
        assert served < TOP_512_PERPLEXITY


@pytest.mark.slow
def test_in_four_bits_it_still_writes_english(demo, tokens, tmp_path):
    twin = shutil.copytree(demo, tmp_path / "twin")
    folder = quantise(twin, tmp_path / "quantised", [nvfp4(r"re:.*mlp\..*_proj$")])
    shutil.rmtree(twin)
    with running_server(folder) as server:
        served = perplexity(complete(server, tokens, 0, echo=True).logprobs)
        asked = {
            "messages": [{"role": "user", "content": "What is the capital of France?"}],
            "temperature": 0,
        }
        reply = httpx.post(
            f"{server.url}/v1/chat/completions", json=asked | {"max_tokens": 24}, timeout=100, trust_env=False
        )
    text = reply.json()["choices"][0]["message"]["content"]
    print(f"Perplexity in four bits: {served:.3f}; it says {text!r}")
    assert "capital of France is Paris" in text
    assert served < 1.5 * TOP_512_PERPLEXITY
