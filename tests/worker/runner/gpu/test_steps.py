"""Whole steps at GLM-5.2's size on the meta device: what they launch, wait for and allocate."""

import logging
import random
from itertools import pairwise

import pytest
import torch

from fourstroke.common.checkpoint import Checkpoint
from fourstroke.common.errors import StartupError
from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling, ThinkingBudget
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config import probe
from fourstroke.worker.config.engine import StepLimits, make_engine_config
from fourstroke.worker.config.families import FAMILIES, KIB
from fourstroke.worker.config.memory import GIB
from fourstroke.worker.config.settings import WorkerSettings
from fourstroke.worker.config.shard_spec import ShardSpec
from fourstroke.worker.config.speculative import SpeculativeConfig
from fourstroke.worker.kernels.triton.operators import TritonKernels
from fourstroke.worker.loader.dummy import DummyWeights
from fourstroke.worker.model.decoder import GlmModel
from fourstroke.worker.runner.gpu_startup import start_gpu_runner
from fourstroke.worker.runner.logits_processors import LogitsProcessors
from fourstroke.worker.runner.logits_processors.matcher import Matcher
from fourstroke.worker.runner.profile_run import profile_run
from fourstroke.worker.runner.step import Step
from fourstroke.worker.tools.profile.counting import CountingDevice
from fourstroke.worker.tools.survey import NoLogitsProcessors, shape_only_runner
from tests.support.chat_files import write_chat_files
from tests.worker.kernels.triton.glm import FP8, write_config
from tests.worker.kernels.triton.stand_ins import Journal, MemoryMeter, NoHiddenCopies

CONTEXT = 1 << 20
FEW_EXPERTS = {"n_routed_experts": 16}
MIXED_LAYOUT = {
    "tensor_parallel_size": 4,
    "decode_context_parallel_size": 4,
    "data_parallel_size": 2,
    "enable_expert_parallel": True,
}


def meta_runner(folder, config=FEW_EXPERTS, **flags):
    settings, device = WorkerSettings(**flags), Journal(FAMILIES["sm90"], torch.bfloat16)
    runner = shape_only_runner(Checkpoint("glm", write_config(folder, **FP8, **config)), settings, device)
    return runner, device, StepLimits.of(settings, on_gpu=True)


def step(runner, requests, scored=False, **sampling):
    """Run (history, rows) for each request. A meta tensor cannot be read, so only its download can."""
    batch = Batch(vacated_slots=runner.input_batch.requests)
    for slot, (history, rows) in enumerate(requests):
        request = Request(prompt=bytes(4 * (history + rows)), max_tokens=1, sampling=Sampling(**sampling))
        if scored:
            request.logprobs = request.prompt_logprobs = 5
        batch.arrivals.append(Arrival(slot=slot, request=request, computed_tokens=history, blocks=[0]))
        batch.slots.append(slot)
        batch.counts.append(rows)
    assert len(runner.execute(batch).slots) == len(requests)


def random_requests(generator, most_rows, context):
    def spread(most):
        return int(most ** generator.random())

    decodes = [(spread(min(context, 20_000)) - 1, 1) for _ in range(spread(200) - 1)]
    sizes = [
        spread(min(most_rows // 4, context // 2)) for _ in range(generator.randint(0 if decodes else 1, 3))
    ]
    requests = decodes + [(generator.choice([0, spread(context - rows)]), rows) for rows in sizes]
    generator.shuffle(requests)
    return requests


@pytest.mark.parametrize(
    "flags", [{}, {"enforce_eager": True}, MIXED_LAYOUT], ids=["graphs", "eager", "mixed"]
)
def test_a_decode_step_never_waits_for_the_device(tmp_path, flags):
    runner, device, _ = meta_runner(tmp_path, max_num_seqs=4, kv_cache_dtype="fp8", **flags)
    write_chat_files(tmp_path)
    runner.logits_processors = LogitsProcessors(
        Checkpoint("glm", tmp_path), runner.model.config.vocab_size, device.place
    )
    sampling = {"temperature": 1, "top_p": 0.9, "presence_penalty": 1, "grammar": "start: /(?s:.)+/"}
    runner.capture_graphs()
    device.launches.clear()
    with NoHiddenCopies():
        step(runner, [(100_000, 1), (5, 1), (3000, 1)], scored=True, **sampling)
    assert {"select_best", "absorbed_attention", "route", "sample_tokens"} <= {
        name for name, *_ in device.launches
    }


@pytest.mark.parametrize("mode", ["raw_logprobs", "processed_logprobs"])
def test_masks_and_scores_are_made_while_the_model_runs(tmp_path, monkeypatch, mode):
    """With drafts and every kind of rule, and beside prompts that are being scored."""
    settings = WorkerSettings(
        max_num_seqs=4, speculative_config=SpeculativeConfig("mtp", 3), logprobs_mode=mode
    )
    config = FEW_EXPERTS | {"num_nextn_predict_layers": 1}
    checkpoint = Checkpoint("glm", write_config(tmp_path, **FP8, **config))
    device = CountingDevice(FAMILIES["sm90"], torch.bfloat16)
    runner = shape_only_runner(checkpoint, settings, device)
    closing = write_chat_files(tmp_path).token_to_id("</think>")
    runner.logits_processors = LogitsProcessors(checkpoint, runner.model.config.vocab_size, device.place)
    runner.capture_graphs()
    fill, models_at_fill = Matcher.fill, []

    def noted_fill(matcher, masks, *rest):
        models_at_fill.append((len(masks), device.counts.kernels["route"]))
        return fill(matcher, masks, *rest)

    monkeypatch.setattr(Matcher, "fill", noted_fill)
    sampling = Sampling(grammar="start: /(?s:.)+/", presence_penalty=1, temperature=1, top_k=9, top_p=0.9)
    sampling.bad_words.append(pack_ids([0, 5]))
    sampling.thinking_budget.CopyFrom(ThinkingBudget(tokens=2, open=True, closing=[closing]))
    guided = Request(prompt=bytes(4), max_tokens=99, sampling=sampling, logprobs=2, logprob_token_ids=[3, 4])
    scored = Arrival(slot=1, request=Request(prompt=bytes(4000), prompt_logprobs=2), blocks=[0])
    batches = [
        Batch(arrivals=[Arrival(request=guided, blocks=[0])], slots=[0], counts=[1]),
        Batch(arrivals=[scored], slots=[0, 1], counts=[4, 500]),
        Batch(slots=[0, 1], counts=[4, 500]),
    ]
    reports = []
    with torch.inference_mode(), NoHiddenCopies():
        for batch in batches:
            runner.step(Step(batch, reports.append))
    # A step routes once in the model, and once for each of three drafts.
    assert models_at_fill == [(1, 1), (4, 4 + 1), (4, 8 + 1)]
    assert [len(scores.prompt) for scores in reports[1].result.scores] == [500, 0]
    assert device.counts.host_waits == 0


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.max().item(),
        lambda x: x[x > 0],
        lambda x: x.unique(),
        lambda x: x.cpu(),
        lambda x: x.__setitem__(x > 0, 0),
        lambda x: x + torch.tensor([1.0], device=x.device),
    ],
    ids=["item", "mask", "unique", "cpu", "masked assignment", "tensor"],
)
def test_a_wait_would_be_noticed(tmp_path, fault):
    runner, _, _ = meta_runner(tmp_path, {"num_hidden_layers": 1}, enforce_eager=True, max_num_seqs=1)
    mlp = runner.model.layers[0].mlp
    step(runner, [(5, 1)])
    runner.model.layers[0].mlp = lambda x, rows: (fault(x), mlp(x, rows))[1]
    with NoHiddenCopies(), pytest.raises((RuntimeError, NotImplementedError), match=r"(?i)meta|waits"):
        step(runner, [(5, 1)])


def test_steps_that_share_a_graph_launch_the_same_work(tmp_path):
    runner, device, _ = meta_runner(tmp_path, max_num_seqs=8)
    runner.capture_graphs()

    def model_launches(requests):
        device.launches.clear()
        step(runner, requests)
        return list(device.launches)

    assert model_launches([(3000, 1)] * 5) == model_launches([(9, 1), (30_000, 1), (0, 4), (7, 1), (0, 1)])
    assert model_launches([(3000, 1)] * 5) != model_launches([(2000, 1)] * 5)


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({}, {"kv_cache_dtype": "fp8"}),
        (FEW_EXPERTS | {"num_attention_heads": 8}, {"enforce_eager": True, "max_num_batched_tokens": 1000}),
        (FEW_EXPERTS | {"index_topk": None}, {"max_model_len": 5000}),
        (FEW_EXPERTS, MIXED_LAYOUT | {"max_num_seqs": 32}),
        (FEW_EXPERTS, {"tensor_parallel_size": 8, "enforce_eager": True, "kv_cache_dtype": "fp8"}),
    ],
    ids=["whole", "eager shard", "dense", "a rank of a mixed layout", "split by rows"],
)
def test_nothing_compiles_after_the_profile_run(tmp_path, config, flags):
    runner, device, limits = meta_runner(tmp_path, config, **flags)
    context, generator = flags.get("max_model_len", CONTEXT), random.Random(0)
    profile_run(runner, limits, context)
    runner.capture_graphs()
    profiled, device.seen = device.seen, set()
    for _ in range(40):
        requests = random_requests(generator, limits.rows, context)[: flags.get("max_num_seqs")]
        step(runner, requests, scored=generator.random() < 0.3)
    assert device.seen <= profiled
    assert len(device.seen) > 0.8 * len(profiled)


def test_grids_hold_huge_steps(tmp_path):
    """Every launch checks its grid against CUDA's limits."""
    runner, device, _ = meta_runner(
        tmp_path, max_num_batched_tokens=100_000, enforce_eager=True, max_num_seqs=2
    )
    step(runner, [(CONTEXT - 2, 1), (0, 70_000)])
    assert max(grid[0] for _, grid, _ in device.launches) > 70_000


class TestCacheSize:
    CARD = probe.Gpu("Card", 90, 227 * KIB, 132, 24 * GIB)

    @pytest.fixture
    def meter(self, monkeypatch):
        with MemoryMeter() as meter:
            meter.others = 0
            monkeypatch.setattr(probe, "interpreting", lambda: False)
            monkeypatch.setattr(probe, "find_gpu", lambda: self.CARD)
            monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
            monkeypatch.setattr(torch.cuda, "empty_cache", meter.empty_cache)
            monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: meter.held)
            total = self.CARD.memory_bytes
            monkeypatch.setattr(
                torch.cuda, "mem_get_info", lambda: (total - meter.others - meter.held, total)
            )
            yield meter

    def start(self, folder, pet=lambda: None, **flags):
        config = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "max_position_embeddings": 1 << 23}
        checkpoint = Checkpoint("glm", write_config(folder, **FP8, **FEW_EXPERTS, **config))
        settings = WorkerSettings(max_num_seqs=4, block_size=128, **flags)
        plan = make_engine_config(checkpoint, settings)
        kernels = TritonKernels(
            plan.formats, plan.step.score_budget, Journal(plan.backend.family, torch.bfloat16)
        )

        def load_model():
            weights = DummyWeights(ShardSpec(plan.config), plan.tensors, kernels.device)
            return GlmModel(plan.config, weights, kernels)

        return start_gpu_runner(plan, settings, load_model, NoLogitsProcessors(), plan.config.vocab_size, pet)

    def test_long_prefills_stay_within_the_share(self, tmp_path, meter):
        runner, size = self.start(tmp_path, gpu_memory_utilization=0.75)
        assert size.max_model_len == size.blocks * 128 < 1 << 23  # the context is what fits
        step(runner, [(300_000, 2048)] * 4, scored=True)
        step(runner, [(0, 4096), (2048, 4096)], scored=True)
        step(runner, [(1 << 20, 1)] * 4, scored=True)
        assert 16 * GIB < meter.held <= 18 * GIB

    def test_memory_that_others_hold_is_left_out(self, tmp_path, meter, caplog):
        meter.others = 12 * GIB
        with caplog.at_level(logging.WARNING):
            runner, _ = self.start(tmp_path)
        step(runner, [(0, 8192)], scored=True)
        assert 10 * GIB < meter.held <= 12 * GIB
        assert "Only 12.0 GiB of the GPU was free" in caplog.text

    def test_a_neighbour_that_exits_meanwhile_changes_nothing(self, tmp_path, meter, caplog):
        flags = {"gpu_memory_utilization": 0.5, "max_num_batched_tokens": 16}
        alone = self.start(tmp_path, **flags)[1]
        meter.others = 10 * GIB
        with caplog.at_level(logging.INFO, "fourstroke"):
            assert self.start(tmp_path, lambda: setattr(meter, "others", 0), **flags)[1] == alone
        assert meter.others == 0 and "A step needs 0." in caplog.text

    def test_each_graph_is_captured_once_and_no_work_goes_unwatched(self, tmp_path, meter, monkeypatch):
        story, capture, forward = [], Journal.capture, GlmModel.forward
        monkeypatch.setattr(Journal, "capture", lambda *both: story.append(len(both[1])) or capture(*both))
        monkeypatch.setattr(GlmModel, "forward", lambda *three: story.append("model") or forward(*three))
        runner, _ = self.start(tmp_path, lambda: story.append("pet"), max_num_batched_tokens=16)
        graphs = sum(len(phase.graphs) for phase in runner.graphs.phases)
        assert [event for event in story if isinstance(event, int)] == [graphs]
        assert story[story.index(graphs) :].count("pet") == graphs
        assert {before for before, event in pairwise([None, *story]) if event == "model"} == {"pet"}

    def test_a_context_that_a_step_leaves_no_room_for_is_refused(self, tmp_path, meter):
        with pytest.raises(StartupError, match="--max-model-len 7000000 does not fit"):
            self.start(tmp_path, max_model_len=7_000_000)
