import tracemalloc

from tests.support.checkpoints import CONFIG, random_tokens, write_checkpoint
from tests.worker.runner.spec_decode.drafting import Engine


def test_longest_prompts_with_prefix_hits_stay_within_the_score_budget(tmp_path):
    """A hit makes a step's first rows see thousands of keys at once: 8 MiB of scores, held whole."""
    folder = write_checkpoint(tmp_path, num_hidden_layers=2, index_head_dim=16)
    stem, length = random_tokens(0, 3584), CONFIG["max_position_embeddings"] - 1
    requests = [(stem + random_tokens(seed, length - len(stem)), 1, {"logprobs": 0}) for seed in (1, 2, 3)]

    def run(budget_mb):
        engine = Engine(
            folder, score_budget_mb=budget_mb, num_gpu_blocks_override=400, max_num_batched_tokens=512
        )
        engine.generate((stem, 1, {}))
        tracemalloc.start()  # it sees NumPy's arrays, and so all that the cpu kernels allocate
        try:
            sequences = engine.generate(*requests)
            assert [sequence.cached_tokens for sequence in sequences] == [len(stem)] * 3
            return [sequence.scores for sequence in sequences], tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    (in_chunks, bounded_peak), (whole, whole_peak) = run(1), run(64)
    assert in_chunks == whole
    assert bounded_peak < 5 << 20 < whole_peak
