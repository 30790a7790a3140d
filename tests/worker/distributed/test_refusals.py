"""What cannot work is refused from the config alone, with the reason."""

import pytest

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.worker.config import memory, probe
from fourstroke.worker.config.engine import make_engine_config
from fourstroke.worker.config.parallel import ParallelConfig
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.distributed.agreement import check_alike
from fourstroke.worker.distributed.launch import Seat
from tests.support.checkpoints import CONFIG
from tests.support.relatives import RELATIVES
from tests.worker.distributed.ranks import on_ranks, settings_of
from tests.worker.kernels.triton.glm import FP8, STATED, write_config


def draw(folder, config, layout, **flags):
    blank = dict.fromkeys(STATED)
    checkpoint = Checkpoint("model", write_config(folder, **blank | config))
    return make_engine_config(checkpoint, WorkerSettings(**settings_of(layout), **flags))


@pytest.mark.parametrize(
    ("config", "layout", "reason"),
    [
        (CONFIG, "tp3", "does not divide the model's 4 attention heads"),
        (CONFIG, "dcp2", "--decode-context-parallel-size 2 does not divide --tensor-parallel-size 1"),
        (CONFIG, "pp5", "exceeds the model's 4 layers"),
        (CONFIG, "tp4 dp3 ep", "cannot share out 8 experts among 12 ranks"),
        (CONFIG, "tp4 dp9", "32 channels cannot be shared out among 36 ranks"),
        (CONFIG | {"intermediate_size": 3}, "tp4", "exceeds the 3 channels"),
        (RELATIVES["Llama"], "tp2 ep", "needs a model with experts"),
        (RELATIVES["Llama"], "tp2 dcp2", "needs latent attention"),
        (RELATIVES["Qwen3"], "tp3", "no divisor or multiple of the model's 2 key/value heads"),
    ],
)
def test_a_layout_that_cannot_work(tmp_path, config, layout, reason):
    with pytest.raises(StartupError, match=reason):
        draw(tmp_path, config, layout)


def test_ranks_on_cpus_share_the_machines_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available_host_bytes", lambda: 3 * memory.RUNTIME_BYTES)
    draw(tmp_path, CONFIG, "dp2", attention_backend="cpu")
    with pytest.raises(StartupError, match="on 4 ranks"):
        draw(tmp_path, CONFIG, "dp4", attention_backend="cpu")


def test_each_local_rank_needs_a_gpu_that_holds_its_shard(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(probe, "has_triton", lambda: True)
    monkeypatch.setattr(probe, "find_gpu", lambda: probe.Gpu("H100", 90, 227 << 10, 132, 80 << 30, visible=8))
    with pytest.raises(StartupError, match=r"need 88\.\d GiB on each of 8 ranks"):
        draw(tmp_path, STATED | FP8, "tp8")
    with pytest.raises(StartupError, match="16 ranks on this machine need one each, and it shows 8"):
        draw(tmp_path, STATED | FP8, "tp8 pp2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert draw(tmp_path, STATED | FP8, "tp8 pp2").cache.max_model_len > 500_000


def test_torchrun_must_start_as_many_ranks_as_the_layout_has(monkeypatch):
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 4, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    with pytest.raises(StartupError, match=r"started 4 ranks, .* multiply to 2"):
        Seat.take(ParallelConfig(tensor=2))


def test_ranks_whose_flags_differ(tmp_path):
    engine_configs = [draw(tmp_path, CONFIG, "tp2", block_size=size) for size in (16, 32)]

    def meet(network):
        with pytest.raises(StartupError, match=r"Rank 1 differs from rank 0 in its .* block size"):
            check_alike(engine_configs[network.rank], ParallelConfig(tensor=2), network.everyone())

    on_ranks(2, meet)


def test_symmetric_memory_without_gpus(tmp_path):
    with pytest.raises(StartupError, match="--allreduce-use-symm-mem needs GPUs"):
        draw(tmp_path, CONFIG, "tp2", attention_backend="cpu", allreduce_use_symm_mem=True)
