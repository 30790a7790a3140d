"""The runner in this process against transformers, where a test needs to see or spoil its insides."""

import tracemalloc

import numpy as np
import pytest
import torch

from fourstroke.worker.model.attention import IndexerLayer
from tests.support.checkpoints import CONFIG, edit_config, random_tokens, write_checkpoint
from tests.support.narrow import in_bf16
from tests.support.oracle import Oracle
from tests.support.twins import JUNK, as_tensor, poisoned
from tests.worker.driver import Driver

K = CONFIG["index_topk"]
YARN = {"rope_type": "yarn", "rope_theta": 10000, "factor": 8, "original_max_position_embeddings": 512}


@pytest.fixture(params=["reference", "cpu"])
def start(request):
    return lambda folder, **flags: Driver(folder, attention_backend=request.param, dtype="float32", **flags)


def check(oracle, answers):
    for answer in answers:
        oracle.assert_matches(answer.tokens, answer.logprobs)


@pytest.mark.parametrize("chunk", [1, K - 1, K, 4 * K])
def test_each_layer_attends_to_the_positions_that_transformers_picks(start, tmp_path, monkeypatch, chunk):
    """Shared layers too, at every position, wherever K is crossed."""
    folder, prompt = write_checkpoint(tmp_path, index_topk_pattern="FSFS"), random_tokens(0, 4 * K)
    oracle, driver = Oracle(folder), start(folder)
    expected, actual = [], [[] for _ in driver.runner.model.layers]

    for layer in oracle.model.model.layers:
        layer.self_attn.register_forward_hook(lambda _, __, result: expected.append(result[2][0].tolist()))
    oracle.logprobs(prompt)

    def spy(attention, seen):
        def attend(queries, topk_indices, cos_sin, cache, rows, original=attention.attend):
            whole = [range(position + 1) for position in rows.positions.tolist()]
            seen.extend(whole if topk_indices is None else topk_indices.tolist())
            return original(queries, topk_indices, cos_sin, cache, rows)

        monkeypatch.setattr(attention, "attend", attend)

    for layer, seen in zip(driver.runner.model.layers, actual, strict=True):
        spy(layer.attention.attention, seen)
    driver.generate([prompt], 0, chunk)

    actual, expected = ([[set(row) - {-1} for row in layer] for layer in each] for each in (actual, expected))
    assert actual == expected
    assert actual[0] == actual[1] != actual[2] == actual[3]


@pytest.mark.parametrize("mistake", [{"index_topk": 4096}, {"indexer_rope_interleave": False}], ids=str)
def test_the_oracle_catches_dense_attention_and_the_wrong_rotary_layout(start, tmp_path, mistake):
    oracle = Oracle(write_checkpoint(tmp_path))
    edit_config(tmp_path, **mistake)
    with pytest.raises(AssertionError, match="is off by"):
        check(oracle, start(tmp_path).generate([random_tokens(0, 2 * K)], 2))


def test_unused_slots_and_topk_indices_are_never_read(start, tmp_path, monkeypatch):
    """The caches start as NaN, block 0 too; padding top-k indices and unused table entries are junk."""

    def with_junk(*arguments, select=IndexerLayer.__call__):
        if (topk_indices := select(*arguments)) is not None:
            topk_indices[topk_indices < 0] = JUNK
        return topk_indices

    driver = start(write_checkpoint(tmp_path))
    for array in driver.runner.cache.arrays:
        poisoned(array)
    driver.runner.input_batch.block_tables.fill(JUNK)
    monkeypatch.setattr(IndexerLayer, "__call__", with_junk)
    prompts = [random_tokens(seed, length) for seed, length in enumerate([1, 5, K, 100])]
    check(Oracle(tmp_path), driver.generate(prompts, 20, chunk=40))


@pytest.mark.parametrize(
    "config",
    [
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}},
        {"first_k_dense_replace": 0, "num_attention_heads": 1, "num_experts_per_tok": 8},
        {"mlp_layer_types": ["sparse", "dense", "dense", "sparse"], "dtype": "float16"},
    ],
    ids=["yarn", "yarn with mscale", "one head and every expert", "listed expert layers, float16 weights"],
)
def test_other_configs(start, tmp_path, config):
    folder = write_checkpoint(tmp_path, **config)
    check(Oracle(folder), start(folder).generate([random_tokens(0, 3 * K), random_tokens(1, 9)], 4))


@pytest.mark.parametrize("pattern", ["FSFS", "FSSF"])
def test_the_last_layer_only_caches_the_rows_that_nobody_reads(start, tmp_path, monkeypatch, pattern):
    driver, heights = start(write_checkpoint(tmp_path, index_topk_pattern=pattern)), []
    prompts, last = [random_tokens(0, 3 * K), random_tokens(1, 9)], driver.runner.model.layers[-1]
    scored = driver.generate(prompts, 4, chunk=K + 3)
    check(Oracle(tmp_path), scored)
    for array in driver.runner.cache.arrays:
        poisoned(array)
    monkeypatch.setattr(last, "mlp", lambda x, rows, mlp=last.mlp: heights.append(len(x)) or mlp(x, rows))
    for answer, expected in zip(
        driver.generate(prompts, 4, K + 3, prompt_logprobs=None), scored, strict=True
    ):
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs[-4:], abs=1e-4)
    assert max(heights) == len(prompts)


def test_scoring_is_skipped_within_top_k(start, tmp_path, monkeypatch):
    driver, scored = start(write_checkpoint(tmp_path)), []
    indexer = driver.runner.model.layers[0].attention.indexer.indexer

    def select(*arguments, original=indexer.select):
        scored.extend(as_tensor(arguments[-1].positions).tolist())
        return original(*arguments)

    monkeypatch.setattr(indexer, "select", select)
    driver.generate([random_tokens(0, K)], 3)
    assert scored == [K, K + 1]


class Yardstick:
    """What the narrow formats cost transformers, on enough prompts that one flipped pick decides nothing."""

    def __init__(self, folder):
        self.folder, self.prompts = folder, [random_tokens(seed, 2 * K) for seed in range(32)]
        self.exact = torch.stack(list(map(Oracle(folder).token_logprobs, self.prompts)))
        self.theirs = {
            cache: self.errors(in_bf16(folder, self.prompts, fp8_index=True, fp8_latents=cache == "fp8"))
            for cache in ("auto", "fp8")
        }

    def errors(self, logprobs):
        return (logprobs - self.exact).abs().mean(dim=1)

    def check(self, driver, cache):
        """Equal formats have equal mean errors, to within five standard errors of their difference."""
        ours = self.errors(torch.tensor([each.logprobs for each in driver.generate(self.prompts, 0)]))
        theirs = self.theirs[cache]
        limit = theirs.mean() + 5 * (2 * theirs.var() / len(theirs)).sqrt()
        assert ours.mean() < limit, f"The mean error is {ours.mean():.4f}, and the limit {limit:.4f}."

    def start(self, backend, cache):
        return Driver(
            self.folder, attention_backend=backend, kv_cache_dtype=cache, num_gpu_blocks_override=256
        )


@pytest.fixture(scope="module")
def yardsticks(tmp_path_factory):
    """Flipped top-k indices and experts drown the rounding itself, so the smooth model leaves none out."""
    configs = {
        "smooth": {"index_topk": 2 * K, "num_experts_per_tok": CONFIG["n_routed_experts"]},
        "sparse": {},
    }
    return {
        name: Yardstick(write_checkpoint(tmp_path_factory.mktemp(name), **config))
        for name, config in configs.items()
    }


@pytest.mark.parametrize("cache", ["auto", "fp8"], ids=["default", "fp8 cache"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_narrow_formats_stay_close(yardsticks, backend, cache):
    for yardstick in yardsticks.values():
        yardstick.check(yardstick.start(backend, cache), cache)


@pytest.mark.parametrize(
    ("backend", "cache", "model", "part", "spoilt", "kept_bits"),
    [
        ("reference", "auto", "smooth", "latents", np.s_[..., ::2], 0xFC),
        ("reference", "fp8", "smooth", "latents", np.s_[..., : CONFIG["kv_lora_rank"]], 0xFE),
        ("cpu", "fp8", "smooth", "latents", np.s_[..., : CONFIG["kv_lora_rank"]], 0xFE),
        ("reference", "auto", "sparse", "index_keys", np.s_[..., : CONFIG["index_head_dim"]], 0xF8),
    ],
    ids=["BF16 latents", "FP8 latents", "FP8 latents on the cpu kernels", "index keys"],
)
def test_the_yardstick_catches_a_cache_that_loses_its_last_bits(
    yardsticks, monkeypatch, backend, cache, model, part, spoilt, kept_bits
):
    driver = yardsticks[model].start(backend, cache)
    for layer, arrays in zip(driver.runner.model.layers, driver.runner.cache.layers, strict=True):
        if (array := getattr(arrays, part)) is not None:
            owner = layer.attention.attention if part == "latents" else layer.attention.indexer.indexer

            def store(*arguments, original=owner.store, array=array):
                original(*arguments)
                torch.as_tensor(array).view(torch.uint8)[spoilt] &= kept_bits

            monkeypatch.setattr(owner, "store", store)
    with pytest.raises(AssertionError, match="The mean error is"):
        yardsticks[model].check(driver, cache)


def test_scores_and_prompt_logits_stay_within_their_budget(tmp_path):
    """Held whole, one step's indexer scores would take 8 MiB and its logits 16 MiB."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=2, vocab_size=16384, index_head_dim=16)
    prompts = [random_tokens(seed, CONFIG["max_position_embeddings"]) for seed in range(2)]

    def run(budget_mb):
        driver = Driver(
            folder, attention_backend="cpu", score_budget_mb=budget_mb, num_gpu_blocks_override=600
        )
        tracemalloc.start()  # it sees NumPy's arrays, and so all that the cpu kernels allocate
        try:
            return driver.generate(prompts, 0), tracemalloc.get_traced_memory()[1] >> 20
        finally:
            tracemalloc.stop()

    (in_chunks, bounded_peak), (whole, whole_peak) = run(1), run(64)
    assert bounded_peak < 8 and whole_peak >= 24
    assert in_chunks == whole
    assert np.isfinite(whole[0].logprobs).all()


def test_the_cpu_kernels_give_the_same_bits_in_any_batch_and_chunks(tmp_path):
    """tests/serving has more; this one also runs for each instruction set."""
    driver = Driver(write_checkpoint(tmp_path, index_topk=280), attention_backend="cpu")
    prompts = [random_tokens(seed, length) for seed, length in enumerate([300, 1, 45])]
    alone = [driver.generate([prompt], 5)[0] for prompt in prompts]
    assert driver.generate(prompts, 5, chunk=7) == alone
