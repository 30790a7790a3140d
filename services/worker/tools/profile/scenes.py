"""The steps that are profiled, as the messages that a scheduler would send."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import SimpleQueue

import numpy as np
from torch import Tensor

from fourstroke.common.tokens import pack_ids
from fourstroke.v1.request_pb2 import Request
from fourstroke.v1.worker_pb2 import Arrival, Batch
from fourstroke.worker.config.engine import StepLimits
from fourstroke.worker.distributed.group_coordinator import GroupCoordinator
from fourstroke.worker.runner.model_runner import ModelRunner
from fourstroke.worker.runner.step import Step
from fourstroke.worker.tools.limit import Scene

K = 1024
# Requests, and the length of each.
DECODES = (
    *((1, length * K) for length in (1, 8, 32, 128)),
    *((requests, 8 * K) for requests in (4, 16, 48, 128, 256)),
    (16, 128 * K),
)
# Rows, and the history before them.
SHORT_PREFILLS = ((300, 0), (300, 30 * K), (600, 30 * K), (2048, 30 * K), (600, 120 * K))
CHUNK_HISTORIES = (0, 8 * K, 120 * K)
MOST_DECODE_STEPS = 16


def scenes(limits: StepLimits, context: int) -> list[Scene]:
    """Each scene is cut down to what the flags and the context allow."""
    return list(dict.fromkeys(_scenes(limits, context)))


def _scenes(limits: StepLimits, context: int) -> Iterator[Scene]:
    each = min(1 + (limits.speculation.drafts if limits.speculation else 0), limits.rows)
    longest = context - _room_to_grow(each)
    for requests, length in DECODES if longest > 0 else ():
        yield Scene("decode", min(requests, limits.requests, limits.rows // each), each, min(length, longest))
    for rows, history in (*SHORT_PREFILLS, *((limits.rows, history) for history in CHUNK_HISTORIES)):
        rows = min(rows, limits.rows, context - 1)
        yield Scene("prefill", 1, rows, min(history, max(context - rows - _room_to_grow(each), 0)))


def _room_to_grow(rows_each: int) -> int:
    return (MOST_DECODE_STEPS + 2) * rows_each


def rows_elsewhere(scene: Scene) -> int:
    """The other data-parallel ranks decode as many requests as this one or, beside a prefill, one each."""
    return scene.rows if scene.kind == "decode" else 1


class _OtherRanks(GroupCoordinator):
    """Answers for the other data-parallel ranks when they agree on a step, whose rows come first."""

    def __init__(self, scene: Scene, group: GroupCoordinator) -> None:
        super().__init__(group.rank_in_group, group.world_size)
        self._rows = rows_elsewhere(scene)

    def compare(self, *numbers: int) -> list[tuple[int, ...]]:
        return [numbers, *[(min(numbers[0], self._rows), *numbers[1:])] * (self.world_size - 1)]


def play(runner: ModelRunner[Tensor], scene: Scene, steps: int, at_reply: Callable[[], None]) -> None:
    """Queue the scene's step several times, and run them as a worker does.

    From one reply to the next is one step's cost, with all that overlaps it. A decode's first step is not
    typical, because its requests arrive in it.
    """
    if runner.model.groups.dp.world_size > 1:
        runner.model.groups = replace(runner.model.groups, dp_cpu=_OtherRanks(scene, runner.model.groups.dp))
    arrivals = list(_arrivals(runner, scene))
    slots, counts = range(scene.requests), [scene.rows_each] * scene.requests
    first = Batch(arrivals=arrivals, slots=slots, counts=counts)
    again = Batch(slots=slots, counts=counts)
    if scene.kind == "prefill":
        again = Batch(vacated_slots=slots, arrivals=arrivals, slots=slots, counts=counts)
    queue: SimpleQueue[Step | None] = SimpleQueue()
    for batch in (first, *[again] * (steps - 1)):
        queue.put(Step(batch, lambda _: at_reply()))
    queue.put(None)
    runner.run(queue)
    runner.execute(Batch(vacated_slots=slots))


def _arrivals(runner: ModelRunner[Tensor], scene: Scene) -> Iterator[Arrival]:
    """Requests have blocks of their own until the cache runs out, and then share them."""
    model, generator = runner.model, np.random.default_rng(0)
    length = scene.history + (scene.rows_each if scene.kind == "prefill" else 1)
    room = _room_to_grow(scene.rows_each if scene.kind == "decode" else 1)
    blocks = min(-(-(length + room) // model.block_tokens), runner.input_batch.block_tables.shape[1])
    # Only this rank's part of the vocabulary has embeddings here.
    vocabulary = model.shard.channels.cut(model.config.vocab_size)
    for slot in range(scene.requests):
        prompt = generator.integers(vocabulary.start, vocabulary.stop, length)
        table = (slot * blocks + np.arange(blocks)) % runner.cache.arrays[0].shape[1]
        request = Request(prompt=pack_ids(prompt.tolist()), max_tokens=room)
        yield Arrival(slot=slot, request=request, computed_tokens=scene.history, blocks=table.tolist())
