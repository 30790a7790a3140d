"""A stream that runs behind the host as a GPU's does, for any set of kernels."""

import torch

from fourstroke.worker.device.stream import Stream


class LateEvent:
    def __init__(self, stream):
        self.downloads, stream.downloads = stream.downloads, []
        self.polls_left = stream.polls

    def query(self):
        self.polls_left -= 1
        return self.polls_left < 0

    def synchronize(self):
        for host, values in self.downloads:
            host.copy_(values)


class LateStream(Stream):
    """It has memory of its own, and a download holds junk until its event is awaited."""

    is_host = False
    polls = 3  # that an event takes to pass

    def __init__(self):
        self.downloads = []
        self.pinned_at = set()

    def upload(self, host):
        return torch.from_numpy(host.copy())

    def download(self, tensor):
        host = torch.full_like(tensor, 12345)
        self.downloads.append((host, tensor.clone()))
        return host

    def copy(self, source, target):
        if target.untyped_storage().data_ptr() in self.pinned_at:
            self.downloads.append((target.fill_(12345), source.clone()))
        else:
            target.copy_(source)

    def pinned(self, like):
        self.pinned_at.add((host := torch.empty_like(like)).data_ptr())
        return host

    def for_copies(self):
        (other := LateStream()).pinned_at = self.pinned_at
        return other

    def record_event(self):
        return LateEvent(self)


def run_late(monkeypatch):
    """From now on the host's kernels get padded steps, planned before the last one's tokens are known."""
    from fourstroke.worker.kernels.interface import Kernels
    from fourstroke.worker.runner import startup

    initialise, warm_up = Kernels.__init__, startup._warm_up

    def with_late_stream(kernels, *arguments):
        initialise(kernels, *arguments)
        kernels.stream = LateStream()

    monkeypatch.setattr(Kernels, "__init__", with_late_stream)
    monkeypatch.setattr(
        startup, "_warm_up", lambda runner, context: (warm_up(runner, context), runner.capture_graphs())
    )
