"""Devices that behave like a GPU in one respect each, so that the runner can be tested without one."""

import gc
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fourstroke.worker.device.device import Device
from fourstroke.worker.kernels.triton.meta_device import MetaDevice
from tests.support.late import LateStream


class Tape(TorchDispatchMode):
    """Like a CUDA graph: it keeps operations and their arguments, and a replay runs none of the Python."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        if any(each.alias_info and each.alias_info.is_write for each in operation._schema.arguments):
            self.entries.append(lambda: operation(*args, **kwargs))
        elif not _is_view(result, args) and "empty" not in operation.__name__:
            self.entries.append(lambda: result.copy_(operation(*args, **kwargs)))
        return result

    def replay(self):
        for entry in self.entries:
            entry()


def _is_view(result, args):
    def storages(values):
        return {each.untyped_storage().data_ptr() for each in tree_leaves(values) if torch.is_tensor(each)}

    return storages(result) <= storages(args)


class LateDevice(LateStream, Device):
    """A captured phase is replayed from a tape."""

    def __init__(self, family, dtype):
        Device.__init__(self, family, dtype)
        LateStream.__init__(self)
        self.replays = 0
        self._tape = None

    def empty(self, *shape, dtype=None):
        """Kernels do not run while they are being taped, but torch's operations do, on their results."""
        empty = super().empty(*shape, dtype=dtype)
        if self._tape is not None:
            with _disable_current_modes():
                empty.view(torch.uint8).zero_()
        return empty

    def upload(self, host):
        assert self._tape is None, "A graph would copy from this host buffer at every replay."
        return super().upload(host)

    def capture(self, works):
        return [self._record(work) for work in works]

    def _record(self, work):
        with Tape() as self._tape:
            result = work()
        tape, self._tape = self._tape, None

        def replay():
            self.replays += 1
            tape.replay()
            return result

        return replay

    def _run(self, *launch):
        if self._tape is None:
            with _disable_current_modes():
                super()._run(*launch)
        else:
            self._tape.entries.append(lambda: Device._run(self, *launch))


class Journal(MetaDevice):
    """Notes the grid and the scalars of every launch."""

    def __init__(self, family, dtype):
        super().__init__(family, dtype)
        self.launches = []
        self.seen = set()

    def _note(self, launch):
        self.seen.add(launch.variant)
        self.launches.append((launch.name, launch.grid, [each for each in launch.args if type(each) is int]))


class NoHiddenCopies(TorchFunctionMode):
    """Meta tensors refuse to be read. These two wait for a GPU without reading anything."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.tensor:
            raise RuntimeError("torch.tensor copies from pageable memory, which waits for the device.")
        if function is torch.Tensor.__setitem__ and any(map(_is_mask, tree_leaves(args[1]))):
            raise RuntimeError("Assigning through a mask waits for the device.")
        return function(*args, **(kwargs or {}))


def _is_mask(index):
    return isinstance(index, torch.Tensor) and index.dtype == torch.bool


class MemoryMeter(TorchDispatchMode):
    """The bytes that meta tensors would take, and what a caching allocator would hold on to."""

    def __init__(self):
        super().__init__()
        self.live = self.held = 0
        self._known = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def empty_cache(self):
        gc.collect()
        self.held = self.live

    def _count(self, storage):
        if storage not in self._known:
            self._known.add(storage)
            weakref.finalize(storage, self._free, storage.nbytes())
            self.live += storage.nbytes()
            self.held = max(self.held, self.live)

    def _free(self, size):
        self.live -= size
