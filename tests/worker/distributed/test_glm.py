"""GLM-5.2 at its real size, on the meta device."""

import math
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config import probe
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.memory import GIB, CacheSize, rank_cache_bytes_per_token, rank_weight_bytes
from fourstroke.worker.config.model import read_glm_config
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.loader.layout import verify
from fourstroke.worker.loader.stored import SCALE_SUFFIX
from fourstroke.worker.runner.model_runner import ModelRunner
from tests.worker.kernels.triton.glm import FP8, STATED

DRAFTING = {"num_nextn_predict_layers": 1, "index_share_for_mtp_iteration": True}
GLM = read_glm_config(STATED | FP8 | DRAFTING).with_draft_layer()
FORMATS = Formats("bfloat16", fp8_latents=True, block_size=64)
LAYOUTS = {
    "TP8": ParallelConfig(tensor=8),
    "DP8 with EP": ParallelConfig(data=8, expert_parallel=True),
    "TP8 x PP2": ParallelConfig(tensor=8, pipeline=2),
}
PUBLISHED_IN_FP8 = ("_a_proj", "_b_proj", "mqa", "o_proj", "wq_b", "wk", "gate_proj", "up_proj", "down_proj")


@pytest.fixture(scope="module")
def tensors():
    return glm_tensors(GLM)


def test_the_loader_expects_exactly_the_published_fp8_checkpoint(tensors):
    def stored(shape, dtype):
        return SimpleNamespace(get_shape=lambda: list(shape), get_dtype=lambda: dtype)

    published = {}
    for name, shape in tensors.items():
        fp8 = name.removesuffix(".weight").endswith(PUBLISHED_IN_FP8)
        published[name] = stored(shape, "F8_E4M3" if fp8 else "F32" if "e_score" in name else "BF16")
        if fp8:
            published[name + SCALE_SUFFIX] = stored([-(-size // 128) for size in shape], "F32")
    widths = {"F8_E4M3": 1, "BF16": 2, "F32": 4}
    size = sum(math.prod(each.get_shape()) * widths[each.get_dtype()] for each in published.values())
    assert (len(published), size) == (118_629, 755_617_140_416)
    verify(published, GLM, tensors)


def test_what_a_rank_takes(tensors):
    """kv_b_proj is held dequantised, which adds 1.1 GiB to the checkpoint's own size."""
    weights = [
        rank_weight_bytes(GLM, tensors, FORMATS, LAYOUTS[name], True) / GIB for name in list(LAYOUTS)[:2]
    ]
    assert weights == pytest.approx([89.5 + 1.1 / 8, 105.1 + 1.1], abs=0.1)
    layouts = [*LAYOUTS.values(), ParallelConfig(tensor=8, context=8)]
    per_token = [rank_cache_bytes_per_token(GLM, FORMATS, parallel) for parallel in layouts]
    assert per_token == [54_728, 54_728, 40 * 656 + 10 * 132, 54_728 // 8]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", LAYOUTS.values(), ids=LAYOUTS)
def test_the_ranks_slices_add_up_to_every_parameter(tensors, parallel):
    shards, parameters = [ShardSpec(GLM, parallel, rank) for rank in range(parallel.ranks)], 0
    for name, shape in tensors.items():
        cuts = {shard.cut(name, shape) for shard in shards} - {None}
        for runs, size in zip(zip(*cuts, strict=True), shape, strict=True):
            starts, stops = sorted({run.start for run in runs}), sorted({run.stop for run in runs})
            assert [*starts, size] == [0, *stops], name
        parameters += sum(math.prod(map(len, cut)) for cut in cuts)
    assert parameters == 753_329_940_480


@pytest.mark.slow
@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
@pytest.mark.parametrize(
    ("name", "rank"), [("TP8", 3), ("DP8 with EP", 7), ("TP8 x PP2", 0), ("TP8 x PP2", 15)]
)
def test_a_rank_builds_and_decodes(tensors, name, rank):
    """Meta tensors cannot be read, so this also shows that the step never waits for the device."""
    from fourstroke.worker.config.families import FAMILIES
    from fourstroke.worker.kernels.triton.operators import TritonKernels
    from fourstroke.worker.loader.dummy import DummyWeights
    from fourstroke.worker.model.decoder import GlmModel
    from fourstroke.worker.tools.survey import NoLogitsProcessors
    from tests.worker.kernels.triton.stand_ins import Journal, NoHiddenCopies

    class NotedWeights(DummyWeights):
        def cut(self, name):
            read.add(name)
            return super().cut(name)

    read, groups, device = (
        set(),
        ParallelGroups.of(LAYOUTS[name], rank),
        Journal(FAMILIES["sm90"], torch.bfloat16),
    )
    weights = NotedWeights(groups.shard(GLM), tensors, device.place)
    model = GlmModel(GLM, weights, TritonKernels(FORMATS, 1 << 29, device), groups)
    held = {name for name, shape in tensors.items() if model.shard.cut(name, shape)}
    first = f".experts.{model.shard.experts[0]}."  # on the meta device, it stands for the others
    assert read == {name for name in held if ".experts." not in name or first in name}

    limits = StepLimits(8192, 4, 1 << 29, graphs=False, speculation=SpeculativeConfig("mtp", 2))
    runner = ModelRunner(model, CacheSize(128, 8192), limits, NoLogitsProcessors(), GLM.vocab_size)
    request = Request(prompt=bytes(4 * 5000), max_tokens=10)
    arrivals = [
        Arrival(slot=slot, request=request, computed_tokens=4999, blocks=range(80)) for slot in range(4)
    ]
    with NoHiddenCopies():
        result = runner.execute(Batch(arrivals=arrivals, slots=range(4), counts=[1] * 4))
    assert len(result.tokens) == (4 if model.shard.is_last else 0)
    launches = Counter(name for name, _, _ in device.launches)
    draft_passes = 2 if model.shard.is_last else 0
    assert launches["absorbed_attention"] == len(model.shard.main_layers) + draft_passes
    assert launches["score_history"] == sum(GLM.owns_indexer[layer] for layer in model.shard.layers)
    routed_rows = {grid[0] for name, grid, _ in device.launches if name == "route"}
    assert routed_rows == {4 * groups.parallel.data}
