"""Blocks on their way to host memory and back: on the host, behind a stand-in device, and on any GPU."""

import threading
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from fourstroke.v1.worker_pb2 import Batch, Transfer
from fourstroke.worker.config.shard_spec import Part
from fourstroke.worker.device.stream import Stream
from fourstroke.worker.runner import offloader as module
from fourstroke.worker.runner.offloader import BlockMover, Offloader, entry_words
from tests.support.late import LateStream

BLOCKS, ENTRIES, KEYS = np.array([[7, 2, 3, 9, 0], [4, 0, 5, 1, 2], [11, -12, 13, 14, 2**62]])
ELSEWHERE = np.array([1, 8, 6, 5, 4])


def cuda():
    from fourstroke.worker.config.families import FAMILIES
    from fourstroke.worker.device.device import CudaDevice

    return CudaDevice(FAMILIES["sm90"], torch.bfloat16)


@pytest.fixture(params=[Stream, LateStream, cuda])
def stream(request):
    if request.param is cuda and not torch.cuda.is_available():
        pytest.skip("There is no GPU.")
    return request.param()


def caches(stream, seed=0):
    """Any bits at all, NaN too, in pages that are a multiple of 8, 2 and 1 bytes."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {torch.float32: (3, 10, 4, 8), torch.bfloat16: (2, 10, 3, 6), torch.uint8: (1, 10, 17)}
    return [
        torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype).to(stream.place)
        for dtype, shape in shapes.items()
    ]


def bits(arrays, blocks):
    return [array.cpu().view(torch.uint8)[:, blocks].tolist() for array in arrays]


@pytest.fixture
def memory(monkeypatch):
    """Two entries make one copy."""
    memory = np.zeros((6, entry_words(caches(Stream()))), np.int64)
    monkeypatch.setattr(module, "STAGING_BYTES", memory[:2].nbytes)
    return memory


def test_twins_store_a_share_each_and_any_of_them_loads_it_all(stream, memory):
    shares = [BlockMover(caches(stream), stream, memory, Part(twin, 3)) for twin in range(3)]
    assert [mover.store(BLOCKS, ENTRIES, KEYS) for mover in shares] == [1, 2, 2]
    mover = BlockMover(other := caches(stream, seed=1), stream, memory)
    mover.warm_up()
    assert mover.load(ELSEWHERE, ENTRIES, KEYS) == 5
    assert bits(other, ELSEWHERE) == bits(caches(stream), BLOCKS)
    assert bits(other, BLOCKS) == bits(caches(stream, seed=1), BLOCKS)


def test_a_load_stops_at_an_entry_that_is_empty_foreign_or_torn_anywhere(stream, memory):
    mover = BlockMover(caches(stream), stream, memory)
    assert mover.load(ELSEWHERE, ENTRIES, KEYS) == 0
    mover.store(BLOCKS, ENTRIES, KEYS)
    assert mover.load(ELSEWHERE, ENTRIES, KEYS + np.array([0, 0, 1, 0, 0])) == 2
    old, new = memory[ENTRIES[3]].copy(), memory[ENTRIES[0]].copy()
    for cut in range(1, len(old)):  # a worker was killed while it wrote one over the other, from either end
        for torn in ([*new[:cut], *old[cut:]], [*old[:cut], *new[cut:]]):
            memory[ENTRIES[3]] = torn
            for key in (KEYS[3], KEYS[0]):
                assert mover.load(ELSEWHERE, ENTRIES, np.where(KEYS[3] == KEYS, key, KEYS)) == 3


def transfer(blocks, is_load=False, digest=b"a"):
    digests = b"".join(digest * 15 + bytes([depth]) for depth in range(len(blocks)))
    return Transfer(is_load=is_load, blocks=blocks, entries=ENTRIES, digests=digests)


def started(stream, arrays, memory, identity=1):
    offloader, results = Offloader(stream, [BlockMover(arrays, stream, memory)], identity), SimpleQueue()
    offloader.report = results.put
    return offloader, results


def test_only_the_same_digest_and_identity_find_an_entry(stream, memory):
    offloader, results = started(stream, caches(stream), memory)
    offloader.submit(Batch(transfers=[transfer(BLOCKS)]))
    assert results.get(timeout=60).bytes == memory[:5].nbytes
    for identity, digest, whole in ((1, b"a", 5), (1, b"b", 0), (2, b"a", 0)):
        offloader, results = started(stream, caches(stream), memory, identity)
        offloader.submit(Batch(transfers=[transfer(ELSEWHERE, True, digest)]))
        assert results.get(timeout=60).whole == whole


def test_a_transfer_waits_for_earlier_steps_and_a_step_only_when_told_to(memory):
    steps, arrays, finished = LateStream(), caches(Stream()), threading.Event()
    offloader, results = started(steps, arrays, memory)
    steps.record_event = lambda: SimpleNamespace(synchronize=finished.wait)
    offloader.submit(Batch(transfers=[transfer(BLOCKS), transfer(ELSEWHERE, is_load=True)]))
    offloader.submit(Batch())
    waiting = threading.Thread(target=offloader.submit, args=(Batch(await_transfers=True),), daemon=True)
    waiting.start()
    waiting.join(0.2)
    assert waiting.is_alive() and not memory.any()
    for array, written in zip(arrays, caches(Stream(), seed=2), strict=True):
        array.view(torch.uint8).copy_(written.view(torch.uint8))
    finished.set()
    waiting.join(60)
    assert results.qsize() == 2 and bits(arrays, ELSEWHERE) == bits(caches(Stream(), seed=2), BLOCKS)
