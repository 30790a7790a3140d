import json
import subprocess

import pytest

from fourstroke.cli import plan
from fourstroke.cli.main import read_settings
from fourstroke.common.errors import StartupError
from tests.support.server import FOURSTROKE, clean_environment, free_port
from tests.worker.kernels.triton.glm import FP8, NOT_NVFP4, NVFP4, write_config

GIB = 1 << 30
RECIPE = [
    "-tp",
    "8",
    "--kv-cache-dtype",
    "fp8",
    "--speculative-config",
    '{"method":"mtp","num_speculative_tokens":5}',
]


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    return str(write_config(tmp_path_factory.mktemp("glm"), num_nextn_predict_layers=1, **FP8))


@pytest.fixture
def report(glm, capsys):
    def report(*flags):
        plan.run(read_settings(["plan", glm, "--json", *flags], {}).settings)
        return json.loads(capsys.readouterr().out)

    return report


def test_overrides_and_machines_reach_the_plan(report):
    assert (
        report(*RECIPE, "--gpu=h200", "--hf-overrides.max_position_embeddings=8K")["longest_context"] == 8192
    )
    spread = report("-tp", "8", "-pp", "2", "--nnodes", "2", "--gpu", "h200")
    assert spread["fits"] and spread == report("-tp", "8", "-pp", "2", "--gpu", "h200")


def test_glm_on_eight_h200(report):
    found = report(*RECIPE, "--gpu", "h200")
    assert (found["parameters"], found["cache_bytes_per_token"]) == (753_329_940_480, 54_728)
    assert (found["checkpoint_tensors"], found["checkpoint_bytes"]) == (118_629, 755_617_140_416)
    assert found["fits"] and found["backend"] == "triton backend with sm90 tiles"
    assert 89 * GIB < found["weight_bytes_per_rank"] < 91 * GIB
    assert found["longest_context"] == found["cache_tokens"] < 1 << 20
    assert found["concurrency"][0] == {"tokens": 32768, "requests": found["cache_tokens"] // 32768}
    # A token reads 41.4 GB of FP8 weights; what every rank holds whole makes that more than an eighth each.
    assert 0.6 < found["estimated_decode_bound_tokens_per_second"] / (4800 / (41.4 / 8)) < 1


@pytest.mark.parametrize("apart", [False, True], ids=["config.json", "hf_quant_config.json"])
def test_nvfp4_on_eight_h100(tmp_path, capsys, apart):
    write_config(tmp_path, num_nextn_predict_layers=1, **{} if apart else NVFP4)
    if apart:
        described = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": NOT_NVFP4}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": described}))
    plan.run(read_settings(["plan", str(tmp_path), "--gpu", "h100", "-tp", "8"], {}).settings)
    text = capsys.readouterr().out
    assert "232,385 tensors, 464.8 GB; NVFP4" in text
    assert "54.8 GiB per GPU" in text and "Longest context" in text


@pytest.mark.parametrize(
    ("layout", "machines"),
    [([], 1), (["-dcp", "8"], 1), (["-tp", "1", "-dp", "8", "-ep"], 1), (["-pp", "2"], 2)],
)
def test_host_memory_holds_one_copy_of_each_token(report, layout, machines):
    found = report(*RECIPE, *layout, "--gpu", "h200", "--kv-offloading-size", "512")
    # Of two stages, the one with the draft layer fills its machine first.
    assert found["host_tier_tokens"] == pytest.approx(machines * 512 * GIB / 54_728, rel=0.01)
    assert f"about {found['host_tier_tokens']:,} tokens" in plan._as_text(found)


def test_the_draft_layer_counts_in_the_cache_only_when_it_is_used(report):
    found = report("-tp", "8", "-dcp", "8", "--gpu", "h200")
    assert (found["parameters"], found["cache_bytes_per_token"]) == (753_329_940_480, 78 * 1152 + 21 * 132)
    assert found["longest_context"] == 1 << 20


@pytest.mark.parametrize(
    ("flags", "words", "ranks"),
    [
        (["--gpu", "h100"], "Not enough GPU memory", 16),
        (["--gpu", "h200", "--max-model-len", "1M"], "does not fit a cache", 8),
    ],
)
def test_a_layout_that_is_named_does_fit(report, flags, words, ranks):
    found = report(*RECIPE, *flags)
    assert not found["fits"] and words in found["problem"]
    assert {layout["ranks"] for layout in found["layouts_that_fit"]} == {ranks}
    assert report(*RECIPE[2:], *flags, *found["layouts_that_fit"][0]["flags"].split())["fits"]


def test_with_no_layout_it_compares_the_three(report):
    found = report(*RECIPE[2:], "--gpu", "h200")
    plain, striped, dispatched = found["layouts"]
    assert {layout["ranks"] for layout in found["layouts"]} == {8}
    for layout in found["layouts"]:
        own = report(*RECIPE[2:], "--gpu", "h200", *layout["flags"].split())
        assert not own["layouts"]
        assert 0 <= own["cache_tokens"] / found["conversation_tokens"] - layout["conversations"] < 8
        assert layout["estimated_tokens_per_second_when_full"] < layout["estimated_tokens_per_second_alone"]
    assert plain["conversations"] < dispatched["conversations"] < striped["conversations"]
    paces = [layout["estimated_tokens_per_second_alone"] for layout in (plain, striped, dispatched)]
    assert paces == sorted(paces, reverse=True)
    assert paces[0] < report(*RECIPE, "--gpu", "h200")["estimated_decode_bound_tokens_per_second"]


def test_an_impossible_layout_is_refused(report):
    with pytest.raises(StartupError, match="does not divide the model's 64 attention heads"):
        report("-tp", "7", "--gpu", "b200")


def test_the_command_labels_its_estimate_and_serve_agrees_with_it(glm):
    def run(*arguments):
        return subprocess.run(
            [*FOURSTROKE, *arguments, glm], env=clean_environment(), capture_output=True, text=True
        )

    assert "an estimate" in run("plan", *RECIPE, "--gpu", "b200").stdout
    on_cpu = ["--attention-backend", "cpu"]
    planned, served = run("plan", *on_cpu), run("serve", "--port", str(free_port()), *on_cpu)
    assert planned.returncode == 0 and served.returncode == 2
    assert all(
        "Not enough memory: the model needs 1,385.1 GiB" in text for text in (planned.stdout, served.stderr)
    )
