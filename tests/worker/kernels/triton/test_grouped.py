"""What a GPU asks of grouped-query attention beyond its results: graphs, far pages, and compiling."""

import json
import random
from dataclasses import replace

import pytest
import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.families import FAMILIES, KIB
from fourstroke.worker.config.model import GroupedConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.runner.profile_run import profile_run
from fourstroke.worker.tools.survey import shape_only_runner
from tests.worker.kernels.test_grouped import Requests
from tests.worker.kernels.triton.harness import twins
from tests.worker.kernels.triton.stand_ins import Journal, NoHiddenCopies
from tests.worker.kernels.triton.test_limits import FAR, untouched
from tests.worker.runner.gpu.test_steps import random_requests, step
from tests.worker.tools.test_compile import FIVE, TENSOR_CORES, report

CONTEXT = 40960
QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "vocab_size": 151936,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
SMALL = GroupedConfig(2, 1, 16)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_8B))
    return tmp_path


def meta_runner(folder, **flags):
    settings, device = WorkerSettings(**flags), Journal(FAMILIES["sm90"], torch.bfloat16)
    runner = shape_only_runner(Checkpoint("qwen", folder), settings, device)
    return runner, device, StepLimits.of(settings, on_gpu=True)


@pytest.mark.parametrize(("counts", "tiles"), [([2, 1], 0), ([5, 68], 1)], ids=["by row", "in tiles"])
def test_a_step_without_spans_gives_the_same_values(counts, tiles):
    """As in a graph, which also reckons with a longer history than any row has."""
    pair = twins("float32")

    def run(kernels):
        requests = Requests(kernels, SMALL, [70, 70])
        requests.step([70 - count for count in counts])
        if kernels is pair.tested:
            attend = requests.attention
            requests.attention = lambda *given: attend(*given[:-1], replace(given[-1], spans=(), longest=999))
        return requests.step(counts, padding=1)

    pair.assert_agree(run)
    assert sum(int(run.tiles[:, 1].count_nonzero()) for run in pair.tested.tiler._runs[1:]) == tiles


def test_pages_past_two_to_the_31():
    kernels = twins("bfloat16").tested
    low, high = Requests(kernels, SMALL, [20]), Requests(kernels, SMALL, [20])
    page = low.cache[0]
    skipped = FAR // page.numel() + 1
    high.cache = untouched(kernels, (skipped + len(low.cache)) * page.numel(), page.dtype).view(
        -1, *page.shape
    )
    high.pages.tables += skipped
    for counts in ([19], [1]):
        assert torch.equal(low.step(counts), high.step(counts))


def test_steps_that_share_a_graph_launch_the_same_work_and_never_wait(folder):
    runner, device, _ = meta_runner(folder, max_num_seqs=8)
    runner.capture_graphs()

    def model_launches(requests):
        device.launches.clear()
        with NoHiddenCopies():
            step(runner, requests)
        return list(device.launches)

    decodes = model_launches([(30_000, 1)] * 5)
    assert decodes == model_launches([(9, 1), (29_000, 1), (0, 4), (7, 1), (0, 1)])
    [(_, _, splits)] = [grid for name, grid, _ in decodes if name == "grouped_attention"]
    assert splits > 1


def test_nothing_compiles_after_the_profile_run(folder):
    runner, device, limits = meta_runner(folder, enforce_eager=True)
    profile_run(runner, limits, CONTEXT)
    profiled, device.seen, generator = device.seen, set(), random.Random(0)
    for _ in range(20):
        step(runner, random_requests(generator, limits.rows, CONTEXT))
    assert device.seen <= profiled
    assert {"prepare_heads", "grouped_attention", "merge_attention"} <= {name for name, *_ in device.seen}


@pytest.mark.slow
@pytest.mark.parametrize("arch", FIVE)
def test_it_compiles_onto_tensor_cores(folder, arch):
    lines = report(
        folder, arch, "--only", "prepare_heads,grouped_attention,merge_attention", "--enforce-eager"
    )
    for line in lines:
        assert line.shared_kib <= FAMILIES[arch].shared_bytes / KIB, line
        assert line.spill_bytes == 0 or (line.variant == "tile 64x64" and arch != "sm90"), line
    instructions = {line.variant: line.instruction for line in lines if line.name == "grouped_attention"}
    assert instructions == {"tile 16x64": "mma.sync", "tile 64x64": TENSOR_CORES.get(arch, "mma.sync")}
