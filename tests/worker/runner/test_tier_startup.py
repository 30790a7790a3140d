"""Real ranks, as threads, under the real scheduling core: a restored prefix is a cached one, bit for bit."""

import fcntl
import os
import shutil
from collections import deque
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.v1.request_pb2 import Sampling
from fourstroke.v1.worker_pb2 import TransferResult
from fourstroke.worker.config import probe
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.distributed.group_coordinator import as_tensor
from fourstroke.worker.runner.tier_file import TierFile
from fourstroke.worker.tools.plan import Planner
from tests.scheduler.paper import Rig
from tests.support.checkpoints import random_tokens
from tests.support.late import run_late
from tests.support.relatives import write_relative
from tests.worker.distributed.ranks import Ranks, settings_of
from tests.worker.runner.spec_decode.drafting import write_with_draft

PROMPT = random_tokens(0, 70)
MTP = {"speculative_config": SpeculativeConfig("mtp", 3)}
slow = pytest.mark.slow


class Group(Rig):
    """A worker group with a host tier, whose scheduler has the `record` of an earlier one."""

    def __init__(self, settings, record=b""):
        self.ranks, description = Ranks().start(Checkpoint.open(settings), settings)
        super().__init__(description, workers=0)
        self.transfers, self.moved, self._results = deque(), [], []
        for runner in self.ranks.runners.values():
            self._results.append(results := SimpleQueue())
            runner.offloader.report = results.put
        self.forget_the_device_s_cache(record)

    def forget_the_device_s_cache(self, record=None):
        for runner in self.ranks.runners.values():
            for array in runner.cache.arrays:
                as_tensor(array).view(torch.uint8).fill_(0x7F)
            if runner.routed_experts:
                runner.routed_experts.pages.fill(99)
        if record is None:
            record = self.lane.tier.record
            self.scheduler.lose_lane(self.lane)
        self.join(record=record)
        [self.lane] = self.scheduler.lanes.values()
        self.workers, self.queues = {self.lane: self}, {self.lane: deque()}

    def execute(self, batch):
        self.transfers += batch.transfers
        return self.ranks.execute(batch)

    def end_transfer(self, lane=None):
        if lane:
            return super().end_transfer(lane)
        parts = [results.get(timeout=60) for results in self._results]
        self.moved.append((self.transfers.popleft(), sum(part.bytes for part in parts)))
        return TransferResult(whole=min(part.whole for part in parts))

    def ask(self, prompt=PROMPT, tokens=12):
        """Returns the hit, and all else that could show a wrong block: even drafts, and the experts."""
        self.lane.events.Clear()
        fields = {"logprobs": 2, "sampling": Sampling(temperature=1, seed=1), "routed_experts_start": 0}
        sequence = self.submit(f"r{len(self.scheduler.sequences)}", prompt, tokens, **fields)
        self.run()
        experts = b"".join(stretch.ids for stretch in sequence.routed_experts)
        answer = list(sequence.tokens), sequence.scores, experts, str(self.lane.events.speculation)
        return (sequence.cached_tokens, sequence.restored_tokens), answer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_with_draft(tmp_path_factory.mktemp("model"), damping=0.2, index_topk_pattern="FS")


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Each group ends the one before it, whose file it takes over."""
    groups, claims, claim = [], [], TierFile.claim
    monkeypatch.setattr(TierFile, "claim", lambda *arguments: claims.append(claim(*arguments)) or claims[-1])
    (tmp_path / "memory").mkdir()

    def start(folder, layout="tp1", **flags):
        record = groups[-1].lane.tier.record if groups else b""
        for file in claims:
            fcntl.flock(file._descriptor, fcntl.LOCK_UN)
        settings = WorkerSettings(
            model=str(folder), attention_backend="cpu", num_gpu_blocks_override=16, max_num_seqs=2,
            max_num_batched_tokens=48, kv_offloading_size=0.004, kv_offloading_path=str(tmp_path / "memory"),
        )  # fmt: skip
        groups.append(Group(settings := replace(settings, **settings_of(layout) | flags), record))
        groups[-1].settings = settings
        return groups[-1]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield start
    for group in groups:
        group.ranks.stop()
    torch.set_num_threads(threads)


def check(group, prompt=PROMPT, tokens=12):
    (_, computed), ((hit, _), cached) = group.ask(prompt, tokens), group.ask(prompt, tokens)
    group.forget_the_device_s_cache()
    assert group.ask(prompt, tokens) == ((hit, hit), cached) and hit
    assert cached == computed
    return computed


@pytest.mark.parametrize(
    "layout",
    [
        "tp1",
        "tp2 dcp2 pp2 ep",
        *(pytest.param(each, marks=slow) for each in ("tp2", "pp2", "dp2 ep", "tp4 dcp2")),
    ],
)
def test_computed_cached_and_restored_prefixes_give_the_same_bits(folder, start, layout):
    group = start(folder, layout, **MTP, enable_return_routed_experts=True)
    tokens, _, experts, counts = check(group)
    assert len(experts) == 81 * 2 * 2 and "accepted_tokens" in counts
    # The next turn has blocks that were filled while drafts were being verified and guessed.
    tokens = group.ask(tokens, 40)[1][0]
    (hit, _), cached = group.ask(tokens)
    group.forget_the_device_s_cache()
    assert group.ask(tokens) == ((hit, hit), cached) and hit >= 96


@pytest.mark.parametrize("flags", [{"kv_cache_dtype": "fp8"}, {"dtype": "float32", "block_size": 17}])
def test_a_prompt_that_ends_with_a_block_is_restored_in_any_format(folder, start, flags):
    group = start(folder, **flags)
    check(group, PROMPT[: 4 * group.lane.block_size])


@pytest.mark.parametrize("layout", ["tp2", pytest.param("tp4", marks=slow)])
def test_ranks_with_other_key_heads_have_their_own_entries(tmp_path, start, layout):
    check(start(write_relative(tmp_path / "model", "Qwen2", rope_scaling=None), layout))


def test_behind_a_device_that_runs_late(folder, start, monkeypatch):
    run_late(monkeypatch)
    check(start(folder, **MTP, enable_return_routed_experts=True))


@slow
@pytest.mark.skipif(not probe.has_triton(), reason="Triton is not installed")
def test_on_the_triton_kernels(folder, start, monkeypatch):
    from fourstroke.worker.kernels.triton import operators
    from tests.worker.kernels.triton.stand_ins import LateDevice

    monkeypatch.setattr(operators, "Device", LateDevice)  # on a GPU, the real device is used
    group = start(folder, attention_backend="triton", kv_cache_dtype="fp8", enforce_eager=True)
    group.ask(PROMPT[:17], 1)
    _, cached = group.ask(PROMPT[:17], 1)
    group.forget_the_device_s_cache()
    assert group.ask(PROMPT[:17], 1) == ((16, 16), cached)


def test_twins_keep_one_copy_as_the_plan_says(folder, start):
    found = []
    for layout in ("tp1", "tp2"):
        group = start(folder, layout, attention_backend="reference")
        group.ask(tokens=1)
        found.append((group.limits.tier_entries, group.moved[-1]))
        planned = Planner(Checkpoint.open(group.settings), group.settings, None).tier_tokens()
        assert planned == pytest.approx(16 * group.limits.tier_entries, rel=0.01)
    assert found[0] == found[1] and not found[0][1][0].is_load


@pytest.mark.parametrize("change", ["nothing", "weights", "dtype", "kernels", "layout", "overrides"])
def test_after_a_restart_only_the_same_model_finds_the_entries(folder, start, tmp_path, change):
    """Here the scheduler wrongly keeps its record, which a new name would make it drop."""
    folder = shutil.copytree(folder, tmp_path / "model")
    (before := start(folder)).ask()
    if change == "weights":  # by one bit, which no sample need see
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(-4, os.SEEK_END)
            low = file.read(1)[0]
            file.seek(-4, os.SEEK_END)
            file.write(bytes([low ^ 1]))
    changes = {
        "dtype": {"dtype": "float32"},
        "kernels": {"attention_backend": "reference"},
        "layout": {"layout": "tp2"},
        "overrides": {"hf_overrides": {"rope_theta": 500}},
    }
    after = start(folder, **changes.get(change, {}))
    same = change == "nothing"
    assert (after.limits.tier == before.limits.tier, after.ask()[0]) == (same, (64 * same,) * 2)


def test_a_tier_without_room_for_a_block_is_refused(folder, start):
    with pytest.raises(StartupError, match=r"less than one block, of [\d,]+ bytes"):
        start(folder, kv_offloading_size=1e-6)
