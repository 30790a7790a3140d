"""What `CudaDevice` asks of torch: against stand-ins and, where there is one, on a GPU."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
import triton

from fourstroke.common.errors import StartupError
from fourstroke.worker.config.families import FAMILIES, Tile
from fourstroke.worker.config.model import ExpertsConfig
from fourstroke.worker.device.device import CudaDevice
from fourstroke.worker.device.launcher import Launcher
from tests.support.twins import matrix, mlp_weights, noise, put
from tests.worker.kernels.triton.harness import needs_gpu, twins


class Streams:
    """Streams as logs of work, where each knows what is certain to have run before its next piece."""

    class Stream:
        def __init__(self):
            self.done = set()

        def wait_stream(self, stream):
            self.done |= stream.done

    def __init__(self, monkeypatch):
        self.current = self.Stream()
        monkeypatch.setattr(torch.cuda, "Stream", self.Stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: self.current)
        monkeypatch.setattr(torch.cuda, "stream", self._switch)

    def run(self, name):
        before = set(self.current.done)
        self.current.done.add(name)
        return before

    @contextmanager
    def _switch(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous


def test_side_work_follows_its_input_and_precedes_its_reader(monkeypatch):
    streams = Streams(monkeypatch)
    device = CudaDevice(FAMILIES["sm90"], torch.bfloat16)
    streams.run("input")
    with device.beside(lambda: streams.run("shared")) as before_shared:
        before_routed = streams.run("routed")
    assert before_shared == before_routed == {"input"}
    assert streams.run("combine") == {"input", "shared", "routed"}


def test_copies_get_a_stream_of_their_own_on_the_rank_s_gpu(monkeypatch):
    streams, calls = Streams(monkeypatch), []
    monkeypatch.setattr(Streams.Stream, "device", "cuda:5", raising=False)
    device = CudaDevice(FAMILIES["sm90"], torch.bfloat16)
    for name in ("set_device", "set_stream"):
        monkeypatch.setattr(torch.cuda, name, calls.append)
    device.for_copies()
    with device.beside(lambda: streams.current) as side:
        assert calls[0] == "cuda:5" and calls[1] not in (streams.current, side)


def test_graphs_are_warmed_first_and_share_a_pool(monkeypatch):
    streams, story, real, graphs = Streams(monkeypatch), [], torch.cuda.CUDAGraph, []
    default = streams.current

    def new_graph():
        graphs.append(graph := mock.create_autospec(real, instance=True))  # refuses what torch would
        graph.capture_begin.side_effect = lambda **_: story.append("begin")
        graph.capture_end.side_effect = lambda: story.append("end")
        return graph

    def work():
        story.append("warm" if streams.current is default else "work")
        return len(story)

    monkeypatch.setattr(torch.cuda, "CUDAGraph", new_graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: story.append("wait"))
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: story.append("empty"))
    _, second = CudaDevice(FAMILIES["sm90"], torch.bfloat16).capture([work, work])
    assert second() == 9
    assert story == ["warm", "warm", "wait", "empty", *["begin", "work", "end"] * 2, "wait"]
    assert streams.current is default
    assert [graph.replay.call_count for graph in graphs] == [0, 1]
    assert len({graph.capture_begin.call_args.kwargs["pool"] for graph in graphs}) == 1


def test_a_kernel_that_outgrows_the_card_is_named(monkeypatch):
    Streams(monkeypatch)
    monkeypatch.setattr(Launcher, "__init__", lambda *_: None)
    monkeypatch.setattr(
        Launcher, "launch", mock.Mock(side_effect=triton.OutOfResources(300_000, 232_448, "shared memory"))
    )
    with pytest.raises(StartupError, match="wide needs 300000 of shared memory, and the GPU has 232448"):
        CudaDevice(FAMILIES["sm90"], torch.bfloat16).launch(mock.Mock(__name__="wide"), (1,), Tile())


@needs_gpu
def test_copies_do_not_wait_and_do_not_overtake():
    gpu, host = twins("float32").tested.gpu, np.zeros(1000, np.int32)
    downloads = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        torch.cuda._sleep(10**8)
        for number in range(50):
            host[:] = number
            downloads.append(gpu.download(gpu.upload(host)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    gpu.record_event().synchronize()
    assert [each.unique().tolist() for each in downloads] == [[number] for number in range(50)]


@needs_gpu
def test_experts_on_two_streams_replay_from_a_graph():
    config = ExpertsConfig(
        8, 2, width=64, shared_width=64, groups=1, chosen_groups=1, normalise=True, scale=2.5
    )
    kernels, mlps = twins("bfloat16").tested, [mlp_weights(3 * number, 128, 64) for number in range(9)]
    experts = kernels.experts(config, matrix(0, 8, 128), noise(1, 8), mlps.__getitem__, mlps[8])
    x = put(kernels, noise(2, 16, 128))
    [replay] = kernels.gpu.capture([lambda: experts(experts(x))])
    for seed in range(3, 8):
        x.copy_(put(kernels, noise(seed, 16, 128)))
        assert torch.equal(replay(), experts(experts(x)))
