"""`fourstroke profile` without a card, and the counts that GLM-5.2's steps must keep to."""

import json
import subprocess

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.engine import StepLimits, choose_formats, read_model
from fourstroke.worker.config.families import FAMILIES
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.runner.graph_runner import GRAPH_ROWS
from fourstroke.worker.tools.limit import Peaks, Scene, StepLimit
from fourstroke.worker.tools.profile.counting import StepCounter
from fourstroke.worker.tools.profile.scenes import scenes
from tests.support.server import FOURSTROKE, clean_environment
from tests.worker.distributed.ranks import flags_of, settings_of
from tests.worker.kernels.triton.glm import FP8, NVFP4, write_config
from tests.worker.kernels.triton.test_grouped import QWEN3_8B

RANK = {"tensor_parallel_size": 8, "kv_cache_dtype": "fp8"}
DRAFTING = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
MTP = '--speculative-config={"method": "mtp", "num_speculative_tokens": 2}'


def counter(folder, config=None, **flags):
    checkpoint = Checkpoint("glm", write_config(folder, **FP8 | DRAFTING | (config or {})))
    return StepCounter(checkpoint, WorkerSettings(**RANK | flags), FAMILIES["sm90"])


def profile(folder, *flags):
    command = [*FOURSTROKE, "profile", folder, *flags]
    return subprocess.run(
        command, env=clean_environment({"CUDA_VISIBLE_DEVICES": ""}), capture_output=True, text=True
    )


def test_one_request_decodes_in_1300_launches(tmp_path):
    steps = counter(tmp_path)
    for history in (8192, 1_000_000):
        counts = steps.count(Scene("decode", 1, 1, history))
        assert counts.kernels.total() <= 1300
        assert counts.kernels["absorbed_attention"] == 78
        assert any(name.startswith("torch.") for name in counts.kernels)
        assert counts.collectives == 2 * 78 + 2


def test_packed_experts_add_only_the_launches_of_the_shared_expert_beside_them(tmp_path):
    fp8, nvfp4 = (
        counter(tmp_path, {"num_hidden_layers": 5} | config, max_num_seqs=1).count(
            Scene("decode", 1, 1, 8192)
        )
        for config in (FP8, NVFP4)
    )
    assert nvfp4.kernels["project_down"] == 2
    assert nvfp4.kernels.total() == fp8.kernels.total() + 2 * 3
    assert nvfp4.host_waits == 0


def test_steps_with_drafts_replay_graphs_and_never_wait(tmp_path):
    flags = {"speculative_config": SpeculativeConfig("mtp", 5)}
    steps = counter(tmp_path, {"num_hidden_layers": 4}, **flags)
    for scene in scenes(StepLimits.of(WorkerSettings(**flags), on_gpu=True), 1 << 20):
        counts = steps.count(scene)
        assert counts.kernels["sample_tokens"] == 1 + 5
        assert counts.host_waits == 0
        assert (counts.eager_launches <= 8) == (scene.rows <= GRAPH_ROWS[-1] == 2048)


def test_a_prefill_is_split_by_rows_and_pads_no_other_rank(tmp_path):
    config, scene = {"num_hidden_layers": 4}, Scene("prefill", 1, 8192, 120_000)
    split, whole = (
        counter(tmp_path, config, sequence_parallel_rows=least).count(scene) for least in (512, 1 << 20)
    )
    assert split.kernels["score_history"] * 4 <= whole.kernels["score_history"]
    # The one expert layer dispatches and combines the prefill's rows, and one row for each other rank.
    counts = counter(tmp_path, config, **settings_of("tp1 dp8 ep")).count(scene)
    assert (counts.collectives, counts.collective_bytes) == (2, 2 * (8192 + 7) * 6144 * 2)


def test_routed_experts_cost_two_launches_and_no_wait(tmp_path):
    flags, scene = {"speculative_config": SpeculativeConfig("mtp", 2)}, Scene("decode", 4, 12, 8192)
    off, on = (
        counter(tmp_path, {"num_hidden_layers": 6}, enable_return_routed_experts=enabled, **flags).count(
            scene
        )
        for enabled in (False, True)
    )
    assert on.kernels - off.kernels == {"torch.cat": 1, "torch.copy_": 1}
    assert on.host_waits == 0 and on.eager_launches <= off.eager_launches + 1


def test_a_transfer_is_a_few_large_copies_and_ranks_share_a_store(tmp_path):
    steps = counter(tmp_path)
    store, load = (steps.count_transfer(8192, is_load) for is_load in (False, True))
    assert load.copied_bytes == 8 * store.copied_bytes == 8192 * (78 * 656 + 21 * 132) + 512 * 8
    assert (store.copies, load.copies) == (1, 7)
    assert store.kernels.total() <= 8 and load.kernels.total() <= 8 * load.copies


def test_eager_launches_and_waits_would_be_counted(tmp_path):
    flags = {"speculative_config": SpeculativeConfig("ngram", 2), "enforce_eager": True}
    counts = counter(tmp_path, {"num_hidden_layers": 1}, **flags).count(Scene("decode", 1, 3, 100))
    assert counts.eager_launches == counts.kernels.total() > 10
    assert counts.host_waits == 1  # the lookup needs the last token


@pytest.mark.parametrize(
    "flags",
    [
        [*flags_of("dp2 tp2 dcp2 ep"), MTP, "--kv-offloading-size=1"],
        pytest.param([*flags_of("tp2 pp2"), MTP], marks=pytest.mark.slow),
        pytest.param(["--max-model-len", "200", "--max-num-seqs", "3"], marks=pytest.mark.slow),
    ],
    ids=["mixed", "pipeline", "short context"],
)
def test_it_counts_any_layout_from_the_config_alone(tmp_path, flags):
    done = profile(
        write_config(tmp_path, **FP8, **DRAFTING, num_hidden_layers=4), "--gpu", "h200", "--json", *flags
    )
    assert done.returncode == 0, done.stderr
    steps, transfers = (json.loads(done.stdout).get(part, []) for part in ("steps", "transfers"))
    assert [each["copies"] for each in transfers] == [1, 1] * ("--kv-offloading-size=1" in flags)
    assert {step["kind"] for step in steps} == {"decode", "prefill"}
    for step in steps:
        assert step["rows"] >= step["requests"] >= 1
        assert (
            step["launches"] == sum(kernel["launches"] for kernel in step["kernels"]) > step["eager_launches"]
        )
        assert (step["collective_bytes"] > step["collectives"] > 0) == (flags[0] != "--max-model-len")
        assert step["host_waits"] == 0 or "--pipeline-parallel-size=2" in flags


@pytest.mark.slow
def test_it_prints_a_table_for_a_dense_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    done = profile(tmp_path, "--gpu", "a100")
    assert "on the A100, counted without a card" in done.stdout, done.stderr
    assert ["decode", "256", "256"] in [line.split()[:3] for line in done.stdout.splitlines()]


def test_without_a_card_it_says_how_to_count(tmp_path):
    done = profile(write_config(tmp_path))
    assert done.returncode == 2
    assert "name a card: --gpu h200" in done.stderr


def test_the_limit_of_a_decode_is_the_reading_of_its_weights(tmp_path):
    """A rank reads 6.8 GB a token, mostly 78 x 36 MB of attention and 75 x 46 MB of experts."""
    settings = WorkerSettings(**RANK)
    architecture, config = read_model(Checkpoint("glm", write_config(tmp_path, **FP8)), settings)
    shard, formats = ShardSpec(config, ParallelConfig.of(settings)), choose_formats(settings, config)
    limit = StepLimit(shard, architecture.tensors(config), formats, fp8=True)
    assert limit.seconds(Scene("decode", 1, 1, 8192), Peaks(1e9, 1e15), 1) == pytest.approx(6.8, rel=0.05)
    # A row multiplies those weights, less the head, once: in FP8, which counts as half.
    assert limit.seconds(Scene("prefill", 1, 512, 0), Peaks(1e30, 512e9), 512) == pytest.approx(6.6, rel=0.1)
