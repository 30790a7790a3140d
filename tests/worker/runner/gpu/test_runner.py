"""The overlapped runner on a small model, against the plain runner on the reference kernels."""

import threading
from queue import SimpleQueue

import pytest

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request, Sampling
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.kernels.triton import operators
from fourstroke.worker.kernels.triton.jit import INTERPRETED
from fourstroke.worker.runner.step import Step
from tests.support.checkpoints import (
    edit_config,
    random_tokens,
    read_tensors,
    write_checkpoint,
    write_tensors,
)
from tests.worker.driver import Driver
from tests.worker.kernels.triton.stand_ins import LateDevice

FLAGS = {"dtype": "float32", "max_num_seqs": 4, "max_model_len": 64, "max_num_batched_tokens": 16}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The second layer has experts, and borrows the top-k indices of the first."""
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=2, index_topk=8)


@pytest.fixture
def runner(folder, monkeypatch):
    monkeypatch.setattr(operators, "Device", LateDevice)  # on a GPU, the real device is used
    return Driver(folder, attention_backend="triton", **FLAGS).runner


def arrival(slot, length, block, computed=0, seed=None, **sampling):
    prompt = pack_ids(random_tokens(slot if seed is None else seed, length))
    request = Request(
        prompt=prompt, max_tokens=9, sampling=Sampling(**sampling), logprobs=slot % 3, prompt_logprobs=1
    )
    return Arrival(
        slot=slot, request=request, blocks=[block], computed_tokens=computed, scored_tokens=computed
    )


def story():
    return [
        Batch(arrivals=[arrival(1, 5, 7, temperature=1, seed=1)], slots=[1], counts=[3]),
        Batch(arrivals=[arrival(2, 15, 3, frequency_penalty=-9)], slots=[2, 1], counts=[14, 2]),
        Batch(slots=[1, 2], counts=[1, 1]),
        # A request starts from a copy of another's block, and three rows are padded to four.
        Batch(
            arrivals=[arrival(0, 15, 9, computed=14, seed=2, temperature=0.8, top_p=0.9)],
            copy_sources=[3],
            copy_targets=[9],
            slots=[2, 0, 1],
            counts=[1, 1, 1],
        ),
        Batch(),
        # A slot changes hands while its last token is on the way, and a request enters a new block.
        Batch(slots=[1], counts=[1]),
        Batch(
            vacated_slots=[1],
            arrivals=[arrival(1, 1, 7, presence_penalty=9)],
            growing_slots=[2],
            new_blocks=[5],
            slots=[0, 1, 2],
            counts=[1, 1, 1],
        ),
    ]


def run_queued(runner, batches):
    steps, results = SimpleQueue(), []
    for batch in batches:
        steps.put(Step(batch, lambda report: results.append(report.result)))
    steps.put(None)
    runner.run(steps)
    return results


def test_overlapped_and_replayed_steps_give_the_reference_results(folder, runner, monkeypatch):
    monkeypatch.setattr(LateDevice, "polls", 1000)
    expected = run_queued(Driver(folder, attention_backend="reference", **FLAGS).runner, story())
    actual = run_queued(runner, story())
    assert [(each.slots, each.tokens) for each in actual] == [(each.slots, each.tokens) for each in expected]
    assert sum(len(each.tokens) for each in actual) == 10
    for mine, theirs in zip(
        *([scores for each in side for scores in each.scores] for side in (actual, expected)), strict=True
    ):
        assert mine.slot == theirs.slot
        for one, other in zip([*mine.prompt, *mine.output], [*theirs.prompt, *theirs.output], strict=True):
            assert (one.rank, one.top_tokens) == (other.rank, other.top_tokens)
            assert one.logprob == pytest.approx(other.logprob, abs=1e-4)
    if INTERPRETED:
        assert runner.kernels.gpu.replays == 6 + 2 * 5  # six steps run the model, and five sample


@pytest.mark.skipif(not INTERPRETED, reason="a GPU may finish a step before the next is launched")
def test_a_step_is_launched_before_the_last_one_is_answered(runner, monkeypatch):
    monkeypatch.setattr(LateDevice, "polls", 1000)
    steps, launched = SimpleQueue(), []
    for batch in (Batch(arrivals=[arrival(0, 1, 1)], slots=[0], counts=[1]), Batch(slots=[0], counts=[1])):
        steps.put(Step(batch, lambda _: launched.append(runner.kernels.gpu.replays)))
    steps.put(None)
    runner.run(steps)
    assert launched == [3 + 1, 3 + 3]  # of three phases, the next step's model runs meanwhile


def test_a_reply_does_not_wait_for_another_step(runner):
    steps, replies = SimpleQueue(), SimpleQueue()
    thread = threading.Thread(target=runner.run, args=(steps,))
    thread.start()
    try:
        steps.put(Step(Batch(arrivals=[arrival(0, 1, 1)], slots=[0], counts=[1]), replies.put))
        assert replies.get(timeout=120).result.slots == [0]
    finally:
        steps.put(None)
        thread.join()


def test_enforce_eager_captures_nothing(folder, monkeypatch):
    monkeypatch.setattr(operators, "Device", LateDevice)
    monkeypatch.setattr(operators.CudaDevice, "capture", None)
    monkeypatch.setattr(LateDevice, "capture", None)
    driver = Driver(folder, attention_backend="triton", enforce_eager=True, **FLAGS)
    [expected] = Driver(folder, attention_backend="reference", **FLAGS).generate([[5]], 2)
    assert driver.generate([[5]], 2)[0].tokens == expected.tokens


def test_a_model_without_an_indexer(tmp_path):
    folder = write_checkpoint(tmp_path, num_hidden_layers=1)
    write_tensors(
        folder, {name: each for name, each in read_tensors(folder).items() if "indexer" not in name}
    )
    edit_config(folder, index_topk=None)
    [actual], [expected] = (
        Driver(folder, attention_backend=name, **FLAGS).generate([random_tokens(0, 5)], 2)
        for name in ("triton", "reference")
    )
    assert actual.tokens == expected.tokens
    assert actual.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
