"""Programmatic dependent launch lets kernels overlap, so only a GPU can show that it changes no bit."""

from dataclasses import replace

import pytest
import torch

from fourstroke.worker.config.formats import Formats
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.tensors import glm_tensors
from fourstroke.worker.distributed.parallel_groups import ParallelGroups
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.model.kv_cache import KVCache
from tests.support.twins import Pages
from tests.worker.kernels.triton.glm import GLM
from tests.worker.kernels.triton.harness import needs_gpu, triton_kernels

CONFIG = replace(
    GLM,
    vocab_size=8192,
    fp8_block=(128, 128),
    experts=replace(GLM.experts, count=32),
    has_experts=(False, True, True),
    owns_indexer=(True, False, True),
)


def final_states(pdl, parallel, repeats):
    """Of a prefill, and of decodes that are replayed with other tokens each time."""
    kernels, groups = (
        triton_kernels(Formats("bfloat16", True, 16, 128), 1 << 28, pdl=pdl),
        ParallelGroups.of(parallel, 0),
    )
    model = GlmModel(
        CONFIG, DummyWeights(groups.shard(CONFIG), glm_tensors(CONFIG), kernels.device), kernels, groups
    )
    pages, generator = Pages([2500] * 3 + [100] * 30, 16), torch.Generator().manual_seed(0)
    cache = KVCache(model.shard, pages.blocks, kernels)

    def with_new_tokens(rows):
        rows.tokens.copy_(torch.randint(1024, rows.tokens.shape, generator=generator))
        return rows

    yield model.forward(with_new_tokens(pages.rows(kernels)), cache)
    for requests in (1, 33):
        rows = replace(pages.rows(kernels, [1] * requests + [0] * (33 - requests)), spans=())
        [replay] = kernels.gpu.capture([lambda rows=rows: model.forward(rows, cache)])
        for _ in range(repeats):
            with_new_tokens(rows)
            yield replay().clone()
            yield model.forward(rows, cache)


@needs_gpu
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["one stream", "two streams"])
def test_a_rank_of_glm_gives_the_same_bits(expert_parallel):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    # The rank has no peers to share its rows with.
    parallel = ParallelConfig(tensor=8, expert_parallel=expert_parallel, least_split_rows=1 << 20)
    plain, chained = (list(final_states(pdl, parallel, 200)) for pdl in (False, True))
    assert all(states.isfinite().all() for states in plain)
    assert not torch.equal(plain[1], plain[3])
    assert all(map(torch.equal, plain, chained))
